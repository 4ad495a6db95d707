"""Detection of a table's separator and header rows: column names, units and annotations."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

SEPARATORS = (";", "\t", ",", "|", " ")
NUMBER_PATTERN = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
VALUE_PATTERN = re.compile(
    rf"{NUMBER_PATTERN.pattern}|\d[\d:.,/TZ +-]+(UTC|GMT)?|-?\d+ days?[\d:., +]*"
)
LETTER_PATTERN = re.compile(r"[^\W\deE]")
UNIT_SUFFIX_PATTERN = re.compile(r"(.*?)[\s_]*[(\[]([^()\[\]]*)[)\]]")
COMMON_UNIT_PATTERN = re.compile(
    r"[(\[]?([cmnuµμ]?[ms]|sec(ond)?s?|met(er|re)s?|rad|deg(rees)?|°|px|n)(/.+)?[)\]]?", re.I
)
# These could be identifiers too, so they mark a row of units only if it holds nothing else.
OTHER_UNIT = re.compile(
    r"[(\[]?(-*|–|km|mi|ft|feet|in|inch(es)?|pixels?|(centi|milli)met(er|re)s?|min|h|a\.u\.)[)\]]?",
    re.I,
)
UNIT_SPELLINGS = {
    "m": "met(er|re)s?",
    "cm": "centimet(er|re)s?",
    "mm": "millimet(er|re)s?",
    "ft": "feet",
    "in": "inch(es)?",
    "px": "pixels?",
    "rad": "radians?",
    "deg": "degrees?|°",
    "": "[-–]*",
}
# The first line of a Vicon export. The second is its frame rate.
VICON_SECTIONS = ("trajectories", "objects", "model_outputs", "segments", "joints", "devices")
TRC_AXIS_LABEL = re.compile(r"[XYZ]\d*", re.I)
Rows = Sequence[Sequence[str]]


def normalize_name(name: str) -> str:
    """A column's name, normalised for matching: no case, no padding, and underscores between words."""
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("#%").strip()).casefold()


def get_base_name(name: str) -> str:
    """Return the normalised `name` without its unit in brackets."""
    match = UNIT_SUFFIX_PATTERN.fullmatch(normalized := normalize_name(name))
    return match[1] if match and match[1] else normalized


def normalize_unit(text: str) -> str:
    """The unit's symbol in lower case; "" for a placeholder such as "-"."""
    text = text.strip().casefold()
    return next(
        (unit for unit, pattern in UNIT_SPELLINGS.items() if re.fullmatch(pattern, text)), text
    )


def are_units_conflicting(first: str, second: str) -> bool:
    """Whether both units are stated, and differ."""
    return len({normalize_unit(first), normalize_unit(second)} - {""}) > 1


class Header(NamedTuple):
    n_rows: int  # the number of rows before the first data row
    titles: list[str]
    units: list[str]
    annotations: list[str]  # each column's text in the header rows above its name
    frame_rate: float | None = None
    aliases: Sequence[str] = ()  # a second name for each column, if the format has one


class MissingHeaderError(ValueError):
    def __init__(self, row: int, width: int) -> None:
        super().__init__(
            f"row {row + 1}: numbers come before any header; name the {width} columns with "
            "header=['t', 'x', …] (--header t x …)"
        )
        self.row_index = row
        self.column_count = width


def split_lines(lines: Sequence[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows of cells, and the cumulative line count at the end of each row."""
    if separator == " ":
        lines = [re.sub(r"^([#%])\s+", r"\1", line.replace("\t", " ").strip()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    except csv.Error:
        return [], []  # A cell exceeds the csv field size limit, so the separator is wrong.
    return [cells for cells, _ in rows], [count for _, count in rows]


def _get_row_width(row: Sequence[str]) -> int:
    return max((k + 1 for k, cell in enumerate(row) if cell), default=0)


def _is_data_row(row: Sequence[str]) -> bool:
    return any(row) and 2 * sum(bool(VALUE_PATTERN.fullmatch(cell)) for cell in row) >= sum(
        map(bool, row)
    )


def _find_best_header_match(rows: Rows, known_names: Collection[str]) -> tuple[int, int, int]:
    """Return the match count, width and index of the row with the most `known_names`.

    Only rows with about as many cells as a following row are considered.
    """
    best = 0, 0, 0
    for index, row in enumerate(rows[:60]):
        if not LETTER_PATTERN.search("".join(row)):
            continue
        following_rows = [other for other in rows[index + 1 : index + 20] if any(other)][:3]
        # A title may mention a column's name, but the rows below it have another width.
        if not following_rows or any(abs(len(other) - len(row)) < 2 for other in following_rows):
            best = max(
                best,
                (
                    len({get_base_name(cell) for cell in row} & set(known_names)),
                    _get_row_width(row),
                    -index,
                ),
            )
    return best[0], best[1], -best[2]


def find_separator(
    lines: Sequence[str], known_names: Collection[str], n_columns: int | None
) -> str:
    """Return the separator that matches the most `known_names`, or else the first to split most rows."""
    # A .trc file's header rows have no common width, and its marker names may hold spaces.
    if any(line.startswith("Frame#\tTime\t") for line in lines):
        return "\t"
    splits = {separator: split_lines(lines[:80], separator)[0] for separator in SEPARATORS}
    scores = {
        separator: _find_best_header_match(rows, known_names)[:2]
        for separator, rows in splits.items()
    }
    if n_columns is None and max(scores.values())[0]:
        best = max(scores, key=scores.__getitem__)
        return (
            best
            if scores[best][1] > 1
            else ";"
            if scores[";"][0] and any("," in line for line in lines)
            else ","
        )
    widths = {
        s: Counter(_get_row_width(row) for row in rows[::-1] if any(row)).most_common(1)
        for s, rows in splits.items()
    }
    candidates = [s for s, most_common in widths.items() if most_common and most_common[0][0] > 1]
    return next(iter([s for s in candidates if widths[s][0][0] == n_columns] + candidates), ",")


def _find_first_data_row(rows: Rows) -> int | None:
    """Return the index of the first data row; a single-cell row counts only in a one-column table."""
    data_width = max((_get_row_width(row) for row in rows[-5:]), default=0)
    return next(
        (
            k
            for k, row in enumerate(rows)
            if _is_data_row(row) and (_get_row_width(row) > 1 or data_width < 2)
        ),
        None,
    )


def _is_text_comment(row: Sequence[str]) -> bool:
    """Whether `row` is a "#" comment in prose, as opposed to a commented row of column names."""
    return (
        row[0].startswith("#")
        and sum(len(cell) > 3 and cell.strip("#:.").isalpha() for cell in row) > 0
    )


def _find_name_row(rows: Rows, known_names: Collection[str], is_space_separated: bool) -> int:
    score, _, index = _find_best_header_match(rows, known_names)
    if score:
        return index
    nonblank = [k for k, row in enumerate(rows) if any(row)]
    first_data_row = _find_first_data_row(rows)
    if not nonblank:
        raise ValueError("it is empty")
    if first_data_row is None:
        return nonblank[0]
    above = [k for k in nonblank if k < first_data_row]
    if len(above) > 1 and _is_unit_row(rows[above[-1]]):
        above.pop()
    if not above or (
        is_space_separated
        and (
            _is_text_comment(rows[above[-1]])
            or _get_row_width(rows[above[-1]]) != _get_row_width(rows[first_data_row])
        )
    ):
        raise MissingHeaderError(first_data_row, _get_row_width(rows[first_data_row]))
    return above[-1]


def _is_unit_row(row: Sequence[str]) -> bool:
    if any(map(COMMON_UNIT_PATTERN.fullmatch, row)):
        return not any(map(NUMBER_PATTERN.fullmatch, row))
    return all(map(OTHER_UNIT.fullmatch, row))


def _get_upper_header_rows(rows: Rows, index: int, width: int) -> list[list[str]]:
    """Return the header rows above row `index`, nearest first, with merged cells filled to the right."""
    upper_rows = []
    for row in rows[:index][::-1]:
        if _get_row_width(row) < 2 or (row[0] and _get_row_width(row) != width):
            break
        filled = [*row[:width], *[""] * (width - len(row))]
        for k in range(1, width):
            filled[k] = filled[k] or filled[k - 1]
        # Skip a motion capture file's row of IDs, which is redundant with its row of names.
        upper_rows += [filled] * ("id" not in map(normalize_name, row[:2]))
    return upper_rows


def _parse_trc_header(rows: Rows) -> Header | None:
    """The header of an OpenSim .trc file: a row of marker names, then a row of X1, Y1, Z1, X2, …"""
    nonblank = [index for index, row in enumerate(rows) if any(row)]
    for index, next_index in pairwise(nonblank):
        if [normalize_name(cell) for cell in rows[index][:2]] != ["frame#", "time"]:
            continue
        labels = [cell for cell in rows[next_index] if cell]
        if not all(TRC_AXIS_LABEL.fullmatch(label) for label in labels):
            return None
        markers = [cell for cell in rows[index][2:] if cell]
        axes = [label[0].upper() for label in labels]
        if axes != [*"XYZ"] * len(markers):
            raise ValueError(
                f"row {next_index + 1}: expected the labels X, Y, Z for each of "
                f"{len(markers)} marker names, got {', '.join(labels[:60])}"
            )
        titles = [*rows[index][:2], *(f"{markers[k // 3]} {axis}" for k, axis in enumerate(axes))]
        # Above the names, a row of keys precedes the row of their values.
        metadata = {
            name: value
            for names, values in pairwise(rows[:index])
            for name, value in zip(names, values, strict=False)
        }
        units = ["", "", *[metadata.get("Units", "")] * len(axes)]
        return Header(next_index + 1, titles, units, [""] * len(titles), aliases=["", "", *labels])
    return None


def _merge_leading_names(rows: Rows, index: int, known_names: Collection[str]) -> Rows:
    """`rows`, with names such as Time moved down into the leading empty cells of row `index`."""
    count = next((k for k, cell in enumerate(rows[index]) if cell), 0)
    above = rows[index - 1] if index else []
    if _get_row_width(above) <= count or not any(
        get_base_name(cell) in known_names for cell in above[:count]
    ):
        return rows
    return [
        *rows[: index - 1],
        [*rows[index][:count], *above[count:]],
        [*above[:count], *rows[index][count:]],
        *rows[index + 1 :],
    ]


def find_header(
    rows: Rows,
    known_names: Collection[str],
    user_names: Sequence[str] | None,
    is_space_separated: bool,
) -> Header:
    if user_names is not None:
        if (first_data_row := _find_first_data_row(rows)) is None:
            raise ValueError("it has no rows of numbers")
        if (width := max(map(_get_row_width, rows[first_data_row:]))) != len(user_names):
            raise ValueError(f"it has {width} columns, but header names {len(user_names)}")
        return Header(first_data_row, list(user_names), [""] * width, [""] * width)
    if trc_header := _parse_trc_header(rows):
        return trc_header
    index = _find_name_row(rows, known_names, is_space_separated)
    rows = _merge_leading_names(rows, index, known_names)
    names = [rows[index][0].lstrip("# "), *rows[index][1:]]
    n_header_rows = index + 1
    units = [""] * len(names)
    upper_rows = _get_upper_header_rows(rows, index, _get_row_width(names))
    next_index = next((k for k in range(n_header_rows, len(rows) - 1) if any(rows[k])), None)
    if next_index is not None and _is_unit_row(rows[next_index]):
        units = [*(cell.strip("#()[] ").strip("-–") for cell in rows[next_index]), *units][
            : len(names)
        ]
        n_header_rows = next_index + 1
    titles = list(names)
    for row in upper_rows:
        counts = Counter(map(normalize_name, titles))
        duplicate_indices = [
            k
            for k, title in enumerate(titles[: len(row)])
            if title and counts[normalize_name(title)] > 1
        ]
        # A name that only one rigid body has, such as W, gets the same prefix as adjacent columns.
        for k in (
            range(min(duplicate_indices), len(row))
            if len({row[k] for k in duplicate_indices}) > 1
            else ()
        ):
            titles[k] = f"{row[k]} {titles[k]}".strip() if titles[k] else ""
    annotations = [
        " ".join(row[k] for row in upper_rows if k < len(row)) for k in range(len(names))
    ]
    leading_cells = [row[0] for row in rows[:index] if _get_row_width(row) == 1][:2]
    is_vicon = (
        len(leading_cells) == 2
        and normalize_name(leading_cells[0]) in VICON_SECTIONS
        and re.fullmatch(r"[1-9][\d.]*", leading_cells[1])
    )
    return Header(
        n_header_rows, titles, units, annotations, float(leading_cells[1]) if is_vicon else None
    )
