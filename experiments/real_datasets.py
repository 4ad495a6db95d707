"""The real data sets, which are not distributed: FASTPIRL_DATA names their directory."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fastpirl as fp

MIN_WALK_METRES = 4


def get_data_directory():
    if "FASTPIRL_DATA" not in os.environ:
        sys.exit("set FASTPIRL_DATA to the directory of the data sets")
    return Path(os.environ["FASTPIRL_DATA"])


def load_jaco():
    """The reaches and their obstacles."""
    directory = get_data_directory() / "jaco"
    return fp.read_demos(directory / "reaches.csv"), fp.read_obstacles(directory / "obstacles.csv")


def load_tracks(name):
    return fp.read_demos(get_data_directory() / name / "tracks.csv")


def select_long_tracks(tracks):
    return [d for d in tracks if np.linalg.norm(d.positions[-1] - d.positions[0]) > MIN_WALK_METRES]


def load_citr(radius=0.9, margin=None):
    """The pedestrians' demos, and for each one the cart as a moving obstacle and the scene's name."""
    directory = get_data_directory() / "citr"
    carts = {
        scene: fp.Obstacles(
            rows[["x", "y"]].to_numpy()[:, None], radii=radius, times=rows.t, margin=margin
        )
        for scene, rows in pd.read_csv(directory / "vehicle.csv").groupby("scene")
    }
    pedestrians = pd.read_csv(directory / "pedestrians.csv").groupby(["scene", "demo"])
    demos = [fp.Demo(rows[["x", "y"]], rows.t, name=name) for (_, name), rows in pedestrians]
    scenes = [scene for (scene, _), _ in pedestrians]
    return demos, [carts[scene] for scene in scenes], scenes


def load_shanghai(*trip_sets):
    """The network, followed by each of the named `trip_sets`."""
    directory = get_data_directory() / "shanghai"
    network = fp.read_network(directory / "links.csv", directory / "nodes.csv")
    return network, *(fp.read_trips(directory / f"{name}.csv", network) for name in trip_sets)
