"""The input of every estimator: the tasks, the bounds on the weights, and the scale of each weight."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.scene_batch import evaluate_scene_batch
from ..compiler.simulator import Simulator
from ..core import validation
from ..core.arrays import Array
from ..core.iteration import Method, Run, SingleStepRun, TerminationStatus
from ..diagnostics.standard_errors import DemoDerivatives
from ..model.features.gaussian_lookup import Accuracy
from ..model.features.obstacles import Obstacles
from ..model.problem import Problem
from ..optimize.newton import LinearConstraints, Optimum, add_gaussian_prior, minimize
from ..solvers.noise import draw_normals
from .base_fit import BaseFit
from .feedback_expansion import FeedbackExpansion, supports_feedback_expansion
from .gaussian import GaussianLikelihood, apply_affine_transform, compute_base_gaussian
from .tasks import FittedDemos, Task

PILOT_STREAM = 2**31
PILOT_SAMPLES = 512
PILOT_TASKS = 16
FEEDBACK_SAMPLES = 64
# Open-loop rollouts have diverged if they spread a column this many times more than feedback does.
MAX_OPEN_LOOP_RATIO = 10.0
EXACT_ACCURACY = Accuracy()
# (lower, upper) on the weights, as `validate_bounds` accepts them.
BoundsLike = Sequence[ArrayLike | None] | Array | None


class Estimator(Method):
    """The options of one `method` of `learn`. Its task is an `InverseProblem`."""


class StackedDemos(NamedTuple):
    """All the demos, in task order."""

    task_indices: Array  # (n,)
    thetas: Array  # (n, P)
    columns: Array  # (n, F + 1)


class LatentPathCorrection(NamedTuple):
    """The terms to subtract from each demo's gradient and Hessian in η when its path is latent."""

    scores: Array  # (n, F + 1)
    informations: Array  # (n, F + 1, F + 1)


class InverseProblem:
    """The model is p(θ | task) ∝ exp(−η·Φ), with η = (weights, 1)/λ and the known cost as Φ's last entry.

    With no known cost that entry is zero, and its η stays at 1.
    """

    latent_correction: LatentPathCorrection | None = None

    def __init__(
        self,
        problem: Problem,
        demos: FittedDemos,
        seed: int,
        threads: int | None,
        tasks: list[Task] | None = None,
    ) -> None:
        if not problem.names:
            raise ValueError("the problem has no features, so there are no weights to learn")
        self.problem = problem
        self.demos = demos
        self.seed = seed
        self.threads = threads
        self.tasks = tasks or demos.build_tasks(problem)
        self.n_weights = len(problem.names)
        self.demo_counts = np.array([len(task.thetas) for task in self.tasks], dtype=float)
        # An evenly spaced subset of the tasks, for computations that are too slow to run on all.
        self.pilot_task_indices = range(0, len(self.tasks), -(-len(self.tasks) // PILOT_TASKS))
        self.n_rollouts = len(demos) + PILOT_SAMPLES * len(self.pilot_task_indices)
        self._accuracy = EXACT_ACCURACY
        self._expansions: dict[int, FeedbackExpansion] = {}
        self._simulators: dict[Problem, Simulator] = {}

    def _get_simulator(self, task: Task, accuracy: Accuracy) -> Simulator:
        if accuracy != self._accuracy:
            self._accuracy = accuracy
            self._simulators = {}
        if task.problem not in self._simulators:
            self._simulators[task.problem] = task.problem.build_approximate_simulator(accuracy)
        return self._simulators[task.problem]

    def evaluate_columns(
        self, task: Task, thetas: Array, accuracy: Accuracy = EXACT_ACCURACY
    ) -> Array:
        self.n_rollouts += len(thetas)
        return self._get_simulator(task, accuracy).compute_columns(thetas, self.threads)

    def evaluate_batched_columns(self, tasks: Array, thetas: Array, accuracy: Accuracy) -> Array:
        """(G, n, F + 1): the columns of `thetas` (G, n, P) in the tasks with these indices."""
        if len(tasks) == 1:
            return self.evaluate_columns(self.tasks[tasks[0]], thetas[0], accuracy)[None]
        self.n_rollouts += thetas.shape[0] * thetas.shape[1]
        simulators = [self._get_simulator(self.tasks[index], accuracy) for index in tasks]
        return evaluate_scene_batch(simulators, thetas, self.threads)[0]

    @cached_property
    def stacked_demos(self) -> StackedDemos:
        return StackedDemos(
            np.repeat(np.arange(len(self.tasks)), [len(task.thetas) for task in self.tasks]),
            np.concatenate([task.thetas for task in self.tasks]),
            np.concatenate([task.columns for task in self.tasks]),
        )

    @cached_property
    def mean_columns(self) -> Array:
        """(T, F + 1): over each task's demos."""
        return np.array([task.columns.mean(axis=0) for task in self.tasks])

    def build_demo_derivatives(self, scores: Array, covariances: Array) -> DemoDerivatives:
        """From the demos' gradients, in the order of `stacked_demos`, and each task's covariance of Φ."""
        groups = self.demos.groups
        demo_indices = np.concatenate([task.demo_indices for task in self.tasks])
        derivatives = DemoDerivatives(
            scores,
            covariances[self.stacked_demos.task_indices],
            None if groups is None else groups[demo_indices],
        )
        if self.latent_correction is None:
            return derivatives
        columns = slice(scores.shape[1])
        return derivatives._replace(
            scores=scores - self.latent_correction.scores[demo_indices, columns],
            missing_information=self.latent_correction.informations[demo_indices, columns, columns],
        )

    def resolve_bounds(self, bounds: BoundsLike, default_lower: float = -np.inf) -> Array:
        """(2, F): bounds on the weights. The lower bound is at least 0 if `feature.is_nonnegative`."""
        feature_lower_bounds = np.zeros(self.n_weights)
        for feature, span in self.problem.feature_slices:
            feature_lower_bounds[span] = 0 if feature.is_nonnegative else -np.inf
            # Methods for optimal demos would set this weight to 0, since no demo equals its reference.
            if feature.is_calibrated and default_lower == 0 and bounds is None:
                feature_lower_bounds[span.start] = 1
        if bounds is None:
            bounds = np.where(self.has_shrinkage_prior, -np.inf, default_lower), np.inf
        weight_bounds = validation.validate_bounds(bounds, self.n_weights)
        weight_bounds[0] = np.maximum(weight_bounds[0], feature_lower_bounds)
        if (is_infeasible := weight_bounds[0] > weight_bounds[1]).any():
            index = is_infeasible.argmax()
            raise ValueError(
                f"{self.problem.names[index]} cannot have a negative weight, "
                f"but its upper bound in bounds is {weight_bounds[1, index]:g}"
            )
        return weight_bounds

    @cached_property
    def has_shrinkage_prior(self) -> Array:
        """(F,): which weights share a prior whose standard deviation is learned."""
        mask = np.zeros(self.n_weights, dtype=bool)
        for feature, span in self.problem.feature_slices:
            mask[span] = feature.has_shrinkage_prior
        return mask

    @cached_property
    def gaussian_likelihood(self) -> GaussianLikelihood:
        return GaussianLikelihood(self.tasks)

    @cached_property
    def eta_scales(self) -> Array:
        """(F + 1,): the η at which each column alone would give the demos' typical value of it."""
        quadratic = self.tasks[0].problem.quadratic
        n_parameters = self.problem.n_parameters
        noise_scale = self.problem.noise_scale
        min_values = np.zeros(self.n_weights + 1)
        curvatures = np.einsum("qkii->qki", quadratic.hessians).mean(axis=2)
        if self.problem.reference_deviation is not None:
            curvatures = curvatures * self.problem.relative_scales**2
        min_values[quadratic.columns] = (
            1e-6 * noise_scale**2 * n_parameters * curvatures.mean(axis=1)
        )
        typical_values = np.abs(np.concatenate([task.columns for task in self.tasks])).mean(axis=0)
        return (
            n_parameters
            / 2
            / np.where(
                np.maximum(typical_values, min_values) > 0,
                np.maximum(typical_values, min_values),
                n_parameters / 2,
            )
        )

    @cached_property
    def reference_eta(self) -> Array:
        """(F + 1,): the η of the best Gaussian model, which has no weight on other features."""
        quadratic = self.tasks[0].problem.quadratic
        eta = np.zeros(self.n_weights + 1)
        eta[-1] = self.eta_scales[-1] if self.problem.has_known_cost else 1.0
        if len(quadratic.columns):
            scales = self.eta_scales[quadratic.columns]
            eta[quadratic.columns] = start = scales / len(scales)
            if self.gaussian_likelihood(start) is not None:
                constraints = LinearConstraints.from_bounds(
                    1e-6 * start, np.full(len(start), np.inf)
                )
                optimum: Optimum = minimize(
                    add_gaussian_prior(self.gaussian_likelihood, 30 * scales), start, constraints
                )
                eta[quadratic.columns] = optimum.point
        return eta

    def expand_demo(self, task: Task, position: int) -> FeedbackExpansion:
        """The expansion of the demo at `position` in `task`."""
        index = int(task.demo_indices[position])
        if index not in self._expansions:
            self._expansions[index] = FeedbackExpansion(
                task.problem, task.thetas[position], self.demos.recorded[index]
            )
        return self._expansions[index]

    def _compute_feedback_deviations(self) -> Array:
        """(F + 1,): the columns' spread about a demo under feedback, with noise as large as its controls."""
        deviations = []
        for task in (self.tasks[index] for index in self.pilot_task_indices):
            expansion = self.expand_demo(task, 0)
            controls = expansion.points[:, expansion.n_states :]
            draws = draw_normals(self.seed, PILOT_STREAM, FEEDBACK_SAMPLES, controls.size)
            noise = draws.reshape(-1, *controls.shape) * np.sqrt((controls**2).mean(axis=0))
            columns = np.nan_to_num(expansion.simulate_columns(noise), nan=1e300)
            # The interquartile range, since some rollouts escape the linear feedback.
            deviations.append(
                np.ptp(np.quantile(columns, [0.25, 0.75], axis=0, method="lower"), axis=0) / 1.35
            )
        return np.asarray(np.median(deviations, axis=0))

    @cached_property
    def column_deviations(self) -> Array:
        """(F + 1,): each column's standard deviation under the Gaussian model at `reference_eta`."""
        variances = []
        for task in (self.tasks[index] for index in self.pilot_task_indices):
            mean, factor = compute_base_gaussian(task.problem, self.reference_eta)
            draws = draw_normals(self.seed, PILOT_STREAM, PILOT_SAMPLES, len(mean))
            columns = task.problem.simulator.compute_columns(
                apply_affine_transform(draws, factor, mean), self.threads
            )
            valid_columns = np.vstack(
                [columns[(np.abs(columns) < 1e100).all(axis=1)], task.columns.mean(axis=0)]
            )
            variances.append(
                np.where(
                    valid_columns.std(axis=0) > 1e-12 * np.abs(valid_columns[0]),
                    valid_columns.var(axis=0),
                    0,
                )
            )
        deviations = np.sqrt(np.mean(variances, axis=0))
        if supports_feedback_expansion(self.problem):
            # The demos' own values bound the spread too, where even feedback cannot hold the noise.
            limits = np.minimum(
                self._compute_feedback_deviations(), np.abs(self.mean_columns).mean(axis=0)
            )
            is_bounded = np.arange(len(limits)) < self.n_weights
            deviations = np.where(
                is_bounded & (limits > 0),
                np.minimum(deviations, MAX_OPEN_LOOP_RATIO * limits),
                deviations,
            )
        # The prior's width is proportional to 1/deviation, so bound the deviation from below for a
        # feature that is nearly zero on all sampled paths.
        for feature, span in self.problem.feature_slices:
            deviations[span] = np.maximum(
                deviations[span], 0.03 * feature.compute_peak_values(self.problem.policy)
            )
            if isinstance(feature, Obstacles) and self.problem.has_obstacle_free_reference:
                # That reference collides with the obstacles, so the weight's scale comes from the demos.
                deviations[span] = np.minimum(deviations[span], self.mean_columns[:, span].mean())
        return np.where(deviations > 0, deviations, 1.0)

    def build_single_step_run(
        self, method: str, weights: Array, converged: bool, **fields: Any
    ) -> Run:
        """The run of an estimator that neither iterates nor gives error bars."""
        message = "Solved." if converged else "The optimiser did not reach the optimum."
        status = TerminationStatus(
            converged,
            f"{message} This method gives no error bars.{self.format_single_demo_warning()}",
        )
        return SingleStepRun(
            self.build_fit, status, {"weights": weights}, method=method, weights=weights, **fields
        )

    def build_fit(self, **fields: Any) -> BaseFit:
        return BaseFit(
            reference_deviation=self.problem.reference_deviation
            if self.problem.has_obstacle_free_reference
            else None,
            problem=self.problem,
            demos=self.demos,
            names=self.problem.names,
            n_demos=len(self.demos),
            n_rollouts=self.n_rollouts,
            **fields,
        )

    def format_single_demo_warning(self) -> str:
        """A warning for the fit's message if there is only one distinct demo; otherwise empty."""
        thetas = self.tasks[0].thetas
        channel_thetas = thetas.reshape(len(thetas), self.problem.policy.n_channels, -1)
        differences = np.ptp(channel_thetas, axis=0).max(axis=1)
        if (
            len(self.tasks) > 1
            or (differences > 1e-5 * np.abs(channel_thetas).max(axis=(0, 2))).any()
        ):
            return ""
        return (
            (" There is one demo." if len(self.demos) == 1 else " The demos are identical.")
            + " A single demonstration does not separate noise from the weights: if it is even 0.1%"
            " from optimal, their error can be large. Add different demos."
        )
