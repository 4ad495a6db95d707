"""The commands `demo`, `learn` and `plan`. Each returns its result's message if it did not converge."""

import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import api
from ..core import validation
from ..demos.demo import Demo
from ..fit import Fit
from ..model.features.obstacles import Obstacles
from ..model.paper_scene import paper_problem
from ..studies.holdout import build_demo_problems, held_out_error
from .outputs import get_failure_message, is_stderr_terminal, validate_output_option


def run_demo(arguments: Namespace) -> str | None:
    out = validate_output_option(arguments, "out")
    plot = validate_output_option(arguments, "plot")
    seed = arguments.seed
    problem, true_weights = paper_problem(seed)
    expert = api.solve(problem, true_weights, seed=seed)
    fit = api.learn(
        problem,
        [expert],
        method="paper",
        true_weights=true_weights,
        seed=seed,
        out=out,
        overwrite=arguments.overwrite,
        progress=is_stderr_terminal(),
    )
    solution = api.solve(problem, fit.weights, seed=seed)
    print(
        f"The paper's method, from one demo: {fit.n_iterations} iterations, {fit.n_rollouts:,} rollouts"
    )
    print(f"{'feature':12}{'true':>10}{'learned':>10}")
    for name, true, learned in zip(fit.names, true_weights, fit.weights, strict=True):
        print(f"{name:12}{true:10.3f}{learned:10.3f}")
    print(
        f"weight error: {np.linalg.norm(fit.weights - true_weights) / np.linalg.norm(true_weights):.2%}"
    )
    print(
        f"true cost of the demo {expert.cost:.5f}, "
        f"of the learned path {problem.cost(solution.theta, true_weights):.5f}"
    )
    if plot:
        from ..plots import common, movements

        common.save_figure(movements.plot_paper_figure(fit, expert, solution), plot)
    return get_failure_message(fit)


def _read_demo_obstacles(
    arguments: Namespace, demos: list[Demo], groups: list[str], demo_units: Mapping[str, str]
) -> Obstacles | list[Obstacles] | None:
    """Return None, one `Obstacles` shared by all demos, or a list with one for each demo."""
    from ..demos.reader import check_units
    from ..io.readers.obstacles import ObstacleTable
    from ..io.tables.header import normalize_name

    if not arguments.obstacles:
        return None
    columns = arguments.demo_column, arguments.group_column
    # Column indices in --coordinates refer to the demos' file, so match the obstacles' by name.
    axes = demos[0].coordinates if arguments.coordinates else None
    table = ObstacleTable(
        arguments.obstacles, None, columns, arguments.time_column, arguments.time_unit, axes
    )
    check_units(arguments.obstacles, table.units, demo_units)
    if table.scene_column is None:
        return table.build_obstacles()
    is_by_group = bool(groups) and table.scene_column == normalize_name(arguments.group_column)
    names = groups if is_by_group else [str(demo.name) for demo in demos]
    if unknown := sorted(table.rows_by_scene.keys() - set(names)):
        raise ValueError(
            f"{arguments.obstacles} has obstacles for {validation.format_names(unknown)}, but the "
            f"{'groups' if is_by_group else 'demos'} are "
            f"{validation.format_names(list(dict.fromkeys(names)))}"
        )
    scenes = {name: table.build_obstacles(name) for name in set(names)}
    return [scenes[name] for name in names]


def _get_coordinate_names(fit: Fit) -> Sequence[str]:
    width = len(fit.problem.policy.start)
    return fit.problem.coordinates or (
        "xyz"[:width] if width <= 3 else [f"x{i}" for i in range(width)]
    )


def _parse_column_selectors(columns: list[str] | None) -> Sequence[int | str] | None:
    return columns and [int(column) if column.isdecimal() else column for column in columns]


def _unwrap_singleton(values: list[float] | None) -> float | list[float] | None:
    return values[0] if values and len(values) == 1 else values


def run_learn(arguments: Namespace) -> str | None:
    from ..demos.column_roles import ReadOptions
    from ..demos.reader import read_demo_sources

    out = validate_output_option(arguments, "out")
    read_options = ReadOptions(
        arguments.demo_column, arguments.time_column, arguments.coordinates, arguments.header,
        arguments.time_unit, arguments.rate, arguments.allow_gaps, arguments.group_column,
        arguments.min_confidence,
    )  # fmt: skip
    demos, groups, summary, warning_messages, units = read_demo_sources(
        arguments.demos, read_options
    )
    print(summary)
    for message in warning_messages:
        warnings.warn(message, stacklevel=1)
    model_options: dict[str, Any] = {
        "obstacles": _read_demo_obstacles(arguments, demos, groups, units),
        "positions": arguments.positions,
        "cost_map": arguments.cost_map,
        "n_basis": arguments.n_basis,
        "quaternion": _parse_column_selectors(arguments.quaternion),
        "angles": _parse_column_selectors(arguments.angles),
    }
    options = {"seed": arguments.seed, "method": arguments.method, "progress": is_stderr_terminal()}
    options["groups"] = groups or None
    errors = held_out_error(demos, **model_options, **options) if arguments.held_out else {}
    fit = api.learn(
        build_demo_problems(demos, **model_options),
        demos,
        out=out,
        overwrite=arguments.overwrite,
        **options,
    )
    policy = fit.problem.policy
    orientations = fit.problem.orientations
    print(f"{policy.n_bases} bases on {policy.n_steps} steps")
    for columns in () if orientations is None else orientations.quaternion_columns:
        print("quaternion:", ", ".join(repr(_get_coordinate_names(fit)[k]) for k in columns))
    print(fit)
    if errors:
        print("\nHeld-out mean distance, time-aligned:")
        print("\n".join(f"  {name:22}{error:.4g}" for name, error in errors.items()))
    return get_failure_message(fit)


def _select_plan_obstacles(arguments: Namespace, fit: Fit) -> Obstacles | None:
    """Return the obstacles selected by --obstacles and --scene, or None to use the fit's."""
    from ..io.readers.obstacles import ObstacleTable

    name = arguments.scene
    demos = fit.demos
    table = ObstacleTable(arguments.obstacles) if arguments.obstacles else None
    if table is None:
        names = list(demos.names)
        is_ambiguous = len({scene.obstacles for scene in demos.scenes or ()}) > 1
    else:
        names = list(table.rows_by_scene)
        is_ambiguous = len(table.rows_by_scene) > 1
    if name is None and is_ambiguous:
        raise ValueError(
            f"the obstacles differ by demo; give --scene, one of {validation.format_names(names)}"
        )
    if name is not None and name not in names:
        raise ValueError(
            f"there is no scene {name!r}; there are {validation.format_names(names) or 'none'}"
        )
    if table is not None:
        return table.build_obstacles(name or next(iter(names), None))
    return None if name is None else demos.get_scene(fit.problem, names.index(name)).obstacles


def run_plan(arguments: Namespace) -> str | None:
    from ..io.tables.csv_writer import write_table

    out = validate_output_option(arguments, "out")
    fit = api.load(arguments.file)
    if not isinstance(fit, Fit):
        raise ValueError(
            f"{arguments.file} holds no cost learned from movements; run fastpirl learn"
        )
    bounds = _unwrap_singleton(arguments.lower), _unwrap_singleton(arguments.upper)
    plan = fit.plan(
        arguments.start,
        arguments.goal,
        obstacles=_select_plan_obstacles(arguments, fit),
        start_time=arguments.start_time,
        duration=arguments.duration,
        start_velocity=arguments.start_velocity,
        goal_velocity=arguments.goal_velocity,
        via=[(row[0], row[1:]) for row in arguments.via],
        bounds=None if bounds == (None, None) else bounds,
        max_speed=_unwrap_singleton(arguments.max_speed),
        seed=arguments.seed,
    )
    if plan.clearance <= 0 or plan.unmet:
        raise ValueError(f"{plan.message} Nothing was written.")
    names = list(_get_coordinate_names(fit))
    times = plan.times
    rows = plan.path
    if arguments.rate is not None:
        times, *positions_and_velocities = plan.at_rate(arguments.rate)
        names = names + [f"{name}_velocity" for name in names]
        rows = np.hstack(positions_and_velocities)
    if len({"t", *names}) <= len(names):
        raise ValueError(f"two of the columns t, {', '.join(names)} would have the same name")
    write_table(out, {"t": arguments.start_time + times} | dict(zip(names, rows.T, strict=True)))
    clearance_text = f", clearance {plan.clearance:.4g}" if plan.clearance < np.inf else ""
    print(
        f"{out}: {len(rows)} points over {plan.times[-1]:.4g}, cost {plan.cost:.6g}{clearance_text}"
    )
    print(
        plan.message
        if fit.converged
        else f"{plan.message} But the fit did not converge: {fit.message}"
    )
    return get_failure_message(plan)
