"""Method selection, the local solvers "ddp" and "lbfgs", and `Solution.algorithm`."""

import numpy as np
import pytest
from control_tasks import TASKS
from numpy.testing import assert_array_equal
from scipy.optimize import minimize

import fastpirl as fp
from fastpirl.core.iteration import TerminationStatus
from fastpirl.solvers.lbfgs import Minimum

LOCAL_METHODS = ["ddp", "lbfgs"]
# From fatrop at 50 Euler steps, as in test_second_order.py.
FATROP_COSTS = {"arm": 0.56137118, "bicycle": 15.909016}


def build_task(name, n_steps, n_basis=None):
    return TASKS[name].problem(n_steps, n_basis), TASKS[name].weights


def build_quadratic_task():
    return fp.Problem(fp.DMP([0], [1]), fp.Effort()), [1]


def compute_integrator_rates(t, x, u, args):
    return u[0]


def compute_absolute_values(t, x, u, args):
    return abs(x[0]), abs(u[0])


def build_nonsmooth_task(n_steps=10, n_basis=None):
    system = fp.System(
        compute_integrator_rates, [1], n_controls=1, duration=2, n_steps=n_steps, n_basis=n_basis,
        bounds=(-1, 1), integrator="euler",
    )  # fmt: skip
    return fp.Problem(system, fp.Features(compute_absolute_values), control_cost=None), [1, 0.1]


SAMPLING_OPTIONS = {"n_samples": 16, "max_iter": 2}
ROUTES = [
    (lambda: build_task("arm", 20), "ddp", {}, "ddp"),
    (lambda: build_task("bicycle", 20, 5), "ddp", {}, "newton"),
    (lambda: build_task("arm", 20, 3), "lbfgs", {}, "lbfgs"),
    (fp.paper_problem, "ddp", {}, "newton"),
    (fp.paper_problem, "lbfgs", {}, "lbfgs"),
    (build_quadratic_task, "lbfgs", {}, "lbfgs"),
    (build_quadratic_task, "multistart", {}, "closed_form"),
    (lambda: build_task("arm", 20), "multistart", {}, "multistart/ddp"),
    (lambda: build_task("arm", 20, 5), "multistart", {}, "multistart/newton"),
    (fp.paper_problem, "multistart", {}, "multistart/lbfgs"),
    (fp.paper_problem, "pi2", SAMPLING_OPTIONS, "pi2"),
    (fp.paper_problem, "mppi", SAMPLING_OPTIONS, "mppi"),
    (fp.paper_problem, "cem", SAMPLING_OPTIONS, "cem"),
]


@pytest.mark.parametrize(("build", "method", "options", "algorithm"), ROUTES)
def test_algorithm_and_result_survive_resume(build, method, options, algorithm, tmp_path):
    task = build()
    options = options | {"method": method}
    expected = fp.solve(*task, **options)
    assert expected.algorithm == algorithm
    assert f"algorithm={algorithm!r}" in repr(expected)
    options |= {"out": tmp_path / "run.h5", "resume": True}
    for _ in range(min(expected.n_iterations - 1, 40)):
        next(fp.solve_steps(*task, **options))
    result = fp.solve(*task, **options)
    assert (result.algorithm, result.converged) == (algorithm, expected.converged)
    assert_array_equal(result.history["cost"], expected.history["cost"])
    assert_array_equal(result.theta, expected.theta)


def test_algorithm_names_lbfgs_refinement_of_stalled_ddp(monkeypatch):
    monkeypatch.setattr("fastpirl.solvers.ddp.MAX_LAUNCHES", 0)
    result = fp.solve(*build_task("arm", 50), n_starts=0)
    assert result.algorithm == "multistart/ddp+lbfgs"
    assert result.cost == pytest.approx(FATROP_COSTS["arm"], rel=1e-6)


def test_evolution_strategy_suffix_survives_resume(monkeypatch, tmp_path):
    def return_first_start(whitened, starts, tolerance):
        return Minimum(starts[0], float(whitened.compute_costs(starts[:1])[0]), False)

    def return_worse_minimum(*_):
        return Minimum(np.zeros(20), 1e300, False)

    target = "fastpirl.solvers.multistart_run."
    options = {"n_starts": 1, "out": tmp_path / "run.h5", "resume": True}
    monkeypatch.setattr(target + "run_multistart_lbfgs", return_first_start)
    first = next(fp.solve_steps(*fp.paper_problem(), **options))
    # The resumed round finds nothing better, so the suffix can only come from the file.
    monkeypatch.setattr(target + "run_evolution_strategy", return_worse_minimum)
    resumed = fp.solve(*fp.paper_problem(), **options)
    assert (first.n_iterations, resumed.n_iterations) == (1, 2)
    assert first.algorithm == resumed.algorithm == "multistart/lbfgs+evolution_strategy"


def test_multistart_counts_lbfgs_rollouts():
    assert fp.solve(*fp.paper_problem(), n_starts=32, max_iter=1).n_rollouts > 32


@pytest.mark.parametrize("name", FATROP_COSTS)
@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_local_solve_matches_fatrop_cost(method, name):
    problem, weights = build_task(name, 50)
    result = fp.solve(problem, weights, method=method)
    assert result.converged
    assert result.cost == pytest.approx(FATROP_COSTS[name], rel=1e-6)
    assert result.cost == problem.cost(result.theta, weights)


@pytest.mark.parametrize("build", [fp.paper_problem, lambda: build_task("bicycle", 40, 6)])
def test_newton_cost_is_not_improved_by_scipy(build):
    problem, weights = build()
    result = fp.solve(problem, weights, method="ddp")
    assert result.converged
    assert result.cost <= minimize(problem.cost, result.theta, args=(weights,)).fun * (1 + 1e-6)


@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_local_solve_stays_in_basin_of_theta(method):
    system = fp.System(compute_integrator_rates, [0], n_controls=1, n_steps=5, integrator="euler")
    features = fp.Features(lambda t, x, u, args: (u[0] ** 2 - 1) ** 2 + 0.1 * u[0])
    problem = fp.Problem(system, features, R=0.01)
    # The stationary points of (u² − 1)² + 0.1 u + 0.005 u².
    lower, _, upper = np.sort(np.roots([4, 0, -3.99, 0.1]))
    for start, expected in ((0.9, upper), (-0.9, lower)):
        result = fp.solve(problem, [1], method=method, theta=np.full(5, start))
        assert result.converged
        assert result.controls == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("n_basis", [None, 6])
@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_local_solve_escapes_saddle_point(method, n_basis):
    task = TASKS["pendulum"]._replace(start=[0, 0])
    result = fp.solve(task.problem(50, n_basis), task.weights, method=method)
    assert result.converged
    assert np.cos(result.path[-1, 0]) < -0.9


@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_converged_is_false_at_max_iter(method):
    steps = list(fp.solve_steps(*build_task("arm", 50), method=method, max_iter=2))
    assert [(step.finished, step.converged) for step in steps] == [(False, False), (True, False)]
    assert "max_iter=2" in steps[-1].message


@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_converged_is_false_unless_nonsmooth_optimum_is_reached(method):
    result = fp.solve(*build_nonsmooth_task(), method=method)
    assert result.algorithm == method
    assert not result.converged or result.cost == pytest.approx(0.7, rel=1e-3)


@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_converged_is_false_if_finer_grid_disagrees(method, monkeypatch):
    monkeypatch.setattr(
        "fastpirl.solvers.solution.check_discretization",
        lambda *_: TerminationStatus(False, "coarse"),
    )
    result = fp.solve(*build_task("arm", 20), method=method)
    assert (result.converged, result.message) == (False, "coarse")


def test_size_limit_error_names_limit_and_alternative():
    problem, weights = build_nonsmooth_task(1100, 1001)
    with pytest.raises(ValueError, match=r'n_parameters <= 1000 .* got 1001; use method="lbfgs"'):
        fp.solve_steps(problem, weights, method="ddp")
    with pytest.raises(ValueError, match=r'n_parameters <= 1000 .* got 1001; use method="mppi"'):
        fp.Controller(problem, weights)
    problem = fp.Problem(fp.DMP(np.zeros(67), np.ones(67), n_basis=2))
    with pytest.raises(ValueError, match=r"n_states \+ n_controls <= 200, got 201"):
        fp.solve_steps(problem, [], method="ddp")


@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_local_solvers_reject_other_options(method):
    with pytest.raises(TypeError, match="no option 'n_starts', only max_iter, tolerance, theta"):
        fp.solve(*fp.paper_problem(), method=method, n_starts=4)
    with pytest.raises(ValueError, match=r"theta must have shape \(20,\)"):
        fp.solve(*fp.paper_problem(), method=method, theta=np.zeros((2, 20)))


def test_controller_rejects_lbfgs():
    with pytest.raises(ValueError, match=r"method must be one of .*, not 'lbfgs'"):
        fp.Controller(*build_task("arm", 20), method="lbfgs")
