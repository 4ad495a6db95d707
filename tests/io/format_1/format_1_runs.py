"""The runs stored in this directory. Release 1ae0592 wrote them with this script, without `EULER`."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import fastpirl as fp

DIRECTORY = Path(__file__).parent


def pendulum(t, x, u, args):
    return x[1], u[0] - args[0] * fp.math.sin(x[0])


def upright(t, x, u, args):
    return 1 + fp.math.cos(x[0]), x[1] ** 2


def follower(t, x, u, args):
    return x[1], u[2] + 4 * (u[0] - x[0]) + 3 * (u[1] - x[1])


# The only integrator of that release.
EULER = {"integrator": "euler"}
# The stored files hold these functions' names and fingerprints, so they must not be edited.
FUNCTIONS = [pendulum, upright, follower]


def build_paper_problem():
    return fp.paper_problem(1, n_gaussians=3, n_steps=20, n_basis=4)


def build_swing_up_problem():
    system = fp.System(
        pendulum, [0, 0], n_controls=1, n_steps=12, args=[9.81], bounds=(-9, 9), **EULER
    )
    return fp.Problem(system, fp.Features(upright, terminal=upright))


def make_reach_demos():
    phase = np.linspace(0, 1, 15)
    return [
        fp.Demo(
            np.c_[phase * length, np.sin(np.pi * phase) * height + phase**2 * lateral_offset],
            2 * phase,
        )
        for length, height, lateral_offset in [
            (1, 0.3, 0),
            (1.1, 0.35, 0.1),
            (0.9, 0.28, -0.1),
            (1, 0.4, 0.05),
        ]
    ]


def load_stored_demo():
    """Load the demo from a file, so that its bits do not depend on the solver or the processor."""
    return fp.load(DIRECTORY / "multistart.h5")


def iterate_estimator(**options):
    return fp.learn_steps(build_paper_problem()[0], load_stored_demo(), **options)


# Each takes `out` and `resume`, and is stored both finished and after its first iteration.
ITERATIVE_RUNS = {
    "multistart": lambda **o: fp.solve_steps(*build_paper_problem(), n_starts=3, **o),
    "pi2": lambda **o: fp.solve_steps(
        *build_paper_problem(), method="pi2", n_samples=8, max_iter=4, reuse=True, **o
    ),
    "swing": lambda **o: fp.solve_steps(
        build_swing_up_problem(), [5, 0.1, 2, 0.1], n_starts=2, **o
    ),
    "maxent": iterate_estimator,
    "paper": partial(iterate_estimator, method="paper", max_iter=4),
    "apprenticeship": partial(iterate_estimator, method="apprenticeship", max_iter=4),
}


def fit_recordings(**options):
    obstacle = fp.Obstacles([[0.5, 0.0]], radii=0.1)
    problem = fp.Problem.from_demos(
        make_reach_demos(), obstacles=obstacle, n_steps=16, n_basis=4, **options
    )
    return fp.learn(problem, make_reach_demos())


def solve_grid_cost_problem():
    grid_cost = fp.GridCost(np.add.outer(np.arange(4.0), np.arange(5.0) ** 2), -1, 2)
    dmp = fp.DMP([0, 0], [1, 1], n_steps=20, n_basis=4, settle=0.1)
    features = [grid_cost, fp.Effort("velocity")]
    options = {"via_points": [(0.5, [0.2, 0.7], 30)], "learned": "control"}
    return fp.solve(
        fp.Problem(dmp, features, plant=fp.PointMass(offset=[0.1, 0]), **options), [1, 2, 1]
    )


def solve_plant_problem():
    plant = fp.System(follower, [0, 0], n_controls=3)
    return fp.solve(fp.Problem(fp.DMP([0], [1], n_steps=20, n_basis=4), plant=plant), [])


def fit_routes():
    node_pairs = [
        (a, b) for a in range(9) for b in range(9) if abs(a % 3 - b % 3) + abs(a // 3 - b // 3) == 1
    ]
    tails, heads = np.array(node_pairs).T
    links = {
        "link_id": range(24),
        "from_node": tails,
        "to_node": heads,
        "length_m": 100.0 + 9 * tails,
    }
    nodes = {"node_id": range(9), "x": np.arange(9) % 3 * 100.0, "y": np.arange(9) // 3 * 100.0}
    network = fp.roads.Network.from_tables(links, nodes)
    trips = fp.roads.sample(
        network, np.ones(len(network.names)) * 1.5, range(24), range(23, -1, -1)
    )
    return fp.roads.learn(network, trips, turn_effects=0.3)


SAVED_RUNS = {
    "local": lambda out: fp.learn(
        build_paper_problem()[0], load_stored_demo(), method="local", n_samples=50, out=out
    ),
    "kkt": lambda out: fp.learn(
        build_paper_problem()[0], load_stored_demo(), method="kkt", out=out
    ),
    "controls": lambda out: fp.solve(fp.Problem(fp.Controls(n_controls=2, n_steps=5)), [], out=out),
    "cost_map": lambda out: fp.save(fit_recordings(cost_map=True), out),
    "imitation": lambda out: fp.save(fit_recordings(positions=True), out),
    "grid": lambda out: fp.save(solve_grid_cost_problem(), out),
    "driven": lambda out: fp.save(solve_plant_problem(), out),
    "effects": lambda out: fp.save(fit_routes(), out),
}


def sample_paths(**options):
    return fp.sample(build_paper_problem()[0], 40, paths=True, **options)


class InterruptingExecutor(ThreadPoolExecutor):
    def submit(self, *arguments):
        return super().submit(signal.default_int_handler, signal.SIGINT, None)


if __name__ == "__main__":
    for name, steps in ITERATIVE_RUNS.items():
        list(steps(out=DIRECTORY / f"{name}.h5"))
        list(islice(steps(out=DIRECTORY / f"{name}_unfinished.h5"), 1))
    for name, write in SAVED_RUNS.items():
        write(DIRECTORY / f"{name}.h5")
    for name in ("cost_map", "imitation"):
        fp.save(
            fp.load(DIRECTORY / f"{name}.h5").plan([0, 0.05], [1.05, 0]),
            DIRECTORY / f"{name}_plan.h5",
        )
    with suppress(KeyboardInterrupt):
        sample_paths(out=DIRECTORY / "samples_unfinished.h5", executor=InterruptingExecutor())
