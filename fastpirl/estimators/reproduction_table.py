"""How well a fit reproduces its demos, as a table."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..core.arrays import Array
from ..solvers.single_round import run_local_search
from ..solvers.solution import ForwardProblem
from .base_fit import BaseFit

MAX_PLANNED_DEMOS = 8


def compute_plan_errors(fit: BaseFit, is_inlier: Array) -> Array:
    """(D,): the RMS distance from each demo to its nearest local optimum, over evenly spaced demos."""
    demos = replace(
        fit.demos, **{key: fit.state[key] for key in ("thetas", "starts") if key in fit.state}
    )
    inlier_indices = np.flatnonzero(is_inlier)
    squared_errors = []
    for k in inlier_indices[:: -(-len(inlier_indices) // MAX_PLANNED_DEMOS)]:
        task = ForwardProblem(demos.build_demo_problem(fit.problem, k), np.append(fit.weights, 1))
        solution = run_local_search(task, demos.thetas[k])
        squared_errors.append(((solution.path - demos.recorded[k]) ** 2).mean(axis=0))
    is_observed = ~np.isnan(squared_errors)
    return np.sqrt(
        np.nansum(squared_errors, axis=0)
        / np.where(is_observed.any(axis=0), is_observed.sum(axis=0), np.nan)
    )


def format_reproduction_table(fit: BaseFit) -> list[str]:
    """Empty for a fit that has not finished, or whose paths come from an external simulator."""
    problem = fit.problem
    if fit.noise is None or not fit.finished or problem.simulator.builder.external_features:
        return []
    is_inlier = ~np.isin(fit.demos.input_indices, fit.outliers)
    statistics = fit.demos.compute_residual_statistics(is_inlier)
    columns = {
        "spread": statistics.coordinate_deviations,
        "noise": fit.noise,
        "jitter": statistics.jitters,
    }
    # Inaccurate weights may give a cost that is unbounded below.
    with suppress(ValueError):
        columns["plan error"] = compute_plan_errors(fit, is_inlier)
    names = [
        n if n.isprintable() else repr(n)
        for n in problem.coordinates or map(str, range(len(fit.noise)))
    ]
    name_width = max(map(len, ["column", *names]))
    return ["column".ljust(name_width) + "".join(f"{title:>12}" for title in columns)] + [
        name.ljust(name_width) + "".join(f"{column[c]:12.3g}" for column in columns.values())
        for c, name in enumerate(names)
        if not np.isnan(fit.noise[c])
    ]
