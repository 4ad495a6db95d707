"""MDP gradients, fits and policies on stochastic gridworlds."""

import time
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from peers.scipy_sparse import build_grid_transitions, compute_visitation
from support import SEED, compare_with, parametrize_sizes, read_peak_rss, requires_procfs

import fastpirl as fp

WEIGHTS = np.ones(4)
parametrize_sides = parametrize_sizes("side", [16, 64], [138])


@cache
def build_world(side):
    return fp.mdp.gridworld(side, np.random.default_rng(SEED).random((side * side, 4)))


def build_scipy_job(side):
    world = build_world(side)
    job = partial(
        compute_visitation,
        build_grid_transitions(side),
        world.features @ WEIGHTS,
        world.start,
        2 * side,
    )
    assert np.allclose(fp.mdp.visitation(world, WEIGHTS), job(), rtol=1e-9, atol=1e-300)
    return job


def build_imitation_job(world):
    from imitation.algorithms.mce_irl import mce_occupancy_measures

    env = SimpleNamespace(
        horizon=world.horizon - 1,
        state_dim=world.n_states,
        action_dim=4,
        transition_matrix=world.transitions.toarray().reshape(world.n_states, 4, -1),
        initial_state_dist=world.start,
    )
    return partial(mce_occupancy_measures, env, reward=-world.features @ WEIGHTS)


@pytest.mark.table
@compare_with("scipy", "imitation")
@parametrize_sides
def test_mdp_gradient(measure, implementation, side):
    measure = partial(measure, operation="MDP gradient", size=f"{side} × {side}")
    if implementation == "fastpirl":
        measure(partial(fp.mdp.visitation, build_world(side), WEIGHTS), work=side**3)
    elif implementation == "scipy":
        measure(build_scipy_job(side), label="SciPy")
    elif side > 64:
        pytest.skip(f"imitation's dense transitions need {32 * side**4 / 2**30:.0f} GiB")
    else:
        measure(build_imitation_job(build_world(side)), rounds=2)


@pytest.mark.table
@compare_with("scipy")
@parametrize_sides
def test_mdp_learn(measure, implementation, side):
    world = build_world(side)
    job = partial(fp.mdp.learn, world, fp.mdp.sample(world, WEIGHTS, 100))
    measure = partial(measure, operation="MDP learn", size=f"{side} × {side}")
    if implementation == "fastpirl":
        measure(job, work=side**3)
    else:
        measure(
            build_scipy_job(side),
            label="SciPy (a gradient an iteration)",
            work_fraction=1 / job().n_iterations,
        )


@pytest.mark.table
@compare_with()
@pytest.mark.parametrize("side", [16, 64])
def test_mdp_discounted_policy(measure, side):
    job = partial(fp.mdp.policy, replace(build_world(side), horizon=None, discount=0.9999), WEIGHTS)
    measure(job, "MDP policy, discount 0.9999", f"{side} × {side}", work=side**2)


def time_visitation(side):
    start_time = time.perf_counter()
    visits = fp.mdp.visitation(build_world(side), WEIGHTS / 2)
    seconds = time.perf_counter() - start_time
    assert visits.sum() == pytest.approx(2 * side)
    return seconds


@pytest.mark.large
@requires_procfs
@compare_with()
def test_million_states(measure, notes, run_in_subprocess):
    job = partial(run_in_subprocess, time_visitation, 1000)
    measure(
        job, "MDP construction and gradient", "1000 × 1000", rounds=1, warmup=False, self_timed=True
    )
    notes["peak RSS, GiB"] = run_in_subprocess(read_peak_rss) / 2**30
