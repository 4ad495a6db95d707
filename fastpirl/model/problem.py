"""A policy, the features of its paths, and the costs that are known."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ..compiler.builder import ModelBuilder
from ..compiler.discretization import (
    Discretization,
    retry_with_smaller_noise,
    select_discretization,
)
from ..compiler.front_ends import FrontEnd
from ..compiler.quadratic import QuadraticColumns
from ..compiler.simulator import Simulator
from ..compiler.step_structure import StepStructure
from ..compiler.user_functions import UserCode, UserFunction, get_function_name
from ..core import validation
from ..core.arrays import Array
from ..demos.coercion import to_demo_tuple
from ..demos.orientations import Orientations, find_orientations, preprocess_demo
from ..kernels.workspace import Model
from . import known_costs
from .constraints import ConstraintModel, to_constraint_tuple
from .features.feature import Feature, to_feature_tuple
from .features.gaussian_lookup import Accuracy
from .features.obstacles import Obstacles
from .features.reference_deviation import ReferenceDeviation
from .policies.dmp import DMP
from .policies.point_mass import PointMass
from .policies.policy import Policy
from .policies.system import System
from .recording_model import build_recording_model, get_common_coordinates


@dataclass(frozen=True, eq=False)
class Problem(validation.Frozen):
    """A policy, the features of its paths, and the costs that are known.

    The cost of a path is weights · features + control + terminal + via-point costs. Throughout, F
    counts the features, P the policy's parameters and D the path's coordinates.

    Parameters
    ----------
    policy : DMP, System or Controls
    features : optional
        A feature, or several in a list or joined by `+`.
    plant : PointMass or System, optional
        The plant that a DMP drives. The path is then the plant's.
    control_cost : {"projected", "parameters", "acceleration", None}, default "projected"
        "projected" is ½ the time mean of (gᵀθ)²/(gᵀR⁻¹g), which is what PI² descends; for a System
        it is ½∫uᵀRu dt. A DMP also takes "parameters", ½θᵀRθ, and "acceleration", ½R∫‖ÿ‖²dt.
    R : float, diagonal or matrix, default 0.02
        (n_basis, n_basis) for a DMP, and (n_controls, n_controls) for a System.
    terminal_cost : (C₁, C₂) or C₁, optional
        A DMP's C₁‖y − goal‖² + C₂‖ẏ‖² at the end. By default (1000, 10), or none if it is pinned.
    via_points : list of (time, point, weight), optional
        Each costs weight × ‖y(time) − point‖².
    constraints : list of Constraint, optional
        Hard constraints, which `solve`, `Controller` and `Fit.plan` enforce, and `learn` accounts for.
    learned : list of str, optional
        Any of "control" and "terminal": each becomes a last feature, whose weight multiplies it.
    coordinates : list of D str, optional
        Names of the path's axes.
    orientations : optional
        The columns that are quaternions or angles, as `from_demos` sets them.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", eq. 2 and 6.

    Examples
    --------
    >>> import fastpirl as fp
    >>> dmp = fp.DMP([0, 0], [1, 0])
    >>> problem = fp.Problem(dmp, fp.Effort("velocity"), via_points=[(0.5, [0.5, 0.3], 1e5)])
    >>> problem.names, problem.n_parameters
    (('velocity',), 20)
    >>> fp.solve(problem, {"velocity": 1.0}).path[50].round(2).tolist()
    [0.5, 0.3]
    """

    policy: Policy
    features: Any = ()
    _: KW_ONLY
    plant: PointMass | System | None = None
    control_cost: str | None = "projected"
    R: Any = 0.02
    terminal_cost: Any = None
    via_points: Any = None
    constraints: Any = ()
    learned: tuple[str, ...] = ()
    coordinates: tuple[str, ...] | None = None
    orientations: Orientations | None = None

    def __post_init__(self) -> None:
        policy = self.policy
        validation.validate_type("policy", policy, Policy, "a DMP or a System")
        if self.plant is not None:
            if policy.goal is None or not hasattr(self.plant, "build_plant_motion"):
                raise TypeError(
                    "plant must be a PointMass or a System, and the policy a DMP; "
                    f"got {type(self.plant).__name__} and {type(policy).__name__}"
                )
            self.plant.validate_tracking(cast(DMP, policy))
        validation.validate_choice("control_cost", self.control_cost, known_costs.CONTROL_COSTS)
        learned = [self.learned] if isinstance(self.learned, str) else self.learned
        validation.validate_type("learned", learned, list | tuple, "a list of names")
        self._set_fields(
            features=to_feature_tuple(self.features),
            R=known_costs.validate_control_metric(policy, self.control_cost, self.R),
            terminal_cost=known_costs.validate_terminal_cost(policy, self.terminal_cost),
            via_points=known_costs.validate_via_points(policy, self.via_points),
            constraints=to_constraint_tuple(self.constraints),
            learned=tuple(
                dict.fromkeys(
                    validation.validate_choice("learned", n, ("control", "terminal"))
                    for n in learned
                )
            ),
        )
        if missing := set(self.learned) - self._builtin_cost_names:
            name = missing.pop()
            raise ValueError(
                f"learned contains {name!r}, but there is no {name} cost to learn a weight for"
            )
        if self.coordinates is not None:
            n_coordinates = len(policy.start)
            self._set_fields(
                coordinates=validation.validate_labels(
                    "coordinates", self.coordinates, n_coordinates, ""
                )
            )
        if any(feature.functions for feature in self.features):
            builder = ModelBuilder(policy, self.plant, self.code)
            self._set_fields(
                features=tuple(feature.resolve_names(builder) for feature in self.features)
            )
        if len(policy.start) == 0 and (
            self.via_points or any(f.is_state_dependent for f in self.features)
        ):
            raise ValueError(
                "Controls have no state, which these features or via_points need; "
                "use a System, or ExternalFeatures"
            )
        self.simulator  # noqa: B018  (checks the features against the policy now)
        self.constraint_model  # noqa: B018

    @classmethod
    def from_demos(
        cls,
        demos: Any,
        *,
        obstacles: Obstacles | None = None,
        positions: bool = False,
        cost_map: bool = False,
        quaternion: Any = None,
        angles: Any = None,
        n_steps: int | None = None,
        n_basis: int | None = None,
    ) -> Problem:
        """Make the default problem for recordings: deviation from a reference path, and obstacles.

        Parameters
        ----------
        demos : list
            As for `learn`.
        obstacles : Obstacles, optional
        positions : bool, default False
            Add the squared position error from the reference path as a separate feature.
        cost_map : bool, default False
            Replace the deviation by radial basis functions of position and phase, which store no demo.
        quaternion : list of 4 columns, optional
            By name or position, in any order; a list of such lists for several. By default, columns
            that are clearly a quaternion are detected. Pass [] for none.
        angles : list of columns, optional
            The columns that are angles in radians, with period 2π.
        n_steps, n_basis : int, optional
            By default, the smallest `n_basis` that fits the demos, and max(64, 4 × n_basis) steps.

        Returns
        -------
        Problem
            On a pinned DMP. No part of its cost is known, so units do not matter.
        """
        demos = to_demo_tuple(demos)
        names = get_common_coordinates(demos)
        orientations = find_orientations(demos, names or (), quaternion, angles)
        demos = tuple(preprocess_demo(demo, orientations, is_pinned=True)[0] for demo in demos)
        orientation_ids = (
            np.zeros(demos[0].positions.shape[1], int)
            if orientations is None
            else orientations.orientation_ids
        )
        dmp, features = build_recording_model(
            demos, orientation_ids, n_steps, n_basis, positions, cost_map
        )
        problem = cls(
            dmp, features, control_cost=None, coordinates=names, orientations=orientations
        )
        return problem if obstacles is None else problem.with_obstacles(obstacles)

    @cached_property
    def code(self) -> UserCode:
        """Snapshots of the user's functions, taken when the problem was built."""
        parts = (self.policy, self.plant, *self.features, *self.constraints)
        code = UserCode(f for part in parts for f in getattr(part, "functions", ()))
        for snapshot, fingerprints in zip(
            code.values(), self.__dict__.get("_fingerprints", ()), strict=False
        ):
            if snapshot.fingerprint != fingerprints:
                raise ValueError(
                    f"{snapshot.name}, or a value that it reads, is not as it was where this problem "
                    "was built; pass values that change as args"
                )
        return code

    @property
    def front_ends(self) -> dict[UserFunction, FrontEnd]:
        """How each of the user's functions was compiled.

        A value's `name` is "tracing" or "casadi", which give exact derivatives, or "numba", which gives
        finite differences. Its `reason` says why a function could not be traced.
        """
        code = self.rebuild_if_stale().simulator.code
        return {f: callback.front_end for f in code for callback in code[f].callbacks.values()}

    def __getstate__(self) -> dict[str, Any]:
        fingerprints = self.__dict__.get("_fingerprints") or [
            s.fingerprint for s in self.code.values()
        ]
        return super().__getstate__() | {"_fingerprints": fingerprints}

    def rebuild_if_stale(self) -> Problem:
        """Return this problem, or a rebuilt copy if a value that its functions read has changed.

        Every use of a problem begins here, so this also raises if its dynamics cannot be integrated.
        """
        latest = self.__dict__.get("_rebuilt", self)
        if "code" not in latest.__dict__ or not latest.code.is_current():
            self._set_fields(_rebuilt=(latest := replace(self)))
        if stiffness_error := latest.discretization.stiffness_error:
            raise ValueError(stiffness_error)
        return latest

    @property
    def _builtin_cost_names(self) -> set[str]:
        costs = {"control": self.control_cost, "terminal": self.terminal_cost.any()}
        return {name for name, is_present in costs.items() if is_present}

    @property
    def has_known_cost(self) -> bool:
        """Whether any cost has a fixed weight: a via-point, or an unlearned control or terminal cost."""
        return bool(self._builtin_cost_names - set(self.learned) or self.via_points)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The features' names, in the order of the weights. Repeats are numbered."""
        names: list[str] = []
        for name in [
            *(n for feature in self.features for n in feature.weight_names),
            *self.learned,
        ]:
            unique = name
            count = 1
            while unique in names:
                unique = f"{name}_{(count := count + 1)}"
            names.append(unique)
        return tuple(names)

    @property
    def n_parameters(self) -> int:
        """P, the length of θ."""
        return self.policy.n_parameters

    @property
    def feature_slices(self) -> list[tuple[Feature, slice]]:
        """Each feature, paired with the slice of its columns in the weight vector."""
        edges = np.cumsum([0, *(len(feature.weight_names) for feature in self.features)]).tolist()
        return list(zip(self.features, map(slice, edges, edges[1:]), strict=True))

    @cached_property
    def simulator(self) -> Simulator:
        """The `Simulator` that computes exact, noise-free rollouts."""
        return self._base_simulator.get_at_resolution(self.discretization.resolution)

    @cached_property
    def _base_simulator(self) -> Simulator:
        return Simulator(self._build_model(None), len(self.names) + 1)

    @cached_property
    def discretization(self) -> Discretization:
        """The resolution within a time step, and the scale of the trial rollouts that selected it."""
        select = partial(select_discretization, self._base_simulator)
        return retry_with_smaller_noise(select, self.noise_scale)

    @cached_property
    def constraint_model(self) -> ConstraintModel | None:
        """The compiled `constraints` and `state_bounds`, or None if there are neither."""
        state_bounds = getattr(self.plant or self.policy, "state_bounds", None)
        if state_bounds is None and not self.constraints:
            return None
        return ConstraintModel(self.simulator, self.constraints, state_bounds)

    def refuse_constraints(self, caller: str) -> None:
        """Raise if there are constraints, which `caller` cannot enforce."""
        if self.constraint_model is not None:
            raise ValueError(
                f"{caller} cannot enforce constraints or state_bounds; state them as features with "
                'large weights, or solve with method="multistart" or "ddp"'
            )

    def build_approximate_simulator(self, accuracy: Accuracy) -> Simulator:
        """Build a simulator that may use lookup tables or float32 for Gaussians, as `accuracy` allows."""
        is_approximate = accuracy.dtype != "float64" or any(
            f.is_approximated(self.policy, accuracy) for f in self.features
        )
        if not is_approximate:
            return self.simulator
        return Simulator(
            self._build_model(accuracy), len(self.names) + 1, self.simulator.resolution
        )

    def _build_model(self, accuracy: Accuracy | None) -> ModelBuilder:
        known_column = len(self.names)
        builder = ModelBuilder(self.policy, self.plant, self.code, accuracy)
        if self.orientations is not None:
            builder.position_widths = [int(np.argmin(self.is_position)), len(self.policy.start)]
        for feature, column_slice in self.feature_slices:
            feature.add_terms(builder, column_slice.start)
        learned_columns = {
            name: known_column - len(self.learned) + i for i, name in enumerate(self.learned)
        }
        if self.control_cost is not None:
            self.policy.add_control_cost(
                builder, learned_columns.get("control", known_column), self.control_cost, self.R
            )
        known_costs.add_terminal_cost(
            builder, learned_columns.get("terminal", known_column), self.terminal_cost
        )
        known_costs.add_via_point_costs(builder, known_column, self.via_points)
        return builder

    @property
    def model(self) -> Model:
        """The compiled model that the functions in `fastpirl.compiled` take as their first argument."""
        return self.rebuild_if_stale().simulator.model

    @cached_property
    def noise_scale(self) -> float:
        """The default standard deviation of the parameter noise, enough to give distinct paths."""
        return self.policy.compute_noise_scale(self.R if self.control_cost else None)

    @cached_property
    def step_structure(self) -> StepStructure:
        """The structure of a single time step, for the solvers that differentiate single steps."""
        simulator = (self.constraint_model or self).simulator
        build = partial(StepStructure, self.simulator, simulator)
        return retry_with_smaller_noise(build, self.discretization.trial_scale)

    @cached_property
    def noise_cholesky(self) -> Array:
        """The Cholesky factor of γR⁻¹, with γ such that the mean variance is 1."""
        inverse = np.linalg.inv(self.R)
        return np.linalg.cholesky(inverse / inverse.diagonal().mean())

    def describe_invalid_cost(self, theta: Array) -> str:
        """Describe, for an error message, why the cost of `theta` (P,) is NaN or infinite."""
        columns = self.simulator.compute_columns(theta[None])[0]
        system = self.plant if isinstance(self.plant, System) else self.policy
        for dynamics in system.functions:
            if not np.isfinite(
                self.simulator.compute_traces(theta[None])[..., : len(system.start)]
            ).all():
                return f"the states from {get_function_name(dynamics)} become NaN or infinite"
        names = [*self.names, "the known cost"]
        for feature, column_slice in self.feature_slices:
            if source := " and ".join(map(get_function_name, feature.functions)):
                names[column_slice] = [f"{name} (from {source})" for name in names[column_slice]]
        invalid_names = ", ".join(np.array(names)[~np.isfinite(columns)])
        return (
            f"{invalid_names} is NaN or infinite"
            if invalid_names
            else "the noise or a weight is too large"
        )

    @property
    def quadratic(self) -> QuadraticColumns:
        """The parts of the features and of the known cost that are exactly quadratic in θ."""
        return self.simulator.quadratic

    @property
    def is_position(self) -> Array:
        """Boolean mask (D,) of the position coordinates; false for quaternions and angles."""
        orientations = self.orientations
        return (
            np.ones(len(self.policy.start), bool)
            if orientations is None
            else orientations.orientation_ids == 0
        )

    @property
    def obstacles(self) -> Obstacles | None:
        """The first `Obstacles` among the features, or None."""
        return next((f for f in self.features if isinstance(f, Obstacles)), None)

    def with_obstacles(self, obstacles: Obstacles) -> Problem:
        """Return a copy in which `obstacles` replaces the first `Obstacles`, or is appended if none."""
        validation.validate_type("obstacles", obstacles, Obstacles)
        names = self.coordinates and self.coordinates[: int(self.is_position.sum())]
        obstacles = obstacles.reorder_coordinates(names)
        old_obstacles = self.obstacles
        if old_obstacles is None:
            return replace(self, features=[*self.features, obstacles])
        new_obstacles = replace(
            obstacles, margin=obstacles.margin or old_obstacles.margin, names=old_obstacles.names
        )
        return replace(
            self, features=[new_obstacles if f is old_obstacles else f for f in self.features]
        )

    @property
    def reference_deviation(self) -> ReferenceDeviation | None:
        """The `ReferenceDeviation` feature, which holds the reference path of `from_demos`, or None."""
        return next((f for f in self.features if isinstance(f, ReferenceDeviation)), None)

    @property
    def relative_scales(self) -> Array:
        """(D,): each coordinate's scale divided by the policy's; all 1 without a reference path."""
        if self.reference_deviation is None:
            return np.ones(len(self.policy.start))
        return np.asarray(self.reference_deviation.coordinate_scales / self.policy.scale)

    @property
    def has_obstacle_free_reference(self) -> bool:
        """Whether `learn` has subtracted the demos' obstacle avoidance from the reference path."""
        return (
            self.reference_deviation is not None and self.reference_deviation.avoidances is not None
        )

    def replace_reference(self, reference_deviation: ReferenceDeviation | None) -> Problem:
        """Return a copy whose reference feature is `reference_deviation`, with its obstacle avoidances.

        The problem is returned unchanged if `reference_deviation` is None, holds other demos, or has the same
        avoidances.
        """
        old_reference = self.reference_deviation
        if (
            reference_deviation is None
            or old_reference is None
            or not np.array_equal(old_reference.thetas, reference_deviation.thetas)
        ):
            return self
        if np.array_equal(old_reference.free_thetas, reference_deviation.free_thetas):
            return self
        new_reference = replace(
            reference_deviation, has_position_term=old_reference.has_position_term
        )
        return replace(
            self, features=[new_reference if f is old_reference else f for f in self.features]
        )

    def between(
        self,
        start: ArrayLike,
        goal: ArrayLike | None = None,
        *,
        duration: float | None = None,
        features: Any = None,
    ) -> Problem:
        """The same costs for another `start` (D,), `goal` (D,) or `duration`.

        Returns
        -------
        Problem
            A copy, with its features replaced if `features` is given. Omitted arguments keep
            their values, and via-points keep their phase.
        """
        old_policy = self.policy
        start = validation.validate_array("start", start, len(self.policy.start))
        policy = old_policy.replace_boundary_conditions(
            start,
            goal,
            validation.validate_positive(
                "duration", old_policy.duration if duration is None else duration
            ),
        )
        via_points = [
            (time * (policy.duration / old_policy.duration), *rest)
            for time, *rest in self.via_points
        ]
        plant = self.plant and self.plant.translate_start(policy.start - old_policy.start)
        features = self.features if features is None else features
        return replace(self, policy=policy, features=features, plant=plant, via_points=via_points)

    def build_column_weights(self, weights: ArrayLike | Mapping[str, float]) -> Array:
        """Validate `weights`, a sequence or a dict by name, and append 1 for the known cost: (F + 1,)."""
        if isinstance(weights, Mapping):
            if set(weights) != set(self.names):
                raise ValueError(f"weights must have the names {self.names}, not {tuple(weights)}")
            weights = [weights[name] for name in self.names]
        return np.append(validation.validate_array("weights", weights, len(self.names)), 1.0)

    def _validate_theta_batch(self, theta: ArrayLike) -> tuple[Array, bool]:
        thetas = validation.validate_array("theta", theta)
        if thetas.ndim not in (1, 2) or thetas.shape[-1] != self.n_parameters:
            size = self.n_parameters
            raise ValueError(f"theta must have shape ({size},) or (K, {size}), not {thetas.shape}")
        thetas.flags.writeable = True  # It is a private copy, which the kernels would copy again.
        return np.atleast_2d(thetas), thetas.ndim == 1

    def cost(
        self,
        theta: ArrayLike,
        weights: ArrayLike | Mapping[str, float],
        *,
        threads: int | None = None,
    ) -> Any:
        """The exact, noise-free total cost of θ (P,), or of a batch (K, P), under `weights` (F,).

        Returns
        -------
        float or (K,) array
            A cost that is not finite is returned as +∞, with a warning.
        """
        thetas, is_single = self._validate_theta_batch(theta)
        costs = self.rebuild_if_stale().simulator.compute_costs(
            thetas, self.build_column_weights(weights), validation.validate_threads(threads)
        )
        if (invalid := np.isinf(costs)).any():
            cause = self.rebuild_if_stale().describe_invalid_cost(thetas[invalid.argmax()])
            warnings.warn(f"a cost is taken as infinite: {cause}", RuntimeWarning, stacklevel=2)
        return float(costs[0]) if is_single else costs

    def feature_values(self, theta: ArrayLike) -> Array:
        """The features (F,) of θ (P,), or (K, F) for a batch."""
        thetas, is_single = self._validate_theta_batch(theta)
        validation.validate_memory_size(
            "the features", len(thetas) * len(self.names), "pass fewer rows of theta at a time"
        )
        values = self.rebuild_if_stale().simulator.compute_columns(thetas)[:, :-1]
        return values[0] if is_single else values

    def path(self, theta: ArrayLike) -> Array:
        """The noise-free path (n_steps + 1, D) of θ (P,), or (K, n_steps + 1, D) for a batch."""
        thetas, is_single = self._validate_theta_batch(theta)
        size = len(thetas) * (self.policy.n_steps + 1) * len(self.policy.start)
        validation.validate_memory_size(
            f"{len(thetas):,} paths", size, "pass fewer rows of theta at a time"
        )
        paths = self.rebuild_if_stale().simulator.compute_paths(thetas)
        return paths[0] if is_single else paths
