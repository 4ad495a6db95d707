"""Users' functions: checked, compiled once for each version of their code, and named in errors."""

import inspect
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..backend.callbacks import CallbackSignature
from ..backend.records import is_field_name
from ..core import validation
from ..core.arrays import Array
from ..core.fingerprints import FunctionDependencies, is_casadi_function
from ..core.parameter import Parameter
from .front_ends import Callback, compile_function

UserFunction = Callable[..., Any]


# The most compiled functions that stay cached after the last problem that uses them is gone.
MAX_CACHED_CALLBACKS = 16


def get_function_name(function: Any) -> str:
    if is_casadi_function(function):
        return str(function.name())
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return type(function.__self__).__name__ if name == "__call__" else name


def to_bound_method(function: Any) -> Any:
    """A callable object as its bound `__call__`; any other value as it is."""
    if is_casadi_function(function):
        return function
    is_object = callable(function) and isinstance(function.__call__, types.MethodType)
    return function.__call__ if is_object and not hasattr(function, "py_func") else function


def validate_function(role: str, function: Any) -> UserFunction:
    """A `casadi.Function`, or a function, partial or bound method that takes (t, x, u, args)."""
    if is_casadi_function(function):
        return function
    function = to_bound_method(function)
    inner = getattr(function, "func", function)
    if not isinstance(
        getattr(inner, "__func__", getattr(inner, "py_func", inner)), types.FunctionType
    ):
        raise TypeError(f"{role} must be a Python function of (t, x, u, args), not {function!r}")
    signature = inspect.signature(getattr(function, "py_func", function))
    try:
        signature.bind(*range(4))
    except TypeError:
        raise TypeError(
            f"{get_function_name(function)} must take (t, x, u, args), not {signature}"
        ) from None
    return function


def validate_args(args: Any) -> Any:
    """An array, or a dict of arrays and `Parameter` objects from a dict or a named tuple."""
    args = args._asdict() if hasattr(args, "_asdict") else () if args is None else args
    if not isinstance(args, Mapping) or not args:
        if any(
            isinstance(a, Parameter) for a in (args if isinstance(args, list | tuple) else [args])
        ):
            raise TypeError(
                'a Parameter needs a name; pass args as a dict, as in {"mass": Parameter(1)}'
            )
        return np.atleast_1d(
            validation.validate_array(
                "args", () if isinstance(args, Mapping) else args, finite=False
            )
        )
    if bad := [name for name in args if not is_field_name(name)]:
        raise ValueError(
            f"the names of args must be Python identifiers with no leading _, not {bad[0]!r}"
        )
    return {
        name: value
        if isinstance(value, Parameter)
        else validation.validate_array(f"args[{name!r}]", value, finite=False)
        for name, value in args.items()
    }


def get_args_shape(args: Any) -> tuple[Any, ...]:
    return (
        tuple((name, value.shape) for name, value in args.items())
        if isinstance(args, dict)
        else args.shape
    )


def flatten_args(args: Any) -> Array:
    return np.concatenate(
        [value.ravel() for value in (args.values() if isinstance(args, dict) else [args])]
    )


# By the dependencies' cache key, the name and the signature.
_callbacks: WeakValueDictionary[tuple[object, str, CallbackSignature], Callback] = (
    WeakValueDictionary()
)
_recent_callbacks: deque[Callback] = deque(maxlen=MAX_CACHED_CALLBACKS)


class FunctionSnapshot:
    """A user's function as it was when a problem was built, which compiles it for each signature it needs."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self.dependencies = FunctionDependencies(function)
        self.name = get_function_name(function)
        self.fingerprint = self.dependencies.fingerprint
        self.callbacks: dict[CallbackSignature, Callback] = {}

    def get_callback(self, n_states: int, n_inputs: int, args: Any) -> Callback:
        signature = CallbackSignature(n_states, n_inputs, get_args_shape(args))
        if signature not in self.callbacks:
            key = self.dependencies.cache_key, self.name, signature
            if (callback := _callbacks.get(key)) is None:
                callback = compile_function(
                    self._function, self.name, signature, flatten_args(args), self.dependencies
                )
                _callbacks[key] = callback
                _recent_callbacks.append(callback)
            self.callbacks[signature] = callback
        return self.callbacks[signature]

    def is_current(self) -> bool:
        """Whether the values that the function reads are unchanged."""
        if not self.dependencies.is_unchanged():
            dependencies = FunctionDependencies(self._function)
            if dependencies.cache_key != self.dependencies.cache_key:
                return False
            self.dependencies = dependencies
        return True


class UserCode(dict[UserFunction, FunctionSnapshot]):
    """The snapshots of a problem's functions."""

    def __init__(self, functions: Iterable[UserFunction]) -> None:
        super().__init__({f: FunctionSnapshot(f) for f in dict.fromkeys(functions)})

    @property
    def cache_keys(self) -> tuple[object, ...]:
        """Equal for two problems whose functions compute the same."""
        return tuple(snapshot.dependencies.cache_key for snapshot in self.values())

    def is_current(self) -> bool:
        return all(map(FunctionSnapshot.is_current, self.values()))


class UserErrorContext:
    """Within `with`, an exception from a kernel becomes one that names the user's function."""

    def __init__(self, functions: Iterable[UserFunction]) -> None:
        self.functions = functions

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if self.functions and isinstance(error, Exception) and not isinstance(error, MemoryError):
            frame_names = {frame.name.rsplit(".", 1)[-1] for frame in traceback.extract_tb(trace)}
            names = list(dict.fromkeys(map(get_function_name, self.functions)))
            suspects = [name for name in names if name in frame_names] or names
            raise RuntimeError(
                f"{' or '.join(suspects)} raised {kind.__name__}: {error}"
            ) from error
