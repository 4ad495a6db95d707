"""The cases that a study's TOML file can ask for, on random scenes like the paper's."""

import difflib
import inspect
import time
import tomllib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from .. import api
from ..core import validation
from ..core.arrays import Array
from ..demos.demo import Demo
from ..estimators.importance_sampling.distribution import PathDistribution
from ..fit import Fit
from ..io.files import PathLike, validate_input_path
from ..model.paper_scene import paper_problem
from ..model.problem import Problem
from ..solvers.solution import Solution
from .grid import MAX_CASES

START_GOAL_PAIRS = (([0, 0], [1, 1]), ([1, 0], [0, 1]), ([0, 0.5], [1, 0.5]), ([0.5, 1], [0.5, 0]))
MAX_BYTES = 2**20


def _sample_demos(
    problem: Problem, weights: Array, count: int, temperature: float, seed: int
) -> list[Demo]:
    eta = np.append(weights, 1) / validation.validate_positive("temperature", temperature)
    demos = []
    for index, (start, goal) in enumerate(START_GOAL_PAIRS[:count]):
        task = problem.between(start, goal)
        initial_eta = np.append(0 * weights, eta[-1] / 2)
        thetas = PathDistribution(task, eta, initial_eta, seed + 2**40 + index, None).draw_thetas(
            len(range(index, count, 4))
        )
        demos += [
            Demo(p, goal=np.array(goal), theta=t)
            for p, t in zip(task.path(thetas), thetas, strict=True)
        ]
    return demos


@lru_cache
def _load_kernels(method: str) -> None:
    """Load the compiled code, so that a process's first timing excludes it."""
    problem, weights = paper_problem()
    if method == "pi2":
        api.solve(problem, weights, method=method, max_iter=1)
    else:
        minimal_options: dict[str, Any] = {"n_samples": 1} if method == "local" else {"max_iter": 1}
        api.learn(problem, api.solve(problem, weights), method=method, **minimal_options)


def _build_scene(
    seed: int, n_gaussians: int, n_basis: int, n_steps: int, ruggedness: float
) -> tuple[Problem, Array]:
    problem, weights = paper_problem(
        seed, n_gaussians=n_gaussians, n_basis=n_basis, n_steps=n_steps
    )
    return problem, weights * validation.validate_positive("ruggedness", ruggedness)


def _build_result_row(error: float, start_time: float, result: Fit | Solution) -> dict[str, Any]:
    seconds = time.perf_counter() - start_time
    return {
        "error": error,
        "converged": result.converged,
        "n_rollouts": result.n_rollouts,
        "seconds": seconds,
    }


def run_learn_case(
    n_samples: int,
    seed: int = 0,
    method: str = "maxent",
    n_demos: int = 0,
    temperature: float = 1.0,
    n_gaussians: int = 15,
    n_basis: int = 10,
    n_steps: int = 100,
    ruggedness: float = 1.0,
) -> dict[str, Any]:
    """The relative error of the weights, from `n_demos` drawn from the model or, if 0, one optimum."""
    problem, true_weights = _build_scene(seed, n_gaussians, n_basis, n_steps, ruggedness)
    _load_kernels(validation.validate_choice("method", method, ("maxent", "paper", "local")))
    if demo_count := validation.validate_integer("n_demos", n_demos, 0, 10**6):
        demos: list[Demo] | Solution = _sample_demos(
            problem, true_weights, demo_count, temperature, seed
        )
    else:
        demos = api.solve(problem, true_weights, seed=seed)
    start_time = time.perf_counter()
    fit = api.learn(problem, demos, method=method, n_samples=n_samples, seed=seed)
    return _build_result_row(
        float(np.linalg.norm(fit.weights - true_weights) / np.linalg.norm(true_weights)),
        start_time,
        fit,
    )


def run_solve_case(
    n_samples: int,
    seed: int = 0,
    max_iter: int = 100,
    control_cost: str = "projected",
    n_gaussians: int = 15,
    n_basis: int = 10,
    n_steps: int = 100,
    ruggedness: float = 1.0,
) -> dict[str, Any]:
    """The relative excess cost of PI² over the best optimum found."""
    problem, weights = _build_scene(seed, n_gaussians, n_basis, n_steps, ruggedness)
    problem = replace(problem, control_cost=control_cost)
    best = api.solve(problem, weights, seed=seed)
    _load_kernels("pi2")
    start_time = time.perf_counter()
    result = api.solve(
        problem, weights, method="pi2", n_samples=n_samples, max_iter=max_iter, seed=seed
    )
    return _build_result_row(result.cost / best.cost - 1, start_time, result)


CASES_BY_TASK: dict[str, Callable[..., Any]] = {"learn": run_learn_case, "solve": run_solve_case}


def _flatten_settings(table: dict[str, Any], path: PathLike) -> dict[str, Any]:
    """One flat table with lower-case keys: `[grid]` and `[settings]` only group them for the reader."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        name = name.strip().casefold().replace("-", "_")
        entries = (
            _flatten_settings(value, path)
            if name in ("grid", "settings") and isinstance(value, dict)
            else {name: value}
        )
        if duplicates := flat.keys() & entries.keys():
            raise ValueError(f"{path} gives {duplicates.pop()} twice")
        flat |= entries
    return flat


def _parse_setting_values(name: str, setting: Any, value_type: type) -> list[Any]:
    if isinstance(setting, dict) and list(setting) == ["count"]:
        return list(
            range(validation.validate_integer(f"{name}'s count", setting["count"], 1, MAX_CASES))
        )
    values = setting if isinstance(setting, list) else [setting]
    if value_type is int:
        return [validation.validate_integer(name, value, 0) for value in values]
    if value_type is float:
        return [validation.validate_positive(name, value) for value in values]
    choices = (
        ("maxent", "paper", "local")
        if name == "method"
        else ("projected", "parameters", "acceleration")
    )
    return [
        validation.validate_choice(name, v.strip().casefold() if isinstance(v, str) else v, choices)
        for v in values
    ]


def read_study(path: PathLike) -> tuple[Callable[..., Any], dict[str, list[Any]]]:
    """The case and the grid of a TOML file, with the defaults filled in. The file cannot run code."""
    if validate_input_path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is past the limit of 1 MiB for a study")
    try:
        settings = _flatten_settings(
            tomllib.loads(validate_input_path(path).read_text(encoding="utf-8-sig")), path
        )
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    task = str(settings.pop("task", "learn")).strip().casefold()
    case = CASES_BY_TASK[validation.validate_choice(f"{path}: task", task, CASES_BY_TASK)]
    parameters = inspect.signature(case).parameters
    for name in settings.keys() - parameters:
        suggestions = difflib.get_close_matches(name, parameters, 1) or parameters
        raise ValueError(
            f"{path}: task {task!r} has no setting {name!r}; did you mean {' or '.join(suggestions)}?"
        )
    if "n_samples" not in settings:
        raise ValueError(f"{path} must give n_samples")
    try:
        return case, {
            n: _parse_setting_values(n, settings.get(n, p.default), p.annotation)
            for n, p in parameters.items()
        }
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
