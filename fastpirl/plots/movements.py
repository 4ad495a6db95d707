"""Figures of paths and of their cost maps."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from ..core.arrays import Array
from ..fit import Fit
from ..model.features.obstacles import Obstacles
from ..model.problem import Problem
from ..solvers.solution import Solution
from .common import (
    DEMO_COLOR,
    OBSTACLE_COLOR,
    PLAN_COLOR,
    create_figure,
    create_subfigures,
    escape_mathtext,
)

COST_IMAGE_RESOLUTION = 120
MAX_COORDINATES = 12
PathGroups = Sequence[tuple[str, str, Sequence[Array]]]  # label, colour, paths


def _compute_extent(paths: PathGroups) -> Array:
    points = np.concatenate([path for _, _, group in paths for path in group])
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    margin = 0.15 * ((high - low).max() or 1)
    return np.array([low - margin, high + margin])


def _compute_cost_image(problem: Problem, weights: Array, extent: Array) -> Array:
    grid = np.stack(
        np.meshgrid(*np.linspace(extent[0], extent[1], COST_IMAGE_RESOLUTION).T), axis=-1
    ).reshape(-1, 2)
    return problem.simulator.compute_position_costs(grid, np.append(weights, 0)).reshape(
        COST_IMAGE_RESOLUTION, COST_IMAGE_RESOLUTION
    )


def _compute_obstacle_outlines(obstacles: Obstacles, centres: Array) -> list[Array]:
    """Closed curves around each obstacle, in every plane of two axes."""
    curves = []
    n_coordinates = obstacles.n_coordinates
    angles = np.linspace(0, 2 * np.pi, 65) + 1e-9
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    for centre, size, radius in zip(centres, obstacles.sizes, obstacles.radii, strict=True):
        for first, side in product(range(1 if n_coordinates == 2 else 3), (-0.5, 0.5)):
            plane = [first, (first + 1) % n_coordinates]
            curve = np.tile(centre + side * size, (len(circle), 1))
            curve[:, plane] = centre[plane] + np.sign(circle) * size[plane] / 2 + radius * circle
            curves.append(curve)
    return curves


def draw_obstacles(axes: Axes, problem: Problem, path: Array) -> None:
    """Draw each obstacle at the time when `path` is nearest; a moving one with its track and that point."""
    for obstacles in (f for f in problem.features if isinstance(f, Obstacles)):
        if obstacles.n_coordinates != path.shape[1]:
            continue
        tracks = obstacles.interpolate_centres(problem.policy.times[: len(path)])
        distances = np.linalg.norm(tracks - path[:, None], axis=2)
        nearest = np.nan_to_num(distances, nan=np.inf).argmin(axis=0)
        for curve in _compute_obstacle_outlines(
            obstacles, tracks[nearest, np.arange(len(nearest))]
        ):
            axes.plot(*curve.T, color=OBSTACLE_COLOR, linewidth=1)
        if obstacles.times is not None:
            for track in tracks.swapaxes(0, 1):
                axes.plot(*track.T, color=OBSTACLE_COLOR, linewidth=1, linestyle=":")
            axes.plot(*path[nearest].T, "o", color=OBSTACLE_COLOR, markersize=3, zorder=3)


def is_spatial(problem: Problem) -> bool:
    """Whether the path is a 2-D or 3-D position."""
    return problem.policy.goal is not None and len(problem.policy.start) in (2, 3)


def get_coordinate_labels(problem: Problem) -> list[str]:
    n_coordinates = len(problem.policy.start)
    default_names = (
        list("xyz"[:n_coordinates])
        if is_spatial(problem)
        else [f"x{i}" for i in range(n_coordinates)]
    )
    return [escape_mathtext(name) for name in problem.coordinates or default_names]


def draw_paths(axes: Axes, paths: PathGroups, project: Callable[..., Iterable[Array]]) -> None:
    for label, colour, group in paths:
        for index, path in enumerate(group):
            style = {
                "linestyle": "--" if colour == PLAN_COLOR else "-",
                "linewidth": 2 / len(group) ** 0.25,
            }
            axes.plot(*project(path), color=colour, label=None if index else label, **style)


def _draw_spatial_scene(
    panel: FigureBase,
    problem: Problem,
    weights: Array,
    paths: PathGroups,
    max_cost: float | None = None,
) -> Axes:
    n_coordinates = len(problem.policy.start)
    extent = _compute_extent(paths)
    axes = panel.add_subplot(projection="3d" if n_coordinates == 3 else None)
    is_static = all(getattr(feature, "times", None) is None for feature in problem.features)
    if (
        n_coordinates == 2
        and is_static
        and (image := _compute_cost_image(problem, weights, extent)).any()
    ):
        artist = axes.imshow(
            image,
            extent=tuple(extent.T.ravel()),
            origin="lower",
            cmap="Greys",
            vmax=max_cost,
            alpha=0.8,
        )
        panel.colorbar(artist, ax=axes, label="cost per second", shrink=0.8)
    draw_obstacles(axes, problem, paths[0][2][0])
    draw_paths(axes, paths, np.transpose)
    for axis, name in zip("xyz", get_coordinate_labels(problem), strict=False):
        axes.set(**{f"{axis}label": name})
    axes.set_aspect("equal")
    axes.legend(loc="best")
    return axes


def draw_scene(panel: FigureBase, problem: Problem, weights: Array, paths: PathGroups) -> None:
    """Draw 2-D or 3-D positions in space, and other paths as each coordinate against the phase."""
    n_coordinates = len(problem.policy.start)
    if is_spatial(problem):
        _draw_spatial_scene(panel, problem, weights, paths)
        return
    rows = panel.subplots(min(n_coordinates, MAX_COORDINATES), sharex=True, squeeze=False)[:, 0]
    for i, axes in enumerate(rows):
        draw_paths(axes, paths, lambda path, i=i: (np.linspace(0, 1, len(path)), path[:, i]))
        axes.set_ylabel(get_coordinate_labels(problem)[i])
    rows[0].legend(loc="best")
    rows[-1].set_xlabel("fraction of the duration")


def plot_solution(solution: Solution) -> Figure:
    figure = create_figure(6.5, 6)
    draw_scene(
        figure, solution.problem, solution.weights, [("best path", PLAN_COLOR, [solution.path])]
    )
    return figure


def plot_paper_figure(fit: Fit, demo: Solution, best: Solution) -> Figure:
    """Figure 1 of the paper: Δ^G, the true cost with the demo, the learned cost with its best path."""
    figure = create_figure(14, 4.2)
    progress_panel, true_panel, learned_panel = create_subfigures(figure, 1, 1, 1)
    axes = progress_panel.add_subplot()
    excess_costs = fit.history["true_gap"]
    axes.semilogy(
        np.arange(1, len(excess_costs) + 1),
        np.abs(excess_costs),
        "o-",
        color=DEMO_COLOR,
        markersize=3,
    )
    axes.set(
        xlabel="iteration", ylabel=r"$\Delta^G$", title="True excess cost of the best candidate"
    )
    axes.grid(alpha=0.3)
    observed = [("demo", DEMO_COLOR, [demo.path])]
    max_cost = _compute_cost_image(fit.problem, demo.weights, _compute_extent(observed)).max()
    _draw_spatial_scene(true_panel, fit.problem, demo.weights, observed, max_cost).set_title(
        "True cost"
    )
    planned = [("best path", PLAN_COLOR, [best.path])]
    _draw_spatial_scene(learned_panel, fit.problem, fit.weights, planned, max_cost).set_title(
        "Recovered cost"
    )
    return figure
