"""Conversion of a time column to seconds."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...core.arrays import Array
from .file_formats import MISSING_VALUE_STRINGS
from .header import get_base_name, normalize_name
from .table import Table

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9, "min": 1 / 60, "h": 1 / 3600}
TIME_UNIT_PATTERNS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|milli(s|secs?|seconds?)",
    "us": "[uµμ]s|[uµμ]secs?|micro(s|secs?|seconds?)",
    "ns": "ns|nsecs?|nano(s|secs?|seconds?)",
    "min": "mins?|minutes?",
    "h": "h|hours?",
}
_ANY_UNIT_PATTERN = "|".join(TIME_UNIT_PATTERNS.values())
TIME_COLUMN_PATTERN = re.compile(
    rf"(t|time|timestamp|time_stamp|stamp|datetime|date_time)([_/]?({_ANY_UNIT_PATTERN}))?|secs?|seconds|millis|micros"
)
# Unix timestamps, in seconds, of the years 2001 to 2100.
UNIX_TIME_RANGE = 1e9, 4.1e9
# Integer times with steps this large and no declared unit are unlikely to be in seconds.
MIN_AMBIGUOUS_TIME_STEP = 1000
SECONDS_PER_DAY = 86400
# ISO 8601 in its extended and its basic format.
DATE_PREFIX = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d{8}T\d\d")
UTC_SUFFIX = r"(?: ?\+0000)? ?(?:UTC|GMT)$"
TIME_ZONE_SUFFIX = r"[T ]\d\d[\d:.]*\s?(?:Z|[-+]\d\d(?::?\d\d)?)$"
# As pandas and Python print a timedelta, or an ISO 8601 duration in days or smaller units.
DURATION = re.compile(
    r"-?\d+ days?(?:[,.]? \+?\d+:\d\d:\d\d(?:[.,]\d*)?)?|P(?:\d+D)?T(?:[\d.]+[HMS])+"
)
TIME_UNIT_HINT = "time_unit='ms' (--time-unit ms), or s, us or ns"


class TimeColumn(NamedTuple):
    seconds: Array  # NaN where a cell is empty
    unit_label: str  # for the summary that is printed


def parse_time_unit(text: str) -> str | None:
    return next(
        (
            unit
            for unit, pattern in TIME_UNIT_PATTERNS.items()
            if re.fullmatch(pattern, normalize_name(text))
        ),
        None,
    )


def find_declared_time_unit(table: Table, name: str) -> str | None:
    """Return the unit given by brackets, a row of units, the name's suffix, or ROS's `%time`."""
    suffix = re.sub(
        r"^(timestamp|time|t)(?=[mnu]s$|sec|milli|micro|nano)|.*[_/.]", "", get_base_name(name)
    )
    return (
        parse_time_unit(table.units[name])
        or parse_time_unit(suffix)
        or ("ns" if table.titles[name] == "%time" else None)
    )


def has_dates(table: Table, name: str) -> bool:
    is_datetime = table.columns[name].dtype.kind == "M"
    return is_datetime or any(DATE_PREFIX.match(cell) for cell in table.read_strings(name, 3))


def has_timestamps(table: Table, name: str) -> bool:
    has_time_strings = not table.is_numeric(name) and any(
        re.search(r"\d:\d\d|\d{8}T\d\d", cell) or DURATION.fullmatch(cell)
        for cell in table.read_strings(name, 3)
    )
    return has_time_strings or table.columns[name].dtype.kind in "Mm"


def _parse_timestamps(table: Table, name: str) -> TimeColumn:
    """Convert to seconds: dates from the earliest, times of day from midnight, durations from 0."""
    timestamps = table.columns[name]
    is_datetime = has_dates(table, name)
    is_duration = timestamps.dtype.kind == "m"
    if timestamps.dtype.kind not in "Mm":
        cells = pd.Series(table.read_strings(name)).str.replace(",", ".").str.replace("\xa0", " ")
        is_present = ~cells.isin(MISSING_VALUE_STRINGS)
        if is_datetime:
            cells = cells.str.replace(UTC_SUFFIX, "Z", regex=True)
            timestamps = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
            has_time_zone = cells[timestamps.notna()].str.contains(TIME_ZONE_SUFFIX)
            if len(has_time_zone) and (differs := has_time_zone != has_time_zone.iloc[0]).any():
                raise table.build_row_error(
                    differs.idxmax(),
                    "some times have a time zone and some have none; "
                    "specify it for all or for none",
                )
        else:
            normalized = cells.str.replace(r"^(\d+:\d\d\.\d+)$", r"0:\1", regex=True)
            has_duration_format = cells.str.fullmatch(DURATION.pattern)
            is_duration = has_duration_format.any()
            is_valid = has_duration_format | normalized.str.fullmatch(r"\d+:\d\d?:\d\d(\.\d*)?")
            normalized = normalized.str.replace(r"days?\.", "days", regex=True)
            timestamps = pd.to_timedelta(normalized.where(is_valid), errors="coerce")
        if (is_invalid := timestamps.isna() & is_present).any():
            cause = "is not a time; write it as seconds, 10:00:01.25 or 2024-01-31T10:00:01.25"
            raise table.build_row_error(
                int(is_invalid.argmax()), f"{cells[is_invalid].iloc[0]!r} {cause}"
            )
    if is_datetime:
        return TimeColumn((timestamps - timestamps.min()).dt.total_seconds().to_numpy(), "dates")
    seconds = np.array(timestamps.dt.total_seconds())
    if is_duration:
        return TimeColumn(seconds, "durations")
    if np.nanmax(seconds) < SECONDS_PER_DAY:
        is_observed = ~np.isnan(seconds)
        seconds[is_observed] = np.unwrap(seconds[is_observed], period=SECONDS_PER_DAY)
    return TimeColumn(seconds, "times of day")


def _reject_numeric_dates(table: Table, name: str, values: Array) -> None:
    """Raise for YYYYMMDDhhmmss values, which as seconds would jump by 41 at each minute."""
    if not 1e13 <= values.min() <= values.max() < 1e14:
        return
    digits = values.astype(np.int64).astype(str)
    if pd.to_datetime(digits, format="%Y%m%d%H%M%S", errors="coerce").notna().all():
        raise ValueError(
            f"{table.path}: {table.format_column_names([name])} starts at {digits[0]}, which may be "
            f"a date; write it as {digits[0][:8]}T{digits[0][8:]}, or pass {TIME_UNIT_HINT}"
        )


def read_time_column(table: Table, name: str, unit: str | None = None) -> TimeColumn:
    """Read seconds. `unit` defaults to the header's unit, that of Unix timestamps, or else seconds."""
    if has_timestamps(table, name) or has_dates(table, name):
        if unit is not None:
            raise ValueError(
                f"{table.path}: {table.format_column_names([name])} holds dates or times of day, "
                "so it takes no time_unit"
            )
        return _parse_timestamps(table, name)
    values = table.read_numbers(name, optional=True)
    unit = unit or find_declared_time_unit(table, name)
    leading_values = values[:10_000][~np.isnan(values[:10_000])]
    if unit is None and table.units[name]:
        raise ValueError(
            f"{table.path}: {table.units[name]!r} is not a unit of time; "
            f"pass {TIME_UNIT_HINT}, or rate= (--rate)"
        )
    if unit is None and len(leading_values):
        _reject_numeric_dates(table, name, leading_values)
        unix_units = [
            candidate
            for candidate in ("s", "ms", "us", "ns")
            if UNIX_TIME_RANGE[0]
            <= np.median(leading_values) / TICKS_PER_SECOND[candidate]
            <= UNIX_TIME_RANGE[1]
        ]
        steps = np.diff(np.unique(leading_values))
        is_coarse = (
            len(steps)
            and np.median(steps)
            >= MIN_AMBIGUOUS_TIME_STEP * TICKS_PER_SECOND[next(iter(unix_units), "s")]
        )
        if is_coarse and not (leading_values % 1).any():
            raise ValueError(
                f"{table.path}: {table.format_column_names([name])} increases by {np.median(steps):g} "
                f"per row, and has no declared unit; pass {TIME_UNIT_HINT}"
            )
        unit = next(iter(unix_units), None)
    seconds = values if unit in (None, "s") else values / TICKS_PER_SECOND[unit or "s"]
    # ROS splits a stamp into seconds and nanoseconds.
    nanosecond_columns = [
        column
        for suffix in ("nanosec", "nsec", "nsecs")
        if (column := re.sub(r"secs?$", suffix, name)) != name and column in table.columns
    ]
    return TimeColumn(
        seconds + table.read_numbers(nanosecond_columns[0]) / 1e9
        if nanosecond_columns
        else seconds,
        unit or "taken as s",
    )
