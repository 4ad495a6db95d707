"""NumPy arrays of symbols, and the elementwise functions on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .symbols import Symbol, UntraceableError, apply_operation, round_half_even, select_value


def _compute_minimum(first: Any, second: Any) -> Any:
    """NumPy's minimum, which propagates NaN."""
    return select_value(apply_operation("or", first <= second, first != first), first, second)


def _compute_maximum(first: Any, second: Any) -> Any:
    return select_value(apply_operation("or", first >= second, first != first), first, second)


def _compute_logaddexp(first: Any, second: Any) -> Any:
    is_ordered = first >= second
    larger = select_value(is_ordered, first, second)
    smaller = select_value(is_ordered, second, first)
    return larger + apply_operation("log1p", apply_operation("exp", smaller - larger))


_GRAPH_OPERATIONS = (
    "sqrt floor copysign fmod exp expm1 log log1p sin cos tan sinh cosh tanh erf "
    "asin acos atan2 asinh acosh atanh"
)
# The scalar function of each ufunc, by the ufunc's name, for operands of which one is a symbol.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name.replace("a", "arc", name[0] == "a"): partial(apply_operation, name)
        for name in _GRAPH_OPERATIONS.split()
    },
    **{f"logical_{name}": partial(apply_operation, name) for name in ("and", "or", "not")},
    **{f"bitwise_{name}": partial(apply_operation, name) for name in ("and", "or")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "float_power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "conjugate": operator.pos,
    "invert": operator.invert,
    "absolute": abs,
    "fabs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "rint": round_half_even,
    "minimum": _compute_minimum,
    "maximum": _compute_maximum,
    "logaddexp": _compute_logaddexp,
    "fmin": lambda a, b: select_value(apply_operation("or", a <= b, b != b), a, b),
    "fmax": lambda a, b: select_value(apply_operation("or", a >= b, b != b), a, b),
    "clip": lambda x, lower, upper: np.minimum(np.maximum(x, lower), upper),
    "sign": lambda x: (x > 0) - (x < 0),
    "heaviside": lambda x, at_zero: select_value(x == 0, at_zero, x > 0),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "cbrt": lambda x: apply_operation("copysign", abs(x) ** (1 / 3), x),
    "hypot": lambda a, b: apply_operation("sqrt", a * a + b * b),
    "arctan": lambda x: apply_operation("atan2", x, 1.0),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: apply_operation("log", x) / math.log(2),
    "log10": lambda x: apply_operation("log", x) / math.log(10),
    "expit": lambda x: apply_operation("exp", -_compute_logaddexp(0.0, -x)),
    "radians": lambda x: x * (math.pi / 180),
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "rad2deg": lambda x: x * (180 / math.pi),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}


def has_symbols(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and Symbol in map(type, value.flat)
    if isinstance(value, list | tuple):
        return any(map(has_symbols, value))
    return type(value) is Symbol


def to_symbol_arrays(value: Any) -> Any:
    """`value`, with its float64 and object arrays as arrays that can hold symbols."""
    if type(value) is np.ndarray and value.dtype in (float, object):
        return value.astype(object, copy=False).view(SymbolArray)
    if type(value) in (list, tuple):
        return type(value)(map(to_symbol_arrays, value))
    return value


def to_object_array(value: Any) -> Any:
    """A plain array of objects, on which NumPy calls Python's operators."""
    return np.asarray(value, dtype=object)


def call_on_constants(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function with float arrays in place of symbol arrays that hold only numbers."""
    converted: list[tuple[Any, Any]] = []

    def to_floats(value: Any) -> Any:
        if isinstance(value, SymbolArray):
            converted.append((value, np.array(value, dtype=float)))
            return converted[-1][1]
        return type(value)(map(to_floats, value)) if type(value) in (list, tuple) else value

    result = function(*to_floats(arguments), **{k: to_floats(v) for k, v in options.items()})
    for original, floats in converted:
        if not np.array_equal(floats, np.array(original, dtype=float), equal_nan=True):
            original[...] = floats  # The function wrote to its argument.
    return to_symbol_arrays(result)


def apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    def apply_to_element(*operands: Any) -> Any:
        if Symbol not in map(type, operands):
            return ufunc(*operands).item()
        return ELEMENTWISE[ufunc.__name__](*operands)

    if not has_symbols(inputs):
        result = call_on_constants(getattr(ufunc, method), *inputs, **options)
    elif ufunc is np.matmul:
        result = np.matmul(*map(to_object_array, inputs))
    elif ufunc.__name__ not in ELEMENTWISE:
        raise UntraceableError(f"{ufunc.__name__} has no graph operation")
    else:
        options.pop("dtype", None)
        elementwise = np.frompyfunc(apply_to_element, ufunc.nin, 1, identity=ufunc.identity)
        result = getattr(elementwise, method)(*map(to_object_array, inputs), **options)
    if out is None:
        return to_symbol_arrays(result)
    target = out[0] if isinstance(out, tuple) else out
    target[...] = result
    return target


def _resolve_index(index: Any) -> Any:
    """A mask of symbolic conditions as booleans, each of which is a branch."""
    if isinstance(index, tuple):
        return tuple(map(_resolve_index, index))
    if isinstance(index, SymbolArray):
        return np.array(index, dtype=bool)
    return operator.index(index) if type(index) is Symbol else index


class SymbolArray(np.ndarray):
    """An array of floats and symbols. A traced function gets one wherever it would get float64."""

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        return apply_ufunc(*arguments, **options)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(_resolve_index(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(_resolve_index(index), value)

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        if np.dtype(dtype) in (float, object):
            return self.copy()
        return np.asarray(self).astype(dtype)


Symbol.apply_ufunc = staticmethod(apply_ufunc)
