"""Inference of the time column, the demo identifier column and the coordinates of a table."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.arrays import Array
from ..io.tables.confidence import DEFAULT_MIN_CONFIDENCE, exclude_confidence_columns
from ..io.tables.header import get_base_name
from ..io.tables.table import Column, Table, sort_coordinate_names
from ..io.tables.time_columns import TIME_COLUMN_PATTERN, UNIX_TIME_RANGE, has_timestamps

_DEMO_WORDS = ("demo", "demonstration", "trial", "track", "traj", "trajectory", "episode")
DEMO_COLUMN_NAMES = (*(word + end for word in _DEMO_WORDS for end in ("", "_id")), "id")
# Used only if the table has none of `DEMO_COLUMN_NAMES`: next to `trial`, they may be row counters.
DEMO_INDEX_NAMES = tuple(
    f"{word}_{suffix}"
    for word in ("episode", "demo", "trial", "track")
    for suffix in ("index", "idx")
)
TIME_COLUMN_NAMES = ("t", "time", "timestamp")
COUNTER_COLUMN_NAMES = (
    "frame",
    "frame_number",
    "frame_no",
    "frame_id",
    "frames",
    "frame#",
    "frame_index",
    "frame_idx",
    "frame_num",
    "framenumber",
    "frameid",
    "fnum",
    "coords",  # DeepLabCut's frame index, in the last row of its header
    "step",
    "sample",
    "index",
    "tick",
    "seq",
)


def _compile_suffix_pattern(words: str) -> re.Pattern[str]:
    return re.compile(rf"(.*[\W_])?({words})")


COORDINATE_PATTERN = re.compile(
    r"(.*[\W_])?([a-z]?[xyz]|q[w\d]*|j\d+|[uv]|pos(ition|e)?|joint|angle|theta|phi|roll|pitch|yaw|heading|lat(itude)?|"
    r"lon(gitude)?|east(ing)?|north(ing)?|height|depth|vel(ocity)?|speed|gripper)\d*([\W_].*)?"
)
POSSIBLE_TIME_PATTERN = re.compile(
    r".*(time|stamp|clock|elapsed).*|(.*\.)?(n?secs?|nanosec)|date|ts"
)
COUNTER_PATTERN = _compile_suffix_pattern(
    "frames?|frame_(number|no)|sub_?frame|step|index|idx|sample|seq|sequence|count|counter|tick|row"
)
FRAME_COUNTER = _compile_suffix_pattern("(?<!sub_)frame(_(number|no|index|idx))?")
QUALITY_PATTERN = _compile_suffix_pattern(
    r"conf(idence)?|quality|score|likelihood|prob(ability)?|error|residual|valid|visib(le|ility)|status|covariance\d*"
)
LABEL_PATTERN = _compile_suffix_pattern("label|class|mode|flag|type|category|event")
IDENTIFIER_PATTERN = _compile_suffix_pattern(
    "id|subject|participant|person|user|agent|ped|run|rep|repetition|take|recording|attempt|"
    + "|".join(_DEMO_WORDS)
)
DEMO_IDENTIFIER = _compile_suffix_pattern(
    f"(subject|participant|person|agent|run|rep|repetition|take|recording|{'|'.join(_DEMO_WORDS)})(_id)?"
)
# Properties of the moving body, which are not coordinates if they are constant in each demo.
BODY_PROPERTY = re.compile(
    r"(?!.*(gripper|finger|joint))"
    r"(.*(length|width|radius|diameter|wheelbase)|(.*[\W_])?(size|extent|mass|weight))([\W_].*)?"
)
# These also name coordinates, so they are properties only if the table has a length or a width.
AMBIGUOUS_BODY_PROPERTY = re.compile(r".*(height|depth)([\W_].*)?")
LEROBOT_STATE = re.compile(r"observation\.state(_\d+)?")
# The number of rows used to infer a column's role when its name does not determine it.
MAX_INFERENCE_ROWS = 20_000
COORDINATES_HINT = "coordinates=[…] (--coordinates …)"


class ReadOptions(NamedTuple):
    """The options of `read_demos`, and the command line's group column."""

    demo: Column | None = None
    time: Column | None = None
    coordinates: Sequence[Column] | None = None
    header: Sequence[str] | None = None
    time_unit: str | None = None
    rate: float | None = None
    allow_gaps: bool = False
    group: Column | None = None
    min_confidence: float = DEFAULT_MIN_CONFIDENCE


class ColumnRoles(NamedTuple):
    demo: str | None
    time: str | None
    group: str | None
    coordinates: list[str]


def _find_time_column(
    table: Table, options: ReadOptions, assigned_columns: set[str | None]
) -> str | None:
    if options.time is not None:
        return table.require_column(options.time)
    unassigned = [name for name in table.columns if name not in assigned_columns]
    time_columns = [
        name for name in unassigned if TIME_COLUMN_PATTERN.fullmatch(get_base_name(name))
    ]
    time_columns = [name for name in time_columns if get_base_name(name) == "t"] or time_columns
    time_columns = (
        time_columns or [name for name in unassigned if re.fullmatch(r".*stamp\.secs?", name)][:1]
    )
    if len(time_columns) > 1:
        raise ValueError(
            f"{table.path} has the time columns {table.format_column_names(time_columns)}; "
            "choose one with time= (--time-column)"
        )
    counters = [
        name
        for counter_name in COUNTER_COLUMN_NAMES
        for name in unassigned
        if get_base_name(name) == counter_name and not table.is_text_column(name)
    ]
    counters += [
        name
        for name in unassigned
        if FRAME_COUNTER.fullmatch(get_base_name(name)) and not table.is_text_column(name)
    ]
    candidates = (
        counters + time_columns
        if options.rate or (table.frame_rate and not time_columns)
        else time_columns
    )
    return table.validate_column(candidates[0]) if candidates else None


def _compute_row_differences(values: Array, codes: Array) -> Array:
    """Return the non-NaN differences of consecutive `values` within each demo, given by `codes`."""
    order = np.argsort(codes[: len(values)], kind="stable")
    steps = np.diff(values[order])[np.diff(codes[order]) == 0]
    return np.asarray(steps[~np.isnan(steps)])


def _is_steadily_increasing(steps: Array) -> bool:
    """Whether `steps` are like those of a time column, allowing ties, jitter and resets between demos."""
    positive_steps = steps[steps > 0]
    if len(positive_steps) < max(2, len(steps) / 20) or (steps < 0).sum() > len(steps) / 10:
        return False
    low, high = np.quantile(positive_steps, [0.2, 0.8])
    return bool(high < 2.5 * low and (steps[steps < 0] < -2 * high).all())


def _is_piecewise_constant(values: Array) -> bool:
    """Whether `values` has few distinct values, each in a single contiguous run of rows."""
    run_values = values[np.append(True, values[1:] != values[:-1])]
    return 1 < len(run_values) == len(pd.unique(run_values)) <= len(values) / 5


def _is_coordinate(table: Table, name: str, roles: ColumnRoles, codes: Array) -> bool:
    """Whether column `name` is a coordinate. Raises ValueError if its role is ambiguous."""
    base_name = get_base_name(name)
    title = table.titles[name]

    def build_ambiguity_error(reason: str, option: str) -> ValueError:
        return ValueError(
            f"{table.path}: the column {title!r} {reason}; pass {option}, "
            f"or name the columns to use with {COORDINATES_HINT}"
        )

    has_coordinate_name = (
        bool(COORDINATE_PATTERN.fullmatch(base_name))
        and not QUALITY_PATTERN.fullmatch(base_name)
        and not POSSIBLE_TIME_PATTERN.fullmatch(base_name)
    )
    if has_coordinate_name or name in table.list_errors:
        return True
    if table.columns[name].isna().all():
        return False
    time_hint = f"time={title!r} (--time-column {title!r})"
    if (
        POSSIBLE_TIME_PATTERN.fullmatch(base_name)
        or TIME_COLUMN_PATTERN.fullmatch(base_name)
        or has_timestamps(table, name)
    ):
        if roles.time is None:
            raise build_ambiguity_error("may be the time column", time_hint)
        return False
    if COUNTER_PATTERN.fullmatch(base_name) or (
        base_name in COUNTER_COLUMN_NAMES and not table.is_text_column(name)
    ):
        if roles.time is None and table.frame_rate is None:
            raise build_ambiguity_error(
                "is a counter, and there is no time column",
                "its rate in rows per second as rate= (--rate)",
            )
        return False
    if QUALITY_PATTERN.fullmatch(base_name):
        return False
    is_text = table.is_text_column(name)
    demo_hint = f"demo={title!r} (--demo-column {title!r})"
    if is_text or IDENTIFIER_PATTERN.fullmatch(base_name) or LABEL_PATTERN.fullmatch(base_name):
        labels = table.factorize_column(name, optional=True)[0]
        varies_within_demo = (labels != labels[np.unique(codes, return_index=True)[1]][codes]).any()
        is_identifier = IDENTIFIER_PATTERN.fullmatch(base_name) or (
            roles.demo is None
            and is_text
            and not LABEL_PATTERN.fullmatch(base_name)
            and labels.max() < len(labels) / 1.9
        )
        if varies_within_demo and is_identifier:
            raise build_ambiguity_error("may identify demos", demo_hint)
        return False
    values = table.read_numbers(name, optional=True)[:MAX_INFERENCE_ROWS]
    steps = _compute_row_differences(values, codes)
    is_integral = not (values[~np.isnan(values)] % 1).any()
    if roles.demo is None and is_integral and _is_piecewise_constant(values):
        raise build_ambiguity_error("may identify demos", demo_hint)
    if _is_steadily_increasing(steps):
        if roles.time is None and table.frame_rate is None:
            raise build_ambiguity_error("increases steadily, and may be the time column", time_hint)
        if (is_integral and np.median(steps) == 1) or np.nanmin(values) > UNIX_TIME_RANGE[0]:
            raise build_ambiguity_error("may be a counter or a second time column", time_hint)
    return True


def _is_constant_per_demo(table: Table, name: str, codes: Array) -> bool:
    values = pd.Series(table.read_numbers(name, optional=True)).groupby(codes)
    return not (values.max() > values.min()).any()


def _find_body_properties(table: Table, names: Sequence[str], codes: Array) -> list[str]:
    """Return those of `names` that are a body's dimensions or mass, and constant in each demo."""
    constant = [
        name
        for name in names
        if (
            BODY_PROPERTY.fullmatch(get_base_name(name))
            or AMBIGUOUS_BODY_PROPERTY.fullmatch(get_base_name(name))
        )
        and not table.is_text_column(name)
        and _is_constant_per_demo(table, name, codes)
    ]
    has_dimensions = any(re.search("length|width", name) for name in constant)
    return [
        name for name in constant if has_dimensions or BODY_PROPERTY.fullmatch(get_base_name(name))
    ]


def _find_default_axes(table: Table, roles: ColumnRoles, codes: Array) -> list[str]:
    names = [name for name in table.columns if name not in roles[:3]]
    # LeRobot's other columns are actions, rewards and images.
    if state := [name for name in names if LEROBOT_STATE.fullmatch(name)]:
        return state
    properties = _find_body_properties(table, names, codes)
    return sort_coordinate_names(
        [
            table.validate_column(name)
            for name in exclude_confidence_columns(table, names)
            if name not in properties and _is_coordinate(table, name, roles, codes)
        ]
    )


def _check_unused_columns(table: Table, roles: ColumnRoles, codes: Array) -> None:
    """Raise if a table read without a time column has a probable time or demo identifier column."""
    for name in table.columns:
        if name in (*roles[:3], *roles.coordinates):
            continue
        title = table.titles[name]
        is_time_column = has_timestamps(table, name) or (
            POSSIBLE_TIME_PATTERN.fullmatch(get_base_name(name))
            and table.is_numeric(name)
            and _is_steadily_increasing(
                _compute_row_differences(
                    table.columns[name][:MAX_INFERENCE_ROWS].to_numpy(float), codes
                )
            )
        )
        if is_time_column:
            raise ValueError(
                f"{table.path}: the column {title!r} may be the time column; pass time={title!r} "
                f"(--time-column {title!r}), or rate= (--rate) for evenly spaced rows"
            )
        if (
            roles.demo is None
            and DEMO_IDENTIFIER.fullmatch(get_base_name(name))
            and _is_piecewise_constant(table.factorize_column(name, optional=True)[0])
        ):
            raise ValueError(
                f"{table.path}: the column {title!r} may identify demos; pass demo={title!r} "
                f"(--demo-column {title!r}), or remove it"
            )


def infer_column_roles(table: Table, options: ReadOptions) -> tuple[ColumnRoles, Array, Array]:
    """Return the column roles, each row's demo index, and the demos' names."""
    axes = None if options.coordinates is None else table.resolve_columns(options.coordinates)
    selected_columns = {
        table.require_column(column)
        for column in (options.time, options.group)
        if column is not None
    } | set(axes or ())
    demo = None
    for candidates in (DEMO_COLUMN_NAMES, DEMO_INDEX_NAMES):
        default_names = [
            name for name in candidates if name not in map(get_base_name, selected_columns)
        ]
        demo = demo or table.find_column(
            options.demo, *default_names, option="demo= (--demo-column)"
        )
    group = table.find_column(options.group)
    roles = ColumnRoles(
        demo, _find_time_column(table, options, {demo, group, *(axes or ())}), group, axes or []
    )
    codes, names = (
        table.factorize_column(demo)
        if demo
        else (np.zeros(len(table.row_numbers), np.int8), np.array(["0"]))
    )
    if axes is None:
        axes = _find_default_axes(table, roles, codes)
    elif roles.time is None and options.rate is None:
        _check_unused_columns(table, roles, codes)
    if not axes:
        raise ValueError(
            f"{table.path} has no coordinate columns; name them with {COORDINATES_HINT}"
        )
    if len({*axes, demo, roles.time} - {None}) < len(axes) + bool(demo) + bool(roles.time):
        raise ValueError(
            f"{table.path}: a column is named twice among demo={demo!r}, "
            f"time={roles.time!r} and coordinates={axes}"
        )
    return roles._replace(coordinates=axes), codes, names
