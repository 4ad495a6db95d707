"""What the tracer needs to know of a user's `@njit` and `@vectorize` functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.np.ufunc.dufunc import DUFunc


def get_python_source(value: Any) -> Callable[..., Any] | None:
    """The Python function of a jitted one; None for any other value."""
    if isinstance(value, DUFunc):
        return value._dispatcher.py_func
    return value.py_func if isinstance(value, Dispatcher) else None


def _get_cast(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, types.Integer):
        return int
    return np.float32 if kind == types.float32 else lambda value: value


def get_signature_casts(jitted: Any) -> list[Callable[[Any], Any]] | None:
    """The conversion of each argument and then of the result, if the user gave one explicit signature."""
    if getattr(jitted, "_can_compile", True) or len(jitted.nopython_signatures) != 1:
        return None
    signature = jitted.nopython_signatures[0]
    return [_get_cast(kind) for kind in (*signature.args, signature.return_type)]
