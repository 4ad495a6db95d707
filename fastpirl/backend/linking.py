"""Calls by address, and named tuples laid out in memory as compiled code reads them.

A jitted function passed as an argument would make its caller miss the disk cache. An address does not.
Calls follow Numba's own convention, so an exception propagates to Python.
"""

import struct
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..core.arrays import Array, to_writable
from .jit import CompiledFunction, get_function_address
from .tiles import TileType


@intrinsic
def call_address(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a function that returns nothing. Pointer arguments may be passed as integers."""
    arg_types = tuple(map(types.unliteral, arguments))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(
            values[0], convention.get_function_type(types.none, arg_types).as_pointer()
        )
        operands = cgutils.unpack_tuple(builder, values[1])
        status, _ = convention.call_function(builder, function, types.none, arg_types, operands)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.intp, types.Tuple(arg_types)), emit


@intrinsic
def copy_to_stack(typing: Any, value: Any) -> Any:
    """A pointer to a copy of `value`, valid until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = cgutils.alloca_once(builder, context.get_data_type(value))
        context.pack_value(builder, value, values[0], pointer)
        return pointer

    return types.CPointer(value)(value), emit


def build_named_tuple_type(cls: Any) -> Any:
    """The Numba type of a named tuple of ints, floats, tiles and flat pointers, all in float64."""
    field_types = {
        "int": types.intp,
        "float": types.float64,
        "Tile": TileType(types.float64),
        "FlatPointer": types.CPointer(types.float64),
    }
    return types.NamedTuple(
        [field_types[annotation.__forward_arg__] for annotation in cls.__annotations__.values()],
        cls,
    )


_address_cache: dict[tuple[Any, ...], int] = {}


class BoundStage:
    """A `linked_stage` bound to its data: a named tuple of numbers, tuples of ints and C-ordered arrays."""

    def __init__(self, function: CompiledFunction, data: Any, workspace_type: Any) -> None:
        words: list[int] = []
        key_parts: list[Any] = [function, type(data)]
        values = [to_writable(v) if isinstance(v, np.ndarray) else v for v in data]
        for value in values:
            if isinstance(value, np.ndarray):
                address = value.__array_interface__["data"][0]
                words += (0, 0, value.size, value.itemsize, address, *value.shape, *value.strides)
                key_parts.append((value.dtype, value.ndim))
            elif isinstance(value, tuple):
                words += value
                key_parts.append(len(value))
            else:
                words += struct.unpack(
                    "q", struct.pack("d" if isinstance(value, float) else "q", value)
                )
                key_parts.append(float if isinstance(value, float) else int)
        if (key := tuple(key_parts)) not in _address_cache:
            typed_values = (
                int(v) if key_part is int else v
                for v, key_part in zip(values, key_parts[2:], strict=True)
            )
            pointers = map(
                types.CPointer, (numba.typeof(type(data)(*typed_values)), workspace_type)
            )
            _address_cache[key] = get_function_address(
                function, (*pointers, types.intp, types.intp)
            )
        self.data = type(data)(*values)
        self._words = np.array(words, np.int64)
        self.addresses = _address_cache[key], self._words.__array_interface__["data"][0]


class _TableOwner:
    def __init__(self, table: Array, references: object) -> None:
        self.__array_interface__ = table.__array_interface__
        self.references = (table, references)


def build_address_table(stages: list[BoundStage], references: object = None) -> Array:
    """(n, 2): each stage's code and data addresses. The array keeps `stages` and `references` alive."""
    table = np.array([stage.addresses for stage in stages], np.int64).reshape(-1, 2)
    return np.asarray(_TableOwner(table, (stages, references)))
