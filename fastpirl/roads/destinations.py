"""Destination prediction from counts of the training trips, pooled with the route model."""

import numpy as np

from ..core.arrays import Array
from .likelihood import Trips

# The fraction of the destination prior that is uniform over all links.
UNIFORM_PRIOR_FRACTION = 0.05
# Candidate concentrations of the Dirichlet prior, in pseudo-counts.
PRIOR_CONCENTRATIONS = np.geomspace(0.1, 1e6, 29)
# With this many trips through a link, its counts get half of their maximum pooling weight.
HALF_WEIGHT_TRIP_COUNT = 10


def count_passages(trips: Trips) -> Array:
    """(n, 4): link, destination, and the counts of trips to it that left, and started on, the link."""
    n = trips.network.n_links
    od_pairs = trips.od_pairs
    # A trip counts once on each link, whatever its loops.
    trip_indices, links = np.divmod(
        np.unique(trips.trip_indices * n + trips.network.from_link[trips.turns]), n
    )
    keys, key_indices = np.unique(
        links * n + od_pairs.destinations[trip_indices], return_inverse=True
    )
    origin_key_indices = key_indices[links == od_pairs.origins[trip_indices]]
    counts = (
        np.bincount(indices, minlength=len(keys)) for indices in (key_indices, origin_key_indices)
    )
    return np.column_stack([*np.divmod(keys, n), *counts])


def compute_arrival_frequencies(arrivals: Array, n_held_out: int = 0) -> Array:
    """Each link's smoothed fraction of `arrivals`, excluding `n_held_out` of its own."""
    frequencies = (arrivals - n_held_out) / max(arrivals.sum() - n_held_out, 1)
    return (1 - UNIFORM_PRIOR_FRACTION) * frequencies + UNIFORM_PRIOR_FRACTION / len(arrivals)


class CountTable:
    """P(destination | link), from counts under a Dirichlet prior.

    The prior's concentration maximises the leave-one-out likelihood of the training trips.
    """

    def __init__(self, links: Array, destinations: Array, counts: Array, arrivals: Array) -> None:
        order = np.argsort(links, kind="stable")
        order = order[counts[order] > 0]
        links = links[order]
        destinations = destinations[order]
        counts = counts[order]
        self.links = links
        self.destinations = destinations
        self.counts = counts
        self.totals = np.bincount(links, counts, len(arrivals))
        totals = self.totals[links]
        base_probabilities = compute_arrival_frequencies(arrivals, 1)[destinations]
        scores = [
            counts
            @ np.log(
                (counts - 1 + concentration * base_probabilities) / (totals - 1 + concentration)
            )
            for concentration in PRIOR_CONCENTRATIONS
        ]
        self.concentration = PRIOR_CONCENTRATIONS[np.argmax(scores)]

    def compute_probabilities(self, link: int, prior: Array) -> Array:
        """(n_links,): the posterior predictive distribution of the destination, with base measure `prior`."""
        rows = slice(*np.searchsorted(self.links, [link, link + 1]))
        unnormalized = self.concentration * prior
        unnormalized[self.destinations[rows]] += self.counts[rows]
        return unnormalized / unnormalized.sum()


class DestinationPredictor:
    """Predicts from the counts of a fit. Without passages, the prior is the same for all origins."""

    def __init__(self, arrivals: Array, passages: Array | None) -> None:
        links, destinations, passage_counts, origin_counts = (
            (np.empty((0, 4)) if passages is None else passages).astype(int).T
        )
        self.arrival_frequencies = compute_arrival_frequencies(arrivals)
        self.origin_counts = CountTable(links, destinations, origin_counts, arrivals)
        self.link_counts = CountTable(links, destinations, passage_counts, arrivals)

    def predict_from_counts(self, links: Array) -> Array:
        """The baseline: the smoothed destination counts of the training trips through `links[-1]`."""
        return self.link_counts.compute_probabilities(links[-1], self.arrival_frequencies)

    def predict_from_model(
        self, links: Array, log_z_from_first: Array, log_z_from_last: Array
    ) -> Array:
        """P(destination | `links`), given ln Z from the first and the last of `links` to every link."""
        is_possible = np.isfinite(log_z_from_last)
        # A trip ends on first reaching its destination, which excludes the links that it has left.
        is_possible[links[:-1]] = False
        if not is_possible.any():
            raise ValueError(
                "partial_trip has no possible destination: it has left every link reachable from its last"
            )
        log_ratios = log_z_from_last[is_possible] - log_z_from_first[is_possible]
        unnormalized = np.zeros(len(is_possible))
        prior = self.origin_counts.compute_probabilities(links[0], self.arrival_frequencies)
        unnormalized[is_possible] = prior[is_possible] * np.exp(log_ratios - log_ratios.max())
        # Logarithmic opinion pool of the model's posterior and the empirical counts, which correct for
        # misspecified costs. On a link with no counts it equals the posterior.
        n_trips = self.link_counts.totals[links[-1]]
        count_weight = 0.5 * n_trips / (n_trips + HALF_WEIGHT_TRIP_COUNT)
        pooled = (unnormalized / unnormalized.sum()) ** (
            1 - count_weight
        ) * self.predict_from_counts(links) ** count_weight
        return pooled / pooled.sum()
