"""The `Table` class: column lookup by name or index, and conversion to numbers or text."""

import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from ...core import validation
from ...core.arrays import Array
from ..files import PathLike, validate_input_path
from .csv_writer import unescape_formula
from .file_formats import (
    MAX_COLUMNS,
    MISSING_VALUE_STRINGS,
    ParseOptions,
    detect_decimal_commas,
    from_frame,
    read_table_file,
)
from .header import UNIT_SUFFIX_PATTERN, MissingHeaderError, get_base_name, normalize_name

INTEGRAL_FLOAT_PATTERN = re.compile(r"^(-?\d+)[.,]0+$")
COMPONENT_NAME = re.compile(r"(.+)[\W_](?:[xyz]|\d+)")
Column = str | int
TableSource: TypeAlias = PathLike | pd.DataFrame


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))


def _is_nested(values: pd.Series) -> bool:
    """Whether the first cell that is not null is a list, an array or a dict."""
    return is_list_like(next((cell for cell in values if pd.isna(cell) is not True), None))


class Table:
    """A table from a file or a DataFrame.

    `columns` maps normalised names to series, and `row_numbers` has each row's number for messages.
    Every column of a text file is kept as text, unless `is_text` returns False for it. With
    `is_positional`, the header is optional. With `expand_lists`, a column of lists becomes `name_0`,
    `name_1`, …
    """

    def __init__(
        self, source: TableSource, known_names: Iterable[Column | None],
        header: Sequence[str] | None = None,
        is_text: Callable[[int, str], bool] = lambda *_: True,
        is_positional: bool = False, label: str | None = None, expand_lists: bool = False,
    ) -> None:  # fmt: skip
        is_frame = isinstance(source, pd.DataFrame)
        self.path = label or "the DataFrame" if is_frame else validate_input_path(source)
        options = ParseOptions(
            {get_base_name(name) for name in known_names if isinstance(name, str)}, is_text, header
        )
        self.has_names = True
        try:
            try:
                parsed = (
                    from_frame(source, options)
                    if is_frame
                    else read_table_file(validate_input_path(source), options)
                )
            except MissingHeaderError as error:
                if not is_positional:
                    raise
                names = [f"column {k}" for k in range(error.column_count)]
                self.has_names = False
                parsed = read_table_file(
                    validate_input_path(source), options._replace(header=names)
                )
        except ValueError as error:
            raise ValueError(
                f"{self.path}{',' if str(error).startswith('row') else ':'} {error}"
            ) from None
        self.frame_rate = parsed.header.frame_rate
        self._has_decimal_commas = parsed.has_decimal_commas
        frame = parsed.frame
        is_blank = np.ones(len(frame), bool)
        # Numbers first, since they are much faster to check than text.
        for _, values in sorted(frame.items(), key=lambda item: item[1].dtype == object):
            if is_blank.any():
                is_blank &= values.isna().to_numpy()
        if is_blank.all():
            raise ValueError(f"{self.path} has a header but no rows")
        self.row_numbers = frame.index[~is_blank] if is_blank.any() else frame.index
        self.columns: dict[str, pd.Series] = {}
        self.titles: dict[str, str] = {}
        self.units: dict[str, str] = {}
        self.column_errors: dict[str, str] = {}  # why a column cannot be found by its name
        self._names_by_index: dict[int, str] = {}
        self._header_words: dict[str, set[str]] = {}
        self._aliases = {
            normalize_name(alias): k for k, alias in enumerate(parsed.header.aliases) if alias
        }
        self._components: dict[str, list[str]] = {}  # of each list column
        self.list_errors: dict[str, ValueError] = {}  # raised only if the column is used
        for index, (title, unit, annotation) in enumerate(zip(*parsed.header[1:4], strict=True)):
            values = frame.pop(index)
            values = values[~is_blank] if is_blank.any() else values
            if expand_lists and values.dtype.kind == "O" and _is_nested(values):
                self._add_nested(index, title, values)
            else:
                self._add_column(index, unescape_formula(title), unit, annotation, values)

    def _add_nested(self, index: int, title: str, values: pd.Series) -> None:
        """Add a column for each element of numeric lists. Other nested cells become their type's name."""
        is_present = values.notna().to_numpy()
        cells = values[is_present].tolist()
        lengths = np.array([len(cell) if is_list_like(cell) else 0 for cell in cells])
        width = int(lengths.max())
        is_numeric = all(
            isinstance(element, numbers.Real | None) for element in cells[lengths.argmax()]
        )
        if is_numeric and (lengths == width).all() and 0 < width <= MAX_COLUMNS:
            matrix = np.full((len(values), width), np.nan)
            matrix[is_present] = cells
            components = []
            for k in range(width):
                component = title if width == 1 else f"{title}_{k}"
                self._add_column(index, component, "", "", pd.Series(matrix[:, k], values.index))
                components.append(self._names_by_index[index])
            if width > 1:
                self._names_by_index[index] = normalize_name(title)
                self._components[normalize_name(title)] = components
            return
        self._add_column(
            index, title, "", "", values.map(lambda cell: type(cell).__name__, "ignore")
        )
        if is_numeric and width:
            expected = min(int(np.bincount(lengths).argmax()), MAX_COLUMNS)
            mismatch = int((lengths != expected).argmax())
            self.list_errors[self._names_by_index[index]] = self.build_row_error(
                int(np.flatnonzero(is_present)[mismatch]),
                f"{title!r} has {lengths[mismatch]} elements, but the lists of a column need one "
                f"length, of at most {MAX_COLUMNS:,}; the most frequent is {expected}",
            )

    def _add_column(
        self, index: int, title: str, unit: str, annotation: str, values: pd.Series
    ) -> None:
        name = normalize_name(title)
        error_message = None
        if not name or name.startswith("unnamed:_"):
            # Skip the unnamed row index that pandas and R write.
            if values.isna().all() or (
                index == 0
                and values.is_unique
                and values.astype(str).str.fullmatch(r"\d+(\.0)?").all()
            ):
                return
            title = f"column {index}"
            error_message = f"the column at position {index} has values but no name"
        elif name in self.columns:
            error_message = self.column_errors[name] = f"two columns are named {title!r}"
            title = f"{title} at {index}"
        name = normalize_name(title)
        unit_match = UNIT_SUFFIX_PATTERN.fullmatch(title)
        self.columns[name] = values
        self.titles[name] = title
        self._names_by_index[index] = name
        self.units[name] = unit or (unit_match[2] if unit_match else "")
        self._header_words[name] = _extract_words(f"{annotation} {title}")
        if error_message:
            self.column_errors[name] = error_message

    def build_row_error(self, index: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.row_numbers[index]}: {cause}")

    def format_column_names(self, names: Iterable[str]) -> str:
        return ", ".join(repr(self.titles[name]) for name in names)

    def validate_column(self, name: str) -> str:
        if name in self.column_errors:
            raise ValueError(
                f"{self.path}: {self.column_errors[name]}; name it in the file, "
                "or choose the columns by their positions from 0"
            )
        return name

    def find_column(
        self, selected: Column | None, *default_names: str, option: str = ""
    ) -> str | None:
        """Return the `selected` column if given, otherwise the one with one of `default_names`, or None."""
        if selected is not None:
            return self.require_column(selected)
        matches = [
            name
            for column in default_names
            for name in self.columns
            if get_base_name(name) == column
        ]
        if len(matches) > 1 and (
            get_base_name(matches[0]) != default_names[0]
            or get_base_name(matches[1]) == default_names[0]
        ):
            raise ValueError(
                f"{self.path} has both {self.format_column_names(matches[:2])}; "
                f"choose one{option and ' with '}{option}"
            )
        return self.validate_column(matches[0]) if matches else None

    def resolve_columns(self, selection: Sequence[Column]) -> list[str]:
        """Apply `require_column` to each entry, expanding list columns and markers to their components."""
        names = []
        for column in selection:
            names += self._find_components(column) or [self._resolve_column(column)]
        return [part for name in names for part in self._components.get(name, [name])]

    def _find_components(self, column: Column) -> list[str]:
        """Return `paw x` and `paw y` for "paw", or `x` and `y` if "paw" is in a header row above them."""
        text = normalize_name(str(column))
        if text.lstrip("_").isdecimal() or text in map(get_base_name, self.columns):
            return []
        prefixed = [
            name
            for name in self.columns
            if (match := COMPONENT_NAME.fullmatch(get_base_name(name))) and match[1] == text
        ]
        qualified = [
            name
            for name in self.columns
            if get_base_name(name) in ("x", "y", "z")
            and set() < _extract_words(text) <= self._header_words[name] - {name}
        ]
        return [self.validate_column(name) for name in prefixed or qualified]

    def require_column(self, column: Column) -> str:
        """Find a column by index, by name with or without its unit, or by words from all header rows."""
        if (name := self._resolve_column(column)) in self._components:
            raise ValueError(
                f"{self.path}: the column {column!r} holds lists; choose one element, such as "
                f"{self.format_column_names(self._components[name][:1])}"
            )
        return name

    def _resolve_column(self, column: Column) -> str:
        if isinstance(column, str) and normalize_name(column) in (*self.columns, *self._components):
            return self.validate_column(normalize_name(column))
        column = self._aliases.get(normalize_name(str(column)), column)
        if not isinstance(column, str) or column.isdecimal():
            index = validation.validate_integer(
                "a column's position", int(column) if isinstance(column, str) else column, -(2**31)
            )
            if index < 0:
                index += max(self._names_by_index) + 1
            if index not in self._names_by_index:
                raise ValueError(
                    f"{self.path} has no column {column}; positions run from 0 to {max(self._names_by_index)}"
                )
            return self._names_by_index[index]
        matches = [name for name in self.columns if get_base_name(name) == normalize_name(column)]
        if not matches and len(words := _extract_words(column)) > 1:
            matches = [
                name
                for name, header_words in self._header_words.items()
                if words <= header_words and _extract_words(get_base_name(name)) & words
            ]
        if len(matches) != 1:
            cause = (
                f"several columns like {column!r}:" if matches else f"no column {column!r}, only"
            )
            raise ValueError(
                f"{self.path} has {cause} {self.format_column_names((matches or list(self.columns))[:60])}"
            )
        return self.validate_column(matches[0])

    def is_numeric(self, name: str) -> bool:
        return bool(self.columns[name].dtype.kind in "iuf")

    def read_strings(self, name: str, max_rows: int | None = None) -> Array:
        """Return the first `max_rows` cells as stripped text; "" for an empty cell."""
        codes, uniques = pd.factorize(self.columns[name].iloc[:max_rows])
        return np.array(
            [*(unescape_formula(str(cell).strip()) for cell in uniques.tolist()), ""], dtype=object
        )[codes]

    def is_text_column(self, name: str) -> bool:
        """Whether most of the first 1,000 values are not numbers, so one invalid cell does not count."""
        if self.is_numeric(name):
            return False
        cells = pd.Series(self.read_strings(name, 1000))
        cells = cells[~cells.isin(MISSING_VALUE_STRINGS)]
        return bool(
            len(cells)
            and cells.str.fullmatch(r"[-+−]?[\d.,][\d.,' \xa0\u202f]*([eE][-+]?\d+)?").mean() < 0.5
        )

    def select_coordinate_columns(self, names: list[str]) -> list[str]:
        """Return `names` without text columns, sorted if they are x, y and z."""
        if text_columns := [name for name in names if len(name) > 1 and self.is_text_column(name)]:
            warnings.warn(
                f"{self.path}: left out the text columns {self.format_column_names(text_columns)}",
                stacklevel=4,
            )
        return sort_coordinate_names(
            [self.validate_column(name) for name in names if name not in text_columns]
        )

    def factorize_column(self, name: str, optional: bool = False) -> tuple[Array, Array]:
        """Return each row's code and the distinct strings. "7.0" is read as "7", as spreadsheets write it."""
        codes, uniques = pd.factorize(self.columns[name])
        texts = [
            INTEGRAL_FLOAT_PATTERN.sub(r"\1", unescape_formula(str(cell).strip()))
            for cell in uniques.tolist()
        ]
        if codes.min() < 0:
            codes = np.where(codes < 0, len(texts), codes)
            texts = [*texts, ""]
        merged, uniques = pd.factorize(np.array(texts, dtype=object))
        codes = codes if len(uniques) == len(texts) else merged[codes]
        if not optional and "" in texts:
            raise self.build_row_error(
                int((uniques[codes] == "").argmax()),
                f"{self.format_column_names([name])} is empty",
            )
        return codes, uniques

    def read_identifiers(self, name: str, optional: bool = False) -> Array:
        codes, uniques = self.factorize_column(name, optional)
        return np.asarray(uniques[codes])

    def read_numbers(self, name: str, optional: bool = False) -> Array:
        """Return a column as finite numbers; with `optional`, NaN for missing values."""
        if name in self.list_errors:
            raise self.list_errors[name]
        if self.columns[name].dtype.kind in "iufb":
            values = self.columns[name].to_numpy(float, na_value=np.nan)
            is_invalid = np.isinf(values) if optional else ~np.isfinite(values)
        else:
            values = self._parse_numbers(cells := pd.Series(self.read_strings(name)))
            is_invalid = ~np.isfinite(values) & ~(
                optional & cells.isin(MISSING_VALUE_STRINGS).to_numpy()
            )
        if is_invalid.any():
            cell = self.read_strings(name, (row := int(is_invalid.argmax())) + 1)[-1]
            cause = f"is {cell!r}, not a finite number; correct it" if cell else "is empty"
            raise self.build_row_error(row, f"{self.format_column_names([name])} {cause}")
        return np.asarray(values)

    def _parse_numbers(self, original: pd.Series) -> Array:
        """Parse numbers, allowing decimal commas and Unicode minus signs; NaN for other text."""
        with suppress(ValueError):
            return np.asarray(original.to_numpy(dtype=object).astype(float))
        cells = original.str.replace("−", "-")
        if (commas := cells.str.fullmatch(r"[-+\d.eE]*,[-+\d.,eE]+")).any():
            is_decimal = self._has_decimal_commas or detect_decimal_commas(cells, "")
            if not is_decimal or cells.str.contains(".", regex=False).any():
                cause = "may have a decimal comma or a thousands separator; save it with neither"
                raise self.build_row_error(
                    int(commas.argmax()), f"{original[commas].iloc[0]!r} {cause}"
                )
            cells = cells.str.replace(",", ".")
        is_parsable = pd.to_numeric(cells, errors="coerce").notna()
        return np.asarray(cells.where(is_parsable, "nan").to_numpy(dtype=object).astype(float))


def sort_coordinate_names(names: list[str]) -> list[str]:
    return (
        sorted(names, key=get_base_name)
        if {get_base_name(name) for name in names} <= set("xyz")
        else names
    )


@contextmanager
def annotate_row_errors(order: Array | None = None, **tables: Table) -> Iterator[None]:
    """Add the file and row number to a `RowError`. `order` maps validated rows to table rows."""
    try:
        yield
    except validation.RowError as error:
        raise tables[error.table].build_row_error(
            error.row if order is None else order[error.row], str(error)
        ) from None
