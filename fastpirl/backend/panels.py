"""Panels: 8-lane float64 vectors in plain arrays, for sparse kernels with several right-hand sides."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .ir_values import Traced
from .lanes import LanesType, to_lanes

# One AVX-512 register. Wider panels of sparse vectors would be mostly zeros.
PANEL_WIDTH = 8
_PANEL_TYPE = LanesType(types.float64, PANEL_WIDTH)


def _emit_panel_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    vectors = builder.bitcast(data, context.get_value_type(_PANEL_TYPE).as_pointer())
    return builder.gep(vectors, [values[1]])


@intrinsic
def load_panel(typing: Any, array: Any, index: Any) -> Any:
    """The `index`th group of `PANEL_WIDTH` numbers of a contiguous array."""

    def emit(context: Any, builder: Any, *call_args: Any) -> Any:
        return builder.load(_emit_panel_pointer(context, builder, *call_args), align=8)

    return _PANEL_TYPE(array, types.intp), emit


@intrinsic
def store_panel(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write lanes, or one number to every lane, where `load_panel` reads."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = to_lanes(context, builder, values[2], signature.args[2], _PANEL_TYPE)
        builder.store(lanes, _emit_panel_pointer(context, builder, signature, values), align=8)
        return context.get_dummy_value()

    return types.none(array, types.intp, value), emit


def _to_traced(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    if isinstance(source_type, types.BaseTuple):
        parts = zip(cgutils.unpack_tuple(builder, value), source_type, strict=True)
        return tuple(_to_traced(context, builder, *part, target_type) for part in parts)
    cast = partial(to_lanes, context) if target_type == _PANEL_TYPE else context.cast
    return Traced(builder, cast(builder, value, source_type, target_type))


def _has_lanes(numba_type: Any) -> bool:
    return (
        any(map(_has_lanes, numba_type))
        if isinstance(numba_type, types.BaseTuple)
        else numba_type == _PANEL_TYPE
    )


def build_elementwise_intrinsic(formula: Callable[..., Any], gives_pair: bool = True) -> Any:
    """Make a formula callable from compiled code on doubles, on lanes, and on pairs of either."""

    def infer_signature(*arg_types: Any) -> Any:
        value_type = _PANEL_TYPE if any(map(_has_lanes, arg_types)) else types.float64

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = zip(values, signature.args, strict=True)
            result = formula(
                *(_to_traced(context, builder, *operand, value_type) for operand in operands)
            )
            if not gives_pair:
                return result.value
            return context.make_tuple(builder, signature.return_type, [r.value for r in result])

        return (types.UniTuple(value_type, 2) if gives_pair else value_type)(*arg_types), emit

    typers = {
        1: lambda typing, a: infer_signature(a),
        2: lambda typing, a, b: infer_signature(a, b),
    }
    return intrinsic(typers[formula.__code__.co_argcount])
