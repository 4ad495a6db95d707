"""The update of η in one round, within a trust region that the effective sample size defines."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import Array
from ...optimize.newton import Objective, Optimum, QuadraticModel, add_gaussian_prior, minimize
from ..parameterization import NaturalParameterization
from ..sampled_likelihood import SampleBlock, SampledLikelihood
from .importance_sample import ImportanceSample
from .uncovered_modes import UncoveredModes, search_uncovered_modes

# A round is degenerate if its effective sample size is below this fraction of its samples.
MIN_ESS_FRACTION = 0.03
# An uncovered mode is kept if it lowers the log likelihood by more than this.
LOG_LIKELIHOOD_TOLERANCE = 0.5
MAX_SEARCHES = 8


def _restrict_to_trust_region(
    likelihood: SampledLikelihood, eta: Array, extra_blocks: Sequence[SampleBlock]
) -> Objective:
    """The likelihood, only where no task's effective sample size is under half of that at `eta`."""
    ess = likelihood.compute_moments(eta).ess
    min_ess = np.maximum(0.5 * ess, np.minimum(0.9 * ess, 30))

    def evaluate_objective(point: Array) -> QuadraticModel | None:
        is_inside = (likelihood.compute_moments(point).ess >= min_ess).all()
        return likelihood.evaluate_negative_log(point, extra_blocks) if is_inside else None

    return evaluate_objective


def take_trust_region_step(
    sample: ImportanceSample,
    modes: UncoveredModes,
    parameterization: NaturalParameterization,
    eta: Array,
    deviations: Array,
    is_final: bool,
    had_sufficient_ess: bool,
) -> tuple[Optimum, UncoveredModes]:
    """Return the new η, and the updated uncovered modes.

    Rounds 8, 16, 32… and the final ones search for modes. Once one is known, so does every round that
    is not degenerate. So does a round that has just become degenerate, since a new mode is the usual cause.
    """
    moments = sample.likelihood.compute_moments(eta)
    if (moments.log_mass < -1e200).any():
        raise ValueError(
            "no sampled path has finite features; check the features far from the demos"
        )
    # A thousandth of the likelihood gain that Monte Carlo noise alone would give.
    tolerance = 1e-3 * float(np.mean(sample.inverse.demo_counts / np.maximum(moments.ess, 1)))
    # With a low effective sample size the step in η is unreliable, so only the proposals are updated.
    has_sufficient_ess = (
        np.median(moments.ess / np.maximum(MIN_ESS_FRACTION * sample.sample_counts, 15)) >= 1
    )
    n_steps = 0 if not has_sufficient_ess else 10 if is_final else 4
    blocks = modes.build_sample_blocks(sample)
    is_search_round = sample.stream >= 8 and sample.stream.bit_count() == 1
    for search_index in range(MAX_SEARCHES):
        objective = add_gaussian_prior(
            _restrict_to_trust_region(sample.likelihood, eta, blocks), deviations
        )
        max_steps = n_steps * (1 + 4 * len(blocks))
        optimum = minimize(objective, eta, parameterization.constraints, max_steps, tolerance)
        if not (
            is_final or ((is_search_round or blocks) if has_sufficient_ess else had_sufficient_ess)
        ):
            return optimum, modes
        # Rounding can leave a weight just below zero, and so a cost without a minimum.
        feasible_eta = parameterization.clip_to_bounds(optimum.point)
        updated_modes = search_uncovered_modes(
            modes, sample, feasible_eta, MAX_SEARCHES * sample.stream + search_index
        )
        previous_model = sample.likelihood.evaluate_negative_log(optimum.point, blocks)
        blocks = updated_modes.build_sample_blocks(sample)
        if (
            sample.likelihood.evaluate_negative_log(optimum.point, blocks).value
            - previous_model.value
            < LOG_LIKELIHOOD_TOLERANCE
        ):
            break
        modes = updated_modes
    else:
        optimum = optimum._replace(converged=False)
    # An uncovered mode bounds the weights from one side only, so it must not narrow the error bars.
    model = add_gaussian_prior(sample.likelihood.evaluate_negative_log, deviations)(optimum.point)
    assert model is not None
    return optimum._replace(quadratic_model=model), modes
