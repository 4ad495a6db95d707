"""Weight recovery from one exact optimum of random paper scenes.

python experiments/recovery_from_optimum.py [first seed] [method[:solver] ...]
"""

import sys
import time

import numpy as np

import fastpirl as fp

METHODS = ("maxent", "paper", "local", "apprenticeship", "kkt")


def compute_relative_error(weights, true_weights):
    return np.linalg.norm(weights - true_weights) / np.linalg.norm(true_weights)


def compute_regret(problem, weights, true_weights, optimum):
    """True excess cost of the path re-optimised under `weights`, as a fraction of the unforced DMP's."""
    unforced_cost = problem.cost(np.zeros(problem.n_parameters), true_weights)
    return (problem.cost(fp.solve(problem, weights, seed=1).theta, true_weights) - optimum.cost) / (
        unforced_cost - optimum.cost
    )


def print_summary(label, rows):
    rows = np.array(rows, dtype=float)
    (error, regret, n_rollouts, seconds, _), (error_90, regret_90, *_) = np.percentile(
        rows, [50, 90], axis=0
    )
    print(
        f"{label:16} error {error:.2g} / {error_90:.2g}  regret {regret:.1g} / {regret_90:.1g}  "
        f"rollouts {n_rollouts:,.0f}  "
        f"seconds {seconds:.2f} (max {rows[:, 3].max():.2f})  converged {rows[:, 4].sum():.0f}/{len(rows)}",
        flush=True,
    )


def evaluate_fit(problem, true_weights, optimum, demos, **options):
    start_time = time.perf_counter()
    fit = fp.learn(problem, demos, **options)
    seconds = time.perf_counter() - start_time
    quality = (
        compute_relative_error(fit.weights, true_weights),
        compute_regret(problem, fit.weights, true_weights, optimum),
    )
    return *quality, fit.n_rollouts, seconds, fit.converged


def main(first_seed, methods):
    for label in methods:
        options = dict(zip(("method", "solver"), label.split(":"), strict=False))
        rows = []
        for seed in range(first_seed, first_seed + 20):
            problem, true_weights = fp.paper_problem(seed)
            optimum = fp.solve(problem, true_weights)
            if not rows:
                fp.learn(problem, [optimum], **options)  # compiles
            rows.append(
                evaluate_fit(problem, true_weights, optimum, [optimum], seed=seed, **options)
            )
        print_summary(label, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000, sys.argv[2:] or [*METHODS, "paper:pi2"])
