"""Versions of the functions of `math`, NumPy and the builtins that accept symbols."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import linear_algebra
from .arrays import (
    ELEMENTWISE,
    apply_ufunc,
    call_on_constants,
    has_symbols,
    to_object_array,
    to_symbol_arrays,
)
from .symbols import Symbol, UntraceableError, select_value

# Each knot costs three selects in every lane, so a binary search is faster for a long table.
MAX_INTERPOLATION_KNOTS = 256


def _interpolate_linearly(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if len(xp) > MAX_INTERPOLATION_KNOTS:
        raise UntraceableError(f"np.interp has over {MAX_INTERPOLATION_KNOTS} knots")
    knots = to_object_array(xp).tolist()
    values = to_object_array(fp).tolist()

    def interpolate_element(point: Any) -> Any:
        segment = (knots[0], values[0] if left is None else left, 0.0)
        for i, knot in enumerate(knots):
            is_last = i + 1 == len(knots)
            slope = 0.0 if is_last else np.divide(values[i + 1] - values[i], knots[i + 1] - knot)
            candidate = (knot, values[i], slope)
            segment = tuple(map(functools.partial(select_value, point >= knot), candidate, segment))
        result = segment[2] * (point - segment[0]) + segment[1]
        return result if right is None else select_value(point > knots[-1], right, result)

    return np.frompyfunc(interpolate_element, 1, 1)(to_object_array(x))


def _build_array(values: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0) -> Any:
    if dtype is not None and np.dtype(dtype) not in (float, object):
        raise UntraceableError(f"it converts t, x, u or args to {np.dtype(dtype)}")
    return np.array(values, dtype=object, copy=copy or None, ndmin=ndmin)


def _build_filler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`np.zeros_like` or a relative, which reads only its argument's shape."""
    return lambda like, *rest, **options: function(np.zeros(np.shape(like)), *rest, **options)


def _clip_values(values: Any, a_min: Any = None, a_max: Any = None) -> Any:
    values = values if a_min is None else apply_ufunc(np.maximum, "__call__", values, a_min)
    return values if a_max is None else apply_ufunc(np.minimum, "__call__", values, a_max)


def _select_elements(*operands: Any) -> Any:
    return np.frompyfunc(select_value, 3, 1)(*map(to_object_array, operands))


_NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array: _build_array,
    np.asarray: functools.partial(_build_array, copy=None),
    np.ascontiguousarray: functools.partial(_build_array, copy=None),
    np.full: lambda shape, fill_value, dtype=None: np.full(shape, fill_value, object),
    np.zeros_like: _build_filler(np.zeros_like),
    np.ones_like: _build_filler(np.ones_like),
    np.empty_like: _build_filler(np.zeros_like),
    np.clip: _clip_values,
    np.where: _select_elements,
    np.interp: _interpolate_linearly,
    np.round: lambda x, decimals=0: np.rint(to_symbol_arrays(x) * 10.0**decimals) / 10.0**decimals,
    np.linalg.solve: linear_algebra.solve_system,
    np.linalg.inv: linear_algebra.invert_matrix,
    np.linalg.det: linear_algebra.compute_determinant,
    np.linalg.cholesky: linear_algebra.factorize_cholesky,
    np.linalg.norm: linear_algebra.compute_norm,
}
# These take a sequence of arrays, which need not have one shape.
_SEQUENCE_FUNCTIONS = (
    np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block,
    np.linalg.multi_dot,
)  # fmt: skip


def _call_numpy(function: Any, *arguments: Any, **options: Any) -> Any:
    if not has_symbols((arguments, tuple(options.values()))):
        # Uninitialized memory would make the graph differ between runs.
        function = {np.empty: np.zeros, np.empty_like: np.zeros_like}.get(function, function)
        return call_on_constants(function, *arguments, **options)
    if function not in _SEQUENCE_FUNCTIONS:
        arguments = tuple(
            to_symbol_arrays(to_object_array(value))
            if isinstance(value, list | tuple) and has_symbols(value)
            else value
            for value in arguments
        )
    return to_symbol_arrays(_NUMPY_FUNCTIONS.get(function, function)(*arguments, **options))


class _Ufunc:
    """A ufunc that also accepts lists of symbols."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        inputs = arguments[: self._ufunc.nin]
        if outputs := arguments[self._ufunc.nin :]:
            options["out"] = outputs
        return apply_ufunc(self._ufunc, "__call__", *inputs, **options)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(apply_ufunc, self._ufunc, method)


def _build_extremum(function: Any) -> Callable[..., Any]:
    """Python's `min` or `max`, as selects in place of branches."""

    def keep_extremum(best: Any, item: Any) -> Any:
        return select_value(item < best if function is min else item > best, item, best)

    def compute_extremum(*arguments: Any, **options: Any) -> Any:
        items = list(arguments[0]) if len(arguments) == 1 else list(arguments)
        if "key" in options or Symbol not in map(type, items):
            return function(items, **options)
        return functools.reduce(keep_extremum, items)

    return compute_extremum


def _build_scalar_type(original: type, convert_symbol: Callable[[Any], Any]) -> type:
    """A replacement for `float` or `int` that converts symbols, and still serves as a type and a dtype."""

    class ScalarType(type):
        dtype = np.dtype(original)

        def __call__(cls, *arguments: Any) -> Any:
            if has_symbols(arguments):
                return convert_symbol(to_object_array(arguments[0]).item())
            return original(*arguments)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(1.0 if type(value) is Symbol else value, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return ScalarType(original.__name__, (), {})


def _compute_hypot(*sides: Any) -> Any:
    return sum(side * side for side in sides) ** 0.5


_MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name.replace("arc", "a"): function for name, function in ELEMENTWISE.items()},
    "pow": pow,
    "log": lambda x, base=math.e: np.log(x) / np.log(base),
    "hypot": _compute_hypot,
    "dist": lambda p, q: _compute_hypot(*(a - b for a, b in zip(p, q, strict=True))),
    "fsum": sum,
}
del _MATH_FUNCTIONS["remainder"]  # That of `math` is IEEE's, and that of NumPy is Python's.


def _call_math(function: Any, *arguments: Any, **options: Any) -> Any:
    if function is math.fsum:
        arguments = (list(arguments[0]),)
    if has_symbols(arguments):
        function = _MATH_FUNCTIONS.get(function.__name__, function)
    return function(*arguments, **options)


_BY_IDENTITY: dict[int, Any] = {
    id(builtins.min): _build_extremum(min),
    id(builtins.max): _build_extremum(max),
    id(builtins.float): _build_scalar_type(float, lambda symbol: symbol),
    id(builtins.int): _build_scalar_type(int, math.trunc),
    id(np.float64): _build_scalar_type(np.float64, lambda symbol: symbol),
}


def find_symbolic_version(value: Any) -> Any:
    """The replacement for a function of `math`, NumPy or the builtins; None for any other value."""
    if id(value) in _BY_IDENTITY:
        return _BY_IDENTITY[id(value)]
    if isinstance(value, np.ufunc):
        return _Ufunc(value)
    if not callable(value) or isinstance(value, type):
        return None
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    if package == "math":
        return functools.partial(_call_math, value)
    if package == "numpy" and hasattr(value, "__name__"):
        return functools.partial(_call_numpy, value)
    return None
