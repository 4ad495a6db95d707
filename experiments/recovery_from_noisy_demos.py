"""Weight recovery by the five estimators, from 200 demos drawn from the model.

python experiments/recovery_from_noisy_demos.py [first seed]
"""

import sys
from pathlib import Path

from recovery_from_optimum import METHODS, evaluate_fit, print_summary

import fastpirl as fp

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import mcmc_reference


def main(first_seed, n_scenes=20):
    rows = {method: [] for method in METHODS}
    for seed in range(first_seed, first_seed + n_scenes):
        problem, true_weights = fp.paper_problem(seed)
        demos = mcmc_reference.draw_demos(problem, true_weights, 200, seed)
        optimum = fp.solve(problem, true_weights)
        for method in METHODS:
            rows[method].append(
                evaluate_fit(problem, true_weights, optimum, demos, method=method, seed=seed)
            )
    for method in METHODS:
        print_summary(method, rows[method])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
