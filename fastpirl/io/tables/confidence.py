"""A tracker's confidence columns, and the coordinate values that they mark as missing."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from ...core.arrays import Array
from .header import get_base_name
from .table import Table

DEFAULT_MIN_CONFIDENCE = 0.5
CONFIDENCE_WORDS = frozenset(
    ("likelihood", "confidence", "conf", "score", "probability", "prob", "visibility")
)
# These qualify the confidence of a whole row, not that of one keypoint.
ROW_QUALIFIERS = frozenset(
    ("detection", "det", "tracking", "tracker", "track", "instance", "pose", "bbox", "box")
)
AXIS_WORDS = frozenset("xyzuv")
# A heatmap's peak, which SLEAP reports as the score, can exceed 1 slightly.
MAX_UNIT_SCALE_CONFIDENCE = 2
DISABLE_OPTION = "min_confidence=0 (--min-confidence 0) to keep every value"


def _tokenize_name(table: Table, name: str) -> frozenset[str]:
    """Return the words and numbers of a column's title, split at camelCase boundaries too."""
    title = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", table.titles[name])
    return frozenset(re.findall(r"[^\W\d_]+|\d+", get_base_name(title)))


def find_confidence_columns(table: Table, axes: Sequence[str]) -> dict[str, str]:
    """Map each of `axes` that has one to its most specific confidence column.

    The order is `paw_x_score`, `paw_score`, `score`, then `detection_score` and its equivalents.
    """
    by_qualifier: dict[frozenset[str], str] = {}
    for name in table.columns:
        tokens = _tokenize_name(table, name)
        if tokens & CONFIDENCE_WORDS and name not in axes and not table.is_text_column(name):
            by_qualifier.setdefault(tokens - CONFIDENCE_WORDS, name)
    row_qualifiers = sorted(
        (tokens for tokens in by_qualifier if tokens <= ROW_QUALIFIERS), key=len
    )
    columns = {}
    for axis in axes:
        tokens = _tokenize_name(table, axis)
        for qualifier in (tokens, tokens - AXIS_WORDS, *row_qualifiers):
            if qualifier in by_qualifier:
                columns[axis] = by_qualifier[qualifier]
                break
    return columns


def exclude_confidence_columns(table: Table, names: Collection[str]) -> list[str]:
    """`names` without those that hold another's confidence, such as `score_3` beside `x_3`."""
    axes = [name for name in names if not _tokenize_name(table, name) & CONFIDENCE_WORDS]
    confidence_columns = set(find_confidence_columns(table, axes).values())
    return [name for name in names if name not in confidence_columns]


def _compute_mask(table: Table, name: str, min_confidence: float) -> Array:
    """Return a mask of the rows where column `name` is below `min_confidence`. Empty cells are False."""
    title = table.format_column_names([name])
    if name in table.column_errors:
        raise ValueError(
            f"{table.path}: {table.column_errors[name]}; prefix each with the name of its keypoint, "
            f"or pass {DISABLE_OPTION}"
        )
    values = table.read_numbers(name, optional=True)
    maximum = np.fmax.reduce(values)
    is_other_scale = maximum > MAX_UNIT_SCALE_CONFIDENCE and min_confidence < 1
    # A placeholder of -1, or the score of a game, is not a confidence.
    if maximum < 0 or (is_other_scale and "score" in _tokenize_name(table, name)):
        return np.zeros(len(values), bool)
    if is_other_scale and (values < min_confidence * maximum).any():
        raise ValueError(
            f"{table.path}: {title} reaches {maximum:g}, but min_confidence={min_confidence:g} is "
            f"for a scale of 0 to 1; pass a threshold on the column's scale, or {DISABLE_OPTION}"
        )
    if maximum < min_confidence:
        raise ValueError(
            f"{table.path}: every value of {title} is below min_confidence={min_confidence:g}; "
            f"omit its keypoint from coordinates= (--coordinates), or pass {DISABLE_OPTION}"
        )
    return np.asarray(values < min_confidence)


def compute_confidence_masks(
    table: Table, axes: Sequence[str], min_confidence: float
) -> tuple[dict[str, Array], list[str]]:
    """Return the missing-row mask of each of `axes` that has one, and the confidence columns used."""
    columns = find_confidence_columns(table, axes) if min_confidence else {}
    masks = {
        name: mask
        for name in dict.fromkeys(columns.values())
        if (mask := _compute_mask(table, name, min_confidence)).any()
    }
    return {axis: masks[name] for axis, name in columns.items() if name in masks}, list(masks)
