"""Copies of a user's function and of all that it reaches, which run without touching the originals.

A copy looks its globals up lazily, and gets a copy of each. For tracing, `math`, NumPy and some builtins
are replaced by versions that accept symbols. No module is patched, so other threads see no change.
"""

from __future__ import annotations

import builtins
import enum
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend.jitted_functions import get_python_source, get_signature_casts
from .arrays import to_symbol_arrays
from .library import find_symbolic_version

# The functions and objects of these packages, and of the standard library, are used as they are.
SHARED_PACKAGES = frozenset(
    ("fastpirl", "numpy", "scipy", "numba", "pandas", "casadi", "jax", "torch", "sympy")
)
ATOMIC_TYPES = (float, int, bool, str, bytes, complex, range, type(None))


def _is_shared(value: Any) -> bool:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return package in SHARED_PACKAGES or package in sys.stdlib_module_names


def _is_plain_class(cls: type) -> bool:
    """Whether a class is the user's, and its instances hold only attributes or a tuple's items."""
    is_native = any(
        base.__module__ == "builtins" for base in cls.__mro__ if base not in (object, tuple)
    )
    return not (_is_shared(cls) or is_native or issubclass(cls, enum.Enum | np.ndarray))


class _Globals(dict[str, Any]):
    def __init__(self, source: dict[str, Any], copy_value: Callable[[Any], Any]) -> None:
        super().__init__(__name__=source.get("__name__"), __package__=source.get("__package__"))
        self._source = source
        self._copy_value = copy_value

    def __missing__(self, name: str) -> Any:
        self[name] = self._copy_value(
            self._source[name] if name in self._source else vars(builtins)[name]
        )
        return self[name]


class _Module:
    def __init__(self, module: types.ModuleType, copy_value: Callable[[Any], Any]) -> None:
        self.__module = module
        self.__copy_value = copy_value

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, self.__copy_value(getattr(self.__module, name)))
        return vars(self)[name]


class Isolation:
    """Makes the copies. Each value is copied once, so shared and cyclic references stay so.

    A jitted function becomes its Python source, which reads today's globals and not the frozen ones.
    """

    def __init__(self, is_symbolic: bool) -> None:
        self._is_symbolic = is_symbolic
        # By identity. An entry holds its original, so that no other object takes its id.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._globals: dict[int, _Globals] = {}
        self._builtins = vars(builtins) | {
            "__import__": lambda *arguments: self.copy_value(__import__(*arguments))
        }

    def copy_value(self, value: Any) -> Any:
        if type(value) in ATOMIC_TYPES:
            return value
        if id(value) not in self._copies:
            self._register_copy(value, self._build_copy(value))
        return self._copies[id(value)][1]

    def _register_copy(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = original, copy
        return copy

    def _build_copy(self, value: Any) -> Any:
        if self._is_symbolic and (replacement := find_symbolic_version(value)) is not None:
            return replacement
        if (source := get_python_source(value)) is not None:
            return self._copy_jitted(value, source)
        if isinstance(value, types.ModuleType):
            return _Module(value, self.copy_value)
        if isinstance(value, types.FunctionType):
            return value if _is_shared(value) else self._copy_function(value)
        if isinstance(value, functools.partial):
            parts = self.copy_value((value.func, *value.args))
            return functools.partial(*parts, **self.copy_value(value.keywords))
        if isinstance(value, types.MethodType):
            return types.MethodType(*self.copy_value((value.__func__, value.__self__)))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self.copy_value(value.__func__))
        if isinstance(value, property):
            return property(*self.copy_value((value.fget, value.fset)))
        if isinstance(value, type):
            return self._copy_class(value) if _is_plain_class(value) else value
        return self._copy_data(value)

    def _copy_data(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return to_symbol_arrays(value.copy()) if self._is_symbolic else value.copy()
        if type(value) is tuple:
            return tuple(map(self.copy_value, value))
        if type(value) is list:
            items = self._register_copy(value, [])
            items.extend(map(self.copy_value, value))
            return items
        if type(value) is dict:
            mapping = self._register_copy(value, {})
            mapping.update((key, self.copy_value(item)) for key, item in value.items())
            return mapping
        if type(value) is types.SimpleNamespace or _is_plain_class(type(value)):
            return self._copy_instance(value)
        return value

    def _copy_function(self, function: Any) -> Any:
        source = function.__globals__
        if id(source) not in self._globals:
            self._globals[id(source)] = _Globals(source, self.copy_value)
            self._globals[id(source)]["__builtins__"] = self._builtins
        cells = tuple(map(self._get_cell_copy, function.__closure__ or ()))
        copy = types.FunctionType(function.__code__, self._globals[id(source)], closure=cells)
        self._register_copy(function, copy)
        copy.__defaults__ = self.copy_value(function.__defaults__)
        copy.__kwdefaults__ = self.copy_value(function.__kwdefaults__)
        vars(copy).update(self.copy_value(vars(function)))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != types.CellType():  # An unassigned variable has an empty cell.
                cell.cell_contents = self.copy_value(original.cell_contents)
        return copy

    def _get_cell_copy(self, cell: types.CellType) -> Any:
        if id(cell) not in self._copies:
            self._register_copy(cell, types.CellType())
        return self._copies[id(cell)][1]

    def _copy_jitted(self, jitted: Any, source: Any) -> Any:
        """Its Python source, with the conversions of any explicit signature."""
        copy = self.copy_value(source)
        if (casts := get_signature_casts(jitted)) is not None:
            *argument_casts, result_cast = self.copy_value(casts)
            untyped = copy

            def copy(*arguments: Any) -> Any:
                pairs = zip(argument_casts, arguments, strict=True)
                return result_cast(untyped(*(cast(value) for cast, value in pairs)))

        if not hasattr(jitted, "nin"):
            return copy
        elementwise = np.frompyfunc(copy, jitted.nin, 1)
        return lambda *inputs: elementwise(*(np.asarray(x, dtype=object) for x in inputs))

    def _copy_class(self, cls: type) -> type:
        """A subclass whose methods are copies. It also derives from the copies of the bases, for `super`."""
        bases = tuple(self.copy_value(base) for base in cls.__bases__ if _is_plain_class(base))
        if id(cls) in self._copies:  # A base refers to this class.
            return self._copies[id(cls)][1]
        copy = type.__new__(type(cls), cls.__name__, (*bases, cls), {"__module__": cls.__module__})
        self._register_copy(cls, copy)
        for name, member in vars(cls).items():
            if not name.startswith(("__", "_abc")) or isinstance(member, types.FunctionType):
                type.__setattr__(copy, name, self.copy_value(member))
        return copy

    def _copy_instance(self, value: Any) -> Any:
        cls = self.copy_value(type(value))
        if id(value) in self._copies:  # The class refers to this instance.
            return self._copies[id(value)][1]
        if isinstance(value, tuple):
            return tuple.__new__(cls, map(self.copy_value, value))
        copy = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        self._register_copy(value, copy)
        attributes, slots = object.__getstate__(value), None
        if isinstance(attributes, tuple):
            attributes, slots = attributes
        vars(copy).update(self.copy_value(attributes or {}))
        for name, item in (slots or {}).items():
            object.__setattr__(copy, name, self.copy_value(item))
        return copy
