"""The result of `learn`, with its methods to plan, sample and score movements."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .core import validation
from .core.arrays import Array
from .demos.demo import Demo
from .diagnostics.goodness_of_fit import MIN_P_VALUE
from .estimators.base_fit import BaseFit
from .estimators.demo_fitting import fit_demos
from .estimators.importance_sampling.distribution import PathDistribution
from .estimators.inverse_problem import BoundsLike
from .estimators.laplace.path_models import LikelihoodParameters
from .estimators.log_densities import compute_log_densities
from .estimators.reproduction_table import format_reproduction_table
from .estimators.scenes import validate_scene
from .estimators.unknown_args import substitute_args
from .model.features.obstacles import Obstacles
from .model.problem import Problem
from .planning.planner import Plan, plan_movement
from .planning.request import MovementRequest
from .planning.sampling import draw_movements


def _format_values(values: ArrayLike) -> str:
    return np.array2string(np.asarray(values), formatter={"float_kind": "{:.4g}".format})


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit(BaseFit):
    """The result of `learn`: an `Estimate` that can plan, draw and score movements.

    `solve(fit.problem, fit.weights)` is the best path under the learned cost. `print` adds a row for
    each column of the demos: its spread, its learned noise, the jitter from row to row, and the error
    of the plans, all as root mean squares.

    Attributes
    ----------
    weights : (F,)
        With `names`, `stderr`, `temperature`, `converged` and the other attributes of `Estimate`.
    algorithm : str or None
        What ran. For `method="maxent"`: "gaussian" (closed form), "laplace", "importance_sampling",
        "bilevel" (with constraints, a `Parameter` or a large robot), "inverse_kkt" (for segments),
        "laplace+importance_sampling" or "laplace+gaussian" (the second continued from the first), or
        "none" if the likelihood is undefined. For the other methods: "cost_updating",
        "local_sampling", "apprenticeship" or "inverse_kkt".
    problem : Problem
    demos : FittedDemos
        The n demos as the policy fits them: `starts` and `goals` (n, D), `durations` (n,) and
        `thetas` (n, P).
    n_rollouts : int
        The number of rollouts that were simulated.
    noise : (D,) or None
        Each column's sensor deviation: 0 for exact demos, and NaN if it was never observed.
    outliers : tuple of int
        Indices of the demos that fit far worse than the others, and were left out.
    parameters, parameter_stderr : dict or None
        The estimate and the standard error of each `Parameter`, by name. `problem` holds the estimates.
    goodness_of_fit : float or None
        The p-value of the demos' pattern of deviations from their optimal paths. Below 0.01 they
        contradict the model, and the summary says so. None unless the fit is "bilevel", or "laplace" on
        noisy demos of a System.

    Examples
    --------
    >>> import fastpirl as fp
    >>> demos = fp.read_demos("data/reaches.csv")
    >>> fit = fp.learn(fp.Problem.from_demos(demos), demos)
    >>> fit.plan([0, 0], [1, 0]).path.shape
    (65, 2)
    >>> fit.log_likelihood(fit.draw(3, [0, 0], [1, 0])).shape
    (3,)
    """

    def _require_distribution(self) -> None:
        if self.covariance is None:
            raise ValueError(f"method {self.method!r} fits no distribution; use the default method")
        if self.temperature == 0:
            raise ValueError(
                "this fit takes the demos as optimal, so it has no distribution; use plan"
            )

    def _build_distribution(
        self, problem: Problem, seed: int, threads: int | None
    ) -> PathDistribution:
        self._require_distribution()
        eta = np.append(self.weights, 1) / self.temperature
        reference_eta = self.state.get("frame", eta)
        if "frame" in self.state and not self.problem.has_known_cost:
            reference_eta = reference_eta / self.temperature
        # A leading feature that penalises the movement's constraints has a weight of 1.
        constraint_weights = np.ones(len(problem.names) - len(self.names))
        eta = np.append(constraint_weights, eta)
        reference_eta = np.append(constraint_weights, reference_eta)
        return PathDistribution(
            problem,
            eta,
            reference_eta,
            validation.validate_seed(seed),
            validation.validate_threads(threads),
        )

    def _resolve_scene(self, problem: Problem | None) -> Problem:
        if problem is None:
            return self.problem
        scene = validate_scene(self.problem, problem).replace_reference(self.reference_deviation)
        return substitute_args(scene, self.parameters) if self.parameters else scene

    def draw(
        self,
        n_paths: int,
        start: ArrayLike | None = None,
        goal: ArrayLike | None = None,
        *,
        problem: Problem | None = None,
        duration: float | None = None,
        start_time: float = 0.0,
        start_velocity: ArrayLike | None = None,
        goal_velocity: ArrayLike | None = None,
        via: Sequence[tuple[float, ArrayLike]] | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> list[Demo]:
        """Draw random movements from the learned model. It needs a fit by the default method.

        Parameters
        ----------
        n_paths : int
        start, goal : (D,), optional
        problem : Problem, optional
        duration, start_time : float, optional
        start_velocity, goal_velocity : (D,), optional
        via : list of (time, point), optional
            All of these are as in `plan_movement`.
        seed : int, default 0
        threads : int, optional

        Returns
        -------
        list of Demo
            Each with positions (n_steps + 1, D) and its θ.
        """
        movement = MovementRequest(
            self._resolve_scene(problem), self.demos, start, goal, duration=duration, start_time=start_time,
            is_own_scene=problem is not None, via=via,
            start_velocity=start_velocity, goal_velocity=goal_velocity,
        )  # fmt: skip
        movement.scene.refuse_constraints("draw")
        movement.validate_obstacle_times()
        distribution = partial(self._build_distribution, seed=seed, threads=threads)
        eta = np.append(self.weights, 1) / self.temperature
        return draw_movements(
            movement, eta, distribution, validation.validate_integer("n_paths", n_paths)
        )

    def log_likelihood(
        self,
        demos: Any,
        *,
        problems: Problem | Sequence[Problem] | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> Array:
        """Score demos, with their `problems` as in `learn`. It needs a fit by the default method.

        Returns
        -------
        (n,) array
            The log density of each demo, given its scene, start, goal and duration. If the fit's demos
            were noisy, it is that of the recording. If they were exact, it is that of θ, and very low
            for a recording that no θ reproduces.
        """
        self._require_distribution()
        fitted_demos, recordings = fit_demos(self.problem, demos, problems)
        for scene in recordings.scenes:
            scene.refuse_constraints("log_likelihood")
        if fitted_demos.is_segment is not None:
            raise ValueError("log_likelihood needs whole movements, not demos with is_segment=True")
        fitted_demos = fitted_demos.replace_reference(self.reference_deviation)
        variances: Any = None if self.noise is None else self.noise**2
        parameters = LikelihoodParameters(np.append(self.weights, 1), self.temperature, variances)
        distribution = partial(self._build_distribution, seed=seed, threads=threads)
        return compute_log_densities(
            self.problem, fitted_demos, parameters, distribution, is_sampled="frame" in self.state
        )

    def __str__(self) -> str:
        table = super().__str__().removesuffix(self.message)
        errors = self.parameter_stderr or {}
        parameter_lines = [
            f"{name} = {_format_values(value)} ± {_format_values(errors[name])}"
            for name, value in (self.parameters or {}).items()
        ]
        lines = [
            table.rstrip("\n"),
            *parameter_lines,
            *self._reproduction_table_lines,
            self.message,
        ]
        if self.goodness_of_fit is not None and self.goodness_of_fit < MIN_P_VALUE:
            lines.insert(0, "The demos contradict the model.")
        return "\n".join(lines)

    @cached_property
    def _reproduction_table_lines(self) -> list[str]:
        rows = format_reproduction_table(self)
        return rows and [*rows, "-" * len(rows[0])]

    def plan(
        self,
        start: ArrayLike | None = None,
        goal: ArrayLike | None = None,
        *,
        problem: Problem | None = None,
        obstacles: Obstacles | None = None,
        duration: float | None = None,
        start_time: float = 0.0,
        start_velocity: ArrayLike | None = None,
        goal_velocity: ArrayLike | None = None,
        via: Sequence[tuple[float, ArrayLike]] | None = None,
        bounds: BoundsLike = None,
        max_speed: ArrayLike | None = None,
        raise_weight: bool = True,
        seed: int = 0,
        threads: int | None = None,
    ) -> Plan:
        """Find the cheapest path between two points under the learned cost.

        Parameters
        ----------
        start, goal : (D,), optional
            By default the problem's own. A System has no goal.
        problem : Problem, optional
            Another scene with the same features; by default `fit.problem`.
        obstacles : Obstacles, optional
            Replace those of the demos' scene.
        duration : float, optional
            By default that of the demos with nearby ends or, with `problem`, its own. Without
            via-points, that is lengthened as far as `max_speed` needs.
        start_time : float, default 0
            When the movement begins, on the time axis of via-points and of moving obstacles.
        start_velocity, goal_velocity : (D,), optional
            Of the first and the last step. By default zero, where the demos are at rest. If they
            start at rest and this movement does not, it continues from the matching phase of the demos.
        via : list of (time, point), optional
        bounds : (lower, upper), optional
            On the path; each side is a number, an array (D,) or None. For a System they are intersected
            with its `state_bounds`. Those, and the constraints of `problem`, hold too.
        max_speed : float or (D,), optional
            Of the position, excluding orientations; or of each coordinate.
        raise_weight : bool, default True
            If the path collides, raise the obstacle weight until it is clear.
        seed : int, default 0
        threads : int, optional

        Returns
        -------
        Plan
            Conditions hold to a millionth of the path's size, or of the limit. If one cannot, or if the
            path still collides, `converged` is false and `unmet` and `message` say which.
        """
        seed = validation.validate_seed(seed)
        threads = validation.validate_threads(threads)
        scene = self._resolve_scene(problem)
        movement = MovementRequest(
            scene if obstacles is None else scene.with_obstacles(obstacles), self.demos, start, goal,
            duration=duration, start_time=start_time, is_own_scene=problem is not None, via=via,
            start_velocity=start_velocity, goal_velocity=goal_velocity, bounds=bounds, max_speed=max_speed,
        )  # fmt: skip
        movement.validate_obstacle_times()
        return plan_movement(
            movement, dict(zip(self.names, self.weights, strict=True)), raise_weight, seed, threads
        )
