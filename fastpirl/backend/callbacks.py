"""The calling convention of users' functions, and the Numba front end's loop over the lanes."""

import ctypes
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..core.arrays import Array
from .ir_values import WORD
from .jit import get_function_address
from .jit_engine import JitEngine
from .lanes import LANES
from .records import get_record_class

POINTER = types.CPointer(types.float64)
# callback(t, point, args, out, count). `point` is the rows x and then u of a tile, and `out` gets a row
# for each value. The first `count` lanes are evaluated, rounded up to a whole group.
CALLBACK_ARGUMENT_TYPES = (types.float64, POINTER, POINTER, POINTER, types.intp)
_CALLBACK_PROTOTYPE = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    *[ctypes.c_void_p] * 2,
    ctypes.c_double,
    *[ctypes.c_void_p] * 3,
    ctypes.c_ssize_t,
)
LANE_GROUP_SIZE = 8
# Up to this many args are passed as a tuple, in registers; more are passed as an array.
MAX_TUPLE_LENGTH = 64


class CallbackSignature(NamedTuple):
    n_states: int
    n_inputs: int
    # The shape of the args, or a (name, shape) pair for each of several named ones.
    args_shape: tuple[Any, ...]

    @property
    def n_args(self) -> int:
        shape = self.args_shape
        is_named = shape and isinstance(shape[0], tuple)
        return sum(math.prod(part) for _, part in shape) if is_named else math.prod(shape)

    @property
    def argument_types(self) -> tuple[Any, ...]:
        """The Numba types of (t, x, u, args)."""
        x, u = (types.Tuple([types.float64] * size) for size in self[:2])
        return types.float64, x, u, _get_args_type(self.args_shape)


def _get_args_type(shape: tuple[Any, ...]) -> Any:
    if shape and isinstance(shape[0], tuple):
        names, shapes = zip(*shape, strict=True)
        return types.BaseTuple.from_types(
            [_get_args_type(s) for s in shapes], get_record_class(names)
        )
    if len(shape) > 1 or math.prod(shape) > MAX_TUPLE_LENGTH:
        return types.Array(types.float64, len(shape), "C", readonly=True)
    return types.Tuple([types.float64] * shape[0]) if shape else types.float64


@cache
def _build_args_loader(args_shape: tuple[Any, ...]) -> Any:
    """`load(pointer)` gives the args, from their numbers laid end to end."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = 0

        def load_args(shape: tuple[Any, ...]) -> Any:
            nonlocal offset
            kind = _get_args_type(shape)
            address = builder.gep(values[0], [WORD(offset)])
            if isinstance(kind, types.BaseTuple):
                parts = (
                    [s for _, s in shape]
                    if isinstance(kind, types.BaseNamedTuple)
                    else [()] * shape[0]
                )
                return context.make_tuple(builder, kind, [load_args(part) for part in parts])
            offset += math.prod(shape)
            if not shape:
                return builder.load(address)
            array = context.make_array(kind)(context, builder)
            strides = [WORD(8 * math.prod(shape[k + 1 :])) for k in range(len(shape))]
            context.populate_array(
                array,
                data=address,
                shape=[*map(WORD, shape)],
                strides=strides,
                itemsize=8,
                meminfo=None,
            )
            return array._getvalue()

        return load_args(args_shape)

    return intrinsic(lambda typing, pointer: (_get_args_type(args_shape)(POINTER), emit))


class JittedCallback(NamedTuple):
    address: int
    n_outputs: int
    dispatcher: Any  # held so that its machine code is not freed


def _emit_lane_pointer(builder: Any, pointer: Any, lane: Any, offset: int) -> Any:
    return builder.gep(pointer, [builder.add(lane, lane.type(offset))], inbounds=True)


@cache
def _build_tuple_loader(offsets: range) -> Any:
    """`load(pointer, lane)` gives a tuple. Constant offsets show the compiler that lanes do not overlap."""
    kind = types.Tuple([types.float64] * len(offsets))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loads = [
            builder.load(_emit_lane_pointer(builder, values[0], values[1], offset))
            for offset in offsets
        ]
        return context.make_tuple(builder, kind, loads)

    return intrinsic(lambda typing, pointer, lane: (kind(POINTER, types.intp), emit))


@intrinsic
def _store_result(typing: Any, pointer: Any, lane: Any, result: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_tuple = isinstance(result, types.BaseTuple)
        parts = (
            zip(cgutils.unpack_tuple(builder, values[2]), result, strict=True)
            if is_tuple
            else [(values[2], result)]
        )
        for row, (value, kind) in enumerate(parts):
            number = context.cast(builder, value, kind, types.float64)
            builder.store(number, _emit_lane_pointer(builder, values[0], values[1], row * LANES))
        builder.function.args[-2].add_attribute("noalias")
        return context.get_dummy_value()

    return types.none(POINTER, types.intp, result), emit


def compile_callback(
    engine: JitEngine, scalar: Any, signature: CallbackSignature, array_length: int | None
) -> JittedCallback:
    """The lane loop around a jitted function. `array_length` is that of its result in Python, if known."""
    result_type = scalar.overloads[signature.argument_types].signature.return_type
    is_array = isinstance(result_type, types.Array | types.List) and array_length is not None
    scalar_types = list(result_type) if isinstance(result_type, types.BaseTuple) else [result_type]
    if is_array and getattr(result_type, "ndim", 1) == 1:
        scalar_types = [result_type.dtype] * (array_length or 0)
    is_real = (
        isinstance(kind, types.Float | types.Integer | types.Boolean) for kind in scalar_types
    )
    if not scalar_types or not all(is_real):
        raise TypeError(f"must return a tuple or a vector of real numbers, not {result_type}")
    input_offset = signature.n_states * LANES
    load_args = _build_args_loader(signature.args_shape)
    load_x = _build_tuple_loader(range(0, input_offset, LANES))
    load_u = _build_tuple_loader(
        range(input_offset, input_offset + signature.n_inputs * LANES, LANES)
    )

    def store_array(out: Any, lane: int, result: Any) -> None:
        if len(result) != array_length:
            raise ValueError("the length of the result varies")
        for row in range(len(result)):
            out[row * LANES + lane] = result[row]

    store = engine.build_dispatcher(store_array) if is_array else _store_result

    def evaluate_lanes(t: float, point: Any, flat_args: Any, out: Any, count: int) -> None:
        args = load_args(flat_args)
        for lane in range((count + LANE_GROUP_SIZE - 1) & -LANE_GROUP_SIZE):
            store(out, lane, scalar(t, load_x(point, lane), load_u(point, lane), args))

    dispatcher = engine.build_dispatcher(evaluate_lanes, link_only=False)
    address = get_function_address(dispatcher, CALLBACK_ARGUMENT_TYPES)
    return JittedCallback(address, len(scalar_types), dispatcher)


def call_callback(address: int, n_outputs: int, t: float, point: Array, args: Array) -> Array:
    """(n_outputs,): a callback's values at one point; NaN if it raises."""
    lanes = np.repeat(point, LANES)
    out = np.empty((n_outputs, LANES))
    return_slots = np.zeros(2, np.intp)
    status = _CALLBACK_PROTOTYPE(address)(
        return_slots.ctypes.data, return_slots[1:].ctypes.data,
        t, lanes.ctypes.data, args.ctypes.data, out.ctypes.data, 1,
    )  # fmt: skip
    # Numba's positive status codes are exceptions; -2 stands for a result of None.
    return out[:, 0] if status in (0, -2) else np.full(n_outputs, np.nan)
