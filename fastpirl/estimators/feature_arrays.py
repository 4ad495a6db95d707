"""Monte Carlo maximum likelihood from feature arrays that the caller has sampled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.results import History
from ..diagnostics.standard_errors import (
    DemoDerivatives,
    compute_uncertainty_fields,
    format_unidentified_warning,
)
from ..optimize.newton import LinearConstraints, add_gaussian_prior, minimize
from .estimate import Estimate
from .importance_sampling.adaptive_sampling import MIN_ESS
from .inverse_problem import BoundsLike
from .maxent import NEWTON_FAILURE_MESSAGE
from .sampled_likelihood import ELEMENTS_PER_BLOCK, SampleBlock, SampledLikelihood


def _split_by_task(name: str, value: Any, ndim: int) -> list[Any]:
    """One array for each task, from one array or a list of them."""
    try:
        is_sequence = np.ndim(value[0]) == ndim
    except (TypeError, IndexError, KeyError, ValueError):
        is_sequence = False
    return list(value) if is_sequence else [validation.validate_array(name, value, finite=False)]


def learn_from_features(
    demo_features: ArrayLike,
    sample_features: ArrayLike,
    log_densities: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    prior: float = 100.0,
    bounds: BoundsLike = None,
) -> Estimate:
    """Learn weights w from feature arrays alone, by maximum likelihood under p ∝ exp(−w · features).

    For several tasks, each with its own partition function, pass a list of arrays for each of the
    first three arguments.

    Parameters
    ----------
    demo_features : (n, F)
    sample_features : (K, F)
        Of the samples that estimate the partition function.
    log_densities : (K,), optional
        ln of the density that drew each sample, up to a constant. Without them, the model is
        exp(−w · features) times the samples' own distribution. Add a known cost to them.
    groups : list, optional
        A label for each demo, in task order. The error bars allow for dependence within a group.
    names : list of F str, optional
    prior : float, default 100
        The Gaussian prior's standard deviation, in units of 1/(the feature's over the samples).
    bounds : (lower, upper), optional
        On the weights; each side is a number, an array (F,) or None.

    Returns
    -------
    Estimate
        The weights (F,), with their standard errors and the effective sample size.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", eq. 9.

    Examples
    --------
    >>> import fastpirl as fp
    >>> import numpy as np
    >>> samples = np.random.default_rng(0).normal(size=(20_000, 1))  # the model is N(−w, 1)
    >>> fp.learn_from_features([[-0.4], [-0.6]], samples).weights.round(1).tolist()
    [0.5]
    """
    demos = _split_by_task("demo_features", demo_features, 2)
    samples = _split_by_task("sample_features", sample_features, 2)
    densities = (
        [None] * len(samples)
        if log_densities is None
        else _split_by_task("log_densities", log_densities, 1)
    )
    if not len(demos) == len(samples) == len(densities):
        raise ValueError(
            "demo_features, sample_features and log_densities must have one array for each task, "
            f"got {len(demos)}, {len(samples)} and {len(densities)}"
        )
    n_features = validation.validate_array("sample_features", samples[0], "K", "F").shape[1]
    rows = []
    log_weights = []
    demo_counts = []
    centered_demos = []
    for task_demos, task_samples, task_densities in zip(demos, samples, densities, strict=True):
        task_demos = validation.validate_array(
            "demo_features", np.atleast_2d(task_demos), "n", n_features
        )
        rows.append(
            validation.validate_array("sample_features", task_samples, "K", n_features)
            - task_demos.mean(axis=0)
        )
        log_weights.append(
            -validation.validate_broadcast(
                "log_densities", 0 if task_densities is None else task_densities, len(rows[-1])
            )
        )
        demo_counts.append(len(task_demos))
        centered_demos.append(task_demos - task_demos.mean(axis=0))
    if max(np.abs(row).max() for row in rows) > 1e99:
        raise ValueError(
            "sample_features must be within 1e99 of the demos' mean; rescale the features"
        )
    names = validation.validate_labels("names", names, n_features, "feature")
    groups = None if groups is None else validation.validate_groups(groups, sum(demo_counts))
    weight_bounds = validation.validate_bounds(bounds, n_features)
    feature_deviations = np.sqrt(np.mean([row.var(axis=0) for row in rows], axis=0))
    feature_deviations = np.where(
        feature_deviations > 1e-12 * np.abs(np.concatenate(rows)).max(axis=0), feature_deviations, 1
    )
    prior_deviations = validation.validate_positive("prior", prior) / feature_deviations
    block = SampleBlock.from_samples(range(len(rows)), rows, log_weights)
    likelihood = SampledLikelihood(np.array(demo_counts, dtype=float), lambda: [block])
    optimum = minimize(
        add_gaussian_prior(likelihood.evaluate_negative_log, prior_deviations),
        np.clip(0.0, *weight_bounds),
        LinearConstraints.from_bounds(*weight_bounds),
    )
    weights = np.clip(optimum.point, *weight_bounds)
    gradient_covariance = likelihood.compute_gradient_covariance(weights)
    moments = likelihood.compute_moments(weights)
    task_indices = np.repeat(np.arange(len(demo_counts)), demo_counts)
    # With very many demos each leverage is negligible, so the information is split equally among them.
    is_small = len(task_indices) * n_features**2 <= 16 * ELEMENTS_PER_BLOCK
    informations = moments.covariances[task_indices] if is_small and len(demo_counts) > 1 else None
    demo_derivatives = DemoDerivatives(
        np.concatenate(centered_demos) - moments.means[task_indices], informations, groups
    )
    uncertainty_fields = compute_uncertainty_fields(
        optimum,
        prior_deviations,
        names,
        gradient_noise=gradient_covariance,
        by_demo=demo_derivatives,
        constraints=LinearConstraints.from_bounds(*weight_bounds),
        box=weight_bounds,
    )
    ess = float(moments.ess.min())
    message = "Converged." if optimum.converged else NEWTON_FAILURE_MESSAGE
    if ess < MIN_ESS:
        message = (
            f"The effective sample size is only {ess:.0f}; draw more samples, nearer to the demos."
        )
    return Estimate(
        method="maxent",
        algorithm="monte_carlo_mle",
        names=names,
        weights=weights,
        n_demos=sum(demo_counts),
        **uncertainty_fields,
        ess=ess,
        converged=optimum.converged and ess >= MIN_ESS,
        message=message + format_unidentified_warning(uncertainty_fields["unidentified"]),
        history=History().append_row(weights=weights),
    )
