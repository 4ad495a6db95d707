"""The `warm` command: small jobs of every kind, which fill the cache of compiled kernels."""

import warnings
from argparse import Namespace
from time import perf_counter

import numpy as np

import fastpirl as fp

from ..backend.caching import get_cache_directory
from ..backend.parallel import get_loop_address
from ..core.arrays import Array
from ..roads.ordering import order_by_nested_dissection


def _warm_paper_kernels() -> None:
    problem, weights = fp.paper_problem()
    fp.learn(problem, [fp.solve(problem, weights)], method="paper", max_iter=2)
    for n_samples in (64, 50_000):  # The larger count builds lookup tables.
        fp.sample(problem, n_samples)
        fp.solve(problem, weights, method="pi2", n_samples=n_samples, max_iter=1)
    for method in ("mppi", "cem"):
        fp.solve(problem, weights, method=method, n_samples=64, max_iter=1)
    for width in range(1, 8):
        gaussian = fp.GaussianSums(np.full((1, 1, width), 0.4), 0.05 * np.eye(width)[None, None])
        fp.solve(fp.Problem(fp.DMP(np.zeros(width), np.ones(width)), gaussian), [1])


def _warm_recording_kernels() -> None:
    rng = np.random.default_rng(0)
    phase = np.linspace(0, 1, 30)[:, None]
    demos = [phase * [1, 0] + np.sin(np.pi * phase) * rng.normal([0, 0.3], 0.03) for _ in range(4)]
    radii = np.full(1, 0.1)
    track = np.array([[[0.5, 1]], [[0.5, -1]]])
    obstacle = fp.Obstacles(np.array([[0.5, 0.1]]), radii=radii)
    fit = fp.learn(fp.Problem.from_demos(demos, obstacles=obstacle), demos)
    fit.plan(obstacles=fp.Obstacles(track, radii=radii, times=np.arange(2)))
    fit.draw(2)


def _evaluate_cart_dynamics(t: float, x: Array, u: Array, args: Array) -> tuple[float, ...]:
    return x[1], u[0]


def _evaluate_goal_error(t: float, x: Array, u: Array, args: Array) -> tuple[float, ...]:
    return ((x[0] - 1) ** 2,)


def _warm_system_kernels() -> None:
    features = fp.Features(_evaluate_goal_error)
    for integrator, n_basis in ((None, None), ("euler", 4)):
        system = fp.System(
            _evaluate_cart_dynamics,
            np.zeros(2),
            n_controls=1,
            n_steps=10,
            n_basis=n_basis,
            integrator=integrator,
        )
        problem = fp.Problem(system, features)
        fp.learn(problem, [fp.solve(problem, [1])])
        fp.Controller(problem, [1]).step([0, 0])


def _warm_discrete_kernels() -> None:
    gridworld = fp.mdp.gridworld(3)
    fp.mdp.learn(gridworld, fp.mdp.sample(gridworld, np.ones(9), 5))
    network = fp.roads.Network.from_turns([0, 0, 1, 2], [1, 2, 3, 3], [[1], [2], [0], [0]])
    fit = fp.roads.learn(network, [[0, 1, 3], [0, 1, 3], [0, 2, 3]])
    order_by_nested_dissection(network.from_link, network.to_link, network.n_links, None)
    fit.likeliest(0, 3)
    fit.sample(0, 3)


WARMUP_JOBS = {
    "paper": _warm_paper_kernels,
    "recordings": _warm_recording_kernels,
    "systems": _warm_system_kernels,
    "discrete": _warm_discrete_kernels,
}


def run_warm(arguments: Namespace) -> None:
    get_loop_address()
    for name in arguments.only or WARMUP_JOBS:
        start_time = perf_counter()
        with warnings.catch_warnings(action="ignore"):
            WARMUP_JOBS[name]()
        print(f"{name}: {perf_counter() - start_time:.1f} s", flush=True)
    if not any((directory := get_cache_directory()).glob("*")):
        raise OSError(
            f"nothing could be written to {directory}; set NUMBA_CACHE_DIR to a directory that is writable"
        )
    print(f"The kernels are in {directory}")
