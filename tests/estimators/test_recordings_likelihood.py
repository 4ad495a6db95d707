"""The likelihood of noisy recordings, against closed forms and known weights."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from scipy.stats import multivariate_normal

import fastpirl as fp
from fastpirl.estimators.laplace.linear_model import LinearGaussianModel, Posterior, ScoreStatistics
from fastpirl.estimators.observations import Observations

N = 30
DT = 0.05
R = 0.1
WEIGHTS = np.array([5, 0.3])


def cart(t, x, u, args):
    return x[1], u[0]


def tracking(t, x, u, args):
    return (x[0] - args[0]) ** 2, x[1] ** 2


def make_scene(target, start=0.0, bounds=None):
    system = fp.System(
        cart,
        [start, 0],
        n_controls=1,
        duration=N * DT,
        n_steps=N,
        integrator="euler",
        bounds=bounds,
    )
    return fp.Problem(system, fp.Features(tracking, args=[target]), R=R)


def compute_true_path(target, start, rng=None, temperature=0.0, limit=np.inf):
    """By least squares in NumPy: the optimum, or a draw from the model."""
    velocities = DT * np.tri(N + 1, N, -1)
    positions = DT * np.tri(N + 1, N + 1, -1) @ velocities
    design = np.vstack(
        [
            WEIGHTS[0] ** 0.5 * positions[:-1],
            WEIGHTS[1] ** 0.5 * velocities[:-1],
            (R / 2) ** 0.5 * np.eye(N),
        ]
    )
    targets = np.r_[np.full(N, WEIGHTS[0] ** 0.5 * (target - start)), np.zeros(2 * N)]
    controls = lsq_linear(design, targets, (-limit, limit), method="bvls", tol=1e-14).x
    if temperature:
        controls = rng.multivariate_normal(
            controls, temperature * np.linalg.inv(2 * DT * design.T @ design)
        )
    return np.column_stack([start + positions @ controls, velocities @ controls])


def make_recordings(seed, count=12, noise=0.01, **path_options):
    rng = np.random.default_rng(seed)
    targets_and_starts = rng.uniform([1, -1], [2, 0.3], (count, 2))
    paths = [
        compute_true_path(*pair, rng, **path_options) + noise * rng.normal(size=(N + 1, 2))
        for pair in targets_and_starts
    ]
    limit = path_options.get("limit")
    return [
        make_scene(target, bounds=limit and (-limit, limit)) for target, _ in targets_and_starts
    ], paths


def assert_weights_recovered(fit, max_relative_error):
    assert fit.converged, fit.message
    assert np.abs(fit.weights / WEIGHTS - 1).max() < max_relative_error
    assert (np.abs(fit.weights - WEIGHTS) < 4 * fit.stderr).all()
    assert not fit.unidentified


@pytest.mark.parametrize("method", ["maxent", "kkt", "paper"])
def test_learn_uses_the_args_of_each_solution(method):
    demos = [fp.solve(make_scene(target), WEIGHTS) for target in (1, 1.5, 0.7, 2)]
    np.testing.assert_allclose(fp.learn(make_scene(1), demos, method=method).weights, WEIGHTS, 0.03)


def test_a_list_of_problems_is_checked():
    problems, paths = make_recordings(0, 3)
    with pytest.raises(ValueError, match="2 problems for 3 demos"):
        fp.learn(problems[:2], paths)
    other = fp.Problem(problems[0].policy, fp.Features(tracking, args=[1], names=["a", "b"]))
    with pytest.raises(ValueError, match="problem 2 must have the same feature names"):
        fp.learn([*problems[:2], other], paths)


@pytest.mark.parametrize("method", ["maxent", "kkt"])
def test_saturated_controls_give_the_right_weights(method):
    paths = [compute_true_path(1, start, limit=3) for start in (-1, 0, 2.5)]
    assert np.mean(np.abs(np.diff(np.array(paths)[..., 1]) / DT) > 2.999) > 0.25
    fit = fp.learn(make_scene(1, bounds=(-3, 3)), paths, method=method)
    assert fit.converged
    np.testing.assert_allclose(fit.weights, WEIGHTS, 1e-3)


def test_weights_are_recovered_from_noisy_demos_with_saturated_controls():
    assert_weights_recovered(fp.learn(*make_recordings(1, limit=3)), 0.1)


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_sensor_noise_and_temperature_are_estimated_separately(temperature):
    fit = fp.learn(*make_recordings(2, temperature=temperature))
    assert_weights_recovered(fit, 0.25 if temperature else 0.03)
    np.testing.assert_allclose(fit.noise, 0.01, 0.2)
    assert fit.temperature == pytest.approx(temperature, rel=0.25, abs=1e-4)
    assert fit.outliers == ()
    assert fit.algorithm == "laplace"


def test_positions_alone_with_missing_rows_are_enough():
    problems, paths = make_recordings(3)
    rng = np.random.default_rng(3)
    demos = [
        fp.Demo(np.where(rng.random((N + 1, 1)) < 0.3, np.nan, path[:, :1]), observed=[0])
        for path in paths
    ]
    fit = fp.learn(problems, demos)
    assert_weights_recovered(fit, 0.2)
    assert fit.noise[0] == pytest.approx(0.01, rel=0.2) and np.isnan(fit.noise[1])
    with pytest.raises(ValueError, match="observe a state that the fit's demos did not"):
        fit.log_likelihood(paths, problems=problems)


def test_outliers_are_reported_by_input_index():
    problems, paths = make_recordings(4)
    problems[3] = make_scene(3.5)
    problems[8] = make_scene(0.0)
    with pytest.warns(UserWarning, match="single point"):
        fit = fp.learn([make_scene(1), *problems], [paths[0][:1], *paths])
    assert fit.outliers == (4, 9) and "demos 4, 9" in fit.message
    assert_weights_recovered(fit, 0.03)


def test_a_dropout_is_left_out_and_reported():
    problems, paths = make_recordings(5)
    paths[2][11] = -9999
    fit = fp.learn(problems, paths)
    assert_weights_recovered(fit, 0.03)
    assert fit.outliers == () and "dropouts: 1 of the rows of demos 2" in fit.message


def test_noise_is_estimated_from_constant_velocity_demos():
    rng = np.random.default_rng(0)
    times = DT * np.arange(N + 1)
    walks = [
        np.c_[1.2 * times, 1.2 + 0 * times] + 0.005 * rng.normal(size=(N + 1, 2)) for _ in range(3)
    ]
    np.testing.assert_allclose(fp.learn(make_scene(1), walks).noise, 0.005, 0.3)


def pendulum(t, x, u, args):
    return x[1], u[0] - math.sin(x[0])


def upright(t, x, u, args):
    return 1 + math.cos(x[0]), x[1] ** 2


def test_a_demo_in_another_local_optimum_is_an_outlier():
    def make_swing_up(start):
        system = fp.System(pendulum, [start, 0], n_controls=1, duration=3, n_steps=30)
        return fp.Problem(system, fp.Features(upright), R=0.1)

    demos = [fp.solve(make_swing_up(start), [20, 0.5]) for start in (0.3, 0.5, -0.4, 0.8, -1.0)]
    suboptimal_demo = fp.solve(
        make_swing_up(0.4), [20, 0.5], theta=fp.solve(make_swing_up(-0.1), [20, 0.5]), n_starts=0
    )
    assert suboptimal_demo.path[-1, 0] < 0 < fp.solve(make_swing_up(0.4), [20, 0.5]).path[-1, 0]
    fit = fp.learn(make_swing_up(0), [*demos, suboptimal_demo])
    assert fit.converged and fit.outliers == (5,)
    np.testing.assert_allclose(fit.weights, [20, 0.5], 1e-3)


def test_noise_does_not_bias_the_weights_of_a_dmp():
    problem, truth = fp.paper_problem()
    endpoints = ([0, 0], [1, 1]), ([0, 1], [1, 0]), ([1, 1], [0, 0]), ([1, 0], [0, 1])
    problems = [problem.between(*pair) for pair in endpoints]
    rng = np.random.default_rng(1)
    paths = [fp.solve(scene, truth).path for scene in problems]
    fit = fp.learn(problems * 3, [path + 0.02 * rng.normal(size=path.shape) for path in paths * 3])
    assert fit.converged and np.linalg.norm(fit.weights - truth) < 0.1 * np.linalg.norm(truth)
    np.testing.assert_allclose(fit.noise, 0.02, 0.1)


def test_laplace_hands_over_to_importance_sampling_and_resumes(tmp_path):
    demos = fp.read_demos("data/reaches.csv")
    problem = fp.Problem.from_demos(demos, obstacles=fp.read_obstacles("data/obstacles.csv"))
    out = tmp_path / "fit.h5"
    steps = fp.learn_steps(problem, demos, max_iter=3, out=out)
    assert not next(steps).finished
    steps.close()
    resumed = fp.learn(problem, demos, max_iter=3, out=out, resume=True)
    assert resumed.algorithm == fp.load(out).algorithm == "laplace+importance_sampling"


def track_with_duplicate(t, x, u, args):
    return (x[0] - args[0]) ** 2, x[1] ** 2, x[1] ** 2


def test_unidentified_weights_do_not_trigger_importance_sampling():
    features = fp.Features(track_with_duplicate, args=[1])
    problem = fp.Problem(make_scene(1).policy, features, R=R)
    rng = np.random.default_rng(0)
    paths = [compute_true_path(1, start, rng, temperature=0.01) for start in np.linspace(-1, 0, 12)]
    fit = fp.learn(problem, paths)
    assert fit.converged and fit.algorithm == "laplace"
    assert fit.unidentified == problem.names[1:]
    assert fit.weights[0] == pytest.approx(WEIGHTS[0], abs=4 * fit.stderr[0])


def test_a_fit_is_not_converged_where_the_policy_cannot_follow():
    times = np.linspace(0, 10, 600)[:, None]
    circles = [
        radius * np.hstack([np.cos(6 * times), np.sin(6 * times)]) + [0.03, 0] * times
        for radius in (0.05, 0.06)
    ]
    for method in ("maxent", "kkt"):
        fit = fp.learn(fp.Problem.from_demos(circles, n_basis=8), circles, method=method)
        assert not fit.converged and "cannot follow" in fit.message


@pytest.mark.parametrize("has_obstacles", [False, True])
def test_a_tremor_or_noise_lowers_a_recordings_likelihood(has_obstacles):
    *demos, held_out = fp.read_demos("data/reaches.csv")
    obstacles = fp.read_obstacles("data/moved.csv") if has_obstacles else None
    fit = fp.learn(fp.Problem.from_demos(demos, obstacles=obstacles), demos)
    white_noise = np.random.default_rng(0).normal(size=held_out.positions.shape)
    perturbations = (
        0,
        0.003 * white_noise,
        0.03 * white_noise,
        0.01 * np.sin(90 * held_out.phases)[:, None],
    )
    clean, *others = fit.log_likelihood(
        [
            fp.Demo(held_out.positions + perturbation, held_out.times)
            for perturbation in perturbations
        ]
    )
    assert clean > max(others)


def test_a_fit_with_scenes_prints_plans_draws_and_round_trips(tmp_path):
    problems, paths = make_recordings(6)
    fit = fp.learn(problems, paths, groups=list("aabbccddeeff"))
    spread, noise, jitter, plan_error = map(float, str(fit).split("plan error\n")[1].split()[1:5])
    assert [noise, jitter, plan_error] == pytest.approx([0.01] * 3, rel=0.5) and spread > 0.3
    np.testing.assert_allclose(
        fit.plan(problem=make_scene(3, 1)).path, compute_true_path(3, 1), atol=0.05
    )
    np.testing.assert_allclose(
        fit.draw(1, problem=make_scene(3, 1))[0].positions, compute_true_path(3, 1), atol=0.1
    )
    log_likelihoods = fit.log_likelihood(paths, problems=problems)
    assert (log_likelihoods > fit.log_likelihood(paths, problems=make_scene(3)) + 100).all()
    fp.save(fit, tmp_path / "fit.h5")
    for restored in (
        fp.load(tmp_path / "fit.h5", functions=[cart, tracking]),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert str(restored) == str(fit)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1))
def test_linear_model_deviance_and_gradient_match_a_dense_gaussian(seed):
    rng = np.random.default_rng(seed)
    b = 3
    size = 5
    rows = 6
    factors = rng.normal(size=(2, size, size))
    gradients = rng.normal(size=(2, size))
    hessians = factors @ factors.swapaxes(1, 2)
    sensors = rng.normal(size=(2, rows, size))
    observations = rng.normal(size=(2, rows))
    start_offsets = rng.normal(size=2)
    start_deviations = rng.uniform(0.5, 2, 2)
    point = rng.uniform(0.5, 2, 5)
    fields = (
        gradients,
        hessians,
        np.zeros((b, b)),
        sensors.swapaxes(1, 2) @ sensors,
        np.einsum("ctz,ct->cz", sensors, observations),
    )
    fields += (
        (observations**2).sum(axis=1),
        np.full(2, rows),
        np.zeros((b, b)),
        start_offsets,
        start_deviations,
    )

    def compute_reference(point):
        hessian = np.tensordot(point[:2], hessians, 1)
        gradient = point[:2] @ gradients
        inverse = np.linalg.inv(hessian[:b, :b])
        start_jacobian = np.vstack([-inverse @ hessian[:b, b:], np.eye(2)])
        design = sensors.reshape(-1, size)
        mean = start_jacobian @ start_offsets - np.r_[inverse @ gradient[:b], 0, 0]
        covariance = start_jacobian * start_deviations**2 @ start_jacobian.T + np.pad(
            point[2] * inverse, (0, 2)
        )
        total = design @ covariance @ design.T + np.diag(np.repeat(point[3:], rows))
        return -multivariate_normal(design @ mean, total).logpdf(observations.ravel())

    posterior = Posterior(
        LinearGaussianModel(*(field[None, None] for field in fields)),
        point[:2],
        point[2],
        point[3:],
    )
    assert posterior.deviances[0] / 2 == pytest.approx(compute_reference(point), rel=1e-8)
    gradient = [
        (compute_reference(point + step) - compute_reference(point - step)) / 2e-6
        for step in 1e-6 * np.eye(5)
    ]
    np.testing.assert_allclose(ScoreStatistics(posterior).gradients[0], gradient, 1e-4, 1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1))
def test_observation_misfits_equal_the_sum_of_squared_residuals(seed):
    rng = np.random.default_rng(seed)
    grid = np.linspace(0, 1, 8)
    positions = np.where(rng.random((20, 2)) < 0.2, np.nan, rng.normal(size=(20, 2)))
    demo = fp.Demo(positions, rng.uniform(0.1, 1, 20).cumsum())
    path = rng.normal(size=(8, 2))
    interpolated = np.column_stack([np.interp(demo.phases, grid, column) for column in path.T])
    misfits = Observations.from_demos([demo], demo.at(grid)[None]).compute_misfits(path[None, None])
    np.testing.assert_allclose(misfits[0, 0], np.nansum((positions - interpolated) ** 2, axis=0))
