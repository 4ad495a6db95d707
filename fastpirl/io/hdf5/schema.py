"""The stored form of each class. Tags and keys are the file format; classes and fields are not.

- To move or rename a class, change its `class_path`.
- To rename a field, write its key as `key=field`.
- To add a field, list its key. Files without it get the field's default or, if that would change
  their meaning, the value in `legacy_defaults`.
- For any other change, raise `FORMAT_VERSION` and add a migration.
"""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

FORMAT_VERSION = 2
# MIGRATIONS[n](tag, keys and values) converts an object of format version n to version n + 1.
MIGRATIONS: dict[int, Callable[[str, dict[str, Any]], dict[str, Any]]] = {}


class ClassSchema:
    def __init__(self, class_path: str, keys: str, **legacy_defaults: Any) -> None:
        self.class_path = f"fastpirl.{class_path}"
        self._legacy_defaults = legacy_defaults
        self.fields_by_key = {key.split("=")[0]: key.split("=")[-1] for key in keys.split()}

    @cached_property
    def cls(self) -> type[Any]:
        return pkgutil.resolve_name(self.class_path)

    def validate_field_coverage(self) -> None:
        """Raise if a field has no key, as saving would lose it. `history` is stored in a separate group."""
        names = {field.name for field in dataclasses.fields(self.cls)}
        if unlisted := names - {*self.fields_by_key.values(), "history"}:
            raise TypeError(f"the schema has no key for {self.cls.__name__}.{unlisted.pop()}")

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The values of keys that a file may omit."""
        defaults_by_field = {field.name: field.default for field in dataclasses.fields(self.cls)}
        defaults_by_key = {key: defaults_by_field[name] for key, name in self.fields_by_key.items()}
        return {
            k: v for k, v in defaults_by_key.items() if v is not dataclasses.MISSING
        } | self._legacy_defaults


RESULT_KEYS = "converged message algorithm finished state"
SOLUTION_KEYS = f"{RESULT_KEYS} problem weights theta cost n_rollouts n_invalid"
ESTIMATE_KEYS = (
    f"{RESULT_KEYS} method names weights n_demos covariance temperature temperature_stderr mc_error ess "
    "unidentified n_groups degrees_of_freedom bounds"
)
CONTROLS_KEYS = "n_controls duration n_steps n_basis bounds"

# fmt: off
CLASS_SCHEMAS = {
    "DMP": ClassSchema("model.policies.dmp:DMP", "start goal duration n_steps n_basis alpha_z beta_z alpha_x settle pinned scale integrator substeps", integrator="euler"),
    "PointMass": ClassSchema("model.policies.point_mass:PointMass", "mass friction k_p k_d offset"),
    "Controls": ClassSchema("model.policies.controls:Controls", CONTROLS_KEYS),
    "System": ClassSchema("model.policies.system:System", f"{CONTROLS_KEYS} dynamics start args integrator substeps state_bounds", integrator="euler"),

    "GaussianSums": ClassSchema("model.features.gaussian_sums:GaussianSums", "means covariances amplitudes names"),
    "Effort": ClassSchema("model.features.effort:Effort", "of unitless"),
    "Obstacles": ClassSchema("model.features.obstacles:Obstacles", "centres sizes radii times margin coordinates names"),
    "Imitation": ClassSchema("model.features.kernel_average:KernelAverageDeviation", "ends=endpoints thetas bandwidth fading=decay_exponent positions=has_position_term"),
    "Likeness": ClassSchema("model.features.reference_deviation:ReferenceDeviation", "ends=endpoints thetas durations scatters=outlier_scores bends=arc_length_thetas units=coordinate_scales noise=relative_noise metrics=metric_gains blend=ensemble_weights roots=whitening_matrices rests=is_at_rest positions=has_position_term avoidances"),
    "CostMap": ClassSchema("model.features.cost_map:CostMap", "centres phases width phase_width"),
    "Features": ClassSchema("model.features.user_features:Features", "running terminal args names"),
    "ExternalFeatures": ClassSchema("model.features.external:ExternalFeatures", "simulate names"),
    "GridCost": ClassSchema("model.features.grid_cost:GridCost", "values lower upper names"),

    "Problem": ClassSchema("model.problem:Problem", "policy features plant control_cost R terminal_cost via_points constraints learned coordinates orientations"),
    "Constraint": ClassSchema("model.constraints:Constraint", "function lower upper terminal args"),
    "Parameter": ClassSchema("core.parameter:Parameter", "value lower upper"),
    "Orientations": ClassSchema("demos.orientations:Orientations", "quaternions=quaternion_columns angles=angle_columns ends=endpoints"),
    "FittedDemos": ClassSchema("estimators.tasks:FittedDemos", "names starts goals durations thetas recorded scenes scene_of=scene_indices start_times groups places=subset_indices n_dropouts is_noisy is_latent observations misfits is_segment"),
    "Observations": ClassSchema("estimators.observations:Observations", "centres pulls=weighted_residuals weights=gram_diagonal couplings=gram_off_diagonal squares=residual_squares counts jitters"),
    "MDP": ClassSchema("mdp.model:MDP", "transitions features horizon start terminal discount model names has_final_action"),
    "Network": ClassSchema("roads.network:Network", "from_link to_link features n_links names link_ids lengths seconds geometry geographic shape_points shape_edges node_ids link_nodes baselines"),

    "Multistart": ClassSchema("solvers.multistart:Multistart", "n_starts max_iter theta states tolerance"),
    "DDP": ClassSchema("solvers.local_solvers:DDP", "max_iter theta states tolerance"),
    "LBFGS": ClassSchema("solvers.local_solvers:LBFGS", "max_iter theta tolerance"),
    "PI2": ClassSchema("solvers.pi2:PI2", "n_samples max_iter theta noise noise_on anneal temperature average reuse own_control error_bound dtype tolerance"),
    "MPPI": ClassSchema("solvers.mppi:MPPI", "n_samples max_iter theta noise smoothness temperature"),
    "CEM": ClassSchema("solvers.cem:CEM", "n_samples max_iter theta noise smoothness elite"),
    "Sampling": ClassSchema("solvers.sampling:Sampling", "n_samples theta noise paths error_bound dtype scales_each_control"),
    "MaxEnt": ClassSchema("estimators.maxent:MaxEnt", "n_samples max_iter prior bounds start error_bound"),
    "Paper": ClassSchema("estimators.cost_updating:CostUpdatingEstimator", "n_samples max_iter solver kappa stall patience cooling prior bounds true_weights"),
    "AroundDemos": ClassSchema("estimators.local_sampling:LocalSampling", "n_samples noise prior bounds"),
    "Apprenticeship": ClassSchema("estimators.apprenticeship:Apprenticeship", "max_iter tolerance"),
    "InverseKKT": ClassSchema("estimators.kkt:InverseKKT", "bounds"),

    "Solution": ClassSchema("solvers.solution:Solution", SOLUTION_KEYS),
    "Plan": ClassSchema("planning.planner:Plan", f"{SOLUTION_KEYS} clearance n_raises unmet gauge"),
    "Estimate": ClassSchema("estimators.estimate:Estimate", ESTIMATE_KEYS),
    "Fit": ClassSchema("fit:Fit", f"{ESTIMATE_KEYS} problem demos n_rollouts noise outliers parameters parameter_stderr goodness_of_fit likeness=reference_deviation"),
    "MDPFit": ClassSchema("mdp.learning:MDPFit", f"{ESTIMATE_KEYS} world"),
    "RouteFit": ClassSchema("roads.fit:RouteFit", f"{ESTIMATE_KEYS} network arrivals effects effect_spread passages trips_log_likelihood"),
}
# fmt: on


def get_class_schema(tag: str) -> ClassSchema:
    if tag not in CLASS_SCHEMAS:
        raise ValueError(
            f"the file holds a {tag}, which this fastpirl does not know; upgrade fastpirl"
        )
    return CLASS_SCHEMAS[tag]


def get_class_tag(cls: type) -> str | None:
    class_path = f"{cls.__module__}:{cls.__qualname__}"
    return next(
        (tag for tag, schema in CLASS_SCHEMAS.items() if schema.class_path == class_path), None
    )
