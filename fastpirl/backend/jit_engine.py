"""The Numba front end: compiles a function that cannot be traced, with the current values of its globals.

Numba freezes a function's globals at its first call, and never frees machine code. So each function
is copied with its helpers and values, and compiled by a private JIT engine, which is freed with it.
"""

import argparse
import functools
import inspect
import math
import types
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.core.codegen import JITCPUCodegen
from numba.core.registry import cpu_target
from numba.np.ufunc.dufunc import DUFunc

from ..core.fingerprints import FunctionDependencies, get_referenced_names
from .jit import build_dispatcher, build_target
from .records import get_record_class, is_field_name
from .scalar_functions import to_vectorized


def _is_registered(function: Any) -> bool:
    """Whether Numba has an implementation of a function that is not the function's own body."""
    try:
        templates = cpu_target.typing_context.resolve_value_type(function).templates
    except (ValueError, numba.TypingError):
        return False
    bodies = (getattr(template, "_overload_func", template) for template in templates)
    return not all("register_jitable" in body.__qualname__ for body in bodies)


def _has_numba_type(value: Any) -> bool:
    try:
        numba.typeof(value)
    except (ValueError, numba.TypingError):
        return False
    return True


def _restore_destructor(result: Any) -> Any:
    """Fix a leak: llvmlite's new pass managers inherit an empty destructor that shadows their own."""
    manager: Any = result[0] if isinstance(result, tuple) else None
    for base in type(manager).__mro__:
        if base.__name__ == "NewPassManager":
            manager._dispose = types.MethodType(vars(base)["_dispose"], manager)
    return result


class _Codegen(JITCPUCodegen):
    def _module_pass_manager(self, *arguments: Any, **options: Any) -> Any:
        return _restore_destructor(super()._module_pass_manager(*arguments, **options))

    def _function_pass_manager(self, *arguments: Any, **options: Any) -> Any:
        return _restore_destructor(super()._function_pass_manager(*arguments, **options))


class JitEngine:
    """A private JIT engine. It copies the user's own functions, modules and objects."""

    def __init__(self, dependencies: FunctionDependencies) -> None:
        # An object may be passed on to a helper, so the names are those of all the code together.
        self.is_user_defined = dependencies.is_user_defined
        self.referenced_names = dependencies.referenced_names
        codegen = _Codegen("user")
        self._targets = {link_only: build_target(codegen, link_only) for link_only in (False, True)}
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept, so that no other value takes their ids

    def build_dispatcher(self, function: Any, link_only: bool = True, **options: Any) -> Any:
        target = self._targets[link_only]
        return build_dispatcher(
            function, target, forceinline=link_only, no_cpython_wrapper=True, **options
        )

    def copy_function(self, function: Any) -> Any:
        """A jitted copy of a function, which later changes to its globals and closure do not reach."""
        if id(function) in self._copies:
            return self._copies[id(function)]
        source = getattr(function, "py_func", function)
        cells = tuple(types.CellType() for _ in source.__closure__ or ())
        namespace = {"__name__": source.__module__, "__builtins__": source.__builtins__}
        copy = types.FunctionType(
            source.__code__, namespace, source.__name__, source.__defaults__, cells
        )
        copy.__kwdefaults__ = source.__kwdefaults__
        fastmath = getattr(function, "targetoptions", {}).get("fastmath", False)
        jitted = self.build_dispatcher(
            copy, boundscheck=True, locals=getattr(function, "locals", {}), fastmath=fastmath
        )
        self._copies[id(function)] = jitted
        self._originals.append(function)
        names = get_referenced_names(source.__code__)
        namespace |= {
            n: self._freeze_value(source.__globals__[n]) for n in names if n in source.__globals__
        }
        for cell, original in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = self._freeze_value(original.cell_contents)
        if not getattr(function, "_can_compile", True):
            # The user's own signatures may cast the arguments or the result.
            for signature in function.nopython_signatures:
                jitted.compile(signature)
            jitted.disable_compile()
        return jitted

    def _bind_arguments(
        self,
        function: Any,
        leading_arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        n_free: int | None,
    ) -> Any:
        """`function` with its first arguments fixed and, if `n_free` is given, those after the free ones."""
        parameters = inspect.signature(getattr(function, "py_func", function)).parameters
        unbound = list(parameters.values())[len(leading_arguments) :]
        if n_free is None and keywords:
            # The caller passes the parameters that have neither a default nor a keyword.
            n_free = sum(p.default is p.empty and p.name not in keywords for p in unbound)
        trailing_parameters = [] if n_free is None else unbound[n_free:]
        inner = self.copy_function(function)
        # One wrapper for each value, since a constant tuple cannot hold an object or a function.
        for value in leading_arguments:
            inner = self._bind_first_argument(inner, self._freeze_value(value))
        for value in reversed([keywords.get(p.name, p.default) for p in trailing_parameters]):
            inner = self._bind_last_argument(inner, self._freeze_value(value))
        return (
            self.build_dispatcher(lambda t, x, u, args: inner(t, x, u, args))
            if n_free == 4
            else inner
        )

    def _bind_first_argument(self, inner: Any, value: Any) -> Any:
        return self.build_dispatcher(lambda *free: inner(*((value,) + free)))  # noqa: RUF005

    def _bind_last_argument(self, inner: Any, value: Any) -> Any:
        return self.build_dispatcher(lambda *free: inner(*(free + (value,))))  # noqa: RUF005

    def jit_callable(self, function: Any, n_free: int | None = None) -> Any:
        """A jitted function, partial or bound method, to be called with `n_free` arguments."""
        leading_arguments: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        if isinstance(function, functools.partial):
            function, leading_arguments, keywords = function.func, function.args, function.keywords
        if isinstance(function, types.MethodType):
            function, leading_arguments = function.__func__, (function.__self__, *leading_arguments)
        has_only_free_parameters = (
            len(inspect.signature(getattr(function, "py_func", function)).parameters) == n_free
        )
        if not (leading_arguments or keywords) and (has_only_free_parameters or n_free is None):
            return self.copy_function(function)
        return self._bind_arguments(function, leading_arguments, keywords, n_free)

    def _freeze_attributes(self, value: Any) -> Any:
        """A module or an object, as a module of constants: those attributes that the code may read."""
        if (copy := self._copies.get(id(value))) is None:
            copy = self._copies[id(value)] = types.ModuleType(
                getattr(value, "__name__", type(value).__name__)
            )
            self._originals.append(value)
        for name in self.referenced_names:
            has_attribute = (
                name in vars(value)
                if isinstance(value, types.ModuleType)
                else hasattr(type(value), name) or hasattr(value, name)
            )
            if has_attribute and name not in vars(copy) and name[:2] != "__":
                setattr(copy, name, None)  # The attribute may lead back here.
                setattr(copy, name, self._freeze_value(getattr(value, name)))
        return copy

    def _freeze_value(self, value: Any) -> Any:
        """A value in a form that Numba takes as a constant, and that later changes do not reach."""
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, tuple | list):
            items = [self._freeze_value(item) for item in value]
            return getattr(type(value), "_make", tuple)(items)
        if isinstance(value, Mapping) and value and all(map(is_field_name, value)):
            return get_record_class(tuple(value))._make(
                self._freeze_value(item) for item in value.values()
            )
        if isinstance(value, DUFunc):
            signatures = value._dispatcher.nopython_signatures if value._frozen else []
            return numba.vectorize(signatures)(
                self.copy_function(value._dispatcher.py_func).py_func
            )
        if value is math or value is np:
            copy = types.ModuleType(value.__name__)
            vars(copy).update(
                {
                    name: to_vectorized(getattr(value, name))
                    for name in vars(value).keys() & self.referenced_names
                }
            )
            vars(copy)["__getattr__"] = functools.partial(getattr, value)
            return copy
        if isinstance(value, functools.partial | types.MethodType):
            return self.jit_callable(value)
        if not (
            self.is_user_defined(value) or isinstance(value, SimpleNamespace | argparse.Namespace)
        ):
            return to_vectorized(value)
        if isinstance(value, types.FunctionType) or hasattr(value, "py_func"):
            return (
                self.copy_function(value)
                if hasattr(value, "py_func") or not _is_registered(value)
                else value
            )
        if isinstance(value, types.ModuleType) or not _has_numba_type(value):
            is_function = (
                callable(value)
                and not isinstance(value, type)
                and not self.referenced_names & set(dir(value))
            )
            return (
                self.jit_callable(value.__call__) if is_function else self._freeze_attributes(value)
            )
        return value
