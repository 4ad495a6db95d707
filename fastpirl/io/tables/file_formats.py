"""Parsing of delimited text, spreadsheets, Parquet files and DataFrames to a header and values."""

import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .header import Header, find_header, find_separator, split_lines

MAX_BYTES = 2**30
READ_BLOCK_BYTES = 2**20
MAX_COLUMNS = 2000
MAX_LINE_LENGTH = 1_000_000
HEADER_SCAN_LINES = 200
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
MISSING_VALUE_STRINGS = [
    "",
    "NaN",
    "nan",
    "NAN",
    "-nan",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "NULL",
    "null",
    "None",
    "-",
]
EXTRAS_BY_SUFFIX = {".xlsx": "excel", ".xlsm": "excel", ".parquet": "parquet"}


class ParseOptions(NamedTuple):
    known_names: Collection[str]  # column names that identify the header row
    is_text: Callable[[int, str], bool]  # (index, title) -> whether to keep the column as text
    header: Sequence[str] | None = None


class ParsedTable(NamedTuple):
    header: Header
    frame: pd.DataFrame  # with integer column labels, indexed by the row numbers used in messages
    has_decimal_commas: bool | None = None  # None if the first rows are ambiguous


def validate_file_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(
            f"it is past the limit of {MAX_BYTES // 2**30} GiB for a table, "
            f"with at least {n_bytes:,} bytes"
        )


def _validate_column_count(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"it is past the limit of {MAX_COLUMNS:,} columns, with {n_columns:,}")


def _open_binary_file(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb")


def _detect_encoding(path: Path) -> str:
    from charset_normalizer import from_bytes

    content = bytearray()
    with _open_binary_file(path) as file:
        # `read(n)` allocates n bytes, and a gzip file's decompressed size is not known in advance.
        while block := file.read(READ_BLOCK_BYTES):
            content += block
            validate_file_size(len(content))
    best_match = from_bytes(
        content, cp_isolation=ENCODINGS, threshold=1e9, preemptive_behaviour=False
    ).best()
    if best_match is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV in UTF-8")
    return "utf_8" if best_match.encoding == "ascii" else best_match.encoding


def detect_decimal_commas(cells: pd.Series, separator: str) -> bool | None:
    """Whether the text `cells` use decimal commas; None if each comma could be a thousands separator."""
    commas = cells[cells.str.fullmatch(r"[-+−]?\d*,\d+([eE][-+]?\d+)?")]
    if not commas.str.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}").all():
        return True
    return True if separator == ";" and not cells.str.fullmatch(r"[-+−]?\d*\.\d+").any() else None


def _read_text(path: Path, options: ParseOptions) -> ParsedTable:
    with io.TextIOWrapper(_open_binary_file(path), _detect_encoding(path)) as file:
        lines = list(
            islice(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), HEADER_SCAN_LINES)
        )
        if max(map(len, lines), default=0) > MAX_LINE_LENGTH:
            raise ValueError(f"it has a row past the limit of {MAX_LINE_LENGTH:,} characters")
        if any("\0" in line for line in lines):
            raise ValueError("it is not text; save it as CSV, .xlsx or .parquet")
        lines = [line.removeprefix("\ufeff") for line in lines]
        separator = find_separator(
            lines, options.known_names, (options.header and len(options.header)) or None
        )
        rows, line_counts = split_lines(lines, separator)
        _validate_column_count(max(map(len, rows), default=0))
        header = find_header(rows, options.known_names, options.header, separator == " ")
        n_header_lines = line_counts[header.n_rows - 1] if header.n_rows else 0
        width = len(header.titles)
        cells = pd.Series([cell for row in rows[header.n_rows :] for cell in row], dtype=object)
        has_decimal_commas = detect_decimal_commas(cells, separator)
        text_columns = [k for k, title in enumerate(header.titles) if options.is_text(k, title)]
        # The `skiprows` of pandas miscounts carriage returns and quoted line breaks in a header.
        file.seek(0)
        for _ in range(n_header_lines):
            file.readline()
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                frame = pd.read_csv(
                    file,
                    sep=r"\s+" if separator == " " else separator,
                    decimal=","
                    if has_decimal_commas and separator != "," and cells.str.contains(",").any()
                    else ".",
                    # One extra column, for rows with a trailing separator that the header lacks.
                    names=range(width + 1),
                    dtype=dict.fromkeys(text_columns, object),
                    na_values={
                        k: [""] if k in text_columns else MISSING_VALUE_STRINGS
                        for k in range(width + 1)
                    },
                    keep_default_na=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                )
        except pd.errors.ParserError as error:
            match = re.search(r"in line (\d+), saw (\d+)", str(error))
            raise ValueError(
                _format_extra_values_error(int(match[1]) + n_header_lines, match[2])
                if match
                else str(error)
            ) from None
    if not isinstance(frame.index, pd.RangeIndex):
        raise ValueError(
            _format_extra_values_error(n_header_lines + 1, width + 1 + frame.index.nlevels)
        )
    frame.index += n_header_lines + 1
    if (has_extra_value := frame.pop(width).notna()).any():
        raise ValueError(_format_extra_values_error(has_extra_value.idxmax(), width + 1))
    return ParsedTable(header, frame, has_decimal_commas)


def _format_extra_values_error(row: int, count: int | str) -> str:
    return (
        f"row {row}: {count} values, more than the header has names; "
        "name each column, and quote text that holds the separator"
    )


def _read_sheet(path: Path, options: ParseOptions) -> ParsedTable:
    with zipfile.ZipFile(path) as archive:
        validate_file_size(sum(member.file_size for member in archive.infolist()))
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, keep_default_na=False, na_values=[""]
    )
    if len(nonempty_sheets := {name: sheet for name, sheet in sheets.items() if sheet.size}) != 1:
        raise ValueError(
            f"it has {len(nonempty_sheets)} sheets with values, {list(nonempty_sheets)}; keep one, or pass "
            "pandas.read_excel(path, sheet_name=…) instead of the path"
        )
    (sheet,) = nonempty_sheets.values()
    _validate_column_count(sheet.shape[1])
    rows = [
        [str(cell).strip() for cell in row]
        for row in sheet[:HEADER_SCAN_LINES].fillna("").to_numpy()
    ]
    header = find_header(rows, options.known_names, options.header, False)
    frame = sheet.iloc[header.n_rows :].infer_objects()
    return ParsedTable(header, frame.set_axis(frame.index + 1))


def from_frame(frame: pd.DataFrame, options: ParseOptions) -> ParsedTable:
    """Parse a DataFrame. An index that is named or holds times is treated as a column."""
    if any(frame.index.names) or frame.index.dtype.kind in "Mm":
        names = [name or "time" for name in frame.index.names]
        frame = frame.rename_axis(names).reset_index(
            drop=set(names) <= set(frame.columns), allow_duplicates=True
        )
    _validate_column_count(width := frame.shape[1])
    titles = [
        " ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns
    ]
    if options.header is not None and len(titles := list(options.header)) != width:
        raise ValueError(f"it has {width} columns, but header names {len(titles)}")
    values = frame.set_axis(range(width), axis=1).set_axis(np.arange(1, len(frame) + 1))
    return ParsedTable(
        Header(0, [title.strip() for title in titles], [""] * width, [""] * width), values
    )


def read_table_file(path: Path, options: ParseOptions) -> ParsedTable:
    validate_file_size(path.stat().st_size)
    extra = EXTRAS_BY_SUFFIX.get(path.suffix.lower())
    try:
        if extra == "parquet":
            return from_frame(pd.read_parquet(path), options)
        return (_read_sheet if extra else _read_text)(path, options)
    except ImportError:
        raise ImportError(
            f'{path} needs an extra: in the clone, pip install ".[{extra}]"'
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"it is not a complete {path.suffix} file: {error}") from None
