"""Colours and helpers shared by the figures."""

from pathlib import Path

from matplotlib.figure import Figure, FigureBase, SubFigure

from ..estimators.estimate import Estimate
from ..io.files import write_atomically

DEMO_COLOR = "#0072b2"
PLAN_COLOR = "#d55e00"
OBSTACLE_COLOR = "#555555"
MAX_WEIGHTS = 30
WEIGHTS_PER_COLUMN = 10


def create_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def create_subfigures(figure: Figure, *widths: float) -> list[SubFigure]:
    return list(figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths)[0])


def escape_mathtext(text: str) -> str:
    """A user's name, escaped so that Matplotlib does not parse it as mathtext."""
    return (text if text.isprintable() else repr(text)).replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower() or "png", dpi=110)


def draw_weights(panel: FigureBase, estimate: Estimate) -> None:
    """The first `MAX_WEIGHTS` weights and their 95% intervals, on separate axes since their units differ."""
    weight_count = min(len(estimate.weights), MAX_WEIGHTS)
    intervals = None if estimate.stderr is None else estimate.intervals()
    column_count = -(-weight_count // WEIGHTS_PER_COLUMN)
    grid = panel.add_gridspec(max(-(-weight_count // column_count), 5), column_count)
    for j, (name, weight) in enumerate(
        zip(estimate.names[:weight_count], estimate.weights, strict=False)
    ):
        axes = panel.add_subplot(grid[j % grid.nrows, j // grid.nrows])
        is_unidentified = name in estimate.unidentified
        if intervals is not None:
            axes.plot(
                intervals[j], [0, 0], color=DEMO_COLOR, linestyle=":" if is_unidentified else "-"
            )
        axes.plot(
            weight,
            0,
            "o",
            color=DEMO_COLOR,
            markerfacecolor="white" if is_unidentified else DEMO_COLOR,
        )
        axes.axvline(0, color="0.7", linewidth=0.8)
        label = (
            escape_mathtext(name)
            + f" = {weight:.4g}" * (column_count == 1)
            + " (not identified)" * is_unidentified
        )
        axes.set_title(label, loc="left", fontsize=9 if column_count == 1 else 7, pad=2)
        axes.set_yticks([])
        axes.locator_params(axis="x", nbins=5 // column_count + 1)
        axes.tick_params(labelsize=7)
        axes.spines[["left", "top", "right"]].set_visible(False)
    title = "Weights" if intervals is None else "Weights and 95% intervals"
    panel.suptitle(title + f" (first {weight_count})" * (len(estimate.weights) > weight_count))
