"""The parameters, start and goal that reproduce a recording, fitted to its positions alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Protocol, cast

import numpy as np

from ...compiler.builder import ModelBuilder
from ...compiler.protocols import PolicyProtocol
from ...compiler.simulator import Simulator
from ...core.arrays import Array, interpolate_columns

# The fields of a DMP that do not change its shape.
TASK_FIELDS = ("start", "goal", "duration", "settle", "scale", "integrator", "substeps")
# The prior standard deviation of the start and goal around a recording's endpoints, relative to `scale`.
ENDPOINT_PRIOR_STD = 0.025
NOISE_RATIOS = np.logspace(-22, 2, 97)


class DmpProtocol(PolicyProtocol, Protocol):
    """The members of the `DMP` dataclass that fitting reads."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def goal(self) -> Array: ...
    @property
    def scale(self) -> float: ...
    @property
    def n_basis(self) -> int: ...
    @property
    def pinned(self) -> bool: ...


def build_dmp_simulator(dmp: DmpProtocol) -> Simulator:
    """Build the simulator of `dmp` with no plant and no cost."""
    return Simulator(ModelBuilder(dmp))


@lru_cache(maxsize=16)
def _compute_responses(
    dmp_class: Callable[..., DmpProtocol], *shape_fields: tuple[str, Hashable]
) -> Array:
    dmp = dmp_class([0.0], [0.0], **dict(shape_fields))
    basis_responses = build_dmp_simulator(dmp).compute_paths(np.eye(dmp.n_basis))[:, :, 0]
    goal_response = build_dmp_simulator(replace(dmp, goal=np.ones(1))).compute_paths(
        np.zeros((1, dmp.n_basis))
    )[:, :, 0]
    return np.vstack([basis_responses, goal_response]).T


def get_response_matrix(dmp: PolicyProtocol) -> Array:
    """(N + 1, B + 1): one coordinate's response to a unit of each parameter, then of the goal."""
    fields = dataclasses.fields(cast(DmpProtocol, dmp))
    names = (f.name for f in fields if f.name not in TASK_FIELDS)
    return _compute_responses(
        cast(Hashable, type(dmp)), *((name, getattr(dmp, name)) for name in names)
    )


def compute_dmp_paths(dmp: PolicyProtocol, starts: Array, goals: Array, thetas: Array) -> Array:
    """(n, N + 1, D): the paths of `dmp` for each row of `starts`, `goals` and `thetas`."""
    response_matrix = get_response_matrix(dmp)
    forced_response = response_matrix[:, :-1] @ thetas.reshape(*starts.shape, -1).swapaxes(1, 2)
    return np.asarray(
        starts[:, None] + response_matrix[:, -1:] * (goals - starts)[:, None] + forced_response
    )


def fit_bayesian_ridge(
    design: Array, targets: Array, by_column: bool = False
) -> tuple[Array, Array]:
    """Bayesian ridge regression: the posterior means and standard deviations under a N(0, s²) prior.

    s and the noise variance maximise the marginal likelihood, of each column of targets if `by_column`.
    """
    left, singular, right = np.linalg.svd(design, full_matrices=False)
    projections = left.T @ targets
    residual_squares = ((targets - left @ projections) ** 2).sum(axis=0)
    ratios = NOISE_RATIOS[:, None] * max(singular[0] ** 2, 1e-300)
    relative_variances = 1 + singular**2 / ratios
    noise_variances = (residual_squares + (1 / relative_variances) @ projections**2) / len(
        targets
    ) + 1e-300
    noise_variances = noise_variances if by_column else noise_variances.mean(axis=1, keepdims=True)
    deviance = len(targets) * np.log(noise_variances) + np.log(relative_variances).sum(
        axis=1, keepdims=True
    )
    # With no more points than parameters the noise is not identified, so nearly interpolate.
    best_indices = (
        deviance.argmin(axis=0)
        if len(targets) > len(singular)
        else np.full(noise_variances.shape[1], 40)
    )
    ratio = ratios[best_indices, 0]
    gains = singular[:, None]
    mean = right.T @ (projections * gains / (gains**2 + ratio))
    null_space_variances = np.maximum(1 - (right**2).sum(axis=0), 0)[:, None] / ratio
    return mean, np.sqrt(
        noise_variances[best_indices, range(len(best_indices))]
        * ((right.T**2) @ (1 / (gains**2 + ratio)) + null_space_variances)
    )


def fit_dmp(
    dmp: DmpProtocol, phases: Array, positions: Array, goal: Array | None = None
) -> tuple[Array, Array, Array]:
    """Fit the start, goal and θ of `dmp` to `positions` by Bayesian ridge regression.

    A pinned DMP uses the recording's endpoints. Otherwise the endpoints are fitted too, since the
    path stops short of its goal; estimates that are consistent with those of `dmp` are set to them.
    """
    if (is_missing := np.isnan(positions)).any():
        rows = ~is_missing.all(axis=1)
        positions = interpolate_columns(phases[rows], phases, positions)
        phases = phases[rows]
    response_matrix = get_response_matrix(dmp)
    grid = np.linspace(0, 1, len(response_matrix))
    responses = np.column_stack([np.interp(phases, grid, column) for column in response_matrix.T])
    design = responses[:, :-1] * dmp.compute_noise_scale(None)
    goal_response = responses[:, -1:]
    endpoints = np.array([positions[0], positions[-1] if goal is None else goal])

    def compute_targets() -> Array:
        return positions - endpoints[0] - goal_response * (endpoints[1] - endpoints[0])

    if not dmp.pinned:
        prior_stds = ENDPOINT_PRIOR_STD * dmp.scale * np.array([1, goal is None])
        endpoint_design = np.hstack([1 - goal_response, goal_response]) * prior_stds
        shifts, posterior_stds = fit_bayesian_ridge(
            np.hstack([design, endpoint_design]), compute_targets()
        )
        endpoints = endpoints + shifts[-2:] * prior_stds[:, None]
        dmp_endpoints = np.array([dmp.start, dmp.goal])
        tolerances = np.minimum(4 * posterior_stds[-2:, 0], 3) * prior_stds + 1e-7 * dmp.scale
        is_consistent = np.abs(endpoints - dmp_endpoints).max(axis=1) <= tolerances
        if is_consistent[0]:
            endpoints[: 1 + is_consistent[1]] = dmp_endpoints[: 1 + is_consistent[1]]
    theta = fit_bayesian_ridge(design, compute_targets(), by_column=dmp.pinned)[
        0
    ] * dmp.compute_noise_scale(None)
    return endpoints[0], endpoints[1], theta.T.ravel()
