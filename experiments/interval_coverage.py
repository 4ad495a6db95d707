"""Error and coverage of the default estimator on demos drawn from the model.

python experiments/interval_coverage.py [first seed] [scenes]
"""

import sys
import time
from pathlib import Path

import numpy as np
from recovery_from_optimum import compute_relative_error

import fastpirl as fp

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import mcmc_reference


def build_30_feature_scene(seed):
    """The Gaussians of a paper scene, regrouped into 30 features."""
    problem = fp.paper_problem(seed)[0]
    rng = np.random.default_rng(seed)
    gaussians = problem.features[0]
    features = fp.GaussianSums(
        gaussians.means.reshape(30, -1, 2), gaussians.covariances.reshape(30, -1, 2, 2)
    )
    return fp.Problem(problem.policy, features), rng.uniform(2, 10, 30), mcmc_reference.PAIRS


SCENES = {
    "2 x 10": lambda seed: (*fp.paper_problem(seed), mcmc_reference.PAIRS),
    "2 x 35": lambda seed: (*fp.paper_problem(seed, n_basis=35), mcmc_reference.PAIRS),
    "7 x 10": mcmc_reference.arm_scene,
    "30 features": build_30_feature_scene,
}


def report_coverage(label, counts, seeds):
    rows = {count: [] for count in counts}
    for seed in seeds:
        problem, true_weights, pairs = SCENES[label](seed)
        demos = mcmc_reference.draw_demos(problem, true_weights, max(counts), seed, pairs)
        for count in counts:
            start_time = time.perf_counter()
            fit = fp.learn(problem, demos[:count], seed=seed)
            covered = np.mean(np.abs(fit.weights - true_weights) < 1.96 * fit.stderr)
            diagnostics = (
                fit.history["efficiency"][-1],
                time.perf_counter() - start_time,
                fit.converged,
            )
            rows[count].append(
                [compute_relative_error(fit.weights, true_weights), covered, *diagnostics]
            )
    for count, results in rows.items():
        errors, covered, efficiency, seconds, converged = np.array(results).T
        print(
            f"{label}, {count:4} demos: error {np.median(errors):.3f} / {np.percentile(errors, 90):.3f}  "
            f"covered {covered.mean():.1%}  ESS {np.median(efficiency):.0%}  {np.median(seconds):.2f} s  "
            f"converged {converged.sum():.0f}/{len(results)}",
            flush=True,
        )


def report_monte_carlo_error(seed):
    problem, true_weights = fp.paper_problem(seed)
    demos = mcmc_reference.draw_demos(problem, true_weights, 20, seed)
    for n_samples in (1000, 10_000, 100_000):
        fits = [fp.learn(problem, demos, n_samples=n_samples, seed=s) for s in range(24)]
        observed = np.linalg.norm(np.std([fit.weights for fit in fits], axis=0, ddof=1))
        reported = np.mean([np.linalg.norm(fit.mc_error) for fit in fits])
        print(
            f"{n_samples:7} samples: Monte Carlo error observed {observed:.4f}, reported {reported:.4f}"
        )


if __name__ == "__main__":
    first_seed, count = map(int, [*sys.argv[1:], *["2000", "40"][len(sys.argv) - 1 :]])
    report_coverage("2 x 10", (20, 200, 1200), range(first_seed, first_seed + count))
    report_coverage("2 x 35", (200,), range(first_seed, first_seed + count))
    report_coverage("7 x 10", (200,), range(first_seed, first_seed + count // 2))
    report_coverage("30 features", (20, 200), range(first_seed, first_seed + count // 2))
    report_monte_carlo_error(first_seed)
