"""MPPI, CEM and PI² give the same controls in any units of state, control, feature and time."""

import json
from functools import cache
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastpirl as fp

METHODS = ["mppi", "cem", "pi2"]


class Units(NamedTuple):
    """A value in these units is `scale * value + shift`."""

    state_scale: float = 1.0
    state_shift: float = 0.0
    control_scale: float = 1.0
    feature_scale: float = 1.0
    feature_shift: float = 0.0
    time_scale: float = 1.0
    time_shift: float = 0.0

    @property
    def control_scales(self):
        return np.array([1, self.control_scale])

    def convert_state(self, state):
        return np.append(self.state_scale * (state[0] + self.state_shift), state[1:])


SCALES = st.sampled_from([1.0, 2e-5, 0.03, 7.0, 3e5])
SHIFTS = st.sampled_from([0.0, -3.0, 250.0])
UNITS = st.builds(Units, SCALES, SHIFTS, SCALES, SCALES, SHIFTS, SCALES, SHIFTS)
SEEDS = st.integers(0, 2)
R = np.array([[0.1, 0.01], [0.01, 0.03]])


def compute_rates(t, x, u, args):
    """A damped oscillator in two axes, with a periodic force. It is stable, so not chaotic."""
    position = x[0] / args.state_scale - args.state_shift
    time = (t + args.time) / args.time_scale - args.time_shift
    return (
        args.state_scale * x[2] / args.time_scale,
        x[3] / args.time_scale,
        (u[0] - fp.math.sin(position) - x[2] + 0.3 * fp.math.sin(time)) / args.time_scale,
        (u[1] / args.control_scale - 2 * x[3] + 0.5 * position) / args.time_scale,
    )


def compute_errors(t, x, u, args):
    position = x[0] / args.state_scale - args.state_shift
    return (
        args.feature_scale * ((position - 1) ** 2 + args.feature_shift),
        (x[1] + 0.5) ** 2 + 0.1 * x[2] ** 2,
    )


def get_args(units, time=0.0):
    return units._asdict() | {"time": units.time_scale * (time + units.time_shift)}


def build_problem(units, has_control_cost=True):
    limits = np.array([2, 30]) * units.control_scales
    system = fp.System(
        compute_rates,
        units.convert_state(np.zeros(4)),
        n_controls=2,
        duration=1.5 * units.time_scale,
        n_steps=10,
        args=get_args(units),
        bounds=(-limits, limits),
        integrator="rk4",
    )
    return fp.Problem(
        system,
        fp.Features(compute_errors, args=get_args(units)),
        R=R / np.outer(units.control_scales, units.control_scales) / units.time_scale,
        control_cost="projected" if has_control_cost else None,
    )


def get_weights(units):
    return np.array([5 / units.feature_scale, 3]) / units.time_scale


@cache
def run_solver(units, method, seed, has_control_cost):
    problem = build_problem(units, has_control_cost)
    result = fp.solve(
        problem, get_weights(units), method=method, seed=seed, n_samples=64, max_iter=12
    )
    return result.controls / units.control_scales


@cache
def run_controller(units, method, seed):
    controller = fp.Controller(
        build_problem(units), get_weights(units), method=method, seed=seed, n_samples=64, max_iter=2
    )
    # The states are given, so that no feedback through a plant amplifies rounding errors.
    states = np.outer(np.arange(6), [0.05, -0.03, 0.1, -0.1])
    controls = [
        controller.step(
            units.convert_state(state), args={compute_rates: get_args(units, 0.15 * tick)}
        )
        for tick, state in enumerate(states)
    ]
    return controls / units.control_scales


@cache
def run_ask_tell(units, seed):
    search = fp.AskTell(build_problem(units), get_weights(units), seed=seed, max_iter=5)
    for _ in range(5):
        search.tell(((search.ask() / units.control_scales - 1) ** 2).sum(axis=2))
    return search.command / units.control_scales


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=12)
@given(units=UNITS, seed=SEEDS, has_control_cost=st.booleans())
@example(units=Units(control_scale=2e-5), seed=0, has_control_cost=True)
@example(units=Units(feature_shift=250), seed=0, has_control_cost=True)
def test_solve_is_invariant(method, units, seed, has_control_cost):
    expected = run_solver(Units(), method, seed, has_control_cost)
    assert_allclose(run_solver(units, method, seed, has_control_cost), expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=8)
@given(units=UNITS, seed=SEEDS)
@example(units=Units(control_scale=2e-5), seed=0)
@example(units=Units(control_scale=3e5), seed=0)
@example(units=Units(feature_shift=250), seed=0)
def test_controller_is_invariant(method, units, seed):
    expected = run_controller(Units(), method, seed)
    # The feedback gains come from second differences, whose rounding error grows with a shift.
    tolerance = 5e-3 if units.feature_shift else 5e-4
    assert_allclose(run_controller(units, method, seed), expected, atol=tolerance)


@settings(max_examples=12)
@given(UNITS, SEEDS)
@example(Units(control_scale=2e-5), 0)
def test_ask_tell_is_invariant(units, seed):
    assert_allclose(run_ask_tell(units, seed), run_ask_tell(Units(), seed), atol=1e-6)


@given(UNITS, SEEDS)
@example(Units(control_scale=2e-5), 0)
def test_sample_is_invariant(units, seed):
    expected = fp.sample(build_problem(Units()), 8, seed=seed)
    batch = fp.sample(build_problem(units), 8, seed=seed)
    assert_allclose(batch.known_costs, expected.known_costs, rtol=1e-9)
    assert_allclose(batch.features[:, 1] / units.time_scale, expected.features[:, 1], rtol=1e-9)


def test_resumed_samples_keep_stored_shared_noise_scale(tmp_path):
    problem = build_problem(Units(control_scale=7.0))
    path = tmp_path / "samples.h5"
    fp.sample(problem, 8, noise=problem.noise_scale, out=path)
    # Rewrite the file as a run with default noise, no key for the scales, and no row finished.
    with h5py.File(path, "r+") as file:
        description = json.loads(file["setup/description"][()])
        options = description["fields"]["options"]["fields"]
        options["noise"] = None
        del options["scales_each_control"]
        file["setup/description"][()] = json.dumps(description)
        expected = file["features"][()]
        file["features"][()] = 0
        file["count"][()] = 0
        del file.attrs["checksums"]
    assert_allclose(fp.sample(problem, 8, out=path, resume=True).features, expected, rtol=1e-12)
    loaded = fp.load(path, functions=[compute_rates, compute_errors])
    assert_allclose(problem.feature_values(loaded.theta(3)), expected[3], rtol=1e-12)


def compute_drone_rates(t, x, u, args):
    thrust = 9.81 + u[0] / 0.03
    horizontal = -thrust * fp.math.sin(x[2])
    return x[3], x[4], x[5], horizontal, thrust * fp.math.cos(x[2]) - 9.81, u[1] / 1.4e-5


def compute_drone_errors(t, x, u, args):
    return (x[0] - 1) ** 2 + (x[1] - 1) ** 2, x[2] ** 2, x[3] ** 2 + x[4] ** 2 + x[5] ** 2


@pytest.mark.parametrize("method", METHODS)
def test_drone_with_torque_in_newton_metres_reaches_target(method):
    system = fp.System(
        compute_drone_rates, np.zeros(6), n_controls=2, duration=1.5, n_steps=30, integrator="euler"
    )
    problem = fp.Problem(system, fp.Features(compute_drone_errors), R=[20, 0.02 / 2e-5**2])
    controller = fp.Controller(problem, [5, 1, 0.3], method=method)
    state = np.zeros(6)
    for _ in range(120):
        state = state + 0.05 * np.array(compute_drone_rates(0, state, controller.step(state), ()))
    assert_allclose(state[:2], 1, atol=0.02)
