from dataclasses import replace

import numpy as np
import numpy_reference
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastpirl as fp
from fastpirl.backend.parallel import SERIAL
from fastpirl.kernels import gradient_lbfgs
from fastpirl.solvers.lbfgs import initialize_lbfgs_state
from fastpirl.solvers.noise import draw_normals
from fastpirl.solvers.pi2 import PI2
from fastpirl.solvers.pi2_sampler import N_PILOT_SAMPLES, PI2Sampler
from fastpirl.solvers.solution import ForwardProblem
from fastpirl.solvers.whitened_cost import WhitenedCost

CONTROL_COSTS = ("projected", "parameters", "acceleration")


def draw_spd_matrices(rng, *shape):
    factors = rng.normal(size=(*shape, shape[-1]))
    return factors @ factors.swapaxes(-1, -2) / shape[-1] + 0.3 * np.eye(shape[-1])


def build_random_problem(seed, width, control, with_mass=False, n_steps=24, settle=0.3):
    rng = np.random.default_rng(seed)
    dmp = fp.DMP(
        *rng.random((2, width)),
        duration=1.3,
        n_steps=n_steps,
        n_basis=5,
        settle=settle,
        integrator="euler",
    )
    features = [
        fp.GaussianSums(
            rng.random((2, 3, width)),
            0.1 * draw_spd_matrices(rng, 2, 3, width),
            rng.normal(size=(2, 3)),
        ),
        fp.Obstacles(
            rng.random((2, width)), sizes=[[0] * width, 0.6 * rng.random(width)], radii=[0.3, 0]
        ),
        fp.Effort("velocity"),
    ]
    problem = fp.Problem(
        dmp,
        features,
        plant=fp.PointMass(mass=2, friction=0.5, offset=rng.normal(0, 0.1, width))
        if with_mass
        else None,
        control_cost=control,
        R=0.03 if control == "acceleration" else 0.02 * draw_spd_matrices(rng, 5),
        terminal_cost=(30, 2),
        via_points=[(0.5, rng.random(width), 7.0)],
    )
    return problem, rng.uniform(1, 3, 4), rng.normal(0, 10, 5 * width)


def test_reference_philox_matches_published_test_vectors():
    assert numpy_reference.apply_philox((0, 0, 0, 0), (0, 0)) == (
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    )
    ones = 2**32 - 1
    assert numpy_reference.apply_philox([ones] * 4, [ones] * 2) == (
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    )


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**32 - 1), st.integers(0, 2**40))
def test_noise_matches_reference_philox(seed, stream, first):
    expected = [numpy_reference.generate_normals(seed, stream, first + k, 7) for k in range(35)]
    assert_allclose(draw_normals(seed, stream, 35, 7, first), expected, rtol=0, atol=1e-13)


def test_noise_is_normal_and_uncorrelated():
    draws = draw_normals(1, 0, 100_000, 6)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert_allclose(np.cov(draws.T), np.eye(6), atol=0.015)


@given(st.integers(0, 999), st.integers(1, 8), st.sampled_from(CONTROL_COSTS), st.booleans())
def test_paths_features_and_costs_match_the_reference(seed, width, control, with_mass):
    problem, weights, theta = build_random_problem(seed, width, control, with_mass)
    path = numpy_reference.simulate_rollout(
        problem, theta.reshape(width, -1), np.zeros((24, width, 5))
    )[0][:25]
    assert_allclose(problem.path(theta), path, rtol=0, atol=1e-12)
    features = numpy_reference.compute_step_costs(problem, theta)[0].sum(axis=0)
    assert_allclose(problem.feature_values(theta), features, rtol=1e-10, atol=1e-14)
    assert_allclose(
        problem.cost(theta, weights), numpy_reference.cost(problem, theta, weights), rtol=1e-10
    )


@given(st.integers(0, 999), st.integers(1, 7), st.sampled_from(CONTROL_COSTS), st.booleans())
def test_gradients_match_finite_differences_of_reference_cost(seed, width, control, with_mass):
    problem, weights, theta = build_random_problem(seed, width, control, with_mass)
    whitened = WhitenedCost(problem, problem.build_column_weights(weights), None)
    points = whitened.from_thetas(theta * np.array([[1], [0.5], [-1]]))
    state = initialize_lbfgs_state(whitened, points)
    gradient_lbfgs.run_lbfgs(
        *whitened.gradient_data, state, np.arange(3), np.ones(3, int), 0, 3, SERIAL
    )
    perturbation = (
        1e-5 * whitened.length_scale * np.random.default_rng(seed).normal(size=len(theta))
    )
    for point, cost, gradient in zip(points, state.costs, state.gradients, strict=True):
        center_cost, forward_cost, backward_cost = (
            numpy_reference.cost(problem, whitened.to_thetas(point + sign * perturbation), weights)
            for sign in (0, 1, -1)
        )
        assert cost == pytest.approx(center_cost, rel=1e-10)
        assert abs(gradient @ perturbation - (forward_cost - backward_cost) / 2) < 1e-6 * np.abs(
            gradient
        ) @ np.abs(perturbation)


@pytest.mark.parametrize("correlation", [0, 0.3])
def test_high_dimensional_gaussian_optimum_is_stationary_for_reference_cost(correlation):
    rng = np.random.default_rng(0)
    width = 11
    deviations = rng.uniform(0.5, 1, (2, 3, width, 1))
    covariances = deviations * (np.eye(width) + correlation) * deviations.swapaxes(2, 3)
    gaussians = fp.GaussianSums(rng.random((2, 3, width)), covariances, rng.normal(size=(2, 3)))
    problem = fp.Problem(fp.DMP(np.zeros(width), np.ones(width), n_steps=30, n_basis=3), gaussians)
    weights = [30, 50]
    best = fp.solve(problem, weights, n_starts=0)
    assert best.cost == pytest.approx(numpy_reference.cost(problem, best.theta, weights), rel=1e-10)
    for perturbation in 1e-3 * np.abs(best.theta).max() * rng.normal(size=(3, len(best.theta))):
        forward_cost, backward_cost = (
            numpy_reference.cost(problem, best.theta + s * perturbation, weights) for s in (1, -1)
        )
        assert abs(forward_cost - backward_cost) < 0.05 * (
            forward_cost + backward_cost - 2 * best.cost
        )


@pytest.mark.parametrize("with_mass", [False, True])
def test_gradients_with_substeps_match_finite_differences(with_mass):
    problem, weights, theta = build_random_problem(3, 2, "projected", with_mass)
    problem = replace(problem, policy=replace(problem.policy, integrator=None, substeps=3))
    whitened = WhitenedCost(problem, problem.build_column_weights(weights), None)
    point = whitened.from_thetas(theta[None])
    step = 1e-5 * whitened.length_scale
    state = initialize_lbfgs_state(whitened, point)
    gradient_lbfgs.run_lbfgs(
        *whitened.gradient_data, state, np.arange(1), np.ones(1, int), 0, 1, SERIAL
    )
    forward_cost, backward_cost = (
        whitened.compute_costs(point + sign * step * np.eye(10)) for sign in (1, -1)
    )
    assert state.costs[0] == pytest.approx(problem.cost(theta, weights), rel=1e-10)
    assert_allclose(
        state.gradients[0], (forward_cost - backward_cost) / (2 * step), rtol=1e-5, atol=1e-6
    )


def test_analytic_and_finite_difference_solvers_reach_same_optimum(scene):
    problem, weights, best = scene
    x, y = np.meshgrid(*[np.linspace(-0.5, 1.5, 30)] * 2, indexing="ij")
    features = [*problem.features, fp.GridCost(np.sin(3 * x) * y, -0.5, 1.5)]
    exact = fp.solve(fp.Problem(problem.policy, features), [*weights, 2], theta=best, n_starts=0)
    user_problem = fp.Problem(problem.policy, [*features, fp.Features(lambda t, x, u, args: 0.0)])
    finite_difference = fp.solve(user_problem, [*weights, 2, 1], theta=best, n_starts=0)
    assert exact.converged
    assert exact.cost == pytest.approx(finite_difference.cost, rel=1e-10)
    assert exact.n_rollouts < finite_difference.n_rollouts


@pytest.mark.parametrize("width", [2, 5])
def test_feature_values_are_independent_of_batch_composition(width):
    problem = build_random_problem(1, width, "projected")[0]
    thetas = np.random.default_rng(0).normal(0, 10, (70, 5 * width))
    expected = problem.feature_values(thetas)
    for first, last in ((0, 1), (3, 10), (5, 38), (69, 70)):
        assert_array_equal(problem.feature_values(thetas[first:last]), expected[first:last])


@pytest.mark.parametrize("own_control", [False, True])
@pytest.mark.parametrize("control", CONTROL_COSTS)
def test_cost_to_go_matches_eq_6(control, own_control):
    problem, weights, theta = build_random_problem(0, 2, control, with_mass=True)
    covariance = 40 * draw_spd_matrices(np.random.default_rng(1), 5)
    options = PI2(n_samples=5, noise=covariance, own_control=own_control)
    sampler = PI2Sampler(ForwardProblem(problem, problem.build_column_weights(weights), 9), options)
    sampler.sample_rollouts(theta, 0, 5, None)
    for k in range(5):
        epsilon = numpy_reference.draw_pi2_noise(problem, covariance, "all", 9, 0, k)
        expected = numpy_reference.compute_cost_to_go(problem, theta, epsilon, weights, own_control)
        assert_allclose(sampler.records[0, :, -1, k], expected, rtol=1e-10)


@given(
    st.integers(0, 999),
    st.sampled_from(CONTROL_COSTS),
    st.sampled_from(["all", "active"]),
    st.sampled_from([None, 3.0]),
    st.booleans(),
)
def test_pi2_update_matches_eq_7(seed, control, noise_on, temperature, own_control):
    problem, weights, theta = build_random_problem(seed, 2, control)
    inverse = np.linalg.inv(problem.R)
    covariance = 6**2 * inverse / inverse.diagonal().mean()
    epsilons = [
        numpy_reference.draw_pi2_noise(problem, covariance, noise_on, seed, 0, k) for k in range(9)
    ]
    expected, _ = numpy_reference.compute_pi2_update(
        problem, theta, epsilons, weights, temperature, own_control
    )
    options = {"noise_on": noise_on, "temperature": temperature, "own_control": own_control}
    step = fp.solve(
        problem,
        weights,
        method="pi2",
        n_samples=9,
        max_iter=1,
        theta=theta,
        noise=6,
        seed=seed,
        **options,
    )
    assert_allclose(step.state["theta"], expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("temperature", [None, 2.0])
def test_streamed_pi2_update_matches_reference(temperature):
    problem, weights, theta = build_random_problem(4, 1, "acceleration", n_steps=12)
    count = N_PILOT_SAMPLES + 150
    epsilons = [
        numpy_reference.draw_pi2_noise(problem, 36 * np.eye(5), "all", 0, 0, k)
        for k in range(count)
    ]
    expected, _ = numpy_reference.compute_pi2_update(
        problem, theta, epsilons, weights, temperature, True, N_PILOT_SAMPLES
    )
    options = {"n_samples": count, "theta": theta, "noise": 6, "temperature": temperature}
    step = fp.solve(problem, weights, method="pi2", max_iter=1, **options)
    assert_allclose(step.state["theta"], expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("control", CONTROL_COSTS)
def test_reused_rollouts_are_recentered_on_updated_theta(control):
    # No settling: there the reference would run a reused rollout under the new θ.
    problem, weights, theta = build_random_problem(2, 2, control, settle=0)
    covariance = 30 * np.eye(5)
    first = np.array(
        [numpy_reference.draw_pi2_noise(problem, covariance, "all", 0, 0, k) for k in range(10)]
    )
    updated_theta, costs = numpy_reference.compute_pi2_update(
        problem, theta, first, weights, None, True
    )
    reused = first[np.argsort(costs)[:5]] + (theta - updated_theta).reshape(2, 5)
    second = [
        *(numpy_reference.draw_pi2_noise(problem, covariance, "all", 0, 1, k) for k in range(5)),
        *reused,
    ]
    expected, _ = numpy_reference.compute_pi2_update(
        problem, updated_theta, second, weights, None, True
    )
    options = {"theta": theta, "noise": covariance, "anneal": 1, "reuse": True}
    step = fp.solve(problem, weights, method="pi2", n_samples=10, max_iter=2, **options)
    assert_allclose(step.state["theta"], expected, rtol=1e-9, atol=1e-9)
    assert step.n_rollouts == 10 + 5 + 3


def test_samples_match_reference_gaussian_draws():
    problem, _, mean = build_random_problem(5, 2, "projected")
    covariance = 50 * draw_spd_matrices(np.random.default_rng(0), 5)
    batch = fp.sample(problem, 70, seed=4, theta=mean, noise=covariance, paths=True)
    for k in (0, 33, 69):
        theta = (
            mean
            + (
                numpy_reference.generate_normals(4, 0, k, 10).reshape(2, 5)
                @ np.linalg.cholesky(covariance).T
            ).ravel()
        )
        features, state, control = numpy_reference.compute_step_costs(problem, theta)
        assert_allclose(batch.features[k], features.sum(axis=0), rtol=1e-10, atol=1e-14)
        assert_allclose(batch.known_costs[k], state.sum() + control.sum(), rtol=1e-10)
        assert_allclose(batch.theta(k), theta, atol=1e-11)
        assert_array_equal(batch.path(k), batch.paths[k])


def test_final_trace_step_repeats_previous_input(scene):
    traces = scene[0].simulator.compute_traces(np.ones((3, 20)))
    assert_array_equal(traces[:, -1, -2:], traces[:, -2, -2:])


def test_results_are_bitwise_identical_for_one_and_two_threads(scene):
    problem, weights, best = scene

    def compute_results(threads):
        return [
            fp.sample(problem, 5000, threads=threads).features,
            fp.solve(problem, weights, threads=threads).theta,
            fp.solve(
                problem, weights, method="pi2", n_samples=9000, max_iter=2, threads=threads
            ).theta,
            fp.learn(problem, best, method="paper", max_iter=4, threads=threads).weights,
            fp.learn(problem, best, max_iter=4, threads=threads).weights,
        ]

    for serial, parallel in zip(compute_results(1), compute_results(2), strict=True):
        assert_array_equal(serial, parallel)


def test_clearance_detects_thin_wall_between_path_points():
    wall = fp.Obstacles([[0.5, 0]], sizes=[[1e-4, 1]])
    assert wall.clearance([[0, 0], [1, 0]]) <= 0
    assert 0.5 - 1e-9 < wall.clearance([[0, 1], [1, 1]]) <= 0.5


@given(st.integers(0, 999), st.sampled_from([1, 1e6]))
def test_clearance_matches_line_to_sphere_distance(seed, path_scale):
    centre, point, direction = np.random.default_rng(seed).normal(size=(3, 3))
    direction /= np.linalg.norm(direction)
    exact = np.linalg.norm(np.cross(centre - point, direction)) - 0.7
    path = point + np.outer([-20, 31], path_scale * direction)
    assert fp.Obstacles([centre], radii=0.7).clearance(path) == pytest.approx(
        exact, abs=1e-9 * path_scale * 9
    )
