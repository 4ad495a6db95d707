"""Figures of road networks and of estimates that have no scene."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure, FigureBase

from ..core.arrays import Array
from ..estimators.estimate import Estimate
from ..roads.fit import RouteFit
from ..roads.geometry import Polylines, project_to_metres
from .common import PLAN_COLOR, create_figure, create_subfigures, draw_weights


def plot_weights(estimate: Estimate) -> Figure:
    figure = create_figure(6, 6)
    draw_weights(figure, estimate)
    return figure


def _draw_costs(panel: FigureBase, axes: Axes, fit: RouteFit, streets: Polylines) -> None:
    """Colour each link by the cost per kilometre of its cheapest incoming turn."""
    network = fit.network
    min_costs = np.full(fit.network.n_links, np.inf)
    np.minimum.at(min_costs, network.to_link, fit.turn_costs)
    lengths = streets.compute_lengths(geographic=False)
    costs_per_km = np.ma.masked_invalid(min_costs / np.maximum(lengths, 1e-3))
    lines = LineCollection(
        np.split(streets.points, streets.edges[1:-1]),
        array=costs_per_km,
        linewidths=np.clip(60 / network.n_links**0.5, 0.2, 2),
    )
    lines.set_clim(*np.percentile(costs_per_km.compressed(), [2, 90]))
    panel.colorbar(axes.add_collection(lines), ax=axes, label="cost per kilometre", shrink=0.7)


def plot_routes(
    fit: RouteFit, routes: Sequence[Array] = (), destinations: Array | None = None
) -> Figure:
    """A map of the costs, with routes (the first in bold) and destination probabilities, and the weights."""
    network = fit.network
    if network.geometry is None:
        return plot_weights(fit)
    figure = create_figure(13, 7)
    points = project_to_metres(network.lines.points, network.geographic) / 1000
    streets = network.lines._replace(points=points - points.min(axis=0))
    map_panel, weight_panel = create_subfigures(figure, 5, 2)
    axes = map_panel.add_subplot(aspect="equal", xlabel="km east", ylabel="km north")
    _draw_costs(map_panel, axes, fit, streets)
    for index, route in enumerate(routes[:200]):
        style = {"alpha": 0.2, "linewidth": 7} if index else {"linewidth": 3.5, "label": "route"}
        axes.plot(*streets.get_route_points(route).T, color=PLAN_COLOR, **style)
    if destinations is not None:
        is_likely = destinations > 1e-3 * destinations.max()
        positions = streets.endpoints[is_likely, 1]
        sizes = 300 * destinations[is_likely] / destinations.max()
        axes.scatter(
            positions[:, 0],
            positions[:, 1],
            s=sizes,
            color="crimson",
            alpha=0.6,
            zorder=3,
            label="destination probability",
        )
    axes.autoscale()
    if routes:
        axes.legend(loc="upper left")
    draw_weights(weight_panel, fit)
    return figure
