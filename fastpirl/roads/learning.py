"""Maximum-likelihood estimation of cost weights from trips."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..estimators.feasibility import find_feasible_start, negate_log_likelihood
from ..estimators.quasi_newton import maximize_likelihood
from ..optimize.centering import restore_offsets
from .centering import center_features
from .destinations import count_passages
from .effects import fit_effects
from .fit import RouteFit
from .likelihood import TripList, Trips
from .network import Network

# A log-likelihood: summed, or one for each trip.
Value = TypeVar("Value", float, Array)


def compute_feature_scales(network: Network) -> Array:
    """The RMS of each feature where it is not zero."""
    features = network.features
    mean_squares = np.einsum("tf,tf->f", features, features) / np.maximum(
        np.count_nonzero(features, axis=0), 1
    )
    return np.sqrt(np.where(mean_squares > 0, mean_squares, 1))


def _find_cyclic_turns(network: Network) -> Array:
    """(n_turns,): whether each turn lies on a cycle, that is, in a strongly connected component."""
    import scipy.sparse as sp
    from scipy.sparse.csgraph import connected_components

    edge_indices = network.from_link.astype(np.intc), network.to_link.astype(np.intc)
    adjacency = sp.csr_array((np.ones(len(edge_indices[0])), edge_indices), (network.n_links,) * 2)
    components = connected_components(adjacency, connection="strong")[1]
    return components[edge_indices[0]] == components[edge_indices[1]]


def learn(
    network: Network,
    trips: TripList,
    *,
    groups: Sequence[Hashable] | Array | None = None,
    turn_effects: bool | float = False,
    prior: float = 100.0,
    max_iter: int = 2000,
) -> RouteFit:
    """Learn the weights that maximise the likelihood of trips, under a weak prior.

    Parameters
    ----------
    network : Network
    trips : list of sequences of link indices
    groups : list, optional
        A label for each trip, such as a driver or a day. Standard errors are clustered by group.
    turn_effects : bool or float, default False
        Fit an additive cost for each turn. A number is the standard deviation of their Gaussian
        prior; True selects it on a 20% holdout of the trips.
    prior : float, default 100
        The standard deviation of the Gaussian prior on weight × RMS of the feature's non-zero values,
        after removing any offset that other features absorb.
    max_iter : int, default 2000
        The maximum number of L-BFGS iterations.

    Returns
    -------
    RouteFit

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> fit = fp.roads.learn(network, [[0, 1, 3]] * 30 + [[0, 2, 3]] * 10)
    >>> fit.weights.round(2).tolist()  # ln 3
    [1.1]
    """
    centered, carriers, offsets = center_features(
        validation.validate_type("network", network, Network)
    )
    training_trips = Trips(centered, trips)
    scales = compute_feature_scales(centered)
    effect_prior_std = (
        None
        if isinstance(turn_effects, bool)
        else validation.validate_positive("turn_effects", turn_effects)
    )
    groups = None if groups is None else validation.validate_groups(groups, len(training_trips))

    def evaluate_at_weights(
        log_likelihood: Callable[[Array], tuple[Value, Array]], weights: Array
    ) -> tuple[Value, Array]:
        value, gradient = log_likelihood(np.einsum("tf,f->t", centered.features, weights))
        return value, np.einsum("t,tf->f", gradient, centered.features)

    loss = negate_log_likelihood(
        partial(evaluate_at_weights, training_trips.compute_log_likelihood)
    )
    start = find_feasible_start(loss, centered.features[_find_cyclic_turns(network)], scales)
    # With turn effects, this covariance is a preconditioner, so it must be the inverse Hessian.
    trip_terms = (
        None
        if turn_effects
        else negate_log_likelihood(
            partial(evaluate_at_weights, training_trips.compute_trip_log_likelihoods)
        )
    )
    fields = maximize_likelihood(
        loss, start, scales, network.names, prior, max_iter, terms=trip_terms, groups=groups
    )
    if turn_effects:
        fields |= fit_effects(
            training_trips, fields, scales, effect_prior_std, prior, max_iter, groups
        )
    fields = restore_offsets(fields, carriers, offsets)
    fields["algorithm"] = "L-BFGS on the likelihood of maximum entropy IRL (recursive logit)"
    if turn_effects:
        fields["algorithm"] += " with Gaussian turn effects"
    arrivals = np.bincount(training_trips.od_pairs.destinations, minlength=network.n_links)
    method = "routes with turn effects" if turn_effects else "routes"
    costs = network.turn_costs(fields["weights"], fields.get("effects"))
    return RouteFit(
        method=method,
        n_demos=len(training_trips),
        network=network,
        arrivals=arrivals,
        passages=count_passages(training_trips),
        trips_log_likelihood=training_trips.compute_log_likelihood(costs, False)[0],
        **fields,
    )
