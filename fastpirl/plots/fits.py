"""The figure of a fit: demos against their plans, the residuals, and the weights."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure, FigureBase

from ..api import solve
from ..core.arrays import Array
from ..fit import Fit
from ..model.problem import Problem
from .common import (
    DEMO_COLOR,
    PLAN_COLOR,
    create_figure,
    create_subfigures,
    draw_weights,
    escape_mathtext,
)
from .movements import (
    MAX_COORDINATES,
    PathGroups,
    draw_obstacles,
    draw_paths,
    draw_scene,
    get_coordinate_labels,
    is_spatial,
)

OUTLIER_COLOR = "#cc79a7"
# The maximum number of demos in one shared panel, and in separate panels.
MAX_OVERLAID_DEMOS = 24
MAX_PANELS = 12
N_DRAWS = 200


class DemoPlanPair(NamedTuple):
    """A demo and the minimum-cost path of its problem."""

    name: str
    problem: Problem
    demo: Array
    plan: Array
    is_outlier: bool
    # (2, N + 1, D): the 5th and 95th percentiles of the model's draws
    prediction_band: Array | None


def _compute_prediction_band(fit: Fit, problem: Problem) -> Array:
    return np.quantile(
        [draw.positions for draw in fit.draw(N_DRAWS, problem=problem)], [0.05, 0.95], axis=0
    )


def _build_demo_plan_pairs(fit: Fit, max_count: int) -> list[DemoPlanPair]:
    """Pairs for up to `max_count` demos: at most half outliers, and the rest evenly spaced inliers."""
    demos = fit.demos
    is_outlier = np.isin(fit.demos.input_indices, fit.outliers)
    outlier_indices = np.flatnonzero(is_outlier)[: max_count // 2]
    inlier_indices = np.flatnonzero(~is_outlier)
    positions = np.linspace(
        0, len(inlier_indices) - 1, min(max_count - len(outlier_indices), len(inlier_indices))
    ).round()
    weights = dict(zip(fit.names, fit.weights, strict=True))
    pairs = list[DemoPlanPair]()
    for k in np.union1d(outlier_indices, inlier_indices[positions.astype(int)]):
        problem = demos.build_demo_problem(fit.problem, k)
        path = solve(problem, weights, theta=demos.thetas[k]).path
        band = (
            None
            if fit.covariance is None or fit.temperature == 0 or len(pairs) >= MAX_PANELS
            else _compute_prediction_band(fit, problem)
        )
        pairs.append(
            DemoPlanPair(demos.names[k], problem, demos.recorded[k], path, is_outlier[k], band)
        )
    return pairs


def _group_paths(pairs: list[DemoPlanPair]) -> PathGroups:
    groups = [
        ("demos", DEMO_COLOR, [pair.demo for pair in pairs if not pair.is_outlier]),
        ("outliers", OUTLIER_COLOR, [pair.demo for pair in pairs if pair.is_outlier]),
        ("plans", PLAN_COLOR, [pair.plan for pair in pairs]),
    ]
    return [group for group in groups if group[2]]


def _draw_demo_panels(panel: FigureBase, pairs: list[DemoPlanPair]) -> None:
    """One panel per demo, with that demo's obstacles."""
    column_count = int(np.ceil(np.sqrt(len(pairs)) - 0.5))
    for k, pair in enumerate(pairs):
        projection = "3d" if pair.plan.shape[1] == 3 else None
        axes = panel.add_subplot(
            -(-len(pairs) // column_count), column_count, k + 1, projection=projection
        )
        draw_obstacles(axes, pair.problem, pair.demo)
        draw_paths(axes, _group_paths([pair]), np.transpose)
        axes.set_title(escape_mathtext(pair.name) + " (outlier)" * int(pair.is_outlier), fontsize=8)
        axes.set_aspect("equal", adjustable="datalim")
        axes.tick_params(labelsize=7)
        if k == 0:
            axes.legend(loc="best", fontsize=7)


def _draw_residuals(panel: FigureBase, fit: Fit, pairs: list[DemoPlanPair]) -> None:
    names = get_coordinate_labels(fit.problem)[:MAX_COORDINATES]
    rows = panel.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    phases = np.linspace(0, 1, len(pairs[0].plan))
    bands = [pair.prediction_band - pair.plan for pair in pairs if pair.prediction_band is not None]
    for i, (axes, name) in enumerate(zip(rows, names, strict=True)):
        for pair in pairs:
            colour = OUTLIER_COLOR if pair.is_outlier else DEMO_COLOR
            axes.plot(phases, (pair.demo - pair.plan)[:, i], color=colour, linewidth=0.8)
        if all(np.isnan(pair.demo[:, i]).all() for pair in pairs):
            axes.text(0.5, 0.6, "not observed", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
        elif fit.noise is not None and fit.noise[i] > 0:
            axes.axhspan(-2 * fit.noise[i], 2 * fit.noise[i], color="0.88", zorder=0)
        if bands:
            axes.fill_between(
                phases, *np.mean(bands, axis=0)[..., i], color=PLAN_COLOR, alpha=0.15, linewidth=0
            )
        axes.axhline(0, color=PLAN_COLOR, linestyle="--", linewidth=0.8)
        axes.set_ylabel(name)
    rows[-1].set_xlabel("fraction of the duration")
    is_noisy = fit.noise is not None and (fit.noise > 0).any()
    panel.suptitle(
        "Demo − plan" + ", 90% band" * bool(bands) + ", 2 × noise (grey)" * bool(is_noisy)
    )


def plot_fit(fit: Fit) -> Figure:
    figure = create_figure(15, 7.5)
    demos = fit.demos
    scene_panel, residual_panel, weight_panel = create_subfigures(figure, 2, 1, 1)
    scenes_differ = len(demos.scenes or ()) > 1 or demos.start_times is not None
    if scenes_differ and is_spatial(fit.problem):
        _draw_demo_panels(scene_panel, pairs := _build_demo_plan_pairs(fit, MAX_PANELS))
    else:
        pairs = _build_demo_plan_pairs(fit, MAX_OVERLAID_DEMOS)
        draw_scene(scene_panel, demos.get_scene(fit.problem, 0), fit.weights, _group_paths(pairs))
    count_suffix = f" ({len(pairs)} of {len(demos):,})" * (len(pairs) < len(demos))
    scene_panel.suptitle("Demos and their plans" + count_suffix)
    _draw_residuals(residual_panel, fit, pairs)
    draw_weights(weight_panel, fit)
    return figure
