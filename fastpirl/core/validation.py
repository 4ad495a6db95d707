"""Validation and conversion of users' arguments. Errors name the argument and its invalid value."""

import dataclasses
import math
import numbers
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from .arrays import Array

MAX_ARRAY_BYTES = 8 * 2**30


class Frozen:
    """Base of frozen dataclasses that convert their fields, and pickle without their caches."""

    def _set_fields(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        for value in state.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
        self._set_fields(**state)


def validate_array(name: str, value: Any, *shape: int | str, finite: bool | None = True) -> Array:
    """A read-only float64 copy. A string in `shape` matches any length but zero.

    `finite=False` allows infinities, and None allows NaN as well.
    """
    if isinstance(value, np.ndarray):
        validate_memory_size(name, value.size, "pass it in smaller batches")
    try:
        if np.iscomplexobj(value) or value is None:
            raise TypeError(f"got {type(value).__name__}, not real numbers")
        result = np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if shape and not (
        result.ndim == len(shape)
        and all(
            size > 0 if isinstance(expected, str) else size == expected
            for size, expected in zip(result.shape, shape, strict=True)
        )
    ):
        expected = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
        raise ValueError(f"{name} must have shape ({expected}), not {result.shape}")
    is_invalid = ~np.isfinite(result) if finite else np.isnan(result)
    if finite is not None and is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        description = "NaN" if np.isnan(result[tuple(index)]) else "an infinite value"
        raise ValueError(f"{name} contains {description}" + (f" at index {index}" if index else ""))
    result.flags.writeable = False
    return result


def validate_timestamps(name: str, value: Any, length: int) -> Array:
    times = validate_array(name, value, length)
    if (is_not_increasing := times[1:] <= times[:-1]).any():
        raise ValueError(
            f"{name} must increase, but do not at index {is_not_increasing.argmax() + 1}"
        )
    return times


def format_names(names: Sequence[object]) -> str:
    """The first ten `names`, comma-separated, for a message."""
    labels = (text if text.isprintable() else repr(text) for text in map(str, names[:10]))
    return ", ".join(labels) + ", …" * (len(names) > 10)


def validate_broadcast(name: str, value: Any, size: int, finite: bool = True) -> Array:
    """An array (size,), from such an array or from a broadcast scalar."""
    value = validate_array(name, value, finite=finite)
    return validate_array(
        name, np.full(size, value) if value.ndim == 0 else value, size, finite=finite
    )


def validate_positive(name: str, value: Any, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        expected = "zero or a positive" if or_zero else "a positive"
        raise ValueError(f"{name} must be {expected} finite number, not {value!r}")
    if number and not 1e-100 <= number <= 1e100:
        raise ValueError(f"{name} is {value}, outside the limits of 1e-100 and 1e100")
    return number


def validate_integer(name: str, value: Any, min_value: int = 1, max_value: int = 2**62) -> int:
    """An integer from `min_value` to `max_value`. Integral floats such as 1e6 are accepted."""
    is_integer = isinstance(value, numbers.Integral) or (
        isinstance(value, numbers.Real) and float(value).is_integer()
    )
    if not is_integer or isinstance(value, bool) or value < min_value:
        raise ValueError(f"{name} must be an integer of at least {min_value}, not {value!r}")
    if value > max_value:
        raise ValueError(f"{name} is {value:,}, past the limit of {max_value:,}")
    return int(value)


def validate_choice(name: str, value: Any, options: Collection[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def validate_labels(name: str, value: Any, count: int, prefix: str) -> tuple[str, ...]:
    """`count` distinct names, or `prefix_0`, `prefix_1`, … if `value` is None."""
    if value is None:
        return tuple(f"{prefix}_{i}" for i in range(count))
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence | np.ndarray) or len(names) != count:
        raise ValueError(f"{name} must be a list of {count} names, not {value!r}")
    names = tuple(map(str, names))
    if len(set(names)) < count:
        raise ValueError(
            f"{name} must be distinct, but {Counter(names).most_common(1)[0][0]!r} is repeated"
        )
    return names


def validate_and_factorize_spd(name: str, matrices: Array) -> Array:
    """Lower Cholesky factors of a symmetric positive definite matrix, or of a stack of them."""
    scale = np.abs(matrices).max(axis=(-1, -2))
    is_asymmetric = np.abs(matrices - matrices.swapaxes(-1, -2)).max(axis=(-1, -2)) > 1e-8 * scale
    min_eigenvalue = np.linalg.eigvalsh(matrices)[..., 0]
    for is_invalid, requirement in (
        (is_asymmetric, "symmetric"),
        (min_eigenvalue <= 1e-15 * scale, "positive definite"),
    ):
        if is_invalid.any():
            raise ValueError(
                f"{name}{np.argwhere(is_invalid)[0].tolist() or ''} is not {requirement}"
            )
    return np.linalg.cholesky(matrices)


def validate_memory_size(name: str, n_elements: float, advice: str) -> None:
    if 8 * n_elements > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{name} would take {8 * n_elements / 2**30:,.0f} GiB of memory, past the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB; {advice}"
        )


def validate_seed(value: Any) -> int:
    return validate_integer("seed", value, 0, 2**63 - 1)


def validate_threads(value: Any) -> int | None:
    return None if value is None else validate_integer("threads", value)


def validate_bounds(bounds: Any, size: int, name: str = "bounds") -> Array:
    """(2, size), from None or (lower, upper); each side is None, a number, or an array (size,)."""
    bounds = (None, None) if bounds is None else bounds
    if not isinstance(bounds, list | tuple | np.ndarray) or len(bounds) != 2:
        raise ValueError(f"{name} must be (lower, upper), not {bounds!r}")
    lower, upper = (
        validate_broadcast(f"{label} {name}", default if side is None else side, size, finite=False)
        for label, side, default in zip(("lower", "upper"), bounds, (-np.inf, np.inf), strict=True)
    )
    if ((lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        raise ValueError(f"no finite value lies between the {name} {lower} and {upper}")
    return np.array([lower, upper])


def validate_vector(name: str, value: Any) -> Array:
    """A 1-D array, possibly empty, from None, a number or a list of numbers."""
    values = np.atleast_1d(validate_array(name, () if value is None else value, finite=False))
    if values.ndim != 1:
        raise ValueError(f"{name} must be a flat list of numbers, not of shape {values.shape}")
    return values


def validate_groups(labels: Any, count: int) -> Array:
    """(count,): each demo's group, numbered in the order of first appearance."""
    if isinstance(labels, str | dict) or not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(f"groups must be a list with one label for each of the {count} demos")
    if any(
        label is None or np.ndim(label) > isinstance(label, tuple) or label != label
        for label in labels
    ):
        raise ValueError(
            "each entry of groups must be one label, and none may be missing (None or NaN)"
        )
    group_indices: dict[Any, int] = {}
    return np.array([group_indices.setdefault(label, len(group_indices)) for label in labels])


def validate_indices(name: str, value: Any, count: int) -> Array:
    """A 1-D, read-only array of integers from 0 to count − 1."""
    if isinstance(value, set | frozenset):
        value = sorted(value)
    values = validate_vector(name, value)
    if np.asarray(value).dtype == bool:
        raise ValueError(f"{name} must be indices, not a mask")
    if (is_invalid := (values < 0) | (values >= count) | (values != np.floor(values))).any():
        actual = f"{values[is_invalid.argmax()]:g} at row {is_invalid.argmax()}"
        raise ValueError(f"{name} must be integers from 0 to {count - 1}, not {actual}")
    values = values.astype(np.int64)
    values.flags.writeable = False
    return values


def validate_type(name: str, value: Any, expected_type: Any, description: str = "") -> Any:
    if not isinstance(value, expected_type):
        raise TypeError(
            f"{name} must be {description or f'of type {expected_type.__name__}'}, not {type(value).__name__}"
        )
    return value


class RowError(ValueError):
    """An error in one row of a named table. File readers convert `row` to a line number."""

    def __init__(self, message: str, table: str = "", row: int = 0) -> None:
        super().__init__(message)
        self.table = table
        self.row = row


def validate_rows(table: str, is_invalid: Array, format_message: Callable[[int], str]) -> None:
    if is_invalid.any():
        raise RowError(format_message(row := int(is_invalid.argmax())), table, row)
