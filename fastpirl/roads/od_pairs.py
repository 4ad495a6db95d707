"""Partition functions and expected turn counts of origin-destination pairs."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..estimators.feasibility import DivergenceError
from .factorization import NumericFactorization, PairBatch
from .network import Network


def _find_reachable_links(network: Network, links: Array, backwards: bool) -> Array:
    import scipy.sparse as sp
    from scipy.sparse.csgraph import breadth_first_order

    n = network.n_links
    sources = network.to_link if backwards else network.from_link
    targets = network.from_link if backwards else network.to_link
    edge_indices = (
        np.append(sources, np.full(len(links), n)).astype(np.intc),
        np.append(targets, links).astype(np.intc),
    )
    order = breadth_first_order(
        sp.csr_array((np.ones(len(edge_indices[0])), edge_indices), (n + 1, n + 1)), n
    )[0]
    return np.bincount(order, minlength=n + 1)[:n] > 0


class OriginDestinationPairs:
    """Pairs of an origin and a destination. Z(o → d) = G[o, d]/G[d, d], as a route ends on arrival.

    `demand` (n,) is the number of trips of each pair, by default one.
    """

    def __init__(
        self,
        network: Network,
        origins: ArrayLike,
        destinations: ArrayLike,
        demand: ArrayLike | None = None,
    ) -> None:
        self.network = validation.validate_type("network", network, Network)
        origins = validation.validate_indices("origins", origins, network.n_links)
        destinations = validation.validate_indices("destinations", destinations, network.n_links)
        if len(origins) != len(destinations) and 1 not in (len(origins), len(destinations)):
            raise ValueError(
                f"there are {len(origins)} origins for {len(destinations)} destinations; "
                "expected equal counts, or a single one of either"
            )
        self.origins, self.destinations = np.broadcast_arrays(origins, destinations)
        n = len(self.origins)
        self.demand = (
            np.ones(n) if demand is None else validation.validate_array("demand", demand, n)
        )
        self._closed_turns: Array | None = None

    @cached_property
    def _required_entries(self) -> tuple[list[PairBatch], Array, Array]:
        """The entries of G needed: G[o, d] for each pair, then G[d, d] for each distinct d.

        Returns their batches, the index of each pair's G[d, d], and their coefficients.
        """
        is_destination = np.bincount(self.destinations) > 0
        unique_destinations = np.flatnonzero(is_destination)
        destination_ranks = (is_destination.cumsum() - 1)[self.destinations]
        pairs = (
            np.append(self.origins, unique_destinations),
            np.append(self.destinations, unique_destinations),
        )
        coefficients = np.append(self.demand, -np.bincount(destination_ranks, self.demand))
        return (
            list(self.network.symbolic_factorization.iterate_pair_batches(*pairs)),
            len(destination_ranks) + destination_ranks,
            coefficients,
        )

    def build_factorization(self, costs: Array) -> NumericFactorization:
        if self._closed_turns is None:
            try:
                return NumericFactorization(self.network.symbolic_factorization, costs)
            except DivergenceError:
                self._closed_turns = self._find_unreachable_turns()
                if not self._closed_turns.any():
                    raise
        return NumericFactorization(
            self.network.symbolic_factorization, np.where(self._closed_turns, np.inf, costs)
        )

    def _find_unreachable_turns(self) -> Array:
        """The turns that no route of these pairs can take. Closing them removes spurious divergence."""
        network = self.network
        unique_destinations = np.unique(self.destinations)
        is_on_route = _find_reachable_links(network, self.origins, False) & _find_reachable_links(
            network, unique_destinations, True
        )
        leaves_destination = np.isin(network.from_link, unique_destinations) & (
            len(unique_destinations) == 1
        )
        return ~(is_on_route[network.from_link] & is_on_route[network.to_link]) | leaves_destination

    def compute_log_partition(self, costs: Array, with_counts: bool) -> tuple[Array, Array]:
        """ln Z of each pair, and each turn's demand-weighted expected count (empty unless `with_counts`)."""
        batches, diagonal_indices, coefficients = self._required_entries
        factors = self.build_factorization(costs)
        log_entries = factors.compute_log_entries(batches, with_counts * coefficients)
        counts = factors.compute_turn_flows() if with_counts else np.empty(0)
        return log_entries[: len(diagonal_indices)] - log_entries[diagonal_indices], counts

    def group_by_destination(self) -> list[tuple[int, Array]]:
        """Each destination, with the indices of its pairs."""
        order = np.argsort(self.destinations, kind="stable")
        unique_destinations, start_indices = np.unique(self.destinations[order], return_index=True)
        return list(
            zip(unique_destinations.tolist(), np.split(order, start_indices[1:]), strict=False)
        )

    def build_unreachable_error(self, index: int) -> ValueError:
        origin = self.network.label(self.origins[index])
        destination = self.network.label(self.destinations[index])
        return ValueError(f"trip {index}: link {destination} cannot be reached from link {origin}")
