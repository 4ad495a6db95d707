"""Results are invariant to units, translation, and the order of demos and of features."""

from dataclasses import replace

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastpirl as fp

SEEDS = st.integers(0, 9999)
UNITS = st.sampled_from([1e-4, 0.3, 1000, 1e7])


def generate_random_demos(seed, n_demos, n_coordinates):
    rng = np.random.default_rng(seed)
    demos = []
    shape = rng.normal(0, 0.3, (3, n_coordinates))
    for _ in range(n_demos):
        times = np.append(0, rng.uniform(0.5, 1.5, rng.integers(1, 60)).cumsum())
        phase = times[:, None] / times[-1]
        start, goal = rng.normal([[0], [1]], 0.1, (2, n_coordinates))
        deviations = np.sin(np.pi * phase * [1, 2, 3]) @ (shape + rng.normal(0, 0.03, shape.shape))
        demos.append(fp.Demo(start + phase * (goal - start) + deviations, times))
    return demos


def learn_and_plan(demos, start, goal, obstacles=None):
    fit = fp.learn(fp.Problem.from_demos(demos, obstacles=obstacles), demos)
    assert fit.converged
    assert np.isfinite([fit.weights, fit.stderr]).all()
    return fit.plan(start, goal).path


# One demo that the bases interpolate: all residuals are rounding error.
@example(287, 1, 3, 1e-4, 1e-4, 0.0)
@given(SEEDS, st.integers(1, 9), st.sampled_from([1, 2, 3, 7]), UNITS, UNITS, st.floats(-1e4, 1e4))
def test_plan_is_equivariant_to_units_translation_and_demo_order(
    seed, n_demos, n_coordinates, unit, time_unit, offset
):
    demos = generate_random_demos(seed, n_demos, n_coordinates)
    endpoints = np.outer([0, 1], np.ones(n_coordinates))
    transformed = [
        fp.Demo(unit * (d.positions + offset), time_unit * (d.times + 5)) for d in reversed(demos)
    ]
    assert_allclose(
        learn_and_plan(transformed, *unit * (endpoints + offset)) / unit - offset,
        learn_and_plan(demos, *endpoints),
        atol=1e-4,
    )


@settings(max_examples=8)
@given(SEEDS, UNITS, st.floats(-1e3, 1e3), st.permutations(range(6)))
def test_weights_are_equivariant_to_units_translation_and_feature_order(seed, unit, offset, order):
    problem, weights = fp.paper_problem(seed, n_gaussians=8, n_basis=5, n_steps=32)
    feature = problem.features[0]
    order = list(order)
    transformed = fp.Problem(
        replace(
            problem.policy,
            start=np.full(2, unit * offset),
            goal=np.full(2, unit * (offset + 1)),
            scale=unit,
        ),
        fp.GaussianSums(
            unit * (feature.means[order] + offset), unit**2 * feature.covariances[order]
        ),
        R=0.02 / unit**2,
        terminal_cost=problem.terminal_cost / unit**2,
    )
    solution = fp.solve(problem, weights)
    transformed_result = fp.solve(transformed, weights[order])
    assert_allclose(transformed_result.path / unit - offset, solution.path, atol=1e-5)
    fit = fp.learn(problem, solution)
    refit = fp.learn(transformed, transformed_result)
    assert fit.converged
    assert_allclose(refit.weights, fit.weights[order], atol=6 * fit.mc_error.max())


@given(SEEDS, UNITS, st.permutations(range(3)))
def test_mdp_weights_are_equivariant_to_units_and_order(seed, unit, order):
    features = np.random.default_rng(seed).random((16, 3))
    order = list(order)
    world = fp.mdp.gridworld(4, features)
    demos = fp.mdp.sample(world, [1, -1, 2], 20, seed=seed)
    fit = fp.mdp.learn(world, demos)
    transformed_result = fp.mdp.learn(fp.mdp.gridworld(4, unit * features[:, order]), demos[::-1])
    assert transformed_result.converged
    assert_allclose(transformed_result.weights * unit, fit.weights[order], atol=1e-3)


@given(SEEDS, UNITS)
def test_route_weights_are_equivariant_to_units_and_link_permutation(seed, unit):
    rng = np.random.default_rng(seed)
    source_links, target_links = np.nonzero(
        (rng.random((15, 15)) < 0.2) | np.roll(np.eye(15, dtype=bool), 1, 1)
    )
    features = rng.random((len(source_links), 2)) + 0.5
    permutation = rng.permutation(15)
    network = fp.roads.Network.from_turns(source_links, target_links, features)
    trips = fp.roads.sample(network, [1, 1.5], *rng.integers(15, size=(2, 60)), seed=seed)
    permuted_network = fp.roads.Network.from_turns(
        permutation[source_links], permutation[target_links], unit * features[:, ::-1]
    )
    fit = fp.roads.learn(network, trips)
    transformed_result = fp.roads.learn(
        permuted_network, [permutation[trip] for trip in trips[::-1]]
    )
    assert transformed_result.converged
    assert_allclose(transformed_result.weights[::-1] * unit, fit.weights, atol=1e-3)
