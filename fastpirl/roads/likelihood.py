"""The exact likelihood of trips, over all routes between their first and last links."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from .kernels.graphs import build_shortest_path_tree
from .network import Network, Weights
from .od_pairs import OriginDestinationPairs

# Each trip is a sequence of link indices.
TripList = Sequence[ArrayLike] | Array


class Trips:
    """Validated trips. A trip ends on first reaching its last link, so any later cycle is truncated."""

    def __init__(self, network: Network, trips: TripList) -> None:
        validation.validate_type("network", network, Network)
        if not isinstance(trips, list | tuple | np.ndarray) or len(trips) == 0:
            raise ValueError("trips must be a list of at least one sequence of link indices")
        arrays = [np.asarray(trip) for trip in trips]
        for index, trip in enumerate(arrays):
            if trip.ndim != 1 or len(trip) == 0 or trip.dtype.kind not in "iuf":
                raise ValueError(
                    f"trip {index} must be a sequence of one or more link indices, "
                    f"got shape {trip.shape} and dtype {trip.dtype}"
                )
        links = np.concatenate(arrays)
        lengths = np.array([len(trip) for trip in arrays])
        trip_indices = np.repeat(np.arange(len(trips)), lengths)
        start_indices = lengths.cumsum() - lengths
        rows = np.arange(len(links)) - start_indices[trip_indices]
        turns = _find_trip_turns(network, links, trip_indices, rows)
        links = links.astype(np.int64)
        destinations = links[start_indices + lengths - 1]
        arrival_rows = np.minimum.reduceat(
            np.where(links == destinations[trip_indices], rows, len(links)), start_indices
        )
        if (arrives_early := arrival_rows + 1 < lengths).any():
            warnings.warn(
                f"{arrives_early.sum()} trips pass their last link early, and end there; "
                f"the first is trip {arrives_early.argmax()}",
                stacklevel=3,
            )
        is_retained = rows <= arrival_rows[trip_indices]
        self.network = network
        self.od_pairs = OriginDestinationPairs(network, links[start_indices], destinations)
        self.links = links[is_retained]
        self.offsets = np.append(0, (arrival_rows + 1).cumsum())
        self.turns = turns[is_retained & (rows > 0)]
        self.trip_indices = trip_indices[is_retained & (rows > 0)]
        self.turn_counts = np.bincount(self.turns, minlength=len(network.from_link)).astype(float)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Array:
        return self.links[self.offsets[index] : self.offsets[index + 1]]

    def compute_log_likelihood(
        self, costs: Array, with_gradient: bool = True
    ) -> tuple[float, Array]:
        """The sum over the trips, and its gradient with respect to `costs` (empty unless `with_gradient`)."""
        log_z, counts = self.od_pairs.compute_log_partition(costs, with_gradient)
        value = -float((self.turn_counts * costs).sum() + log_z.sum())
        return value, counts - self.turn_counts if with_gradient else counts

    def compute_trip_log_likelihoods(self, costs: Array) -> tuple[Array, Array]:
        """Each trip's log-likelihood, and the gradient of their sum with respect to `costs`."""
        log_z, counts = self.od_pairs.compute_log_partition(costs, True)
        trip_costs = np.bincount(self.trip_indices, costs[self.turns], len(self))
        return -trip_costs - log_z, counts - self.turn_counts


def _find_trip_turns(network: Network, links: Array, trip_indices: Array, rows: Array) -> Array:
    """The turn into each of the concatenated `links`, given its trip index and its row in that trip."""

    def format_location(k: int) -> str:
        return f"trip {trip_indices[k]}, row {rows[k]}: the trip"

    is_known = (links >= 0) & (links < network.n_links) & (links == np.floor(links))
    validation.validate_rows(
        "trips",
        ~is_known,
        lambda k: f"{format_location(k)} has an unknown link: the network has no link {links[k]}",
    )
    links = links.astype(np.int64)
    turns = np.append(-1, network.turns(links[:-1], links[1:]))
    validation.validate_rows(
        "trips",
        (turns < 0) & (rows > 0),
        lambda k: (
            f"{format_location(k)} has {_describe_gap(network, links[k - 1], links[k])}; "
            "read_trips splits trips at gaps"
        ),
    )
    return turns


def _describe_gap(network: Network, from_link: int, to_link: int) -> str:
    """The error text for two consecutive links that no turn connects."""
    costs = np.ones(len(network.from_link))
    origins = np.array([from_link])
    is_reachable = np.isfinite(
        build_shortest_path_tree(network.graph, costs, int(to_link), origins)[0][from_link]
    )
    relation = "does not follow" if is_reachable else "cannot be reached from"
    return f"a gap: link {network.label(to_link)} {relation} link {network.label(from_link)}"


def log_likelihood(
    network: Network, weights: Weights, trips: TripList, *, effects: ArrayLike | None = None
) -> tuple[float, Array]:
    """Σ ln P(trip | its first and last link), exact over all routes, and its gradient.

    Parameters
    ----------
    network : Network
    weights : (F,) or dict by name
        If they are too small to keep the sum over routes finite, a ValueError is raised.
    trips : list of sequences of link indices
        A trip ends on first reaching its last link.
    effects : (n_turns,), optional
        Added to the turns' costs.

    Returns
    -------
    value : float
    gradient : (F,)

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> value, gradient = fp.roads.log_likelihood(network, [0.0], [[0, 1, 3]])
    >>> round(value, 3), gradient.round(3).tolist()  # ln ½; a higher weight would favour the trip
    (-0.693, [0.5])
    """
    value, gradient = Trips(network, trips).compute_log_likelihood(
        network.turn_costs(weights, effects)
    )
    return value, np.einsum("t,tf->f", gradient, network.features)


def log_partition(
    network: Network,
    weights: Weights,
    origins: ArrayLike,
    destinations: ArrayLike,
    *,
    effects: ArrayLike | None = None,
) -> Array:
    """ln Σ exp(−cost) over all routes from each origin to its destination.

    Parameters
    ----------
    network : Network
    weights : (F,) or dict by name
    origins, destinations : int or (n,)
        Link indices. A scalar is broadcast against the other argument.
    effects : (n_turns,), optional
        Added to the turns' costs.

    Returns
    -------
    (n,) array
        −∞ where there is no route.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> fp.roads.log_partition(network, [1.0], 0, 3).round(3).tolist()  # ln(e⁻¹ + e⁻²)
    [-0.687]
    """
    return OriginDestinationPairs(network, origins, destinations).compute_log_partition(
        network.turn_costs(weights, effects), False
    )[0]


def expected_counts(
    network: Network,
    weights: Weights,
    origins: ArrayLike,
    destinations: ArrayLike,
    *,
    effects: ArrayLike | None = None,
) -> Array:
    """How often each turn is expected to be taken.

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
    (n_turns,) array
        Summed over one trip for each pair.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> fp.roads.expected_counts(network, [1.0], 0, 3).round(2).tolist()
    [0.73, 0.27, 0.73, 0.27]
    """
    od_pairs = OriginDestinationPairs(network, origins, destinations)
    log_z, counts = od_pairs.compute_log_partition(network.turn_costs(weights, effects), True)
    if np.isinf(log_z).any():
        raise od_pairs.build_unreachable_error(int(log_z.argmin()))
    return counts
