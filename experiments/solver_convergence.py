"""All the forward solvers, and `cma`, by cost against rollouts and against time.

python experiments/solver_convergence.py OUTPUT_DIRECTORY

It writes results.csv and solvers.png there, and prints the medians.
"""

import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import cma
import numpy as np
from control_tasks import TASKS
from matplotlib.figure import Figure

import fastpirl as fp

SOLVERS = ["multistart", "mppi", "cem", "pi2", "cma"]
SCENES = {name: (task.problem(50, 12), task.weights) for name, task in TASKS.items()}
SCENES["paper"] = fp.paper_problem(0)
MIN_EXCESS_COST = 1e-6


def solve_with_cma(problem, weights, budget, seed):
    options = {"seed": seed + 1, "maxfevals": budget, "verbose": -9}
    search = cma.CMAEvolutionStrategy(np.zeros(problem.n_parameters), problem.noise_scale, options)
    while not search.stop():
        thetas = search.ask()
        search.tell(thetas, np.minimum(problem.cost(np.array(thetas), weights), 1e300).tolist())
    return search.result.fbest, search.result.evaluations


def run_case(scene, solver, budget, seed):
    """A sampling method runs `budget` rollouts. The default method gets `budget // 1000` starts."""
    problem, weights = SCENES[scene]
    options = {"n_samples": 256, "max_iter": budget // 256}
    options = {"n_starts": budget // 1000} if solver == "multistart" else options
    if solver != "cma":
        fp.solve(problem, weights, method=solver, max_iter=1, threads=1)  # compiles
    start_time = time.perf_counter()
    if solver == "cma":
        cost, n_rollouts = solve_with_cma(problem, weights, budget, seed)
    else:
        solution = fp.solve(problem, weights, method=solver, seed=seed, threads=1, **options)
        cost = solution.cost
        n_rollouts = solution.n_rollouts
    return {
        "cost": cost,
        "n_rollouts": n_rollouts,
        "solver_seconds": time.perf_counter() - start_time,
    }


def plot_convergence(medians):
    figure = Figure(figsize=(15, 5.5), layout="constrained")
    for scene, pair in zip(SCENES, figure.subplots(2, len(SCENES), sharey=True).T, strict=True):
        for axes, column, label in zip(
            pair, ("n_rollouts", "solver_seconds"), ("rollouts", "seconds"), strict=True
        ):
            for solver in SOLVERS:
                rows = medians.loc[scene, solver]
                axes.loglog(rows[column], rows["excess"], "o-", markersize=3, label=solver)
            axes.set_xlabel(label)
        pair[0].set_title(scene)
    figure.supylabel("cost over the best known, less 1")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


if __name__ == "__main__":
    grid = {
        "scene": list(SCENES),
        "solver": SOLVERS,
        "budget": [1024, 4096, 16_384, 65_536],
        "seed": range(5),
    }
    table = fp.study(run_case, grid, out=sys.argv[1], overwrite=True)
    table["excess"] = (table.cost / table.groupby("scene").cost.transform("min") - 1).clip(
        lower=MIN_EXCESS_COST
    )
    table.to_csv(Path(sys.argv[1]) / "results.csv", index=False)
    medians = table.groupby(["scene", "solver", "budget"])[
        ["excess", "n_rollouts", "solver_seconds"]
    ].median()
    plot_convergence(medians).savefig(Path(sys.argv[1]) / "solvers.png", dpi=80)
    print(medians.xs(65_536, level="budget").to_string(float_format="{:.2g}".format))
