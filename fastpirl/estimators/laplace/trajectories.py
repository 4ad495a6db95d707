"""Each demo's latent path, and the derivatives of its states and costs by its parameters.

The states are unknowns too (multiple shooting), so a path stays near its recording even where the
system is unstable. The steps' derivatives come from `StepDerivatives`.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from ...compiler.derivatives import Linearization, StepDerivatives
from ...compiler.simulator import Simulator
from ...core import validation
from ...core.arrays import Array, build_block_diagonal, matvec
from ...model.problem import Problem
from ..observations import Observations

# Orders of an expansion: of the path alone; of the costs too; with the dynamics' curvature.
LINEAR, GAUSS_NEWTON, NEWTON = range(3)
FINITE_DIFFERENCE_STEP = 1e-4
# The gap that a step may open, as a share of its length.
MAX_RELATIVE_DEFECT = 0.2
MAX_STEP_HALVINGS = 12
ELEMENTS_PER_CHUNK = 2**21


class TaylorExpansion(NamedTuple):
    """In δ = (θ, then the start if it is free), about a path whose gaps are closed to first order."""

    states: Array  # (n, M + 1, S)
    sensitivities: Array  # (n, M + 1, S, Z)
    defects: Array  # (n, M, S): from each state to the end of the step before it
    jacobians: Array  # (n, M, S, S + U): of each step
    values: Array  # (n, C); with those that follow, empty at first order
    gradients: Array  # (n, C, Z)
    hessians: Array  # (n, C, Z, Z)
    stage_hessians: (
        Array  # (n, M, S + U, S + U, C): each step's part of them, without the control cost
    )


class Trajectories:
    """`thetas` (n, P) and `states` (n, M + 1, S), which at first are their rollouts."""

    def __init__(self, problems: Sequence[Problem], thetas: Array, is_start_free: bool) -> None:
        self.simulators: list[Any] = [problem.simulator for problem in problems]
        self._derivatives: dict[tuple[Simulator, int], StepDerivatives] = {}
        self.thetas = np.array(thetas)
        self.policy: Any = problems[0].policy
        self.state_rows = list(self.simulators[0].motion.state_rows)
        self.states = np.array(
            [
                s.compute_traces(theta[None], 1)[0][:, self.state_rows]
                for s, theta in zip(self.simulators, thetas, strict=True)
            ]
        )
        self._previous_changes = np.zeros((len(thetas), 1))
        self._relaxation = np.ones(len(thetas))
        self.n_free_states = len(self.state_rows) * is_start_free
        self.origins = np.array([simulator.origin for simulator in self.simulators])[:, None]
        self.min_ranges = problems[0].step_structure.min_ranges
        self.n_unknowns = problems[0].n_parameters + self.n_free_states
        width = self.simulators[0].model.n_columns + 2 * len(self.state_rows)
        validation.validate_memory_size(
            "the demos' derivatives",
            2 * len(thetas) * width * self.n_unknowns**2,
            "set n_basis, or use fewer steps",
        )
        gains = (
            [p.step_structure.initial_state_jacobian for p in problems]
            if problems[0].step_structure.initial_state_jacobian is not None
            else None
        )
        self._initial_sensitivities = np.zeros(
            (len(thetas), len(self.state_rows), self.n_unknowns + 1)
        )
        self._initial_sensitivities[:, : self.n_free_states, -self.n_free_states - 1 : -1] = np.eye(
            self.n_free_states
        )
        if gains is not None:
            self._initial_sensitivities[:, :, : thetas.shape[1]] = gains

    def to_paths(self, states: Array) -> Array:
        """(n, N + 1, D): what a demo can show of the states."""
        return states[:, : self.policy.n_steps + 1, : self.origins.shape[2]] + self.origins

    @property
    def decision_variables(self) -> Array:
        """(n, Z): the unknowns that δ is a change of."""
        return np.hstack([self.thetas, self.states[:, 0, : self.n_free_states]])

    def copy(self) -> Self:
        own = copy(self)
        self._relaxation = np.ones(len(self.thetas))
        own.thetas = self.thetas.copy()
        own.states = self.states.copy()
        own._previous_changes = 0 * self._previous_changes
        return own

    def set_observed_states(self, seen: Observations, which: Array) -> None:
        """Put the observed states of the demos that `which` flags on their recordings."""
        length, width = seen.centres.shape[1:]
        own = self.states[:, :length, :width]
        own[:] = np.where(
            which[:, None, None] & (seen.counts[:, None] > 0), seen.centres - self.origins, own
        )

    def linearize_observations(
        self, expansion: TaylorExpansion, seen: Observations
    ) -> tuple[Array, Array, Array, Array]:
        """The grams, pulls, squares and counts of a `LinearModel` with one block."""
        length, width = seen.centres.shape[1:]
        grams, pulls, squares = seen.linearize_misfits(
            self.to_paths(expansion.states), expansion.sensitivities[:, :length, :width]
        )
        return grams[:, None], pulls[:, None], squares[:, None], seen.counts[:, None]

    def _compute_ranges(self, states: Array) -> Array:
        ranges = np.maximum(np.ptp(states, axis=1), 1e-4 * np.abs(states).max(axis=1))
        return np.fmax(ranges, 0.1 * self.min_ranges[: states.shape[2]])

    def _compute_step_inputs(self, thetas: Array, states: Array) -> tuple[Array, Array]:
        """Each step's state and control, and whether the control is unclipped.

        Controls of single steps are taken as they are, even past their bounds.
        """
        policy = self.policy
        outputs = (thetas.reshape(len(thetas), policy.n_channels, -1) @ policy.basis.T).mT
        controls = outputs if policy.has_step_controls else np.clip(outputs, *policy.control_bounds)
        return np.dstack([states[:, :-1], controls]), controls == outputs

    def _compute_defects(self, which: Array, thetas: Array, states: Array) -> Array:
        points = self._compute_step_inputs(thetas, states)[0]
        n = len(self.state_rows)
        ends = [
            self.simulators[k].simulate_single_steps(z)[0, :, :n]
            for k, z in zip(which, points, strict=True)
        ]
        return np.asarray(ends - states[:, 1:])

    def apply_steps(
        self, expansion: TaylorExpansion, steps: Array, is_relaxed: bool = True
    ) -> Array:
        """Take the steps δ (n, Z), each halved until its dynamics are nearly linear along it.

        Returns each path's longest gap or wanted change of a state, as a share of that state's range.
        """
        changes = expansion.states + matvec(expansion.sensitivities, steps[:, None]) - self.states
        ranges = np.maximum(
            self._compute_ranges(self.states).max(axis=0), self.min_ranges[: len(self.state_rows)]
        )
        lengths = (np.abs(np.hstack([changes, expansion.defects])) / ranges).max(axis=(1, 2))
        steps = steps[:, : self.thetas.shape[1]]
        which = np.arange(len(steps))
        # Where the linear model overshoots, steps turn back and forth. Aitken's relaxation damps them.
        turn = (wanted := (changes / ranges).reshape(len(steps), -1)) - self._previous_changes
        gains = -(self._previous_changes * turn).sum(axis=1) / np.maximum(
            (turn**2).sum(axis=1), 1e-300
        )
        self._relaxation = np.minimum(
            self._relaxation * np.where(gains > 0, np.clip(gains, 0.2, 1.5), 1.5), 1
        )
        self._previous_changes = wanted
        shares = np.minimum(self._relaxation if is_relaxed else 1, 1 / np.maximum(lengths, 1e-300))
        for _ in range(MAX_STEP_HALVINGS):
            own = shares[which, None]
            thetas = self.thetas[which] + own * steps[which]
            states = self.states[which] + own[:, None] * changes[which]
            errors = (
                self._compute_defects(which, thetas, states)
                - (1 - own[:, None]) * expansion.defects[which]
            )
            is_taken = (np.abs(errors) / ranges).max(axis=(1, 2)) <= MAX_RELATIVE_DEFECT * (
                shares * lengths
            )[which] + 1e-9
            self.thetas[which[is_taken]] = thetas[is_taken]
            self.states[which[is_taken]] = states[is_taken]
            if not (which := which[~is_taken]).size:
                break
            shares /= 2
        return np.asarray(lengths)

    def compute_expansion(self, order: int) -> TaylorExpansion:
        count = len(self.thetas)
        points, is_free = self._compute_step_inputs(self.thetas, self.states)
        nudges = FINITE_DIFFERENCE_STEP * self._compute_ranges(points)
        chunk = max(
            1,
            ELEMENTS_PER_CHUNK
            // (
                points[0].size
                * self.n_unknowns
                * (1 + (order > LINEAR) * self.simulators[0].model.n_columns)
            ),
        )
        with np.errstate(invalid="ignore", over="ignore"):
            parts = [
                self._expand_chunk(
                    own := slice(first, first + chunk),
                    points[own],
                    nudges[own],
                    is_free[own],
                    order,
                )
                for first in range(0, count, chunk)
            ]
        return TaylorExpansion(*map(np.concatenate, zip(*parts, strict=True)))

    def _get_derivatives(self, simulator: Simulator, order: int) -> StepDerivatives:
        if (simulator, order) not in self._derivatives:
            self._derivatives[simulator, order] = StepDerivatives(
                simulator, 1 + (order > LINEAR), has_dynamics_hessian=order == NEWTON
            )
        return self._derivatives[simulator, order]

    def _expand_chunk(
        self, chunk: slice, points: Array, difference_steps: Array, is_free: Array, order: int
    ) -> TaylorExpansion:
        count, n_steps, size = points.shape
        n = len(self.state_rows)
        policy = self.policy
        linearizations = [
            self._get_derivatives(simulator, order).linearize(z, steps)
            for simulator, z, steps in zip(
                self.simulators[chunk], points, difference_steps, strict=True
            )
        ]
        outputs = np.array([linearization.values for linearization in linearizations])
        gradients = np.array([linearization.jacobians for linearization in linearizations]).mT
        # The last column carries the gaps between each step's end and the next state.
        chain = np.zeros((count, n_steps + 1, size, self.n_unknowns + 1))
        chain[:, 0, :n] = self._initial_sensitivities[chunk]
        gaps = outputs[..., :n] - self.states[chunk, 1:]
        for c in range(policy.n_channels):
            chain[:, :-1, n + c, c * policy.n_bases : (c + 1) * policy.n_bases] = (
                is_free[..., c, None] * policy.basis
            )
        for t in range(n_steps):
            chain[:, t + 1, :n] = gradients[:, t, :, :n].mT @ chain[:, t]
            chain[:, t + 1, :n, -1] += gaps[:, t]
        closed = (
            self.states[chunk] + chain[:, :, :n, -1],
            chain[:, :, :n, :-1],
            gaps,
            gradients[..., :n].mT,
        )
        if order == LINEAR:
            return TaylorExpansion(*closed, *np.zeros((4, count, 0)))
        stages = _compute_column_hessians(linearizations, gradients, n, order)
        values, linear, hessians = _condense_derivatives(
            outputs[..., n:], gradients[..., n:], stages, chain[:, :-1]
        )
        self._add_control_cost(chunk, values, linear, hessians)
        return TaylorExpansion(*closed, values, linear, hessians, stages)

    def _add_control_cost(self, own: slice, values: Array, slopes: Array, hessians: Array) -> None:
        known: dict[tuple[float, bytes], Array] = {}
        for k, theta in enumerate(self.thetas[own]):
            simulator = self.simulators[own.start + k]
            for term in (t for t in simulator.terms if t.is_control_cost and t.quadratic_form):
                data = term.data
                key = data.gain[0], data.metric.tobytes() + data.parameter_metric.tobytes()
                if key not in known:
                    known[key] = build_block_diagonal(term.quadratic_form(simulator)[0], len(theta))
                slope = known[key] @ theta
                place = (k, term.columns[0])
                values[place] += slope @ theta / 2
                slopes[place][: len(theta)] += slope
                hessians[place][: len(theta), : len(theta)] += known[key]


def _compute_column_hessians(
    linearizations: list[Linearization], gradients: Array, n_states: int, order: int
) -> Array:
    """(n, M, S + U, S + U, C): each step's Hessian of each column, with that column's costates."""
    count, n_steps, _, n_outputs = gradients.shape
    unit_weights = np.eye(n_outputs - n_states)
    multipliers = np.zeros((count, n_steps, n_outputs, len(unit_weights)))
    multipliers[:, :, n_states:] = unit_weights
    for t in range(n_steps - 1, 0, -1) if order == NEWTON else ():
        multipliers[:, t - 1, :n_states] = gradients[:, t, :n_states] @ multipliers[:, t]
    costates = np.moveaxis(multipliers[:, :, :n_states], -1, 1)
    hessians = [
        steps.quadratize(unit_weights, rows)
        for steps, rows in zip(linearizations, costates, strict=True)
    ]
    return np.moveaxis(np.array(hessians), 1, -1)


def _condense_derivatives(
    costs: Array, gradients: Array, stages: Array, chain: Array
) -> tuple[Array, Array, Array]:
    """Each column's value, gradient and Hessian over the whole path."""
    count, _, _, width = chain.shape
    n_columns = costs.shape[-1]
    flat = chain.reshape(count, -1, width)
    weighted = (np.moveaxis(stages, -1, 1) @ chain[:, None]).reshape(count, n_columns, -1, width)
    second = flat.mT[:, None] @ weighted
    first = gradients.reshape(count, -1, n_columns).mT @ flat
    values = costs.sum(axis=1) + first[..., -1] + second[..., -1, -1] / 2
    return values, first[..., :-1] + second[..., :-1, -1], second[..., :-1, :-1]
