"""Cross-validation of a learned cost's plans against replay baselines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ..api import learn
from ..core import validation
from ..core.arrays import Array
from ..core.progress import track_progress
from ..demos.coercion import select_valid_demos, to_demo_list
from ..demos.demo import Demo
from ..demos.orientations import preprocess_demo
from ..model.features.obstacles import Obstacles
from ..model.policies.dmp import DMP
from ..model.problem import Problem
from ..planning.planner import plan_movement
from ..planning.request import MovementRequest
from .replay_baselines import ReplayBaselines

DemoObstacles = Obstacles | Sequence[Obstacles | None] | Mapping[str, Obstacles] | None


def _broadcast_obstacles(
    obstacles: DemoObstacles, demos: Sequence[object]
) -> list[Obstacles | None]:
    """Each demo's obstacles, from one set for all, a list, or a mapping by the demos' names."""
    if isinstance(obstacles, Mapping):
        names = [getattr(demo, "name", None) or str(k) for k, demo in enumerate(demos)]
        if unmatched_names := sorted(map(str, obstacles.keys() ^ set(names))):
            raise ValueError(
                f"the obstacles' names must be the demos', unlike {validation.format_names(unmatched_names)}"
            )
        obstacles = [obstacles[name] for name in names]
    if not isinstance(obstacles, list | tuple):
        return [cast(Obstacles | None, obstacles)] * len(demos)
    if len(obstacles) != len(demos):
        raise ValueError(f"there are {len(obstacles)} sets of obstacles for {len(demos)} demos")
    return [
        validation.validate_type("each demo's obstacles", demo_obstacles, Obstacles)
        for demo_obstacles in obstacles
    ]


def build_demo_problems(
    demos: Sequence[Demo], obstacles: DemoObstacles = None, **options: Any
) -> list[Problem]:
    """The default problem for recordings, with each demo's own obstacles."""
    problem = Problem.from_demos(demos, **options)
    per_demo = _broadcast_obstacles(obstacles, demos)
    problems = {
        demo_obstacles: problem
        if demo_obstacles is None
        else problem.with_obstacles(demo_obstacles)
        for demo_obstacles in set(per_demo)
    }
    return [problems[demo_obstacles] for demo_obstacles in per_demo]


def compute_prediction_errors(
    training: Sequence[Demo],
    held_out: Sequence[Demo],
    problem_options: Mapping[str, Any],
    learn_options: Mapping[str, Any],
    held_out_obstacles: DemoObstacles = None,
) -> Iterator[dict[str, float]]:
    """For each held-out demo, the mean distance to each prediction at equal phases."""
    fit = learn(build_demo_problems(training, **problem_options), training, **learn_options)
    problem = fit.problem
    weights = dict(zip(fit.names, fit.weights, strict=True))
    orientations = problem.orientations
    is_scored = problem.is_position | ~problem.is_position.any()
    baselines = ReplayBaselines(
        [preprocess_demo(demo, orientations, True)[0] for demo in training],
        cast(DMP, problem.policy),
    )
    for raw_demo, obstacles in zip(
        held_out, _broadcast_obstacles(held_out_obstacles, held_out), strict=True
    ):
        demo = preprocess_demo(raw_demo, orientations, True)[0]
        scene = problem if obstacles is None else problem.with_obstacles(obstacles)
        # Obstacle times are not validated: as in `learn`, a demo may occur while no obstacle is present.
        request = MovementRequest(
            scene,
            fit.demos,
            *demo.positions[[0, -1]],
            duration=demo.duration,
            start_time=demo.start_time,
        )
        paths = {
            "learned cost": plan_movement(request, weights, True, 0, None).path
        } | baselines.predict_paths(demo)
        recorded_path = demo.at(np.linspace(0, 1, problem.policy.n_steps + 1))
        yield {
            name: float(np.linalg.norm((path - recorded_path)[:, is_scored], axis=1).mean())
            for name, path in paths.items()
        }


def held_out_error(
    demos: Sequence[Demo | ArrayLike],
    *,
    groups: ArrayLike | None = None,
    obstacles: DemoObstacles = None,
    folds: int = 5,
    method: str = "maxent",
    seed: int = 0,
    progress: bool = False,
    **options: Any,
) -> dict[str, float]:
    """Cross-validate the learned cost's plans against baselines that learn no cost.

    Parameters
    ----------
    demos : list
        At least two, as for `learn`.
    groups : list, optional
        A label for each demo. The demos of a group are held out together.
    obstacles : Obstacles, list or dict, optional
        One set for all the demos, or one for each: in order, or by the demos' names. They may move.
    folds : int, default 5
        Demo or group i is held out in fold i mod `folds`. At most the number of demos or groups.
    method : str, default "maxent"
        As for `learn`.
    seed : int, default 0
    progress : bool, default False
        Show a progress bar.
    **options
        Passed to `Problem.from_demos`.

    Returns
    -------
    dict
        The mean distance from the held-out demos at equal phases, in their units, of the
        "learned cost", "constant-speed line", "minimum jerk", "mean DMP", "nearest DMP",
        "weighted average" and "ProMP". Orientations are excluded, unless there are no positions.

    Examples
    --------
    >>> import fastpirl as fp
    >>> errors = fp.held_out_error(fp.read_demos("data/reaches.csv"), folds=2)
    >>> errors["learned cost"] < errors["constant-speed line"]
    True
    """
    all_demos = to_demo_list(demos)
    valid_demos = select_valid_demos(all_demos)
    demo_obstacles = _broadcast_obstacles(obstacles, all_demos)
    valid_indices = np.array(list(valid_demos))
    labels = (
        valid_indices
        if groups is None
        else validation.validate_groups(groups, len(all_demos))[valid_indices]
    )
    distinct_labels, labels = np.unique(labels, return_inverse=True)
    if len(distinct_labels) < 2:
        kind = "demos" if groups is None else "groups"
        raise ValueError(f"a held-out error needs at least two {kind}, got {len(distinct_labels)}")
    folds = min(validation.validate_integer("folds", folds, 2), len(distinct_labels))
    errors = []

    def select_demos(indices: Array) -> tuple[list[Demo], DemoObstacles]:
        selected_obstacles = None if obstacles is None else [demo_obstacles[k] for k in indices]
        return [valid_demos[k] for k in indices], selected_obstacles

    for fold in track_progress(range(folds), progress, "held-out folds"):
        is_held_out = labels % folds == fold
        training, training_obstacles = select_demos(valid_indices[~is_held_out])
        held_out, held_out_obstacles = select_demos(valid_indices[is_held_out])
        learn_options = {"method": method, "seed": seed, "groups": labels[~is_held_out]}
        errors += list(
            compute_prediction_errors(
                training,
                held_out,
                options | {"obstacles": training_obstacles},
                learn_options,
                held_out_obstacles,
            )
        )
    return {name: float(np.mean([error[name] for error in errors])) for name in errors[0]}
