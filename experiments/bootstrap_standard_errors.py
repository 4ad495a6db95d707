"""Reported standard errors against bootstrap estimates, on real data.

FASTPIRL_DATA=<directory> python experiments/bootstrap_standard_errors.py
    [--seed N] [--resamples N] [set ...]

Demos, or groups of them, are resampled under a fixed problem.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from real_datasets import load_citr, load_jaco, load_shanghai, load_tracks, select_long_tracks

import fastpirl as fp
from fastpirl.studies.holdout import build_demo_problems


def build_movement_learner(demos, obstacles=None, groups=None):
    """A function that fits the demos at given indices, and each demo's group."""
    problems = build_demo_problems(demos, obstacles)

    def learn_subset(indices, **options):
        return fp.learn([problems[k] for k in indices], [demos[k] for k in indices], **options)

    return learn_subset, np.arange(len(demos)) if groups is None else np.array(groups)


def build_pedestrian_learner(name):
    return build_movement_learner(select_long_tracks(load_tracks(name)))


def build_shanghai_learner():
    network, trips = load_shanghai("train_1000")

    def learn_subset(indices, **options):
        return fp.roads.learn(network, [trips[k] for k in indices], **options)

    return learn_subset, np.arange(len(trips))


LEARNER_BUILDERS = {
    "ucy_zara": lambda: build_pedestrian_learner("ucy_zara"),
    "eth_hotel": lambda: build_pedestrian_learner("eth_hotel"),
    "citr": lambda: build_movement_learner(*load_citr()),
    "jaco": lambda: build_movement_learner(*load_jaco()),
    "shanghai": build_shanghai_learner,
}


def compare_with_bootstrap(name, n_resamples, rng):
    learn_subset, groups = LEARNER_BUILDERS[name]()
    all_indices = np.arange(len(groups))
    fit = learn_subset(all_indices, groups=groups)
    members = [all_indices[groups == g] for g in np.unique(groups)]
    refits = [
        learn_subset(
            np.concatenate([members[g] for g in rng.integers(len(members), size=len(members))])
        )
        for _ in range(n_resamples)
    ]
    weights = np.array([refit.weights for refit in refits])
    table = {"weight": fit.weights, "stated": fit.stderr, "bootstrap": weights.std(axis=0, ddof=1)}
    table = pd.DataFrame(table, fit.names)
    # A weight at its bound in every resample has zero bootstrap variance, so it has no ratio.
    table["ratio"] = table.stated / table.bootstrap.where(table.bootstrap > 1e-6 * table.stated)
    # With few demos the bootstrap distribution is heavy-tailed, so quantiles are more stable.
    table["half of 16–84%"] = np.ptp(np.quantile(weights, [0.16, 0.84], axis=0), axis=0) / 2
    table["at zero"] = (np.abs(weights) < 1e-6 * fit.stderr).mean(axis=0)
    print(
        f"\n{name}: {len(groups)} demos in {len(members)} groups; converged: {fit.converged}, and "
        f"{sum(refit.converged for refit in refits)} of {n_resamples} refits"
    )
    print(table.to_string(float_format="%.3g"), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sets", nargs="*", default=list(LEARNER_BUILDERS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resamples", type=int, default=100)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*pass their last link early")
    for name in arguments.sets:
        compare_with_bootstrap(name, arguments.resamples, np.random.default_rng(arguments.seed))
