"""Models and results as a JSON description plus named arrays.

Only the classes of the schema are ever rebuilt, so reading a file runs no code from it.
"""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...compiler.user_functions import get_function_name, to_bound_method
from ...core.arrays import Array
from ...core.fingerprints import compute_fingerprint, matches_fingerprint
from .schema import FORMAT_VERSION, MIGRATIONS, get_class_schema, get_class_tag


class MissingFunctionError(ValueError):
    """A file refers to a user function that was not passed to `load`."""


def get_stored_fields(value: Any) -> dict[str, Any]:
    """Return the fields of `value` by their schema keys."""
    schema = get_class_schema(str(get_class_tag(type(value))))
    schema.validate_field_coverage()
    return {key: getattr(value, name) for key, name in schema.fields_by_key.items()}


def encode_value(value: Any, arrays: dict[str, Array]) -> Any:
    """Return the JSON description of `value`, and add its arrays to `arrays` under their paths.

    An array equal to one in an earlier problem is stored once, since scenes share most arrays.
    """
    first_occurrences: dict[Any, tuple[str, Any]] = {}
    # Keyed by id(), to hash each array once. Each entry references its array, so no id is reused.
    digests_by_id: dict[int, tuple[Any, ...]] = {}

    problem_descriptions: dict[Any, Any] = {}

    def get_shared_path(array: Array, path: str, owner: Any) -> str:
        if id(array) not in digests_by_id:
            digest = hashlib.sha256(array.tobytes()).digest()
            digests_by_id[id(array)] = (array.dtype.str, array.shape, digest), array
        first_path, first_owner = first_occurrences.setdefault(
            digests_by_id[id(array)][0], (path, owner)
        )
        return path if first_owner is owner else first_path

    def encode_node(value: Any, path: str, code: Mapping[Any, Any] | None) -> Any:
        """`code` maps user functions to their snapshots in the enclosing problem."""

        def encode_children(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
            child_code = getattr(value, "code", code)
            return {
                str(k): encode_node(item, f"{path}/{k}".lstrip("/"), child_code)
                for k, item in items
            }

        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray):
            path = path if code is None else get_shared_path(value, path, code)
            arrays[path] = value
            return {"array": path}
        if hasattr(value, "indptr"):
            parts = {name: getattr(value, name) for name in ("data", "indices", "indptr", "shape")}
            return {"class": "csr", "fields": encode_children(parts.items())}
        if isinstance(value, list | tuple):
            if all(type(item) is str for item in value):
                return list(value)
            return list(encode_children(enumerate(value)).values())
        if isinstance(value, Mapping):
            return {"fields": encode_children(value.items())}
        if (tag := get_class_tag(type(value))) == "Problem":
            if value not in problem_descriptions:
                problem_descriptions[value] = {
                    "class": tag,
                    "fields": encode_children(get_stored_fields(value).items()),
                }
            return problem_descriptions[value]
        if tag:
            return {"class": tag, "fields": encode_children(get_stored_fields(value).items())}
        if code and callable(value):
            return {"function": code[value].name, "fingerprint": code[value].fingerprint}
        raise TypeError(f"{path} is a {type(value).__name__}, which cannot be stored")

    return encode_node(value, "", None)


def migrate_description(description: Any, version: int) -> Any:
    """Convert a description from format `version` to the current one, filling in default values."""
    if isinstance(description, list) and not all(type(item) is str for item in description):
        return [migrate_description(item, version) for item in description]
    if not (isinstance(description, dict) and "fields" in description):
        return description
    values = {
        key: migrate_description(item, version) for key, item in description["fields"].items()
    }
    if (tag := description.get("class", "csr")) != "csr":
        for step in range(version, FORMAT_VERSION):
            values = MIGRATIONS[step](tag, values) if step in MIGRATIONS else values
        schema = get_class_schema(tag)
        if unknown := values.keys() - schema.fields_by_key.keys():
            raise ValueError(
                f"the file's {tag} has the unknown key {unknown.pop()!r}; upgrade fastpirl"
            )
        values = {
            k: encode_value(v, {}) for k, v in schema.defaults.items() if k not in values
        } | values
    return description | {"fields": values}


def decode_value(
    description: Any,
    arrays: Mapping[str, Array],
    functions: Sequence[Callable[..., Any]] = (),
    **extra_fields: Any,
) -> Any:
    """Rebuild the value of a migrated description. `extra_fields` are stored outside of it.

    Objects with equal descriptions are built once, which preserves sharing between scenes.
    """
    object_cache: dict[str, Any] = {}

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(decode_node, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return arrays[node["array"]]
        if "class" not in node and "function" not in node:
            return {key: decode_node(item) for key, item in node["fields"].items()}
        if (text := json.dumps(node)) not in object_cache:
            object_cache[text] = build_object(node)
        return object_cache[text]

    def build_object(node: dict[str, Any]) -> Any:
        if "function" in node:
            return _resolve_user_function(node, functions)
        values = {key: decode_node(item) for key, item in node["fields"].items()}
        if node["class"] == "csr":
            from scipy.sparse import csr_array

            return csr_array((values["data"], values["indices"], values["indptr"]), values["shape"])
        schema = get_class_schema(node["class"])
        values = {schema.fields_by_key[key]: value for key, value in values.items()}
        return schema.cls(**values | (extra_fields if node is description else {}))

    return decode_node(description)


def _resolve_user_function(
    description: dict[str, str], functions: Sequence[Callable[..., Any]]
) -> Callable[..., Any]:
    name = description["function"]
    for function in functions:
        if matches_fingerprint(
            description["fingerprint"], compute_fingerprint(to_bound_method(function))
        ):
            return function
    name_matches = [function for function in functions if get_function_name(function) == name]
    if len(name_matches) != 1:
        raise MissingFunctionError(
            f"a file holds no code: pass the function {name} in load(..., functions=[...])"
        )
    warnings.warn(
        f"{name} is not the code that made this file, or Python's version differs", stacklevel=2
    )
    return name_matches[0]


def find_differences(
    old: Any,
    old_arrays: Mapping[str, Array],
    new: Any,
    new_arrays: Mapping[str, Array],
    path: str = "",
) -> Iterator[str]:
    """Yield a message for each difference between two descriptions."""
    children: list[tuple[str, Any, Any]] | None = None
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        children = [(f"{path}[{i}]", *pair) for i, pair in enumerate(zip(old, new, strict=True))]
    elif isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        if "array" in old:
            if not np.array_equal(
                old_arrays[old["array"]], new_arrays[new["array"]], equal_nan=True
            ):
                yield f"{path} has other values"
            return
        if "function" in old:
            if old["function"] != new["function"] or not matches_fingerprint(
                old["fingerprint"], new["fingerprint"]
            ):
                yield f"{path} is another function, or {old['function']} has changed"
            return
        if "fields" in old and old.get("class") == new.get("class"):
            old_fields = old["fields"]
            new_fields = new["fields"]
            children = [
                (f"{path}.{k}".lstrip("."), old_fields.get(k), new_fields.get(k))
                for k in old_fields | new_fields
            ]
    if children is not None:
        for name, old_child, new_child in children:
            yield from find_differences(old_child, old_arrays, new_child, new_arrays, name)
    elif old != new:
        yield f"{path} was {_summarize_description(old)} and is now {_summarize_description(new)}"


def _summarize_description(description: Any) -> str:
    if isinstance(description, dict):
        return str(description.get("class") or description.get("function") or "an array")
    return f"a list of {len(description)}" if isinstance(description, list) else repr(description)
