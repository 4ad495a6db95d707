"""Maximum-likelihood estimation of cost weights from demonstrations in an MDP."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..estimators.estimate import Estimate
from ..estimators.feasibility import find_feasible_start, negate_log_likelihood
from ..estimators.quasi_newton import maximize_likelihood
from ..optimize.centering import restore_offsets
from .centering import center_features
from .likelihood import OBJECTIVES, Demos, PooledLikelihood
from .model import MDP, Weights

DEFAULT_PRIOR = 100.0
# A feature has outliers if its scale exceeds its median deviation by this factor.
OUTLIER_RATIO = 10
MODEL_NAMES = {"causal": "maximum causal entropy IRL", "paths": "maximum entropy IRL"}


def log_likelihood(
    world: MDP | Sequence[MDP],
    weights: Weights,
    demos: Demos,
    *,
    objective: str = "likelihood",
    threads: int | None = None,
) -> tuple[float, Array]:
    """Σ ln π(aₜ | sₜ) over all demos, and its gradient.

    Parameters
    ----------
    world : MDP or list of MDP
        A list gives one MDP per demo, all with the same feature names.
    weights : (F,) or dict
    demos : list of arrays
        Each is (T, 2) rows of state and action, or (T,) states, which score
        ln Σₐ π(a | sₜ) P(sₜ₊₁ | sₜ, a). A truncated demo is treated as the prefix of an episode.
    objective : {"likelihood", "discounted", "dual"}, default "likelihood"
        "discounted" weights step t by γᵗ. "dual" is the entropy dual, whose gradient is the difference
        of discounted feature counts. It needs complete episodes; with deterministic transitions it then
        equals "discounted".
    threads : int, optional
        The maximum number of threads; all by default.

    Returns
    -------
    value : float
    gradient : (F,)

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI;
    Ziebart (2010).

    Examples
    --------
    >>> import fastpirl as fp
    >>> value, gradient = fp.mdp.log_likelihood(fp.mdp.gridworld(2), [0] * 4, [[[0, 0], [1, 2]]])
    >>> round(value, 3), gradient.shape  # with no costs, each action has probability 1/4
    (-2.773, (4,))
    """
    return PooledLikelihood(world, demos).evaluate_objective(objective, weights, threads)


def cost_gradient(
    world: MDP, costs: ArrayLike, demos: Demos, *, threads: int | None = None
) -> tuple[float, Array]:
    """The demos' log-likelihood and its gradient with respect to `costs`, to train a cost model.

    Parameters
    ----------
    world : MDP
        Its features are not used.
    costs : (S,) or (S, A)
    demos : list of arrays
        As for `log_likelihood`.
    threads : int, optional
        The maximum number of threads; all by default.

    Returns
    -------
    value : float
    gradient : array
        Of the shape of `costs`.

    References
    ----------
    Wulfmeier, Ondrúška and Posner (2015), "Maximum entropy deep inverse reinforcement learning".

    Examples
    --------
    >>> import fastpirl as fp
    >>> value, gradient = fp.mdp.cost_gradient(fp.mdp.gridworld(2, slip=0), [0] * 4, [[0, 1]])
    >>> print(round(value, 3), gradient.argmin())  # a lower cost in state 1 would favour the demo
    -1.386 1
    """
    validation.validate_type("world", world, MDP)
    (likelihood,) = PooledLikelihood(world, demos).likelihoods
    costs = validation.validate_array("costs", costs)
    costs = validation.validate_array(
        "costs", costs, *world.available_actions.shape[: 1 + (costs.ndim > 1)]
    )
    log_likelihoods, flows = likelihood.compute_step_log_likelihoods(costs, 1, threads)
    gradient = -world.compute_cost_counts(flows, costs.ndim > 1)
    return float(likelihood.counts @ log_likelihoods), gradient


@dataclass(frozen=True, eq=False, kw_only=True)
class MDPFit(Estimate):
    """The result of `mdp.learn`: an `Estimate` with its MDP.

    Attributes
    ----------
    weights : (F,)
        With `names`, `stderr`, `converged` and the other attributes of `Estimate`.
    world : MDP
        The first MDP, if `learn` was given a list.

    Examples
    --------
    >>> import fastpirl as fp
    >>> world = fp.mdp.gridworld(2, [[0], [1], [1], [2]])
    >>> fit = fp.mdp.learn(world, fp.mdp.sample(world, [1.0], 100))
    >>> fit.intervals().shape, fp.mdp.policy(fit.world, fit.weights).shape
    ((1, 2), (4, 4, 4))
    """

    world: MDP = field(repr=False)


def _widen_prior(worlds: list[MDP], weights: Array, scales: Array) -> Array:
    """`scales`, reduced for each feature with outliers whose scaled weight exceeds `DEFAULT_PRIOR`."""
    scales = scales.copy()
    for index in np.flatnonzero(np.abs(weights) * scales > DEFAULT_PRIOR):
        values = np.concatenate([world.select_paid_features()[:, index] for world in worlds])
        deviations = np.abs(values - np.median(values))
        if deviations.any() and scales[index] > OUTLIER_RATIO * np.median(
            deviations[deviations > 0]
        ):
            scales[index] = 1 / abs(weights[index])
    return scales


def learn(
    world: MDP | Sequence[MDP],
    demos: Demos,
    *,
    groups: Sequence[Hashable] | Array | None = None,
    objective: str = "likelihood",
    prior: float | None = None,
    max_iter: int = 2000,
    threads: int | None = None,
) -> MDPFit:
    """Learn the weights that maximise `log_likelihood`, under a weak prior.

    Parameters
    ----------
    world : MDP or list of MDP
        A list gives one MDP per demo, all with the same feature names.
    demos : list of arrays
        Each is (T, 2) rows of state and action, or (T,) states.
    groups : list, optional
        A label for each demo, such as a person or a day. Standard errors are clustered by group.
    objective : {"likelihood", "discounted", "dual"}, default "likelihood"
        "discounted" and "dual" weight step t by γᵗ. "dual" matches discounted feature counts.
    prior : float, optional
        The standard deviation of the Gaussian prior on weight × feature range. If adding a constant
        to a feature would change the model, its maximum absolute value replaces the range. The
        default is 100, and is widened for a feature whose outliers would make it bias the weight.
    max_iter : int, default 2000
        The maximum number of L-BFGS iterations.
    threads : int, optional
        The maximum number of threads; all by default.

    Returns
    -------
    MDPFit
        It has no standard errors above 1,024 features, or for "dual" with stochastic transitions.

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI;
    Ziebart (2010).

    Examples
    --------
    >>> import fastpirl as fp
    >>> world = fp.mdp.gridworld(2, [[0], [1], [1], [2]])
    >>> fit = fp.mdp.learn(world, fp.mdp.sample(world, [1.5], 500))
    >>> print(fit.converged, abs(fit.weights - 1.5) < 3 * fit.stderr)
    True [ True]
    """
    pooled = PooledLikelihood(world, demos)
    first_world = pooled.worlds[0]
    carriers, offsets = center_features(pooled, threads)
    worlds = [likelihood.world for likelihood in pooled.likelihoods]
    scales = np.max([np.abs(mdp.select_paid_features()).max(axis=0) for mdp in worlds], axis=0)
    scales[scales == 0] = 1
    groups = None if groups is None else validation.validate_groups(groups, pooled.n_demos)
    loss = negate_log_likelihood(lambda w: pooled.evaluate_objective(objective, w, threads))
    start = np.zeros(len(scales))
    recurrent_features = [
        mdp.features[mdp.available_actions if mdp.features.ndim > 2 else ~mdp.is_episode_end]
        for mdp in worlds
        if mdp.horizon is None and mdp.discount == 1
    ]
    if recurrent_features:
        start = find_feasible_start(loss, np.concatenate(recurrent_features), scales)
    is_discounted = objective != "likelihood" and any(mdp.discount < 1 for mdp in worlds)
    score_variance = (
        negate_log_likelihood(lambda w: pooled.evaluate_objective("discounted", w, threads, 2))
        if is_discounted
        else None
    )
    # With deterministic transitions the dual equals the discounted likelihood, a sum over demos.
    is_likelihood = objective != "dual" or not any(
        (mdp.transitions.data < 1).any() for mdp in worlds
    )
    demo_terms = (
        negate_log_likelihood(lambda w: pooled.evaluate_demo_terms(objective, w, threads))
        if is_likelihood
        else None
    )
    prior_std = DEFAULT_PRIOR if prior is None else prior
    while True:
        fields = maximize_likelihood(
            loss, start, scales, first_world.names, prior_std, max_iter,
            terms=demo_terms, groups=groups, score_variance=score_variance,
        )  # fmt: skip
        start = fields["weights"]
        previous_scales = scales
        scales = _widen_prior(worlds, start, scales) if prior is None else scales
        if (scales == previous_scales).all():
            break
    fields = restore_offsets(fields, carriers, offsets)
    fields["algorithm"] = (
        f"L-BFGS on the {OBJECTIVES[objective]} of {MODEL_NAMES[first_world.model]}"
    )
    if not is_likelihood:
        fields |= {
            "covariance": None,
            "message": fields["message"]
            + " objective='dual' gives no standard errors with stochastic transitions.",
        }
    return MDPFit(
        method=f"{first_world.model} {objective}",
        n_demos=pooled.n_demos,
        world=first_world,
        **fields,
    )
