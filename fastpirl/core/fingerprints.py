"""A hash of what a user's function computes: its code, and all that it and its helpers read."""

import argparse
import dataclasses
import dis
import functools
import hashlib
import operator
import os
import pickle
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

LIBRARY_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
MISSING = object()


def _iterate_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_code_objects(constant)


def get_referenced_names(code: types.CodeType) -> list[str]:
    """The globals and attributes that a code object names."""
    return [name for inner in _iterate_code_objects(code) for name in inner.co_names]


def _get_cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _get_package_name(value: Any) -> str:
    name = (
        value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "")
    )
    return str(name).partition(".")[0]


def _compute_array_digest(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return array.shape, array.dtype.str, hashlib.sha256(content).hexdigest()


def _has_identical_items(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))


def _compute_digest(contents: Any) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def _serialize_library_object(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def is_casadi_function(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("casadi"), "Function", ()))


def matches_fingerprint(stored: str, current: str) -> bool:
    """A file of version 0.2 or earlier holds only the first of a fingerprint's two parts."""
    return stored in (current, current.partition("-")[0])


class FunctionDependencies:
    """The current values that a function reads.

    Attributes
    ----------
    fingerprint
        Their hash, which files store. It has a second part if the function reads a named tuple, a
        function's attribute, a module that it imports itself, or a dataclass's attribute that is no field.
    cache_key
        With `watches_libraries`, it also covers the state of library objects, such as a spline. That
        state differs between processes, so files do not store it.
    referenced_names
        All the globals and attributes that the function and its helpers name.
    """

    def __init__(self, function: Any, watches_libraries: bool = True) -> None:
        self._packages = {_get_package_name(getattr(function, "func", function))} - {"fastpirl"}
        self.referenced_names: set[str] = set()
        self._watched: list[tuple[Callable[[], Any], Any, Callable[[Any, Any], bool]]] = []
        self._watches_libraries = watches_libraries
        self._extra_contents: list[Any] = []
        self._library_states: list[bytes | None] = []
        self.fingerprint = _compute_digest(self._serialize_value(function, (), frozenset()))
        if self._extra_contents:
            self.fingerprint += f"-{_compute_digest(self._extra_contents)}"
        self.cache_key = self.fingerprint, _compute_digest(self._library_states)

    def _add_extra_contents(
        self, members: Mapping[str, Any], names: Sequence[str], ancestors: frozenset[int]
    ) -> None:
        if members:
            self._extra_contents.append(self._hash_items(members, names, ancestors))

    def is_unchanged(self) -> bool:
        """Whether nothing has been rebound or edited since; far quicker than hashing again."""
        for read, old, same in self._watched:  # noqa: SIM110  (a generator is slower)
            if not same(read(), old):
                return False
        return True

    def is_user_defined(self, value: Any) -> bool:
        """Whether a function, class or module is the user's, and not a library's that never changes."""
        package = _get_package_name(value)
        if package == "fastpirl" or package in sys.stdlib_module_names:
            return False
        if package in self._packages or hasattr(value, "py_func") or package == "__main__":
            return True
        module = sys.modules.get(package)
        location = getattr(module, "__file__", None) or next(
            iter(getattr(module, "__path__", ())), ""
        )
        return not location.startswith(LIBRARY_DIRECTORIES)

    def _watch_value(
        self, read: Callable[[], Any], same: Callable[[Any, Any], bool] = operator.is_
    ) -> Any:
        self._watched.append((read, value := read(), same))
        return value

    def _watch_members(self, space: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        present = (name for name in dict.fromkeys(names) if name in space)
        return {
            name: self._watch_value(functools.partial(space.get, name, MISSING)) for name in present
        }

    def _select_globals(self, code: types.CodeType) -> list[str]:
        return get_referenced_names(code)

    def _select_attributes(self, names: list[str]) -> list[str]:
        return names

    def _collect_function_parts(self, function: types.FunctionType) -> tuple[Any, ...]:
        code = self._watch_value(lambda: function.__code__)
        self.referenced_names.update(get_referenced_names(code))
        variables = self._watch_members(function.__globals__, self._select_globals(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if (
                value := self._watch_value(functools.partial(_get_cell_value, cell))
            ) is not MISSING:
                variables[name] = value
        return (
            code,
            variables,
            self._watch_value(lambda: function.__defaults__),
            function.__kwdefaults__,
        )

    def _collect_imports(self, code: types.CodeType) -> dict[str, Any]:
        """The user's modules that a function imports in its body."""
        names = [
            instruction.argval
            for inner in _iterate_code_objects(code)
            if dis.opmap["IMPORT_NAME"] in inner.co_code[::2]
            for instruction in dis.get_instructions(inner)
            if instruction.opname == "IMPORT_NAME"
        ]
        modules = {name: sys.modules[name] for name in names if name in sys.modules}
        return {name: module for name, module in modules.items() if self.is_user_defined(module)}

    def _collect_non_fields(self, value: Any) -> dict[str, Any]:
        """The attributes of a user's dataclass that `__post_init__` or a subclass has set."""
        names = [
            name
            for name in getattr(value, "__dict__", ())
            if name not in {field.name for field in dataclasses.fields(value)}
            and not isinstance(getattr(type(value), name, None), functools.cached_property)
        ]
        return self._watch_members(getattr(value, "__dict__", {}), self._select_attributes(names))

    def _collect_attributes(self, value: Any) -> dict[str, Any]:
        """An object's attributes, and those of its classes that the user wrote, methods included."""
        kind = value if isinstance(value, type) else type(value)
        state: dict[str, Any] = {}
        for base in filter(self.is_user_defined, reversed(kind.__mro__)):
            member_names = [n for n, item in vars(base).items() if n[:2] != "__" or callable(item)]
            state |= self._watch_members(vars(base), self._select_attributes(member_names))
        if value is kind:
            return state
        if dataclasses.is_dataclass(value):
            names = self._select_attributes([field.name for field in dataclasses.fields(value)])
        elif self.is_user_defined(kind) or kind.__name__ in ("SimpleNamespace", "Namespace"):
            slots = (n for n, item in state.items() if isinstance(item, types.MemberDescriptorType))
            names = self._select_attributes([*getattr(value, "__dict__", ()), *slots])
        else:
            names = [n for n in ("__wrapped__", "fget", "func") if hasattr(value, n)]
        return state | {
            n: self._watch_value(functools.partial(getattr, value, n, None)) for n in names
        }

    def _hash_items(
        self, mapping: Mapping[Any, Any], names: Sequence[str], ancestors: frozenset[int]
    ) -> list[tuple[str, Any]]:
        return [
            (repr(name), self._serialize_value(item, names, ancestors))
            for name, item in mapping.items()
        ]

    def _serialize_value(self, value: Any, names: Sequence[str], ancestors: frozenset[int]) -> Any:
        if is_jitted := callable(value) and hasattr(value, "py_func"):
            is_jitted = self.is_user_defined(value)
            value = value.py_func
        if value is None or np.isscalar(value) or isinstance(value, range | os.PathLike):
            return repr(value)
        if id(value) in ancestors:
            return "itself"
        ancestors |= {id(value)}
        if isinstance(value, types.CodeType):
            return (
                value.co_code,
                value.co_names,
                self._serialize_value(value.co_consts, (), ancestors),
            )
        if isinstance(value, types.ModuleType):
            members = self._watch_members(vars(value), names) if self.is_user_defined(value) else {}
            return value.__name__, self._hash_items(members, names, ancestors)
        if isinstance(value, types.FunctionType):
            if not (is_jitted or self.is_user_defined(value) or value.__closure__):
                return value.__module__, value.__qualname__
            code, variables, *defaults = self._collect_function_parts(value)
            names = get_referenced_names(code)
            attributes = self._watch_members(vars(value), [n for n in vars(value) if n[:2] != "__"])
            self._add_extra_contents(attributes | self._collect_imports(code), names, ancestors)
            return [
                self._serialize_value(code, names, ancestors),
                self._hash_items(variables, names, ancestors),
                *(self._serialize_value(default, names, ancestors) for default in defaults),
            ]
        if isinstance(value, functools.partial):
            return self._serialize_value((value.func, value.args, value.keywords), names, ancestors)
        if isinstance(value, types.MethodType):
            return self._serialize_value((value.__func__, value.__self__), names, ancestors)
        if isinstance(value, list | dict):
            self._watch_value(
                lambda: [*value, *getattr(value, "values", tuple)()], _has_identical_items
            )
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            self._extra_contents.append(value._fields)
            if self.is_user_defined(type(value)):
                self._add_extra_contents(self._collect_attributes(type(value)), names, ancestors)
        if isinstance(value, list | tuple):
            return [self._serialize_value(item, names, ancestors) for item in value]
        if isinstance(value, set | frozenset):
            self._watch_value(value.copy, operator.eq)
            return sorted(map(repr, value))
        if isinstance(value, Mapping):
            return self._hash_items(value, names, ancestors)
        if hasattr(value, "toarray") and hasattr(value, "tocsr"):
            matrix = value.tocsr()
            return self._serialize_value(
                (matrix.data, matrix.indices, matrix.indptr), (), ancestors
            )
        if hasattr(value, "__array__") and not isinstance(value, type):
            self._watch_value(lambda: np.asarray(value).tobytes(), operator.eq)
            return _compute_array_digest(value)
        if is_casadi_function(value):
            return value.serialize()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            if self.is_user_defined(type(value)):
                self._add_extra_contents(self._collect_non_fields(value), names, ancestors)
        elif self._watches_libraries and not (
            hasattr(value, "__name__")
            or isinstance(value, types.SimpleNamespace | argparse.Namespace | property)
            or self.is_user_defined(type(value))
        ):
            read_state = functools.partial(_serialize_library_object, value)
            if read_state() is not None:
                self._library_states.append(self._watch_value(read_state, operator.eq))
        name = getattr(value, "__name__", type(value).__name__)
        return name, self._hash_items(self._collect_attributes(value), names, ancestors)


class NamedDependencies(FunctionDependencies):
    """Only the globals that a function loads, and the attributes that it or its helpers name.

    `FunctionDependencies` also covers every other attribute of an object, and a global `target` where the
    code has `args.target`. A control loop may change those in each tick, which must not recompile anything.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._attribute_names = {"__call__"}
        super().__init__(self._function)
        while not self.referenced_names <= self._attribute_names:
            self._attribute_names |= self.referenced_names
            super().__init__(self._function)

    def _select_globals(self, code: types.CodeType) -> list[str]:
        return [
            instruction.argval
            for inner in _iterate_code_objects(code)
            for instruction in dis.get_instructions(inner)
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        ]

    def _select_attributes(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self._attribute_names]

    def is_current(self) -> bool:
        """Whether all values equal those at construction."""
        if self.is_unchanged():
            return True
        latest = NamedDependencies(self._function)
        if latest.cache_key != self.cache_key:
            return False
        self._watched = latest._watched
        return True


def compute_fingerprint(function: Any) -> str:
    return FunctionDependencies(function, watches_libraries=False).fingerprint
