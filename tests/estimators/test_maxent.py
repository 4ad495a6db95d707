import pickle
from dataclasses import replace

import mcmc_reference
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import fastpirl as fp
from fastpirl.estimators import sample_cache
from fastpirl.estimators.gaussian import GaussianLikelihood
from fastpirl.estimators.importance_sampling import importance_sample
from fastpirl.estimators.importance_sampling.mixture_kernels import factorize_covariances
from fastpirl.estimators.importance_sampling.proposal import MixtureProposals
from fastpirl.estimators.importance_sampling.whitening import WhiteningTransforms
from fastpirl.estimators.tasks import Task


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def noisy_fit(scene):
    demos = mcmc_reference.draw_demos(*scene[:2], 200, seed=0, temperature=0.5)
    return demos, fp.learn(scene[0], demos)


def make_square_grid(half_width):
    axis = np.arange(-half_width, half_width + 1.0)
    return np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)


@pytest.fixture(scope="module")
def two_parameter_fit():
    """Two parameters, so that the partition function is a sum over a grid."""
    features = fp.GaussianSums([[[0.3]], [[0.8]]], [[[[0.02]]], [[[0.03]]]])
    problem = fp.Problem(
        fp.DMP([0], [1], n_basis=2, n_steps=30), features, terminal_cost=5, R=0.005
    )
    grid = make_square_grid(160)
    columns = np.column_stack([problem.feature_values(grid), problem.cost(grid, [0, 0])])
    demo_indices = np.random.default_rng(0).choice(
        len(grid), 150, p=special.softmax(-columns @ [6, -3, 1.5])
    )
    fit = fp.learn(problem, problem.path(grid[demo_indices]), n_samples=400_000)
    return fit, grid, columns, demo_indices


def test_the_estimate_is_the_maximum_of_the_exact_likelihood(two_parameter_fit):
    fit, _, columns, demo_indices = two_parameter_fit

    def compute_loss(x):
        costs = columns @ [*x[:2], 1] / x[2]
        return costs[demo_indices].sum() + len(demo_indices) * special.logsumexp(-costs)

    exact = optimize.minimize(compute_loss, [4, -2, 0.7], method="Nelder-Mead", tol=1e-7).x
    steps = 1e-3 * np.eye(3)
    hessian = [
        [
            compute_loss(exact + a + b)
            - compute_loss(exact + a - b)
            - compute_loss(exact - a + b)
            + compute_loss(exact - a - b)
            for a in steps
        ]
        for b in steps
    ]
    errors = np.sqrt(np.linalg.inv(np.array(hessian) / 4e-6).diagonal())
    assert fit.converged
    assert (np.abs(fit.weights - exact[:2]) < 4 * fit.mc_error).all()
    assert (fit.mc_error < 0.03 * fit.stderr).all()
    assert fit.temperature == pytest.approx(exact[2], rel=0.01)
    assert_allclose([*fit.stderr, fit.temperature_stderr], errors, rtol=0.03)


def test_log_likelihood_and_draws_match_the_exact_distribution(two_parameter_fit):
    fit, grid, columns, demo_indices = two_parameter_fit
    log_densities = special.log_softmax(-columns @ [*fit.weights, 1] / fit.temperature)
    assert_allclose(
        fit.log_likelihood(fit.problem.path(grid[demo_indices[:9]])),
        log_densities[demo_indices[:9]],
        atol=0.02,
    )
    thetas = np.array([demo.theta for demo in fit.draw(3000)])
    expected = np.exp(log_densities) @ columns[:, :2]
    features = fit.problem.feature_values(thetas)
    assert (
        np.abs(features.mean(axis=0) - expected) < 4 * features.std(axis=0) / np.sqrt(3000)
    ).all()
    assert len(np.unique(thetas, axis=0)) > 2800


def make_two_well_problem(position, depth):
    """One well on the way from 0 to 1, and one far behind the start."""
    wells = fp.GaussianSums(
        [[[0.5], [position]]], np.full((1, 2, 1, 1), 0.05), amplitudes=[[1, depth]]
    )
    dmp = fp.DMP([0], [1], n_basis=2, n_steps=30, scale=3)
    return fp.Problem(dmp, wells, terminal_cost=0.1, R=0.0002)


def test_likelihood_includes_an_uncovered_mode():
    problem = make_two_well_problem(-1.5, 6)
    grid = make_square_grid(400)
    probabilities = special.softmax(-make_two_well_problem(-1.5, 0).cost(grid, [-3]) / 0.002)
    demo_indices = np.random.default_rng(0).choice(len(grid), 30, p=probabilities)
    columns = np.column_stack([problem.feature_values(grid), problem.cost(grid, [0])])

    def compute_loss(eta):
        return (columns[demo_indices] @ eta).sum() + 30 * special.logsumexp(-columns @ eta)

    exact = optimize.minimize(compute_loss, [-15, 15], method="Nelder-Mead", tol=1e-2)
    fit = fp.learn(problem, problem.path(grid[demo_indices]))
    assert fit.converged
    assert compute_loss(np.append(fit.weights, 1) / fit.temperature) == pytest.approx(
        exact.fun, abs=0.5
    )


def test_log_likelihood_includes_a_mode_that_tempering_misses():
    problem = make_two_well_problem(-2, 9)
    theta = [32.0, -93.0]
    demos = [problem.path(theta)]
    fit = replace(fp.learn(problem, demos, max_iter=1), weights=np.array([-3.0]), temperature=0.01)
    log_z = special.logsumexp(-problem.cost(make_square_grid(500), [-3]) / 0.01)
    expected = -problem.cost(theta, [-3]) / 0.01 - log_z
    assert fit.log_likelihood(demos)[0] == pytest.approx(expected, abs=0.1)


def make_twenty_feature_scene(seed):
    """Twenty features, and five demos near the best path."""
    rng = np.random.default_rng(seed)
    covariances = rng.uniform(0.05, 0.15, (20, 8, 2, 1)) ** 2 * np.eye(2)
    features = fp.GaussianSums(rng.uniform(-0.1, 1.1, (20, 8, 2)), covariances)
    problem = fp.Problem(fp.DMP([0, 0], [1, 1], n_steps=50), features)
    return problem, fp.solve(problem, rng.uniform(1, 4, 20)).theta + rng.normal(0, 2, (5, 20))


@pytest.mark.parametrize("seed", range(3))
def test_twenty_features_create_no_lower_cost_mode_away_from_the_demos(seed):
    problem, thetas = make_twenty_feature_scene(seed)
    fit = fp.learn(problem, problem.path(thetas))
    excess = problem.cost(thetas, fit.weights).mean() - fp.solve(problem, fit.weights).cost
    assert fit.converged
    # By equipartition, the mean cost exceeds the minimum by λ/2 for each parameter.
    assert excess / fit.temperature == pytest.approx(10, abs=2)


def test_a_fit_with_uncovered_modes_resumes_exactly(tmp_path):
    problem, thetas = make_twenty_feature_scene(0)
    demos = problem.path(thetas)
    out = tmp_path / "fit.h5"
    steps = fp.learn_steps(problem, demos, out=out)
    next(step for step in steps if len(step.state["rivals"]["tasks"]))
    steps.close()
    resumed = fp.learn(problem, demos, out=out, resume=True)
    assert_array_equal(resumed.weights, fp.learn(problem, demos).weights)
    assert fp.learn(problem, demos, start=fp.load(out)).converged


def test_a_step_that_creates_a_mode_is_rejected_and_the_run_resumes_exactly(tmp_path):
    problem, thetas = make_twenty_feature_scene(0)
    demos = problem.path(thetas)
    out = tmp_path / "fit.h5"
    uninterrupted = fp.learn(problem, demos, max_iter=20)
    rejection_index = uninterrupted.history["rejected_step"].argmax()
    assert (
        uninterrupted.history["efficiency"][rejection_index - 1]
        < 0.03
        < uninterrupted.history["efficiency"][rejection_index]
    )
    steps = fp.learn_steps(problem, demos, max_iter=20, out=out)
    next(step for step in steps if step.n_iterations == rejection_index - 1)
    steps.close()
    resumed = fp.learn(problem, demos, max_iter=20, out=out, resume=True)
    for name, column in uninterrupted.history.items():
        assert_array_equal(resumed.history[name], column)


def test_per_demo_scenes_recover_the_weights_for_any_thread_count():
    rng = np.random.default_rng(0)
    dmp = fp.DMP([0, 0], [1, 1], n_steps=16, n_basis=4)
    widths = np.tile(0.04 * np.eye(2), (2, 3, 1, 1))
    problems = [fp.Problem(dmp, fp.GaussianSums(rng.random((2, 3, 2)), widths)) for _ in range(60)]
    demos = [p.path(mcmc_reference.draw_thetas(p, [8, 3], 1, rng, moves=20)[0]) for p in problems]
    fit = fp.learn(problems, demos, threads=1)
    assert fit.converged
    assert (np.abs(fit.weights - [8, 3]) < 3 * fit.stderr).all()
    assert (fit.stderr < 2).all()
    assert_array_equal(fp.learn(problems, demos, threads=2).weights, fit.weights)


def test_low_rank_proposal_samples_match_their_log_density():
    problem = fp.Problem(fp.DMP([0, 0], [1, 1], n_basis=20))
    rng = np.random.default_rng(0)
    transforms = WhiteningTransforms([problem, problem.between([1, 0], [0, 2])], np.ones(1))
    tasks = np.arange(2)
    factors = transforms.axes @ (np.eye(40) + 0.1 * rng.normal(size=(2, 40, 40)))
    proposals = MixtureProposals.create_initial(transforms, 1).centre_on_gaussians(
        tasks, transforms.centres, factors
    )
    assert proposals.rank < 40
    draws, thetas = proposals.draw_samples(tasks, 0, 0, 0, 40_000)
    for task, task_thetas, log_densities in zip(tasks, thetas, draws.log_density, strict=True):
        # Any density that the proposal covers has importance weights of mean one.
        whitened = np.linalg.solve(factors[task], (task_thetas - transforms.centres[task]).T)
        target = stats.norm.logpdf(whitened).sum(axis=0) - np.linalg.slogdet(factors[task])[1]
        assert np.exp(target - log_densities).mean() == pytest.approx(1, abs=0.04)


def test_gaussian_likelihood_distinguishes_hessians_with_equal_trace():
    dmp = fp.DMP([0, 0], [1, 1], n_basis=2, n_steps=20)
    rng = np.random.default_rng(0)
    metrics = [[0.02, 0.01], [0.01, 0.02]], [[0.02, -0.01], [-0.01, 0.02]]
    problems = [fp.Problem(dmp, control_cost="parameters", R=R, learned="control") for R in metrics]
    thetas = rng.normal(0, 5, (3, 4))
    tasks = []
    expected = 0.0
    for problem in problems:
        tasks.append(Task(problem, thetas, problem.simulator.compute_columns(thetas), np.arange(3)))
        mean, root = mcmc_reference.known_gaussian(
            replace(problem, learned=(), R=3 * problem.R), 1.0
        )
        expected -= stats.multivariate_normal(mean, root @ root.T).logpdf(thetas).sum()
    eta = np.array([3.0, 1.0])
    assert GaussianLikelihood(tasks)(eta).value == pytest.approx(expected, rel=1e-6)
    # Columns that are means over an uncertain θ replace the values at θ.
    tasks[0] = tasks[0]._replace(columns=tasks[0].columns + np.array([0.5, 0]))
    assert GaussianLikelihood(tasks)(eta).value == pytest.approx(expected + 4.5, rel=1e-6)


def test_exclude_demo_shares_arrays_and_matches_removing_the_demo(examples):
    problem = fp.Problem.from_demos(fp.read_demos(examples / "reaches.csv"))
    full_feature = problem.features[-1]
    held_out = full_feature.exclude_demo(full_feature.thetas[0], full_feature.endpoints[0])
    other_demos = {
        name: getattr(full_feature, name)[1:]
        for name in ("endpoints", "thetas", "durations", "outlier_scores", "arc_length_thetas")
    }
    assert held_out.thetas is full_feature.thetas
    expected = replace(problem, features=replace(full_feature, **other_demos)).feature_values(
        full_feature.thetas
    )
    for feature in (held_out, pickle.loads(pickle.dumps(held_out))):
        assert_allclose(
            replace(problem, features=feature).feature_values(full_feature.thetas), expected
        )
    assert expected[0] > problem.feature_values(full_feature.thetas[0])


def test_one_exact_optimum_gives_the_weights(scene):
    problem, weights, best = scene
    fit = fp.learn(problem, [best])
    assert fit.converged
    assert compute_relative_error(fit.weights, weights) < 0.01
    assert "one demo" in fit.message
    duplicated_fit = fp.learn(problem, [best] * 3)
    assert "identical" in duplicated_fit.message
    assert compute_relative_error(duplicated_fit.weights, weights) < 0.01


def test_noisy_demos_give_the_weights_and_the_temperature(scene, noisy_fit):
    fit = noisy_fit[1]
    error = fit.weights - scene[1]
    assert fit.converged
    assert error @ np.linalg.solve(fit.covariance, error) < stats.chi2.ppf(0.999, 6)
    assert compute_relative_error(fit.weights, scene[1]) < 0.2
    assert fit.temperature == pytest.approx(0.5, abs=3 * fit.temperature_stderr)
    assert fit.unidentified == ()
    assert all(word in str(fit) for word in ("std err", "97.5%", "gaussians_5", "converged: yes"))
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_intervals_cover_the_truth():
    """Demos from an independent sampler. Errors half or twice as wide would fail."""
    z_scores = []
    for seed in range(12):
        problem, weights = fp.paper_problem(100 + seed, n_gaussians=5, n_basis=4, n_steps=25)
        fit = fp.learn(problem, mcmc_reference.draw_demos(problem, weights, 80, seed), seed=seed)
        assert fit.converged
        z_scores += list((fit.weights - weights) / fit.stderr)
    assert np.mean(np.abs(z_scores) < 1.96) >= 0.88
    assert 0.7 < np.std(z_scores) < 1.3


def test_the_order_of_the_demos_does_not_matter(scene, noisy_fit):
    assert_allclose(fp.learn(scene[0], noisy_fit[0][::-1]).weights, noisy_fit[1].weights, rtol=1e-6)


def test_a_warm_start_saves_rounds(scene, noisy_fit):
    warm_fit = fp.learn(scene[0], noisy_fit[0][:160], start=noisy_fit[1])
    assert warm_fit.converged
    assert warm_fit.n_iterations < noisy_fit[1].n_iterations
    assert_allclose(
        warm_fit.weights,
        fp.learn(scene[0], noisy_fit[0][:160]).weights,
        atol=5 * warm_fit.mc_error.max(),
    )


@pytest.mark.parametrize("disk_fraction", [0, 1])
@pytest.mark.parametrize("method", ["maxent", "paper", "local"])
def test_samples_that_do_not_fit_in_memory_give_the_same_fit(
    scene, noisy_fit, monkeypatch, method, disk_fraction
):
    demos = [*noisy_fit[0][:30], scene[0].between([0.1, 0], [1, 1]).path(scene[2].theta)]
    expected = fp.learn(scene[0], demos, method=method)
    monkeypatch.setattr(sample_cache, "MAX_DISK_FRACTION", disk_fraction)
    monkeypatch.setattr(importance_sample, "MAX_CACHED_ELEMENTS", 0)
    monkeypatch.setattr(sample_cache, "MAX_CACHED_ELEMENTS", 0)
    assert_array_equal(fp.learn(scene[0], demos, method=method).weights, expected.weights)


def test_converged_is_false_with_too_few_samples_or_iterations(scene, noisy_fit):
    for options in ({"n_samples": 30, "max_iter": 30}, {"max_iter": 1}):
        fit = fp.learn(scene[0], noisy_fit[0], **options)
        assert not fit.converged
        assert "n_samples or max_iter" in fit.message
    assert np.abs(fp.learn(scene[0], noisy_fit[0], n_samples=10).weights).max() < 100


def test_redundant_parameters_end_the_run_with_a_message():
    problem, weights = fp.paper_problem(n_gaussians=3, n_basis=20, n_steps=8)
    fit = fp.learn(problem, fp.solve(problem, weights))
    assert not fit.converged
    assert "as many bases as steps" in fit.message
    assert fit.n_iterations < 100
    assert fit.algorithm == "none"


def test_weights_satisfy_bounds(scene, noisy_fit):
    fit = fp.learn(scene[0], noisy_fit[0], bounds=(4, 6))
    assert fit.converged
    assert_allclose([fit.weights.min(), fit.weights.max()], [4, 6])


def test_duplicate_and_inactive_features_are_unidentified(scene, noisy_fit):
    gaussians = scene[0].features[0]
    extra = fp.GaussianSums(
        [gaussians.means[0], gaussians.means[0] + 3],
        gaussians.covariances[[0, 0]],
        names=["twin", "far"],
    )
    fit = fp.learn(replace(scene[0], features=gaussians + extra), noisy_fit[0])
    assert fit.unidentified == ("gaussians_0", "twin", "far")
    assert fit.weights[0] + fit.weights[6] == pytest.approx(noisy_fit[1].weights[0], abs=0.2)
    assert abs(fit.weights[7]) < 1e-3
    assert "cannot identify" in fit.message


def test_a_gaussian_model_is_fitted_without_sampling():
    problem = fp.Problem(fp.DMP([0, 0], [1, 1]), fp.Effort("velocity"))
    known_cost_problem = type(
        "Known", (), {"n_parameters": 20, "names": (), "cost": lambda t, _: problem.cost(t, [3.0])}
    )
    mean, root = mcmc_reference.known_gaussian(known_cost_problem, 0.2)
    thetas = mean + np.random.default_rng(1).standard_normal((400, 20)) @ root.T
    fit = fp.learn(problem, problem.path(thetas))
    assert fit.ess is None
    assert fit.algorithm == "gaussian"
    assert fit.weights[0] == pytest.approx(3, abs=3 * fit.stderr[0])
    assert fit.temperature == pytest.approx(0.2, rel=0.05)
    exact = replace(fit, weights=np.array([3.0]), temperature=0.2)
    expected = stats.multivariate_normal(mean, root @ root.T).logpdf(thetas[:5])
    assert_allclose(exact.log_likelihood(problem.path(thetas[:5])), expected, atol=1e-4)
    assert_allclose(
        np.std([d.theta for d in exact.draw(4000)], axis=0), thetas.std(axis=0), rtol=0.15
    )


@pytest.mark.parametrize(("method", "max_error"), [("kkt", 1e-4), ("apprenticeship", 0.07)])
def test_other_methods_recover_an_exact_optimum(scene, method, max_error, tmp_path):
    paths = [tmp_path / f"{seed}.h5" for seed in range(5)]
    for seed, path in enumerate(paths):
        assert fp.learn(scene[0], scene[2], method=method, seed=seed, out=path).converged
    assert (
        np.median([compute_relative_error(fp.load(path).weights, scene[1]) for path in paths])
        < max_error
    )


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("maxent", {"max_iter": 3}, "importance_sampling"),
        ("paper", {"max_iter": 3}, "cost_updating"),
        ("apprenticeship", {"max_iter": 3}, "apprenticeship"),
        ("local", {}, "local_sampling"),
        ("kkt", {}, "inverse_kkt"),
    ],
)
def test_algorithm_is_recorded_resumed_and_printed(scene, method, options, expected, tmp_path):
    out = tmp_path / "fit.h5"
    steps = fp.learn_steps(scene[0], scene[2], method=method, out=out, **options)
    assert next(steps).algorithm == expected
    steps.close()
    resumed = fp.learn(scene[0], scene[2], method=method, out=out, resume=True, **options)
    assert isinstance(resumed, fp.Fit)
    assert resumed.algorithm == fp.load(out).algorithm == expected
    assert f"algorithm: {expected} " in str(resumed)


def test_the_factor_of_an_indefinite_covariance_keeps_its_variances():
    covariance = np.array([[1, 1, 0], [1, 1, 0.1], [0, 0.1, 1.0]])
    factor = covariance[None].copy()
    factorize_covariances(factor, np.ones((1, 3)), np.full(1, 1e100))
    assert_allclose((factor[0] ** 2).sum(axis=1), 1)


def test_local_sampling_approximates_the_weights_of_noisy_demos(scene, noisy_fit):
    assert (
        compute_relative_error(fp.learn(scene[0], noisy_fit[0], method="local").weights, scene[1])
        < 0.35
    )


@pytest.mark.parametrize("method", ["maxent", "paper", "local", "apprenticeship", "kkt"])
def test_every_method_can_plan_from_recordings(examples, method):
    demos = fp.read_demos(examples / "reaches.csv")[:3]
    obstacles = fp.read_obstacles(examples / "obstacles.csv")
    plan = fp.learn(fp.Problem.from_demos(demos, obstacles=obstacles), demos, method=method).plan(
        [0, 0], [1, 0]
    )
    assert plan.clearance > 0
    assert np.abs(plan.path).max() < 2


def test_learn_from_features_recovers_gaussian_natural_parameters():
    rng = np.random.default_rng(0)
    demos = rng.normal(1, 0.5, 500)
    samples = rng.normal(0, 2, 200_000)
    arrays = [np.column_stack([x, x**2]) for x in (demos, samples)]
    fit = fp.learn_from_features(*arrays, stats.norm(0, 2).logpdf(samples))
    assert fit.converged
    assert fit.algorithm == "monte_carlo_mle"
    assert_allclose(fit.weights, np.array([-demos.mean(), 0.5]) / demos.var(), rtol=0.01)
    # The larger of the model's error of a variance, and the one that the demos' kurtosis gives.
    relative = np.sqrt(max(2, 2 + stats.kurtosis(demos)) / 500)
    assert fit.stderr[1] == pytest.approx(fit.weights[1] * relative, rel=0.05)
    halves = fp.learn_from_features(np.split(arrays[0], 2), np.split(arrays[1], 2))
    assert_allclose(halves.weights + np.array([0, 1 / 8]), fit.weights, rtol=0.02)
    assert not fp.learn_from_features(arrays[0] + [40, 0], arrays[1][:500]).converged
    with pytest.raises(ValueError, match=r"demo_features must have shape \(n, 2\)"):
        fp.learn_from_features(np.ones((4, 3)), arrays[1])
