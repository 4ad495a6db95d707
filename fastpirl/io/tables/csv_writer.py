"""CSV output, with spreadsheet formulas escaped."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ...core.arrays import Array
from ..files import write_atomically
from .header import NUMBER_PATTERN

FORMULA_PATTERN = re.compile(r"'*\s*[=+@-]")


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return (
        "'" + value
        if isinstance(value, str)
        and FORMULA_PATTERN.match(value)
        and not NUMBER_PATTERN.fullmatch(value)
        else value
    )


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA_PATTERN.match(text) else text


def write_table(path: Path, columns: Mapping[str, Sequence[Any] | Array]) -> None:
    frame = pd.DataFrame({escape_formula(name): values for name, values in columns.items()})
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(escape_formula)
    with write_atomically(path) as temporary:
        compression: Any = "gzip" if path.suffix.lower() == ".gz" else None
        frame.to_csv(temporary, index=False, lineterminator="\n", compression=compression)
