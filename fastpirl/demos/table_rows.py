"""Conversion of a table's rows to demos: sorting by time, tied times, gaps and missing values."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..io.tables.confidence import compute_confidence_masks
from ..io.tables.header import get_base_name
from ..io.tables.table import Table
from ..io.tables.time_columns import find_declared_time_unit, read_time_column
from .column_roles import COORDINATES_HINT, ColumnRoles, ReadOptions, infer_column_roles
from .demo import Demo

# Values that loggers write for a missing measurement. One is masked if its distance from the
# column's other values exceeds SENTINEL_DISTANCE_FACTOR times their range.
MISSING_VALUE_SENTINELS = (-999.0, -999.9, -9999.0, -99999.0, -999999.0, 9999.0, 99999.0, 999999.0)
SENTINEL_DISTANCE_FACTOR = 3
# Rows with equal times are rejected if their distance exceeds this multiple of the typical step.
MAX_TIED_JUMP_FACTOR = 4


class ParsedDemos(NamedTuple):
    demos: list[Demo]
    groups: list[str]
    summary: str
    warning_messages: list[str]  # ignored columns and rows, and missing values
    units: Mapping[str, str] = {}  # from the header, by each coordinate's base name


def _read_times(table: Table, roles: ColumnRoles, options: ReadOptions) -> tuple[Array | None, str]:
    name = roles.time
    rate = options.rate
    if name is None:
        if options.time_unit:
            raise ValueError(
                f"{table.path} has no time column for time_unit; name one with time= (--time-column)"
            )
        return None, f"the row number at {rate:g} per second" if rate else "none"
    if rate is None and not (
        table.frame_rate
        and options.time_unit is None
        and find_declared_time_unit(table, name) is None
    ):
        seconds, unit = read_time_column(table, name, options.time_unit)
        return seconds, f"{table.format_column_names([name])} ({unit})"
    frames = table.read_numbers(name, optional=True)
    rate = rate or table.frame_rate or 1
    if find_declared_time_unit(table, name) or np.nanmax(frames % 1, initial=0) > 0:
        raise ValueError(
            f"{table.path}: {table.format_column_names([name])} holds times, not frame numbers; "
            "omit rate= (--rate)"
        )
    return frames / rate, f"{table.format_column_names([name])} (frames at {rate:g} per second)"


def _mask_sentinels(values: Array) -> Array:
    extremes = np.fmin.reduce(values), np.fmax.reduce(values)
    for sentinel in set(extremes).intersection(MISSING_VALUE_SENTINELS):
        masked = np.where(values == sentinel, np.nan, values)
        low = np.fmin.reduce(masked)
        high = np.fmax.reduce(masked)
        values = (
            masked
            if max(low - sentinel, sentinel - high) > SENTINEL_DISTANCE_FACTOR * (high - low)
            else values
        )
    return values


def _resolve_tied_times(
    table: Table, rows: Array, times: Array, positions: Array
) -> tuple[Array, Array]:
    """Return a mask of the non-duplicate rows, and their times.

    Each run of equal times is spread evenly over one sampling interval.
    """
    is_same = (positions[1:] == positions[:-1]) | (
        np.isnan(positions[1:]) & np.isnan(positions[:-1])
    )
    is_unique = np.append(True, (times[1:] > times[:-1]) | ~is_same.all(axis=1))
    rows = rows[is_unique]
    times = times[is_unique]
    positions = positions[is_unique]
    is_first = np.append(True, times[1:] > times[:-1])
    run_starts = np.flatnonzero(is_first)
    ties = np.flatnonzero(~is_first)
    if not len(ties):
        return is_unique, times
    step_lengths = np.linalg.norm(np.nan_to_num(np.diff(positions[run_starts], axis=0)), axis=1)
    jumps = np.linalg.norm(np.nan_to_num(positions[ties] - positions[ties - 1]), axis=1)
    is_conflicting = np.ones(len(ties), bool)
    if len(run_starts) > 3:
        # A tie belongs to another demo if its rows are not adjacent, or its positions are far apart.
        is_nonadjacent = np.diff(np.searchsorted(np.sort(rows), rows))[ties - 1] != 1
        is_conflicting = is_nonadjacent | (
            jumps
            > MAX_TIED_JUMP_FACTOR
            * (
                step_lengths.max()
                if len(ties) < len(run_starts) / 2
                else np.quantile(step_lengths, 0.9)
            )
        )
        is_conflicting &= (
            is_nonadjacent | (len(ties) < len(run_starts) / 2) | (is_conflicting.mean() > 0.1)
        )
    if is_conflicting.any():
        conflict = ties[is_conflicting.argmax()]
        raise table.build_row_error(
            rows[conflict],
            f"the time of row {table.row_numbers[rows[conflict - 1]]} is repeated with another "
            "position; name the column that identifies the demos with demo= (--demo-column), "
            "or remove the row",
        )
    intervals = np.diff(times[run_starts])
    run_indices = is_first.cumsum() - 1
    run_lengths = np.diff(run_starts, append=len(times))
    intervals = np.minimum(np.append(intervals, np.inf), np.median(intervals))
    return is_unique, times + (np.arange(len(times)) - run_starts[run_indices]) * (
        intervals / run_lengths
    )[run_indices]


def _validate_time_gaps(table: Table, rows: Array, times: Array) -> None:
    steps = times[1:] - times[:-1]
    is_long = len(steps) > 4 and steps.max() > 0.25 * (times[-1] - times[0])
    if is_long and steps.max() > 25 * np.median(steps):
        raise table.build_row_error(
            rows[steps.argmax() + 1],
            f"a gap of {steps.max():g} in time comes before this row, where the median step is "
            f"{np.median(steps):g}; split the demo there or, if it is one movement, pass "
            "allow_gaps=True (--allow-gaps)",
        )


def _read_group_labels(table: Table, group: str, codes: Array) -> Array:
    cells = table.read_identifiers(group)
    labels = cells[np.unique(codes, return_index=True)[1]]
    if (differs := cells != labels[codes]).any():
        cause = (
            f"{table.format_column_names([group])} changes within a demo; "
            "give each demo a unique name"
        )
        raise table.build_row_error(int(differs.argmax()), cause)
    return np.asarray(labels)


def _compute_row_order(codes: Array, times: Array | None) -> Array:
    is_sorted = codes[1:] >= codes[:-1]
    if times is not None:
        is_sorted &= (times[1:] >= times[:-1]) | (codes[1:] > codes[:-1])
    order = (
        np.arange(len(codes))
        if is_sorted.all()
        else np.lexsort([codes] if times is None else [times, codes])
    )
    return order[~np.isnan(times[order])] if times is not None and np.isnan(times).any() else order


def parse_demo_table(table: Table, options: ReadOptions) -> ParsedDemos:
    """Split `table` into demos. Its columns are released while parsing, to limit peak memory."""
    roles, codes, names = infer_column_roles(table, options)
    times, time_description = _read_times(table, roles, options)
    labels = None if roles.group is None else _read_group_labels(table, roles.group, codes)
    masks, mask_columns = compute_confidence_masks(table, roles.coordinates, options.min_confidence)
    masked_row_count = np.count_nonzero(np.any(list(masks.values()), axis=0))
    used = (*roles[:3], *roles.coordinates, *mask_columns)
    unused = [name for name in table.columns if name not in used]
    order = _compute_row_order(codes, times)
    if not len(order):
        raise ValueError(
            f"{table.path}: the time column {time_description} is empty; "
            "name another with time= (--time-column)"
        )
    table.columns = {name: table.columns[name] for name in roles.coordinates}
    columns = []
    is_missing = np.zeros(len(codes), bool)
    for name in roles.coordinates:
        values = table.read_numbers(name, optional=True)
        values = np.where(masks[name], np.nan, values) if name in masks else values
        columns.append(_mask_sentinels(values))
        del values  # `columns.clear()` below must free the last column too
        if (is_nan := np.isnan(columns[-1])).all():
            raise ValueError(
                f"{table.path}: {table.format_column_names([name])} has no values; "
                f"leave it out of {COORDINATES_HINT}"
            )
        is_missing |= is_nan
    table.columns = {}
    demo_rows = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    titles = tuple(table.titles[name] for name in roles.coordinates) if table.has_names else None
    demos = []
    duplicate_rows = list[int]()
    n_tied = 0
    for rows in demo_rows:
        selection = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        positions = np.array([column[selection] for column in columns]).T
        demo_times = None if times is None else times[selection]
        if rows is demo_rows[-1]:
            columns.clear()
        if demo_times is not None and (is_tied := demo_times[1:] == demo_times[:-1]).any():
            is_unique, demo_times = _resolve_tied_times(table, rows, demo_times, positions)
            duplicate_rows = [*duplicate_rows, *rows[~is_unique]]
            n_tied = n_tied + is_tied.sum()
            rows = rows[is_unique]
            positions = positions[is_unique]
        if demo_times is not None and not options.allow_gaps:
            _validate_time_gaps(table, rows, demo_times)
        if demo_times is None and options.rate:
            demo_times = np.arange(len(rows)) / options.rate
        demos.append(
            Demo(positions, demo_times, name=str(names[codes[rows[0]]]), coordinates=titles)
        )
    n_untimed = len(codes) - len(order)
    first_missing = table.row_numbers[is_missing.argmax()]
    first_duplicate = table.row_numbers[min(duplicate_rows, default=0)]
    mask_titles = table.format_column_names(mask_columns)
    conditions_by_message = {
        f"left out the columns {table.format_column_names(unused)}": unused
        and options.coordinates is None,
        f"left out {n_untimed} rows with no time": n_untimed,
        f"{masked_row_count} rows are below min_confidence={options.min_confidence:g} in "
        f"{mask_titles}; those coordinates are read as missing": masked_row_count,
        f"{is_missing.sum()} rows have missing values, first row {first_missing}": is_missing.any(),
        f"{len(duplicate_rows)} repeated rows were read once, "
        f"the first at row {first_duplicate}": duplicate_rows,
    }
    summary = f"{table.path}: {len(demos):,} demos, {len(order):,} rows"
    summary += (
        f"; coordinates: {table.format_column_names(roles.coordinates)}; time: {time_description}"
    )
    summary += f"; {n_tied - len(duplicate_rows)} tied times were spread" * int(
        n_tied > len(duplicate_rows)
    )
    summary += (
        f"; not used: {table.format_column_names(unused[:20])}{', …' * (len(unused) > 20)}"
        * bool(unused)
    )
    groups = [] if labels is None else [labels[codes[rows[0]]] for rows in demo_rows]
    warning_messages = [
        f"{table.path}: {message}" for message, applies in conditions_by_message.items() if applies
    ]
    units = {
        get_base_name(name): table.units[name] for name in roles.coordinates if table.units[name]
    }
    return ParsedDemos(demos, groups, summary, warning_messages, units)
