"""How often the default `solve` matches the best of 100 independent local descents.

python experiments/global_optimum_rate.py [first seed]
"""

import sys
import time

import numpy as np

import fastpirl as fp


def main(first_seed, n_scenes=20):
    for weight_factor in (1, 4):
        n_matched = 0
        seconds = []
        for seed in range(first_seed, first_seed + n_scenes):
            problem, weights = fp.paper_problem(seed)
            weights = weights * weight_factor
            start_time = time.perf_counter()
            solution = fp.solve(problem, weights)
            seconds.append(time.perf_counter() - start_time)
            # These descents share neither the default's starts nor its pruning of starts.
            starts = np.random.default_rng(seed).normal(0, 25, (100, problem.n_parameters))
            costs = [fp.solve(problem, weights, theta=start, n_starts=0).cost for start in starts]
            n_matched += solution.cost <= min(costs) * (1 + 1e-6)
        print(
            f"weights x {weight_factor}: best of 100 descents in {n_matched} of {n_scenes}, "
            f"{np.median(seconds):.3f} s"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
