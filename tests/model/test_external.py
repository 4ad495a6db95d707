"""`ExternalFeatures` gives the same results as the equivalent compiled `System`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastpirl as fp

WEIGHTS = [30.0, 0.5]
GRID = {"n_controls": 1, "n_steps": 10, "n_basis": 4, "bounds": (-9, 9)}


def simulate(controls):
    speeds = np.cumsum(controls[:, :, 0], axis=1) / 10
    return np.column_stack([(speeds[:, :-1].sum(axis=1) / 10 - 1) ** 2, speeds[:, -1] ** 2])


EXTERNAL_PROBLEM = fp.Problem(
    fp.Controls(**GRID), fp.ExternalFeatures(simulate, names=["miss", "speed"])
)


@pytest.fixture(scope="module")
def compiled_problem():
    system = fp.System(lambda t, x, u, args: (x[1], u[0]), [0, 0], integrator="euler", **GRID)
    return fp.Problem(
        system, fp.Features(terminal=lambda t, x, u, args: ((x[0] - 1) ** 2, x[1] ** 2))
    )


def test_sample_matches_compiled_system(compiled_problem):
    assert_allclose(
        fp.sample(EXTERNAL_PROBLEM, 500).features,
        fp.sample(compiled_problem, 500).features,
        atol=1e-12,
    )


@pytest.mark.parametrize("method", ["multistart", "pi2", "mppi", "cem"])
def test_solver_cost_matches_compiled_system(compiled_problem, method, tmp_path):
    solution = fp.solve(EXTERNAL_PROBLEM, WEIGHTS, method=method, out=tmp_path / "run.h5")
    assert solution.cost == pytest.approx(
        fp.solve(compiled_problem, WEIGHTS, method=method).cost, rel=1e-6
    )
    loaded = fp.load(tmp_path / "run.h5", functions=[simulate])
    assert loaded.problem.cost(solution.theta, WEIGHTS) == solution.cost


def test_learn_recovers_weights_from_solution_or_controls(compiled_problem):
    solution = fp.solve(EXTERNAL_PROBLEM, WEIGHTS)
    for demo in (solution, solution.controls):
        for method in ("maxent", "kkt"):
            assert_allclose(
                fp.learn(EXTERNAL_PROBLEM, [demo], method=method).weights, WEIGHTS, rtol=0.05
            )


def test_wrong_output_shape_raises_value_error():
    problem = replace(EXTERNAL_PROBLEM, features=fp.ExternalFeatures(simulate, names=["miss"]))
    with pytest.raises(ValueError, match=r"what simulate returns must have shape \(3, 1\)"):
        fp.sample(problem, 3)
