"""Error and time against sample count."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .common import create_figure, escape_mathtext


def study_figure(
    table: pd.DataFrame,
    *,
    x: str = "n_samples",
    y: Sequence[str] = ("error", "seconds"),
    by: Sequence[str] | None = None,
) -> Figure:
    """Log-log plots of a study's table: medians, bands between the quartiles, and fitted slopes.

    `by` names the columns that distinguish the curves; by default "method", if there is one.
    """
    y = [y] if isinstance(y, str) else y
    by = [by] if isinstance(by, str) else by
    by = [name for name in ["method"] if name in table] if by is None else list(by)
    if missing := {x, *y, *by} - set(table):
        raise ValueError(f"the table has no column {missing.pop()!r}, only {', '.join(table)}")
    figure = create_figure(5.5 * len(y), 4.4)
    for axes, name in zip(figure.subplots(1, len(y), squeeze=False)[0], y, strict=True):
        positive_rows = table[(table[name] > 0) & (table[x] > 0)]
        for labels, rows in (
            positive_rows.groupby(by, dropna=False) if by else [((), positive_rows)]
        ):
            if rows.empty:
                continue
            lower_quartile, median, upper_quartile = (
                rows.groupby(x)[name].quantile(q) for q in (0.25, 0.5, 0.75)
            )
            label_parts = [
                v if isinstance(v, str) else f"{k}={v}" for k, v in zip(by, labels, strict=True)
            ]
            if len(median) > 1:
                label_parts.append(
                    f"slope {np.polyfit(np.log(median.index), np.log(median), 1)[0]:.2f}"
                )
            (line,) = axes.plot(median, "o-", label=" " + escape_mathtext(", ".join(label_parts)))
            axes.fill_between(
                median.index,
                lower_quartile,
                upper_quartile,
                color=line.get_color(),
                alpha=0.2,
                linewidth=0,
            )
        axes.set(xlabel=escape_mathtext(x), ylabel=escape_mathtext(name))
        if axes.lines:
            axes.set(xscale="log", yscale="log")
            axes.legend()
        axes.grid(alpha=0.3)
    return figure
