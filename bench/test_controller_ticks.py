"""The mean time of a warm `Controller` tick in a closed loop, on one thread and Euler steps."""

import math
import os
import time
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest
from control_tasks import TASKS
from support import compare_with, parametrize_sizes

import fastpirl as fp

HORIZON = 40
N_TICKS = 100
N_LOOPS = 5
TEMPERATURE = 0.1


class LoopResult(NamedTuple):
    mean_seconds: float
    p99_seconds: float
    cost: float


def run_closed_loop(build_controller, task):
    """Control `task` under random disturbances. The first tick is not timed."""
    dynamics, features, _ = task.functions(math)
    dt = task.duration / HORIZON
    compute_control = build_controller()
    state = np.array(task.start, float)
    cost = 0.0
    seconds = []
    for disturbance in np.random.default_rng(0).normal(0, 0.002, (N_TICKS + 1, len(state))):
        start_time = time.perf_counter()
        control = compute_control(state)
        seconds.append(time.perf_counter() - start_time)
        values = features(0, state, control, ())
        cost += dt * (np.dot(task.weights[: len(values)], values) + np.dot(task.R, control**2) / 2)
        state = state + dt * np.array(dynamics(0, state, control, ())) + disturbance
    return LoopResult(np.mean(seconds[1:]), np.quantile(seconds[1:], 0.99), cost)


def measure_ticks(measure, notes, run_loop, operation, size, label=None):
    """Record each loop's mean tick, and note the 99th percentile and the cost of the fastest loop."""
    results = []

    def time_loop():
        results.append(run_loop())
        return results[-1].mean_seconds

    measure(time_loop, operation, size, label=label, rounds=N_LOOPS, self_timed=True)
    notes["99th percentile, µs"] = 1e6 * min(results).p99_seconds
    notes["closed-loop cost"] = min(results).cost


def build_controller(task, **options):
    return fp.Controller(task.problem(HORIZON), task.weights, threads=1, **options).step


@compare_with("fatrop")
@pytest.mark.parametrize("task_name", TASKS)
def test_tick(measure, notes, implementation, task_name):
    task = TASKS[task_name]
    run_loop = partial(run_closed_loop, partial(build_controller, task), task)
    if implementation == "fatrop":
        from peers.fatrop import Fatrop

        fastpirl_cost = run_loop().cost
        solution = fp.solve(task.problem(HORIZON), task.weights)
        solvers = [Fatrop(task, HORIZON, tol=1e-6, **extra) for extra in ({}, {"mu_init": 1e-3})]
        loops = [
            partial(run_closed_loop, partial(solver.build_controller, solution), task)
            for solver in solvers
        ]
        # The faster of fatrop's settings, among those within 1% of its lowest closed-loop cost.
        results = {loop: min(loop() for _ in range(N_LOOPS)) for loop in loops}
        max_cost = 1.01 * min(result.cost for result in results.values())
        run_loop = min((loop for loop in loops if results[loop].cost < max_cost), key=results.get)
        notes["relative cost difference"] = fastpirl_cost / results[run_loop].cost - 1
        assert fastpirl_cost < max_cost
    measure_ticks(measure, notes, run_loop, f"tick, {task_name}", f"horizon {HORIZON}")


@cache
def build_single_core_jax_controller(task_name, n_samples, noise):
    """XLA reads its flags and the CPU affinity once, so this needs a new process."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from peers.jax_systems import build_mppi_controller

    return build_mppi_controller(TASKS[task_name], HORIZON, n_samples, noise, TEMPERATURE)


def run_jax_loop(task_name, n_samples, noise):
    build = partial(build_single_core_jax_controller, task_name, n_samples, noise)
    return run_closed_loop(build, TASKS[task_name])


@compare_with("jax")
@parametrize_sizes("n_samples", [256], [1024, 8192])
@pytest.mark.parametrize("task_name", TASKS)
def test_mppi_tick(measure, notes, run_in_subprocess, implementation, task_name, n_samples):
    task = TASKS[task_name]
    noise = 0.1 * task.problem(HORIZON).noise_scale
    if implementation == "fastpirl":
        build = partial(
            build_controller,
            task,
            method="mppi",
            n_samples=n_samples,
            noise=[noise] * len(task.R),
            temperature=TEMPERATURE,
            smoothness=0,
        )
        run_loop = partial(run_closed_loop, build, task)
    else:
        run_loop = partial(run_in_subprocess, run_jax_loop, task_name, n_samples, noise)
    measure_ticks(measure, notes, run_loop, f"MPPI tick, {task_name}", f"{n_samples:,}", "JAX")
