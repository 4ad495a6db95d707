"""A Numba number type that holds one value for each sample of a tile, in SIMD lanes.

Kernels are written as if for one sample and run on `LANES` of them at once. The type is an LLVM
vector, so the speed does not depend on an auto-vectoriser, and a sample's result does not depend on
its lane index. Plain numbers are broadcast. Mixed precisions are converted to that of the
first operand that is a vector.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from . import elementary_functions
from .ir_values import Traced, broadcast_scalar

LANES = 32
Lanes = Any


class LanesType(types.Type):
    def __init__(self, dtype: Any, count: int = LANES) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        element = manager.lookup(numba_type.dtype).get_value_type()
        super().__init__(manager, numba_type, ir.VectorType(element, numba_type.count))


def to_lanes(
    context: Any, builder: Any, value: Any, numba_type: Any, target_type: LanesType
) -> Any:
    """Emit `value`, a number or lanes, as the vector type `target_type`."""
    if isinstance(numba_type, LanesType):
        convert = (
            builder.fpext
            if numba_type.dtype.bitwidth < target_type.dtype.bitwidth
            else builder.fptrunc
        )
        return (
            value
            if numba_type == target_type
            else convert(value, context.get_value_type(target_type))
        )
    return broadcast_scalar(
        builder, context.cast(builder, value, numba_type, target_type.dtype), target_type.count
    )


def _register_lanewise(function: Any, formula: Callable[..., Traced], arity: int) -> Any:
    """Register `formula` as Numba's implementation of `function` on lanes."""

    def infer_result_type(*arg_types: Any) -> LanesType | None:
        return next(
            (numba_type for numba_type in arg_types if isinstance(numba_type, LanesType)), None
        )

    typers = {
        1: lambda a: infer_result_type(a),
        2: lambda a, b: infer_result_type(a, b),
        3: lambda a, b, c: infer_result_type(a, b, c),
        4: lambda a, b, c, d: infer_result_type(a, b, c, d),
    }
    type_callable(function)(lambda context: typers[arity])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            Traced(builder, to_lanes(context, builder, value, numba_type, signature.return_type))
            for value, numba_type in zip(values, signature.args, strict=True)
        ]
        return formula(*operands).value

    for mask in range(1, 2**arity):
        arg_types = [LanesType if mask >> i & 1 else types.Number for i in range(arity)]
        lower_builtin(function, *arg_types)(emit)
    return function


def lanewise(formula: Callable[..., Traced]) -> Any:
    """Make a formula callable on lanes from compiled code."""
    return _register_lanewise(formula, formula, formula.__code__.co_argcount)


for _name in ("add", "sub", "mul", "truediv"):
    for _operator in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _register_lanewise(_operator, getattr(operator, _name), 2)
_register_lanewise(operator.neg, operator.neg, 1)
_register_lanewise(abs, abs, 1)

add_exp2 = lanewise(elementary_functions.add_exp2)
add_gaussian = lanewise(elementary_functions.add_gaussian)
log = lanewise(elementary_functions.log_unchecked)


@lanewise
def fma(a: Traced, b: Traced, c: Traced) -> Traced:
    return a.fma(b, c)


@lanewise
def floor(x: Traced) -> Traced:
    return x.call_intrinsic("floor")


@lanewise
def cast_like(like: Traced, x: Traced) -> Traced:
    """`x` with the lane count and precision of `like`."""
    return x


@lanewise
def sqrt(x: Traced) -> Traced:
    return x.call_intrinsic("sqrt")


@lanewise
def maximum(x: Traced, bound: Traced) -> Traced:
    return x.maximum(bound)


@lanewise
def minimum(x: Traced, bound: Traced) -> Traced:
    return x.minimum(bound)


@lanewise
def select_if_less(x: Traced, bound: Traced, if_true: Traced, if_false: Traced) -> Traced:
    """`if_true` where x < bound; `if_false` elsewhere, including where x is NaN."""
    return (x < bound).where(if_true, if_false)


@intrinsic
def zeros(typing: Any, like: Any) -> Any:
    """Zero in every lane, in the precision of the tile or lanes `like`."""
    numba_type = like if isinstance(like, LanesType) else LanesType(like.dtype)
    return numba_type(like), lambda context, *_: ir.Constant(
        context.get_value_type(numba_type), None
    )


@intrinsic
def get_lane_indices(typing: Any, like: Any) -> Any:
    """0, 1, 2, … across the lanes."""
    numba_type = LanesType(like.dtype)

    def emit(context: Any, *_: Any) -> Any:
        return ir.Constant(context.get_value_type(numba_type), [float(i) for i in range(LANES)])

    return numba_type(like), emit


def _build_lane_reduction(combine: Callable[[Traced, Traced], Traced]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = Traced(builder, values[0])
        while (half := lanes.value.type.count // 2) > 0:
            lanes = combine(
                lanes.shuffle_lanes(range(half)), lanes.shuffle_lanes(range(half, 2 * half))
            )
        return builder.extract_element(lanes.value, ir.IntType(32)(0))

    return intrinsic(lambda typing, lanes: (lanes.dtype(lanes), emit))


lane_sum = _build_lane_reduction(operator.add)
lane_min = _build_lane_reduction(Traced.minimum)


@intrinsic
def keep_alive(typing: Any, array: Any) -> Any:
    """A dummy use of `array`, which Numba would otherwise free while tiles still point into it."""
    return types.none(array), lambda context, *_: cgutils.get_null_value(cgutils.voidptr_t)


@intrinsic
def gather(typing: Any, values: Any, indices: Any, row: Any) -> Any:
    """`values.flat[indices[row]]`. Scalar loads are faster than a gather on most processors."""
    numba_type = LanesType(values.dtype)

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        source, table = (
            context.make_array(array)(context, builder, operand).data
            for array, operand in zip(signature.args[:2], operands, strict=False)
        )
        first = builder.gep(table, [builder.mul(operands[2], operands[2].type(LANES))])
        vector = ir.Constant(context.get_value_type(numba_type), ir.Undefined)
        for lane in map(ir.IntType(32), range(LANES)):
            index = builder.load(builder.gep(first, [lane]))
            vector = builder.insert_element(
                vector, builder.load(builder.gep(source, [index])), lane
            )
        return vector

    return numba_type(values, indices, types.intp), emit
