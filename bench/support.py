"""Parametrization, data paths and process statistics for the benchmarks."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parent.parent / "data"
SEED = 78
JAX_CHUNK_SIZES = ("jax-8", "jax-32", "jax-256")
# By the part of a peer's id before the hyphen.
PEER_PACKAGES = {
    "jax": "jax",
    "fatrop": "casadi",
    "pytorch_mppi": "pytorch_mppi",
    "movement_primitives": "movement_primitives",
    "imitation": "imitation",
    "mujoco": "mujoco",
    "pinocchio": "pinocchio",
    "crocoddyl": "crocoddyl",
}


def require_package(name):
    return pytest.mark.skipif(find_spec(name) is None, reason=f"{name} is not installed")


def compare_with(*peers):
    """Parametrize `implementation` by "fastpirl" and `peers`.

    Apply it above the other parametrizations, so that the members of a group run consecutively.
    """
    params = ["fastpirl"]
    for peer in peers:
        package = PEER_PACKAGES.get(peer.split("-")[0])
        params.append(pytest.param(peer, marks=[require_package(package)] if package else []))
    return pytest.mark.parametrize("implementation", params)


def mark_large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def parametrize_sizes(name, quick, large):
    return pytest.mark.parametrize(name, [*quick, *map(mark_large, large)])


def get_chunk_size(implementation):
    return int(implementation.removeprefix("jax-"))


def get_dataset_directory(name):
    root = os.environ.get("FASTPIRL_DATA")
    if root is None or not (Path(root) / name).is_dir():
        pytest.skip(f"set FASTPIRL_DATA to a directory that contains the data set {name!r}")
    return Path(root) / name


requires_procfs = pytest.mark.skipif(
    not Path("/proc/self/status").exists(), reason="the peak RSS is read from Linux's /proc"
)


def read_peak_rss():
    """This process's peak resident set size in bytes. `ru_maxrss` would include its parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def count_available_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
