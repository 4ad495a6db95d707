"""Each argument of each public call, replaced in turn by values that a user could pass by mistake.

The call must return a result without NaN, or end in an exception raised by fastpirl itself.
"""

import contextlib
import linecache
import shlex
import shutil
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
from format_1_runs import pendulum, upright

import fastpirl as fp

INVALID_VALUES = [
    None,
    "text",
    -1,
    0,
    2.5,
    np.nan,
    np.inf,
    1e300,
    [],
    [[1, 2], [3]],
    {"a": 1},
    object(),
    1j,
]
INVALID_ARGUMENTS = [
    "",
    "-1",
    "0",
    "nan",
    "1e300",
    "text",
    ".",
    "empty.csv",
    "junk.h5",
    "fit.h5",
    "town.h5",
    "a/b/c.csv",
]


def generate_invalid_values(value):
    yield from INVALID_VALUES
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(value, dtype=float)
        if array.ndim and array.size:
            with_nan = array.copy()
            with_nan.flat[-1] = np.nan
            yield from (
                array[:-1],
                array[None],
                array.T,
                -array - 1,
                0 * array,
                1e200 * array,
                with_nan,
            )


@pytest.fixture(scope="module")
def calls():
    rng = np.random.default_rng(0)
    roads = fp.roads
    gaussians = {
        "means": rng.random((2, 2, 2)),
        "covariances": 0.03 * np.tile(np.eye(2), (2, 2, 1, 1)),
    }
    dmp = {"start": [0, 0], "goal": [1, 1], "duration": 1.0, "n_steps": 16, "n_basis": 2}
    parts = {"policy": fp.DMP(**dmp), "features": fp.GaussianSums(**gaussians)}
    problem = fp.Problem(**parts)
    weights = [3.0, 4.0]
    paths = problem.path(rng.normal(0, 9, (4, 4)))
    fit = fp.learn(problem, paths)
    obstacles = fp.Obstacles([[0.5, 0.5]], radii=0.1)
    system = {
        "dynamics": pendulum,
        "start": [0, 0],
        "n_controls": 1,
        "n_steps": 8,
        "args": [9.8],
        "bounds": (-3, 3),
    }
    world = fp.mdp.gridworld(3, rng.random((9, 2)))
    tables = {
        "transitions": world.transitions.toarray().reshape(9, 4, 9),
        "features": world.features,
    }
    episodes = fp.mdp.sample(world, weights, 4)
    turns = {
        "from_link": [0, 0, 1, 2, 2],
        "to_link": [1, 2, 2, 0, 3],
        "features": 0.5 + rng.random((5, 2)),
    }
    network = roads.Network.from_turns(**turns)
    trips = [[0, 1, 2], [0, 2, 3]]
    route_fit = roads.learn(network, trips)
    od_pairs = {"origins": [0, 1], "destinations": [3, 3]}
    solve_kwargs = {"problem": problem, "weights": weights}
    learn_kwargs = {"problem": problem, "demos": paths}

    def solve_briefly(policy, features=(), weights=()):
        return fp.solve(fp.Problem(policy, features), weights, n_starts=2, max_iter=1)

    def run_ask_tell(costs, **options):
        search = fp.AskTell(**options)
        search.ask()
        search.tell(costs)
        return search.theta

    return {
        "DMP": (
            lambda **kwargs: solve_briefly(fp.DMP(**kwargs)),
            dmp | {"alpha_z": 12, "alpha_x": 3, "settle": 0, "scale": 1},
        ),
        "GaussianSums": (
            lambda **kwargs: solve_briefly(parts["policy"], fp.GaussianSums(**kwargs), weights),
            gaussians | {"amplitudes": np.ones((2, 2)), "names": ["a", "b"]},
        ),
        "Obstacles": (
            lambda **kwargs: solve_briefly(parts["policy"], fp.Obstacles(**kwargs), [1]),
            {"centres": [[0.5, 0.4]], "sizes": [[0.1, 0.1]], "radii": [0.1], "margin": 0.1},
        ),
        "GridCost": (
            lambda **kwargs: solve_briefly(parts["policy"], fp.GridCost(**kwargs), [1]),
            {"values": rng.random((3, 4)), "lower": [0, 0], "upper": [1, 1]},
        ),
        "System": (lambda **kwargs: solve_briefly(fp.System(**kwargs)), system),
        "Features": (
            lambda **kwargs: solve_briefly(fp.System(**system), fp.Features(**kwargs), weights),
            {"running": upright, "terminal": None, "names": ["a", "b"]},
        ),
        "Problem": (
            lambda **kwargs: fp.sample(fp.Problem(**kwargs), 3),
            parts
            | {
                "R": np.eye(2),
                "terminal_cost": [9, 1],
                "via_points": [(0.5, [0, 1], 3)],
                "learned": (),
                "plant": None,
            },
        ),
        "from_demos": (
            lambda **kwargs: fp.Problem.from_demos(**kwargs).names,
            {"demos": paths, "obstacles": obstacles, "n_steps": 16, "n_basis": 3},
        ),
        "Demo": (
            lambda **kwargs: fit.log_likelihood(fp.Demo(**kwargs)),
            {"positions": paths[0], "times": np.arange(17) / 16, "goal": [1, 1]},
        ),
        "cost": (problem.cost, {"theta": np.ones(4), "weights": weights, "threads": 1}),
        "solve": (
            fp.solve,
            solve_kwargs | {"n_starts": 2, "theta": np.ones(4), "seed": 0, "method": "multistart"},
        ),
        "pi2": (
            lambda **kwargs: fp.solve(method="pi2", **kwargs),
            solve_kwargs
            | {
                "n_samples": 8,
                "max_iter": 2,
                "noise": np.eye(2),
                "temperature": 1,
                "anneal": 0.5,
                "dtype": "float64",
                "error_bound": 0,
            },
        ),
        "sample": (
            fp.sample,
            {
                "problem": problem,
                "n_samples": 5,
                "noise": 3.0,
                "theta": np.ones(4),
                "executor": None,
            },
        ),
        "learn": (
            fp.learn,
            learn_kwargs
            | {
                "n_samples": 200,
                "max_iter": 2,
                "prior": 10,
                "bounds": [[0, 0], [9, 9]],
                "start": None,
            },
        ),
        "paper": (
            lambda **kwargs: fp.learn(method="paper", max_iter=2, **kwargs),
            learn_kwargs | {"true_weights": weights, "kappa": 1, "solver": "multistart"},
        ),
        "plan": (
            fit.plan,
            {"start": [0, 0], "goal": [1, 1], "obstacles": obstacles, "duration": 1},
        ),
        "draw": (fit.draw, {"n_paths": 2, "start": [0, 0], "goal": [1, 1]}),
        "arrays": (
            fp.learn_from_features,
            {
                "demo_features": rng.random((4, 2)),
                "sample_features": rng.random((99, 2)),
                "log_densities": np.zeros(99),
            },
        ),
        "AskTell": (run_ask_tell, {"costs": np.arange(4), "n_samples": 4, **solve_kwargs}),
        "MDP": (
            lambda **kwargs: fp.mdp.visitation(fp.mdp.MDP(**kwargs), weights),
            tables | {"horizon": 4, "start": np.full(9, 1 / 9), "terminal": [8], "discount": 0.9},
        ),
        "mdp.learn": (fp.mdp.learn, {"world": world, "demos": episodes, "prior": 10}),
        "mdp.sample": (
            fp.mdp.sample,
            {"world": world, "weights": weights, "n_demos": 2, "max_steps": 3},
        ),
        "Network": (
            lambda **kwargs: roads.log_likelihood(
                roads.Network.from_turns(**kwargs), weights, trips
            ),
            turns,
        ),
        "roads.learn": (roads.learn, {"network": network, "trips": trips, "turn_effects": 0.5}),
        "roads.sample": (roads.sample, {"network": network, "weights": weights, **od_pairs}),
        "likeliest": (
            roads.likeliest,
            {"network": network, "weights": weights, "effects": np.zeros(5), **od_pairs},
        ),
        "destinations": (route_fit.destinations, {"partial_trip": [0, 1]}),
        "study": (
            lambda **kwargs: len(fp.study(**kwargs)),
            {"case": lambda x: x, "grid": {"x": [1]}, "executor": None},
        ),
        "load": (fp.load, {"path": "missing.h5"}),
        "read_demos": (fp.read_demos, {"paths": "missing.csv"}),
    }


def is_raised_by_fastpirl(error):
    """Whether `error` comes from a `raise` statement in fastpirl, and not from a dependency."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    line = linecache.getline(frame.filename, frame.lineno).strip()
    return Path(fp.__file__).parent in Path(frame.filename).parents and line.startswith("raise")


def contains_nan(result):
    names = ("weights", "cost", "path", "stderr", "positions")
    if parts := [getattr(result, name) for name in names if hasattr(result, name)]:
        return contains_nan(parts)
    if isinstance(result, list | tuple):
        return any(map(contains_nan, result))
    return isinstance(result, float | np.ndarray) and bool(np.isnan(result).any())


def test_invalid_argument_returns_no_nan_or_raises_from_fastpirl(calls):
    failures = []
    call_count = 0
    for label, (function, valid_kwargs) in calls.items():
        for name, valid_value in valid_kwargs.items():
            for value in generate_invalid_values(valid_value):
                call_count = call_count + 1
                description = f"{label}({name}={value!r:.40})"
                try:
                    with warnings.catch_warnings(action="ignore"):
                        if contains_nan(function(**valid_kwargs | {name: value})):
                            failures.append(f"{description} gave NaN")
                except Exception as error:
                    if not is_raised_by_fastpirl(error):
                        failures.append(f"{description} raised {error!r:.90}")
    assert call_count > 1000
    assert not failures, "\n".join(failures)


COMMANDS = [
    "learn data/reaches.csv --method maxent --seed 0 --time-column t --out out.h5",
    "plan fit.h5 --start 0 0 --goal 1 0 --obstacles data/moved.csv --duration 2 --out out.csv",
    "show fit.h5",
    "study tiny.toml --workers -1 --out out",
    "routes learn --links data/town/links.csv --nodes data/town/nodes.csv "
    "--trips data/town/test.csv --out out.h5",
    "routes evaluate town.h5 data/town/test.csv --column trip_id=trip_id",
    "routes predict town.h5 --from 3 --to 9 --samples 1 --out out.csv",
]


def test_invalid_command_succeeds_or_prints_one_error_line(
    command, examples, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "run/data").parent)
    command("learn", "data/reaches.csv", "--out", "fit.h5")
    command(*shlex.split(COMMANDS[4].replace("out.h5", "town.h5")))
    Path("empty.csv").touch()
    Path("junk.h5").write_bytes(Path("fit.h5").read_bytes()[:3000])
    Path("tiny.toml").write_text("task = 'solve'\nn_samples = 8")
    initial_contents = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    failures = []
    for line in COMMANDS:
        tokens = line.split()
        for index in (
            i for i in range(1 + line.startswith("routes"), len(tokens)) if tokens[i][:2] != "--"
        ):
            for token in INVALID_ARGUMENTS:
                arguments = [*tokens[:index], token, *tokens[index + 1 :]]
                status, _, errors = command(*arguments)
                new_paths = set(Path().iterdir()) - set(initial_contents)
                error_lines = [
                    message for message in errors.splitlines() if "warning" not in message
                ]
                if status in (1, 2) and (len(error_lines) != 1 or "Error:" in errors or new_paths):
                    failures.append(f"{arguments}: {errors!r}, leaving {new_paths}")
                for path in new_paths:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert not failures, "\n".join(failures)
    assert initial_contents == {
        path: path.is_file() and path.read_bytes() for path in Path().iterdir()
    }
