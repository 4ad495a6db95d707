"""The baseline route models of Ziebart et al. (2008), and their comparison."""

import warnings
from typing import Any

import numpy as np

from ..core import validation
from ..core.arrays import Array
from .geometry import concatenate_ranges
from .kernels import graphs
from .learning import compute_feature_scales, learn
from .likelihood import TripList, Trips
from .network import Network
from .od_pairs import OriginDestinationPairs
from .routing import compute_match_scores, find_shortest_routes

# Keeps every cost positive, so that a shortest path never takes a zero-cost detour.
MIN_TURN_COST = 1e-9
MARGIN_ITERATIONS = 400
MARGIN_BATCH_SIZE = 32


def fit_max_margin(trips: Trips, features: Array, seed: int) -> Array:
    """Maximum margin planning (Ratliff, Bagnell and Zinkevich 2006), by averaged subgradient steps.

    The loss of a route, and so its required margin, is its distance on links that are not in the trip.
    """
    network = trips.network
    rng = np.random.default_rng(seed)
    graph = network.graph
    lengths = np.ones(network.n_links) if network.lengths is None else network.lengths
    margins = lengths[network.to_link] / max(lengths.mean(), 1e-300)
    weights = np.ones(features.shape[1])
    squared_gradient_sum = np.full(features.shape[1], 1e-12)
    weight_sum = 0 * features[0]
    for step in range(MARGIN_ITERATIONS):
        costs = np.einsum("tf,f->t", features, weights) + MIN_TURN_COST
        gradient = 1e-3 * weights
        discounted_costs = np.maximum(costs - margins, MIN_TURN_COST)
        for index in rng.integers(len(trips), size=MARGIN_BATCH_SIZE):
            links = trips[index]
            trip_turns = network.turns(links[:-1], links[1:])
            loss_augmented_costs = discounted_costs.copy()
            loss_augmented_costs[trip_turns] = costs[trip_turns]
            next_turns = graphs.build_shortest_path_tree(
                graph, loss_augmented_costs, int(links[-1]), links[:1]
            )[1]
            predicted_turns = graphs.trace_path_to_root(graph, next_turns, links[0])
            gradient = (
                gradient
                + (features[trip_turns].sum(axis=0) - features[predicted_turns].sum(axis=0))
                / MARGIN_BATCH_SIZE
            )
        squared_gradient_sum += gradient**2
        weights = np.maximum(weights - gradient / np.sqrt(squared_gradient_sum), 0)
        weight_sum = weight_sum + weights * (2 * step >= MARGIN_ITERATIONS)
    return weight_sum / (MARGIN_ITERATIONS / 2)


class ActionModel:
    """P(turn | link) ∝ exp(−Q*), where Q* is the minimum cost-to-go through that turn."""

    def __init__(self, trips: Trips) -> None:
        self.trips = trips
        self.graph = trips.network.graph
        destinations = trips.od_pairs.destinations[trips.trip_indices]
        steps = OriginDestinationPairs(
            trips.network, self.graph.from_link[trips.turns], destinations
        )
        self.decisions = []
        for destination, indices in steps.group_by_destination():
            observed_turns = trips.turns[indices]
            links, counts = np.unique(self.graph.from_link[observed_turns], return_counts=True)
            self.decisions.append(
                (destination, observed_turns, counts, *self._get_outgoing_turns(links))
            )

    def _get_outgoing_turns(self, links: Array) -> tuple[Array, Array]:
        """The turns out of `links`, and each link's out-degree."""
        offsets = self.graph.out_offsets[links]
        out_degrees = np.diff(self.graph.out_offsets)[links]
        return self.graph.out_turns[concatenate_ranges(offsets, out_degrees)], out_degrees

    def _compute_surprisals(
        self, costs: Array, costs_to_go: Array, turns: Array, out_degrees: Array
    ) -> Array:
        """−ln P of each of `turns`."""
        values = np.minimum(costs[turns] + costs_to_go[self.graph.to_link[turns]], 1e300)
        offsets = out_degrees.cumsum() - out_degrees
        values -= np.repeat(np.minimum.reduceat(values, offsets), out_degrees)
        return values + np.repeat(np.log(np.add.reduceat(np.exp(-values), offsets)), out_degrees)

    def evaluate_loss(self, costs: Array) -> tuple[float, Array]:
        """The mean −ln P of a trip, and its gradient with respect to `costs`."""
        graph = self.graph
        total = 0.0
        flows = np.zeros(len(costs))
        for destination, observed_turns, counts, turns, out_degrees in self.decisions:
            costs_to_go, next_turns, order = graphs.build_shortest_path_tree(
                graph, costs, destination, graph.to_link[turns]
            )
            surprisals = self._compute_surprisals(costs, costs_to_go, turns, out_degrees)
            observed_counts = np.bincount(observed_turns, minlength=len(costs))[turns]
            count_residuals = observed_counts - np.repeat(counts, out_degrees) * np.exp(-surprisals)
            total += float(observed_counts @ surprisals)
            flows[turns] += count_residuals
            graphs.accumulate_tree_flows(
                graph,
                next_turns,
                order,
                np.bincount(graph.to_link[turns], count_residuals, len(next_turns)),
                flows,
            )
        return total / len(self.trips), flows / len(self.trips)

    def fit_weights(self, features: Array) -> Array:
        from scipy.optimize import minimize

        def evaluate_objective(weights: Array) -> tuple[float, Array]:
            value, flows = self.evaluate_loss(
                np.einsum("tf,f->t", features, weights) + MIN_TURN_COST
            )
            return value, np.einsum("t,tf->f", flows, features)

        start = np.ones(features.shape[1])
        return minimize(
            evaluate_objective, start, jac=True, bounds=[(0, None)] * len(start), tol=1e-6
        ).x

    def find_most_probable_routes(self, costs: Array) -> list[Array]:
        od_pairs = self.trips.od_pairs
        routes: dict[int, Array] = {}
        turns, out_degrees = self._get_outgoing_turns(
            np.flatnonzero(np.diff(self.graph.out_offsets))
        )
        for destination, indices in od_pairs.group_by_destination():
            costs_to_go = graphs.build_shortest_path_tree(
                self.graph, costs, destination, indices[:0]
            )[0]
            surprisals = np.empty(len(costs))
            surprisals[turns] = self._compute_surprisals(costs, costs_to_go, turns, out_degrees)
            destination_pairs = OriginDestinationPairs(
                od_pairs.network, od_pairs.origins[indices], destination
            )
            routes |= dict(
                zip(indices, find_shortest_routes(destination_pairs, surprisals), strict=True)
            )
        return [routes[index] for index in range(len(routes))]


def compare(
    network: Network,
    training: TripList,
    test: TripList,
    *,
    turn_effects: bool = False,
    seed: int = 0,
) -> dict[str, dict[str, Any]]:
    """Fit the five route models of Ziebart et al., and score them on test trips.

    Parameters
    ----------
    network : Network
        Its features must not be negative.
    training, test : list of sequences of link indices
    turn_effects : bool, default False
        Also score "MaxEnt with turn effects".
    seed : int, default 0
        For the minibatches of maximum margin planning.

    Returns
    -------
    dict
        For each model, the scores of `RouteFit.evaluate`. "log_prob" is None for a model that
        gives no probabilities.

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI.

    Ratliff, Bagnell and Zinkevich (2006), for "Max Margin".

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> table = fp.roads.compare(network, [[0, 1, 3]] * 3 + [[0, 2, 3]], [[0, 1, 3]])
    >>> list(table)
    ['Time-based', 'Max Margin', 'Action', 'Action (costs)', 'MaxEnt paths']
    >>> round(table["MaxEnt paths"]["log_prob"], 2)  # ln ¾
    -0.29
    """
    training_trips = Trips(network, training)
    test_trips = Trips(network, test)
    if (network.features < 0).any():
        raise ValueError(
            "the baselines use Dijkstra's algorithm, so they need features that are not negative; "
            f"the minimum of network.features is {network.features.min():.6g}"
        )
    if len(training_trips.turns) == 0 or len(test_trips.turns) == 0:
        raise ValueError(
            "training and test must each contain a turn, "
            f"got {len(training_trips.turns)} and {len(test_trips.turns)} turns"
        )
    features = network.features / compute_feature_scales(network)

    def score_shortest_routes(costs: Array) -> dict[str, Any]:
        return compute_match_scores(
            test_trips, find_shortest_routes(test_trips.od_pairs, costs + MIN_TURN_COST)
        ) | {"log_prob": None}

    seconds = np.ones(network.n_links) if network.seconds is None else network.seconds
    action_model = ActionModel(test_trips)
    costs = features @ ActionModel(training_trips).fit_weights(features) + MIN_TURN_COST
    table = {
        "Time-based": score_shortest_routes(seconds[network.to_link]),
        "Max Margin": score_shortest_routes(
            features @ fit_max_margin(training_trips, features, validation.validate_seed(seed))
        ),
        "Action": compute_match_scores(test_trips, action_model.find_most_probable_routes(costs))
        | {"log_prob": -action_model.evaluate_loss(costs)[0]},
        "Action (costs)": score_shortest_routes(costs),
    }
    for name, has_effects in [("MaxEnt paths", False), ("MaxEnt with turn effects", True)][
        : 1 + turn_effects
    ]:
        fit = learn(
            network,
            [training_trips[i] for i in range(len(training_trips))],
            turn_effects=has_effects,
        )
        if not fit.converged:
            warnings.warn(f"{name}: {fit.message}", stacklevel=2)
        table[name] = fit.evaluate([test_trips[i] for i in range(len(test_trips))])
    return table
