"""Sums of Gaussians of the position, the features of the paper's scene."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from ...backend.elementary_functions import get_gaussian_scale
from ...backend.polynomial_patches import CUBIC
from ...compiler.builder import ModelBuilder
from ...compiler.protocols import AccuracyProtocol
from ...compiler.terms import CostTerm
from ...core import validation
from ...core.arrays import Array
from ...kernels.gaussians import (
    MAX_UNROLLED_DIMENSIONS,
    GaussianSumParams,
    add_gaussians,
    add_gaussians_with_gradient,
    build_gaussian_rows,
    count_gaussian_scratch_rows,
)
from ...kernels.lookup import LookupParams
from ..policies.policy import Policy
from .feature import Feature
from .gaussian_lookup import select_lookup_table


def build_gaussian_terms(
    builder: ModelBuilder, column: int, sums: Iterable[tuple[Array, Array, Array, Array | float]]
) -> list[CostTerm]:
    """∫ envelope(t) Σ amplitude exp(−½‖W (x − mean)‖²) dt, for each column from `column` on.

    Each of `sums` is (means, lower triangular whitening matrices W, amplitudes, envelope).
    """
    fields: list[list[int]] = []
    policy = builder.policy
    envelopes = []
    blocks = []
    work = 0.0
    max_inverse_std = 0.0
    sums = list(sums)
    is_diagonal = all(
        matrices.shape[-1] > MAX_UNROLLED_DIMENSIONS and not np.tril(matrices, -1).any()
        for _, matrices, _, _ in sums
    )
    for sum_column, (means, whitening_matrices, amplitudes, envelope) in enumerate(sums, column):
        width = means.shape[1]
        means = builder.to_kernel_frame("the Gaussians", means)
        for sign in (1, -1):
            max_amplitude = np.abs(amplitudes[has_sign := sign * amplitudes > 0]).max(initial=0)
            step_gains = np.full(policy.n_steps, sign * max_amplitude * policy.time_step * envelope)
            if len(active_steps := np.flatnonzero(step_gains)):
                first = fields[-1][2] if fields else 0
                blocks.append(
                    build_gaussian_rows(
                        means[has_sign],
                        whitening_matrices[has_sign],
                        sign * amplitudes[has_sign] / max_amplitude,
                        is_diagonal,
                    )
                )
                fields.append(
                    [
                        sum_column,
                        first,
                        first + len(blocks[-1]),
                        active_steps[0],
                        active_steps[-1] + 1,
                    ]
                )
                envelopes.append(step_gains)
                # About 1/σ along the narrowest axis, and exactly that for an isotropic Gaussian.
                max_inverse_std = max(
                    max_inverse_std,
                    math.sqrt((whitening_matrices[has_sign] ** 2).sum(axis=2).max()),
                )
                work += (
                    len(active_steps)
                    * len(blocks[-1])
                    * (0.16 + 0.01 * width * (4 if is_diagonal else width))
                )
    if not fields:
        return []
    table = np.concatenate(blocks, dtype=builder.accuracy.dtype if builder.accuracy else float)
    axes = (0,) * width if width <= MAX_UNROLLED_DIMENSIONS else np.zeros(width)
    data = GaussianSumParams(
        np.array(fields), np.array(envelopes), table, get_gaussian_scale(table.itemsize == 4), axes
    )
    return [
        CostTerm(
            add_gaussians, data, [field[0] for field in fields], work, add_gaussians_with_gradient,
            is_positional=True, max_sample_spacing=1.5 / max_inverse_std, width=width,
            n_scratch_rows=count_gaussian_scratch_rows(policy.n_steps, width),
        )
    ]  # fmt: skip


@dataclass(frozen=True, eq=False)
class GaussianSums(Feature):
    """F features, each the time integral of a sum of G Gaussians of the position.

    Parameters
    ----------
    means : (F, G, D)
    covariances : (F, G, D, D)
    amplitudes : (F, G), optional
        Each Gaussian's peak, of either sign; 1 by default.
    names : list of F str, optional
        By default "gaussians_0", "gaussians_1" and so on.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", section IV.

    Examples
    --------
    >>> import fastpirl as fp
    >>> bump = fp.GaussianSums([[[0.5, 0.45]]], [[[[0.01, 0], [0, 0.01]]]], names=["bump"])
    >>> problem = fp.Problem(fp.DMP([0, 0], [1, 1]), bump)
    >>> free, avoiding = (fp.solve(problem, [weight]).theta for weight in (0, 100))
    >>> print(problem.feature_values(avoiding) < 0.5 * problem.feature_values(free))
    [ True]
    """

    means: Array
    covariances: Array
    amplitudes: Array = None  # type: ignore[assignment]
    _: KW_ONLY
    names: tuple[str, ...] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        means = validation.validate_array("means", self.means, "F", "G", "D")
        amplitudes = np.ones(means.shape[:2]) if self.amplitudes is None else self.amplitudes
        self._set_fields(
            means=means,
            covariances=validation.validate_array(
                "covariances", self.covariances, *means.shape, means.shape[2]
            ),
            amplitudes=validation.validate_array("amplitudes", amplitudes, *means.shape[:2]),
            names=validation.validate_labels("names", self.names, len(means), "gaussians"),
        )
        self.whitening_matrices  # noqa: B018  (checks the covariances now)

    @cached_property
    def whitening_matrices(self) -> Array:
        """(F, G, D, D): the inverses of the covariances' lower Cholesky factors."""
        return np.tril(
            np.linalg.inv(validation.validate_and_factorize_spd("covariances", self.covariances))
        )

    def add_terms(self, builder: ModelBuilder, column: int) -> None:
        """Add the sums to `builder` from `column` on, with a lookup table if its accuracy allows one."""
        amplitudes = self.amplitudes
        accuracy = builder.accuracy
        # Only one table is cached between calls, so only the first such feature gets one.
        is_first = not any(
            isinstance(term.data, LookupParams) and term.data.kind != CUBIC
            for term in builder.terms
        )
        if (
            accuracy
            and is_first
            and (table := select_lookup_table(self, builder.policy.n_steps, accuracy))
        ):
            table.add_terms(builder, column, accuracy.column_weights)
            amplitudes = amplitudes * ~table.is_tabulated
        builder.terms += build_gaussian_terms(
            builder,
            column,
            zip(self.means, self.whitening_matrices, amplitudes, itertools.repeat(1.0)),
        )

    def is_approximated(self, policy: Policy, accuracy: AccuracyProtocol) -> bool:
        """Whether a lookup table replaces any of the Gaussians under `accuracy`."""
        return bool(select_lookup_table(self, policy.n_steps, accuracy))

    def compute_peak_values(self, policy: Policy) -> Array:
        """(F,): each feature's largest absolute amplitude, times the policy's duration."""
        return np.abs(self.amplitudes).max(axis=1) * policy.duration
