"""Most probable, shortest and sampled routes, and their overlap with observed trips."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from .kernels import graphs
from .likelihood import Trips
from .network import Network, Weights
from .od_pairs import OriginDestinationPairs

# A random walk is drawn in chunks of doubling length; this many total about 2²⁴ links.
MAX_WALK_CHUNKS = 18


def find_shortest_routes(od_pairs: OriginDestinationPairs, costs: Array) -> list[Array]:
    """The links of each pair's shortest route, by Dijkstra's algorithm. `costs` must be non-negative."""
    graph = od_pairs.network.graph
    routes = {}
    for destination, pair_indices in od_pairs.group_by_destination():
        origins = od_pairs.origins[pair_indices]
        costs_to_go, next_turns, _ = graphs.build_shortest_path_tree(
            graph, costs, destination, origins
        )
        for index, origin in zip(pair_indices, origins, strict=True):
            if costs_to_go[origin] == np.inf:
                raise od_pairs.build_unreachable_error(index)
            routes[index] = np.append(
                origin, graph.to_link[graphs.trace_path_to_root(graph, next_turns, origin)]
            )
    return [routes[index] for index in range(len(routes))]


def find_most_probable_routes(od_pairs: OriginDestinationPairs, costs: Array) -> list[Array]:
    if costs.min() < 0:
        # Johnson's reweighting: ln Σ G[link, ·] is a potential that makes every cost non-negative
        # and keeps the ranking of routes.
        network = od_pairs.network
        potential = od_pairs.build_factorization(costs).compute_log_sums(slice(None), to_links=True)
        costs = np.maximum(costs + potential[network.from_link] - potential[network.to_link], 0)
    return find_shortest_routes(od_pairs, costs)


def likeliest(
    network: Network,
    weights: Weights,
    origins: ArrayLike,
    destinations: ArrayLike,
    *,
    effects: ArrayLike | None = None,
) -> list[Array]:
    """The most probable route from each origin to its destination.

    Parameters
    ----------
    network : Network
    weights : (F,) or dict by name
    origins, destinations : int or (n,)
        Link indices. A scalar is broadcast against the other argument. Each pair must have a route.
    effects : (n_turns,), optional
        Added to the turns' costs.

    Returns
    -------
    list of n arrays
        Each route's link indices, with both ends.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> fp.roads.likeliest(network, [1.0], 0, 3)[0].tolist()
    [0, 1, 3]
    """
    return find_most_probable_routes(
        OriginDestinationPairs(network, origins, destinations), network.turn_costs(weights, effects)
    )


def sample(
    network: Network,
    weights: Weights,
    origins: ArrayLike,
    destinations: ArrayLike,
    *,
    effects: ArrayLike | None = None,
    seed: int = 0,
) -> list[Array]:
    """Draw one route from each origin to its destination, with probability ∝ exp(−cost).

    Parameters
    ----------
    network : Network
    weights : (F,) or dict by name
    origins, destinations : int or (n,)
        Link indices. A scalar is broadcast against the other argument. Each pair must have a route.
    effects : (n_turns,), optional
        Added to the turns' costs.
    seed : int, default 0

    Returns
    -------
    list of n arrays
        Each route's link indices, with both ends.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> routes = fp.roads.sample(network, [1.0], [0] * 50, 3)
    >>> sorted({tuple(route.tolist()) for route in routes})
    [(0, 1, 3), (0, 2, 3)]
    """
    od_pairs = OriginDestinationPairs(network, origins, destinations)
    costs = network.turn_costs(weights, effects)
    factors = od_pairs.build_factorization(costs)
    rng = np.random.default_rng(validation.validate_seed(seed))
    routes = {}
    for destination, pair_indices in od_pairs.group_by_destination():
        log_z = factors.compute_log_sums(destination, to_links=True)
        for index in pair_indices:
            chunks = [od_pairs.origins[index : index + 1]]
            if log_z[chunks[0][0]] == -np.inf:
                raise od_pairs.build_unreachable_error(index)
            while (link := chunks[-1][-1]) != destination:
                if len(chunks) == MAX_WALK_CHUNKS:
                    raise ValueError(
                        "a sampled route exceeded ten million links: the weights are close to divergence"
                    )
                uniforms = rng.random(64 << len(chunks))
                chunks.append(
                    graphs.sample_random_walk(
                        network.graph, costs, log_z, link, destination, uniforms
                    )
                )
            routes[index] = np.concatenate(chunks)
    return [routes[index] for index in range(len(routes))]


def compute_match_scores(trips: Trips, routes: Sequence[Array]) -> dict[str, float]:
    """Matching, the mean fraction of a trip's distance that lies on its route, and 90% Match."""
    n = trips.network.n_links
    network = trips.network
    trip_indices = np.repeat(np.arange(len(trips)), np.diff(trips.offsets))
    is_on_route = np.isin(
        trip_indices * n + trips.links,
        np.concatenate([i * n + route for i, route in enumerate(routes)]),
    )
    # With this floor, a trip whose links all have zero length weights them equally.
    lengths = np.maximum(np.ones(n) if network.lengths is None else network.lengths, 1e-12)[
        trips.links
    ]
    fractions = np.bincount(trip_indices, lengths * is_on_route) / np.bincount(
        trip_indices, lengths
    )
    return {
        "matching": float(fractions.mean()),
        "match_90": float((fractions >= 0.9 - 1e-12).mean()),
    }
