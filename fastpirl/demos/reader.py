"""`read_demos`: demos from tables, DataFrames and NumPy files."""

import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..core import validation
from ..core.arrays import Array
from ..io.files import validate_input_path
from ..io.tables.confidence import DEFAULT_MIN_CONFIDENCE
from ..io.tables.file_formats import validate_file_size
from ..io.tables.header import are_units_conflicting, get_base_name, normalize_name
from ..io.tables.table import Column, Table, TableSource
from ..io.tables.time_columns import TICKS_PER_SECOND, parse_time_unit
from .column_roles import DEMO_COLUMN_NAMES, DEMO_INDEX_NAMES, TIME_COLUMN_NAMES, ReadOptions
from .demo import Demo
from .table_rows import ParsedDemos, parse_demo_table

# Column names that identify the header row, in addition to those that the user passes.
HEADER_NAMES = (*DEMO_COLUMN_NAMES, *TIME_COLUMN_NAMES, *"xyz", "frame", "tx", "ty", "qw")


def read_demos(
    paths: TableSource | Iterable[TableSource],
    *,
    demo: Column | None = None,
    time: Column | None = None,
    coordinates: Sequence[Column] | None = None,
    header: Sequence[str] | None = None,
    time_unit: str | None = None,
    rate: float | None = None,
    allow_gaps: bool = False,
    min_confidence: float = DEFAULT_MIN_CONFIDENCE,
) -> list[Demo]:
    """Read demos from tables or arrays. Ignored columns and missing values raise a warning.

    Parameters
    ----------
    paths : path, DataFrame, or a list of them
        A table is delimited text, optionally gzipped, .xlsx or .parquet. It has an optional demo column,
        an optional time column, and one column for each coordinate. An array in .npy or .npz has
        shape (N, T, D) or (T, D); an .npz file may hold a table's columns instead.
    demo, time : str or int, optional
        The names or zero-based indices of those columns. By default "demo", "t" or one of their
        common synonyms.
    coordinates : list of str or int, optional
        The columns to use, in order. The name of a marker or of a list column selects all of its
        components. By default, all but counters, labels, quality scores and a body's constant
        dimensions; in a LeRobot table, "observation.state".
    header : list of str, optional
        Names for all the columns, where the file has none.
    time_unit : {"s", "ms", "us", "ns", "min", "h"}, optional
        By default the unit in the header, or the one inferred from Unix timestamps, or else seconds.
    rate : float, optional
        Frames per second. Converts a frame counter, or else the row number, to seconds.
    allow_gaps : bool, default False
        Accept a long gap in a demo's times, which could be the pause between two demos.
    min_confidence : float, default 0.5
        A coordinate is missing where a tracker's likelihood, confidence or score column for it is
        below this value. 0 keeps every value.

    Returns
    -------
    list of Demo
        With their times in seconds, and NaN for missing values.

    Examples
    --------
    >>> import fastpirl as fp
    >>> demos = fp.read_demos("data/reaches.csv")
    >>> len(demos), demos[0].coordinates
    (12, ('x', 'y'))
    """
    options = ReadOptions(
        demo, time, coordinates, header, time_unit, rate, allow_gaps, min_confidence=min_confidence
    )
    parsed = read_demo_sources(paths, options)
    for message in parsed.warning_messages:
        warnings.warn(message, stacklevel=2)
    return parsed.demos


def _validate_options(options: ReadOptions) -> ReadOptions:
    for name in ("coordinates", "header"):
        if isinstance(value := getattr(options, name), str) or not isinstance(
            value, Iterable | None
        ):
            raise TypeError(f"{name} must be a list, with an entry for each column, got {value!r}")
    unit = options.time_unit
    rate = options.rate
    if unit is not None and rate is not None:
        raise ValueError(
            f"pass time_unit for a time column or rate for a frame counter, but not both; "
            f"got time_unit={unit!r} and rate={rate!r}"
        )
    return options._replace(
        coordinates=None if options.coordinates is None else list(options.coordinates),
        header=None if options.header is None else [str(name) for name in options.header],
        time_unit=None
        if unit is None
        else validation.validate_choice(
            "time_unit", parse_time_unit(str(unit)) or unit, TICKS_PER_SECOND
        ),
        rate=None if rate is None else validation.validate_positive("rate", rate),
        min_confidence=validation.validate_positive(
            "min_confidence", options.min_confidence, or_zero=True
        ),
    )


def read_demo_sources(
    sources: TableSource | Iterable[TableSource], options: ReadOptions
) -> ParsedDemos:
    if isinstance(sources, str | pd.DataFrame) or not isinstance(sources, Iterable):
        sources = [sources]
    sources = list(sources)
    options = _validate_options(options)
    combined = ParsedDemos([], [], "", [])
    if not sources:
        raise ValueError("paths is empty; expected at least one file or DataFrame of demos")
    for index, source in enumerate(sources):
        name = str(index) if isinstance(source, pd.DataFrame) else validate_input_path(source).name
        demos, groups, summary, warning_messages, units = _read_demo_source(source, options)
        check_units(name, units, combined.units)
        if len(sources) > 1:
            demos = [
                replace(d, name=name if len(demos) == 1 else f"{name}:{d.name}") for d in demos
            ]
        combined.demos.extend(
            [_align_coordinates(combined.demos[0], demo, name) for demo in demos]
            if combined.demos
            else demos
        )
        combined.groups.extend(groups)
        combined = combined._replace(
            summary=f"{combined.summary}\n{summary}".lstrip(),
            warning_messages=combined.warning_messages + warning_messages,
            units={**units, **combined.units},
        )
    return combined


def check_units(source: str, units: Mapping[str, str], demo_units: Mapping[str, str]) -> None:
    """Raise if the `units` of `source` conflict with `demo_units`, those of the demos already read."""
    for name, unit in units.items():
        if are_units_conflicting(unit, demo_units.get(name, "")):
            raise ValueError(
                f"{source} has {name!r} in {unit}, but the first demos have it in "
                f"{demo_units[name]}; convert them to one unit"
            )


def _align_coordinates(first: Demo, demo: Demo, source: str) -> Demo:
    """Return `demo` with its columns in the order of the coordinates of `first`."""
    actual, expected = (d.coordinates or d.positions.shape[1] for d in (demo, first))
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        keys = [normalize_name(name) for name in actual]
        if sorted(keys) == sorted(map(normalize_name, expected)):
            order = [keys.index(normalize_name(name)) for name in expected]
            return replace(demo, positions=demo.positions[:, order], coordinates=expected)
    elif demo.positions.shape[1] == first.positions.shape[1]:
        return demo
    raise ValueError(f"{source} has the coordinates {actual}, but the first has {expected}")


def _read_demo_source(
    source: TableSource, options: ReadOptions, label: str | None = None
) -> ParsedDemos:
    if not isinstance(source, pd.DataFrame) and (
        path := validate_input_path(source)
    ).suffix.lower() in (
        ".npy",
        ".npz",
    ):
        return _read_array_demos(path, options)
    selected_columns = [options.demo, options.time, options.group, *(options.coordinates or ())]
    identifier_names = {
        *DEMO_COLUMN_NAMES,
        *DEMO_INDEX_NAMES,
        *(get_base_name(str(column)) for column in (options.demo, options.group)),
    }
    table = Table(
        source,
        [*selected_columns, *HEADER_NAMES],
        options.header,
        lambda index, title: not identifier_names.isdisjoint((str(index), get_base_name(title))),
        is_positional=bool(options.coordinates)
        and all(column is None or str(column).isdecimal() for column in selected_columns),
        label=label,
        expand_lists=True,
    )
    return parse_demo_table(table, options)


def _load_arrays(path: Path) -> dict[str, Array]:
    try:
        if path.suffix.lower() == ".npy":
            return {"": np.lib.format.open_memmap(path, mode="r")}
        with zipfile.ZipFile(path) as archive:
            validate_file_size(sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(values) for name, values in arrays.items()}
    except (ValueError, EOFError, SyntaxError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an array of demos: {error}") from None


def _read_array_demos(path: Path, options: ReadOptions) -> ParsedDemos:
    """Read a .npy or .npz file.

    If an .npz file has a 1-D array, its arrays are the columns of one table. Otherwise each (T, D)
    array is a demo, which is parsed as a table if `options` selects columns.
    """
    arrays = _load_arrays(path)
    shapes = {name: values.shape for name, values in arrays.items()}
    if any(len(shape) == 1 for shape in shapes.values()) and "" not in shapes:
        if len({shape[:1] for shape in shapes.values()}) > 1 or max(map(len, shapes.values())) > 2:
            raise ValueError(
                f"{path} holds arrays of the shapes {shapes}; as columns, they need one length"
            )
        columns = {
            name if values.ndim == 1 else f"{name}_{k}": column
            for name, values in arrays.items()
            for k, column in enumerate(values.reshape(len(values), -1).T)
        }
        return _read_demo_source(pd.DataFrame(columns), options, str(path))
    if not arrays or any(len(shape) not in (2, 3) or 0 in shape for shape in shapes.values()):
        raise ValueError(
            f"{path} is not an array of demos: "
            f"each must have shape (N, T, D) or (T, D), not {[*shapes.values()]}"
        )
    arrays_by_name = {
        f"{name}:{k}".lstrip(":") if values.ndim == 3 or not name else name: array
        for name, values in arrays.items()
        for k, array in enumerate(values.reshape(-1, *values.shape[-2:]))
    }
    if options._replace(allow_gaps=False, min_confidence=DEFAULT_MIN_CONFIDENCE) == ReadOptions():
        demos = [Demo(array, name=name) for name, array in arrays_by_name.items()]
        return ParsedDemos(
            demos,
            [],
            f"{path}: {len(demos):,} demos of {demos[0].positions.shape[1]} coordinates; time: none",
            [],
        )
    width = next(iter(arrays_by_name.values())).shape[1]
    reserved_columns = {str(column) for column in (options.demo, options.time, options.group)}
    if options.header is None and options.coordinates is None:
        options = options._replace(
            coordinates=[k for k in range(width) if str(k) not in reserved_columns]
        )
    parsed_by_name = {
        name: _read_demo_source(pd.DataFrame(array), options, f"{path}, array {name}")
        for name, array in arrays_by_name.items()
    }
    demos = [
        replace(demo, name=name if options.demo is None else f"{name}:{demo.name}")
        for name, parsed in parsed_by_name.items()
        for demo in parsed.demos
    ]
    summary = "\n".join(parsed.summary for parsed in parsed_by_name.values())
    return ParsedDemos(
        demos,
        [group for parsed in parsed_by_name.values() for group in parsed.groups],
        summary,
        [message for parsed in parsed_by_name.values() for message in parsed.warning_messages],
    )
