"""Replanners: the warm-started iterations that each method runs in one tick of a `Controller`."""

from collections import deque
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..backend.parallel import SERIAL
from ..backend.tiles import allocate_aligned_zeros
from ..backend.vector_memory import ROW_WIDTH
from ..core.arrays import Array
from ..kernels.augmented_lagrangian import PENALTY, RELATIVE_PENALTY, RESIDUAL
from ..kernels.lbfgs import CONVERGED, RUNNING
from .curvature import InverseHessianNoise
from .ddp import SecondOrderOptimizer
from .pi2 import PI2
from .pi2_sampler import PI2Sampler
from .population import PopulationSolver
from .single_round import run_local_search
from .solution import ForwardProblem, Solver

REPLAN_TOLERANCE = 1e-7
# A tick starts from at most this relative penalty, so that the active set can change in few iterations.
MAX_WARM_PENALTY = 1e3
# The last tick's rounding may leave a state this far outside its bound, relative to its scale.
MIN_REPORTED_VIOLATION = 1e-6
# The noise level stays above this fraction of its initial value, so that it can reject a disturbance.
MIN_NOISE_FRACTION = 0.02
# The default noise follows the range of the plan's cost over this fraction of the horizon.
COST_WINDOW_FRACTION = 0.25

# A replanner's state between ticks, apart from θ. It holds no addresses, so it can be pickled.
ReplannerState = dict[str, Any]


class Replanner(Protocol):
    """Built from (task, solver, theta, state), where `state` is None or from `get_state`."""

    theta: Array

    def improve_plan(self, tick: int) -> float:
        """Improve `theta` in place, and return its cost. `tick` selects the random streams."""

    def get_state(self) -> ReplannerState: ...


class SecondOrderReplanner:
    """Replans by DDP or Newton's method, for "multistart" and "ddp"."""

    def __init__(
        self, task: ForwardProblem, solver: Solver, theta: Array, state: ReplannerState | None
    ) -> None:
        optimizer = SecondOrderOptimizer(*task)
        optimizer.params = optimizer.params._replace(
            tolerance=REPLAN_TOLERANCE, accurate_step_tolerance=REPLAN_TOLERANCE**0.5
        )
        self.starts = optimizer.initialize_starts(theta[None], is_guess=True)
        self._initial_duals = self.starts.duals[0].copy()
        self.constraints = task.problem.constraint_model
        self.n_steps = task.problem.policy.n_steps
        self.theta = self.starts.thetas[0]
        # The kernel's layout starts at an aligned address, so a copy must have the same alignment.
        self.memory = allocate_aligned_zeros(len(optimizer.allocate_memory()))
        build_call = partial(
            optimizer.build_kernel_call, self.starts, np.zeros(1, int), solver.max_iter, self.memory
        )
        self.kernel, self.arguments = build_call()
        self._warm_arguments = build_call(is_warm=True)[1]
        if state is not None:
            self.memory[:] = state["memory"]
            self.starts.dampings[0] = state["damping"]
            self.starts.duals[:] = state["duals"]
            self.starts.statuses[0] = state["status"]
            self.arguments = self._warm_arguments

    def _shift_duals(self, is_running: Array) -> None:
        """Move the multipliers one step earlier. Those of a failed solve have diverged, and restart."""
        duals = self.starts.duals[0]
        if self.starts.statuses[0] != CONVERGED:
            duals[:] = self._initial_duals
        duals[is_running, : self.n_steps - 1] = duals[is_running, 1 : self.n_steps]
        statistics = duals[:, -ROW_WIDTH:]
        statistics[:, RELATIVE_PENALTY].clip(
            max=MAX_WARM_PENALTY, out=statistics[:, RELATIVE_PENALTY]
        )
        statistics[:, [PENALTY, RESIDUAL]] = 0

    def describe_violations(self) -> str:
        """Empty if the plan satisfies the constraints."""
        violation = SecondOrderOptimizer.get_violation(self.starts, 0)
        if self.constraints is None or violation < MIN_REPORTED_VIOLATION:
            return ""
        return self.constraints.describe_violations(self.theta)

    def improve_plan(self, tick: int) -> float:
        if self.constraints is not None:
            self._shift_duals(self.constraints.is_running)
        self.starts.statuses[0] = RUNNING
        self.starts.dampings[0] = min(self.starts.dampings[0], 1e3)
        self.kernel(*self.arguments, 0, 1, SERIAL)
        self.arguments = self._warm_arguments
        return float(self.starts.costs[0])

    def get_state(self) -> ReplannerState:
        return {
            "memory": self.memory,
            "damping": self.starts.dampings[0],
            "duals": self.starts.duals,
            "status": self.starts.statuses[0],
        }


def _build_steady_state_noise(
    task: ForwardProblem, theta: Array, axes: Array
) -> InverseHessianNoise:
    """The noise shape at the optimal plan from θ's final state, which later plans resemble more than θ."""
    final_task = task._replace(problem=task.problem.between(task.problem.path(theta)[-1]))
    if not np.isfinite(
        final_task.problem.simulator.compute_costs(0 * theta[None], task.column_weights)[0]
    ):
        return InverseHessianNoise(task, theta, axes)
    return InverseHessianNoise(final_task, run_local_search(final_task, 0 * theta).theta, axes)


class PopulationReplanner:
    """Replans by MPPI or the cross-entropy method."""

    def __init__(
        self,
        task: ForwardProblem,
        solver: PopulationSolver,
        theta: Array,
        state: ReplannerState | None,
    ) -> None:
        self.run = solver.start_run(task, None)
        self.n_iterations = solver.max_iter
        self.min_deviations = MIN_NOISE_FRACTION * self.run.initial_deviations
        self.theta = self.run.population.mean
        self.theta[:] = theta
        window = max(3, round(COST_WINDOW_FRACTION * task.problem.policy.n_steps))
        self.recent_costs: deque[float] = deque(maxlen=window)
        if state is None:
            axes = self.run.axes
            self.noise_shape = _build_steady_state_noise(task, theta, axes) if len(axes) else None
        else:
            self.noise_shape = state["shape"]
            self.run.population.deviations[:] = state["deviations"]
            self.recent_costs.extend(state["recent_costs"])

    def improve_plan(self, tick: int) -> float:
        population = self.run.population
        if self.noise_shape is not None:
            self.recent_costs.append(self.run.compute_cost_at_mean())
            cost_range = max(self.recent_costs) - min(self.recent_costs)
            self.noise_shape.write_covariance_factor(cost_range, population.shape)
        for iteration in range(self.n_iterations):
            self.run.advance_generation(tick * self.n_iterations + iteration)
            np.maximum(population.deviations, self.min_deviations, out=population.deviations)
        return float(population.costs.min())

    def get_state(self) -> ReplannerState:
        return {
            "shape": self.noise_shape,
            "deviations": self.run.population.deviations,
            "recent_costs": self.recent_costs,
        }


class PI2Replanner:
    """Replans by PI²."""

    def __init__(
        self, task: ForwardProblem, solver: PI2, theta: Array, state: ReplannerState | None
    ) -> None:
        if solver.reuse:
            raise ValueError("reuse must be False in a Controller, not True")
        self.sampler = PI2Sampler(task, solver)
        self.solver = solver
        self.theta = np.array(theta)
        if solver.noise is None:
            self.sampler.noise_level = 1.0 if state is None else state["level"]

    def improve_plan(self, tick: int) -> float:
        sampler = self.sampler
        solver = self.solver
        cost = sampler.compute_cost(self.theta)
        for iteration in range(solver.max_iter):
            sampler.sample_rollouts(
                self.theta, tick * solver.max_iter + iteration, solver.n_samples, None
            )
            updated = sampler.update_theta(self.theta)
            if sampler.accept_update(updated_cost := sampler.compute_cost(updated), cost):
                self.theta[:] = updated
                cost = updated_cost
        return cost

    def get_state(self) -> ReplannerState:
        return {"level": self.sampler.noise_level}


def build_replanner(
    task: ForwardProblem, solver: Solver, theta: Array, state: ReplannerState | None = None
) -> Replanner:
    if isinstance(solver, PI2):
        return PI2Replanner(task, solver, theta, state)
    if isinstance(solver, PopulationSolver):
        return PopulationReplanner(task, solver, theta, state)
    return SecondOrderReplanner(task, solver, theta, state)
