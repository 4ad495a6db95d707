"""The elementary functions on single numbers, in a form that a compiler can vectorise."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types
from numba.core.imputils import builtin_registry
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, overload, type_callable

from . import elementary_functions
from .ir_values import Traced

FORMULAS: dict[str, Callable[..., Traced]] = {
    "sin": lambda x: elementary_functions.sin_cos(x)[0],
    "cos": lambda x: elementary_functions.sin_cos(x)[1],
    "tan": elementary_functions.tan,
    "tanh": elementary_functions.tanh,
    "exp": elementary_functions.exp,
    "log": elementary_functions.log,
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "atan2": elementary_functions.atan2,
}


def build_float_intrinsic(formula: Callable[..., Traced]) -> Any:
    """Make a formula of one float callable from compiled code."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return formula(Traced(builder, values[0])).value

    return intrinsic(lambda typing, x: (types.float64(types.float64), emit))


def register_vectorized(function: Any, fallback: Any = None) -> Any:
    """Make compiled calls of `function` use the formula of its name on reals, or else `fallback`."""
    formula = FORMULAS[function.__name__]
    fallback = fallback or getattr(np, function.__name__)
    arity = formula.__code__.co_argcount

    def infer_result_type(*arg_types: Any) -> Any:
        return (
            types.float64
            if all(isinstance(arg_type, types.Float | types.Integer) for arg_type in arg_types)
            else None
        )

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        reals = map(partial(context.cast, builder), values, signature.args, [types.float64] * arity)
        return formula(*(Traced(builder, value) for value in reals)).value

    type_callable(function)(
        lambda _: (
            (lambda x: infer_result_type(x))
            if arity == 1
            else (lambda y, x: infer_result_type(y, x))
        )
    )
    lower_builtin(function, *[types.Number] * arity)(emit)
    overload(function)(
        lambda *arg_types: (
            None if infer_result_type(*arg_types) else lambda *arg_types: fallback(*arg_types)
        )
    )
    # `fp.math` may be imported during a compilation, after Numba last refreshed its registries.
    cpu_target.typing_context.refresh()
    cpu_target.target_context.install_registry(builtin_registry)
    return function


@cache
def _build_vectorized_wrapper(name: str, original: Any) -> Any:
    def function(*arguments: Any) -> Any:
        return original(*arguments)

    function.__name__ = name
    return register_vectorized(function, original)


def to_vectorized(value: Any) -> Any:
    """A vectorisable replacement if `value` is one of `FORMULAS` in `math` or NumPy; else `value`."""
    name = str(getattr(value, "__name__", "")).replace("arctan2", "atan2")
    is_known = name in FORMULAS and (value is getattr(math, name) or value is getattr(np, name))
    return _build_vectorized_wrapper(name, value) if is_known else value
