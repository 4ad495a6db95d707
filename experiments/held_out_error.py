"""Held-out error and coverage of 90% bands on real recordings, and clearance from a moved obstacle.

FASTPIRL_DATA=<directory> python experiments/held_out_error.py [seed] [option ...]
"""

import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from real_datasets import get_data_directory, load_jaco, load_tracks, select_long_tracks

import fastpirl as fp
from fastpirl.studies.holdout import compute_prediction_errors
from fastpirl.studies.replay_baselines import ReplayBaselines


def split_leave_one_out(demos):
    return [(demos[:i] + demos[i + 1 :], [demo]) for i, demo in enumerate(demos)]


def split_pedestrian_folds(name, rng):
    """Three folds of the tracks that are longer than 4 m."""
    tracks = select_long_tracks(rng.permutation(load_tracks(name)))
    return [([d for i, d in enumerate(tracks) if i % 3 != k], tracks[k::3]) for k in range(3)]


def split_each_file(pattern):
    return [
        split
        for path in sorted(get_data_directory().glob(pattern))
        for split in split_leave_one_out(fp.read_demos(path))
    ]


def compute_band_coverage(training, held_out, model):
    """For each held-out demo, the fraction of its interior points within the band of each coordinate."""
    fit = fp.learn(fp.Problem.from_demos(training, **model), training)
    for demo in held_out:
        draws = fit.draw(400, *demo.positions[[0, -1]], duration=demo.duration)
        low, high = np.quantile([draw.positions for draw in draws], [0.05, 0.95], axis=0)
        truth = demo.at(draws[0].phases)
        yield np.append(((low <= truth) & (truth <= high))[1:-1].mean(axis=0), fit.converged)


def report_held_out_error(rng, options):
    reaches, boxes = load_jaco()
    datasets = {
        "jaco": (split_leave_one_out(reaches), boxes),
        "letters": (split_each_file("letters/*.npy"), None),
        "eth_hotel": (split_pedestrian_folds("eth_hotel", rng), None),
        "ucy_zara": (split_pedestrian_folds("ucy_zara", rng), None),
        "poses": (split_each_file("poses/*.csv"), None),
    }
    table = {}
    for name, (splits, obstacles) in datasets.items():
        model = options | {"obstacles": obstacles}
        table[name] = pd.DataFrame(
            [e for s in splits for e in compute_prediction_errors(*s, model, {})]
        ).mean()
        *coverage, converged = np.mean(
            [row for s in splits for row in compute_band_coverage(*s, model)], axis=0
        )
        print(f"{name}: bands cover {np.round(coverage, 2)}; {converged:.0%} converged", flush=True)
    table = pd.DataFrame(table)
    ratios = table.loc["learned cost"] / table.drop("learned cost").min()
    table.loc["ratio to the best baseline"] = ratios
    print(
        table.to_string(float_format="%.4g"),
        f"\ngeometric mean {np.exp(np.log(ratios).mean()):.3f}",
    )


def report_orientation_error(rng):
    conventions = {
        "as recorded": lambda q: q,
        "qw >= 0": lambda q: q * np.sign(q[:, :1]),
        "random signs": lambda q: q * rng.choice([-1, 1], (len(q), 1)),
    }
    for path, (name, apply_convention) in product(
        sorted(get_data_directory().glob("poses/*.csv")), conventions.items()
    ):
        demos = fp.read_demos(path)
        degrees = []
        stored = [
            np.hstack([d.positions[:, :3], apply_convention(d.positions[:, 3:])]) for d in demos
        ]
        for demo, (training, (held_out,)) in zip(demos, split_leave_one_out(stored), strict=True):
            plan = fp.learn(fp.Problem.from_demos(training), training).plan(*held_out[[0, -1]])
            cosines = np.abs((plan.path * demo.at(plan.times))[:, 3:].sum(axis=1))
            degrees.append(np.degrees(2 * np.arccos(np.minimum(cosines, 1))).mean())
        print(f"{path.stem}, {name}: {np.mean(degrees):.1f} degrees")


def report_moved_obstacle(rng, options):
    """Each box in turn is moved onto a held-out reach, at least 5 cm from its endpoints."""
    reaches, boxes = load_jaco()
    rows = []
    for training, (demo,) in split_leave_one_out(reaches):
        fit = fp.learn(fp.Problem.from_demos(training, obstacles=boxes, **options), training)
        replayed = ReplayBaselines(training, fit.problem.policy).predict_paths(demo)["nearest DMP"]
        endpoints = demo.positions[[0, -1]]
        target_count = len(rows) + 10
        while len(rows) < target_count:
            centres = boxes.centres.copy()
            centres[len(rows) % 3] = demo.at(rng.uniform(0.25, 0.7, 1))[0]
            scene = replace(boxes, centres=centres)
            if min(scene.clearance(end[None]) for end in endpoints) > 0.05:
                plan = fit.plan(*endpoints, obstacles=scene, raise_weight=False)
                rows.append([plan.clearance, scene.clearance(replayed)])
    for name, clearances in zip(("learned weights", "nearest DMP"), np.array(rows).T, strict=True):
        print(
            f"{name}: {np.sum(clearances <= 0)} collisions in {len(clearances)}, "
            f"median clearance {np.median(clearances):.4f}"
        )


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    flags = dict.fromkeys(sys.argv[2:], True)
    report_held_out_error(np.random.default_rng(seed), flags)
    report_moved_obstacle(np.random.default_rng(seed), flags)
    report_orientation_error(np.random.default_rng(seed))
