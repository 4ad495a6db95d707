"""Results on recordings are invariant to the units and origin of coordinates, features and time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastpirl as fp

# Each example takes two fits, so a failure is not shrunk.
PHASES = (Phase.explicit, Phase.generate)
SEEDS = st.integers(0, 999)
FACTORS = st.integers(-60, 60).map(lambda exponent: 10 ** (exponent / 10))
OFFSETS = st.sampled_from([0.0, -37.5, 4.5e5, 5.4e6])
START = np.array([0.02, 0.0, 0.01])
GOAL = np.array([1.0, 0.05, 0.5])


class Units(NamedTuple):
    factors: np.ndarray = np.ones(3)
    offsets: np.ndarray = np.zeros(3)
    time_factor: float = 1.0
    time_offset: float = 0.0

    def convert_positions(self, positions):
        return (positions + self.offsets) * self.factors

    def restore_positions(self, positions):
        return positions / self.factors - self.offsets

    def convert_times(self, times):
        return (times + self.time_offset) * self.time_factor


def make_demos(seed, units, demo_count=8, noise=0.002):
    rng = np.random.default_rng(seed)
    demos = []
    for _ in range(demo_count):
        phases = np.linspace(0, 1, rng.integers(40, 60))
        progress = phases**2 * (3 - 2 * phases)
        start, goal = rng.normal([START, GOAL], 0.05)
        positions = start + np.outer(progress, goal - start)
        positions += np.outer(np.sin(np.pi * phases) ** 2, rng.normal([0, 0.4, 0], 0.03))
        positions += noise * rng.normal(size=positions.shape)
        times = units.convert_times(rng.uniform(1.5, 2.5) * phases)
        demos.append(fp.Demo(units.convert_positions(positions), times))
    return demos


def compute_results(fit, units, **conditions):
    """Return the results of `fit` and of a plan, converted back to the original units."""
    endpoints = units.convert_positions(np.array([START, GOAL]))
    plan = fit.plan(*endpoints, **conditions)
    draws = [units.restore_positions(draw.positions) for draw in fit.draw(1000, *endpoints)]
    return {
        "converged": [fit.converged, plan.converged],
        "outlier_count": len(fit.outliers),
        "weights": fit.weights,
        "stderr": fit.stderr,
        "noise": fit.noise / units.factors,
        "path": units.restore_positions(plan.path),
        "duration": plan.times[-1] / units.time_factor,
        "draw_spread": np.sqrt(np.var(draws, axis=0).mean(axis=0)),
    }


def assert_same_results(actual, expected, is_sampled=False):
    """Rounding changes which draws the sampler keeps, so their spread has a Monte Carlo error of 3%."""
    for name, value in expected.items():
        rtol = 0.1 if is_sampled and name == "draw_spread" else 1e-3
        atol = 1e-4 if name == "path" else 1e-7
        assert_allclose(actual[name], value, rtol=rtol, atol=atol, err_msg=name)


@pytest.mark.parametrize("factors", [(1e6, 1), (1e-6, 1), (1, 1e6), (1e6, 1e-6)])
def test_mixed_units_give_the_same_fit_plans_and_draws(examples, factors):
    def learn_scaled(factors):
        recorded = fp.read_demos(examples / "reaches.csv")
        demos = [fp.Demo(demo.positions * factors, demo.times) for demo in recorded]
        fit = fp.learn(fp.Problem.from_demos(demos), demos)
        endpoints = [0, 0], [factors[0], 0]
        draws = [draw.positions / factors for draw in fit.draw(300, *endpoints)]
        return fit, fit.plan(*endpoints).path / factors, np.std(draws, axis=0)

    fit, path, std = learn_scaled(factors)
    expected_fit, expected_path, expected_std = learn_scaled((1, 1))
    assert fit.converged
    assert fit.weights[0] == pytest.approx(1.52, abs=0.01)
    assert_allclose(fit.stderr, expected_fit.stderr, rtol=1e-4)
    assert_allclose(path, expected_path, atol=1e-7)
    assert_allclose(std, expected_std, atol=1e-6)


@settings(max_examples=20, phases=PHASES)
@given(
    seed=SEEDS,
    units=st.builds(
        Units,
        st.tuples(FACTORS, FACTORS, FACTORS).map(np.array),
        st.tuples(OFFSETS, OFFSETS, OFFSETS).map(np.array),
        FACTORS,
        OFFSETS,
    ),
    demo_count=st.sampled_from([8, 3, 1]),
    noise=st.sampled_from([0.002, 0.0]),
    positions=st.booleans(),
)
@example(0, Units(np.array([1e6, 1e-6, 1]), np.array([5.4e6, 0, 0])), 8, 0.002, False)
def test_results_are_invariant_to_coordinate_and_time_units(
    seed, units, demo_count, noise, positions
):
    def learn_in_units(units):
        demos = make_demos(seed, units, demo_count, noise)
        fit = fp.learn(fp.Problem.from_demos(demos, positions=positions), demos)
        return compute_results(fit, units)

    assert_same_results(learn_in_units(units), learn_in_units(Units()))


@settings(max_examples=8, phases=PHASES)
@given(SEEDS, st.tuples(FACTORS, FACTORS, FACTORS).map(np.array), OFFSETS, FACTORS)
def test_plan_constraints_are_invariant_to_coordinate_and_time_units(
    seed, factors, offset, time_factor
):
    def plan_in_units(units):
        demos = make_demos(seed, units)
        duration = 2 * units.time_factor
        return compute_results(
            fp.learn(fp.Problem.from_demos(demos), demos),
            units,
            duration=duration,
            via=[(duration / 4, units.convert_positions(np.array([0.2, 0.2, 0.1])))],
            bounds=(None, units.convert_positions(np.array([2, 0.35, 2]))),
            max_speed=np.array([0.7, 1, 1]) * units.factors / units.time_factor,
        )

    expected = plan_in_units(Units())
    assert expected["path"][:, 1].max() == pytest.approx(0.35, abs=1e-5)
    assert_same_results(plan_in_units(Units(factors, np.full(3, offset), time_factor)), expected)


@settings(max_examples=4, phases=PHASES)
@given(SEEDS, FACTORS, st.tuples(OFFSETS, OFFSETS, OFFSETS).map(np.array), FACTORS)
def test_results_with_obstacles_are_invariant_to_units(seed, factor, offsets, time_factor):
    def learn_in_units(units):
        demos = make_demos(seed, units)
        centres = units.convert_positions(np.array([[0.5, 0.15, 0.25]]))
        obstacles = fp.Obstacles(centres, radii=0.1 * units.factors[0])
        return compute_results(
            fp.learn(fp.Problem.from_demos(demos, obstacles=obstacles), demos), units
        )

    assert_same_results(
        learn_in_units(Units(np.full(3, factor), offsets, time_factor)),
        learn_in_units(Units()),
        is_sampled=True,
    )


@settings(max_examples=4, phases=PHASES)
@given(SEEDS, FACTORS, st.sampled_from([0.0, -37.5, 1000.0]))
def test_weight_scales_inversely_with_its_feature(seed, factor, offset):
    def learn_scaled(factor, offset):
        demos = make_demos(seed, Units())
        problem = fp.Problem.from_demos(demos)
        heights = np.broadcast_to(np.linspace(-1, 1, 9)[:, None] ** 2, (9, 9, 9))
        grid = fp.GridCost(factor * (heights + offset), [-1, -1, -1], [2, 1, 2])
        fit = fp.learn(replace(problem, features=[*problem.features, grid]), demos)
        results = compute_results(fit, Units())
        return results | {name: results[name] * [1, factor] for name in ("weights", "stderr")}

    assert_same_results(learn_scaled(factor, offset), learn_scaled(1, 0), is_sampled=True)


@pytest.mark.parametrize("constant", [0.0, 0.1, 5.4e6])
def test_a_constant_coordinate_stays_constant_at_any_offset(constant):
    def learn_with_constant(constant):
        demos = [
            fp.Demo(demo.positions * [1, 1, 0] + [0, 0, constant], demo.times)
            for demo in make_demos(0, Units())
        ]
        return fp.learn(fp.Problem.from_demos(demos), demos)

    fit = learn_with_constant(constant)
    assert fit.converged
    assert_allclose(fit.weights, learn_with_constant(1.0).weights, rtol=1e-3)
    assert_allclose(
        fit.plan([0, 0, constant], [1, 0, constant]).path[:, 2], constant, rtol=0, atol=1e-8
    )


@pytest.mark.parametrize("factor", [1e-6, 1, 1e6])
def test_too_few_bases_for_one_coordinate_are_reported_in_any_units(factor):
    phases = np.linspace(0, 1, 200)
    demos = [
        np.column_stack([phases, factor * height * np.sin(12 * np.pi * phases)])
        for height in (0.9, 1, 1.1)
    ]
    fit = fp.learn(fp.Problem.from_demos(demos, n_basis=4), demos)
    assert not fit.converged
    assert "misses column 1" in fit.message


@pytest.mark.parametrize("factor", [0.01, 1])
def test_recorded_poses_converge_in_metres_and_centimetres(real_data, factor):
    recorded = fp.read_demos(real_data / "poses/openbox.csv")
    factors = np.repeat([factor, 1], [3, 4])
    demos = [fp.Demo(demo.positions * factors, demo.times) for demo in recorded]
    assert fp.learn(fp.Problem.from_demos(demos), demos).converged
