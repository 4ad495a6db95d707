"""`sample` and PI² iterations."""

import time
from functools import partial

import numpy as np
import pytest
from cart_pole import (
    CART_POLE_DT,
    CART_POLE_NOISE,
    CART_POLE_STEPS,
    CART_POLE_WEIGHTS,
    build_cart_pole_problem,
    compute_cart_pole_step_cost,
    define_cart_pole,
)
from support import (
    JAX_CHUNK_SIZES,
    compare_with,
    get_chunk_size,
    mark_large,
    parametrize_sizes,
    read_peak_rss,
    requires_procfs,
)
from workloads import WEIGHTS, build_gaussian_problem, build_uncached_job

import fastpirl as fp

parametrize_scenes = pytest.mark.parametrize(
    ("n_dims", "n_gaussians", "n_samples"),
    [
        *((2, 20, n) for n in (100, 1000, 10**4)),
        *(mark_large(2, 20, n) for n in (10**5, 10**6)),
        *(mark_large(2, 200, n) for n in (10**4, 10**5, 10**6)),
        *(mark_large(n_dims, 20, n) for n_dims in (3, 4, 5, 6) for n in (100, 10**4)),
        *((7, 20, n) for n in (100, 1000)),
        *(mark_large(7, 20, n) for n in (10**4, 10**5)),
    ],
)


def measure_jax_rollouts(measure, implementation, problem, n_samples, n_iterations=1):
    from peers.jax_dmp import build_rollout_job

    job, fraction = build_rollout_job(problem, n_samples, get_chunk_size(implementation))
    assert np.isfinite(measure(job, label="JAX", work_fraction=fraction / n_iterations)).all()


@pytest.mark.table
@compare_with(*JAX_CHUNK_SIZES)
@parametrize_scenes
def test_pi2(measure, implementation, n_dims, n_gaussians, n_samples):
    problem = build_gaussian_problem(n_gaussians, n_dims)
    max_iter = 10 if n_samples < 10**4 else 1
    measure = partial(
        measure, operation=f"PI², {n_dims}-D, 6 × {n_gaussians}", size=f"{max_iter} × {n_samples:,}"
    )
    if implementation == "fastpirl":
        job = build_uncached_job(
            fp.solve, problem, WEIGHTS, method="pi2", n_samples=n_samples, max_iter=max_iter
        )
        assert measure(job, work=max_iter * n_samples).n_rollouts >= max_iter * n_samples
    else:
        measure_jax_rollouts(measure, implementation, problem, n_samples, max_iter)


@pytest.mark.table
@compare_with(*JAX_CHUNK_SIZES, "movement_primitives")
@parametrize_scenes
def test_sample(measure, implementation, n_dims, n_gaussians, n_samples):
    problem = build_gaussian_problem(n_gaussians, n_dims)
    measure = partial(
        measure, operation=f"sample, {n_dims}-D, 6 × {n_gaussians}", size=f"{n_samples:,}"
    )
    if implementation == "fastpirl":
        samples = measure(build_uncached_job(fp.sample, problem, n_samples), work=n_samples)
        assert samples.features.shape == (n_samples, 6)
    elif implementation == "movement_primitives":
        from movement_primitives.dmp import DMP

        dmp = DMP(n_dims=n_dims, execution_time=1.0, dt=0.01, n_weights_per_dim=10, int_dt=0.01)
        dmp.configure(start_y=np.zeros(n_dims), goal_y=np.ones(n_dims))
        measure(
            dmp.open_loop, label="movement_primitives (paths alone)", work_fraction=1 / n_samples
        )
    else:
        measure_jax_rollouts(measure, implementation, problem, n_samples)


@pytest.mark.table
@pytest.mark.large
@compare_with(*JAX_CHUNK_SIZES, "fastpirl-one-thread")
def test_sample_exact(measure, implementation):
    problem = build_gaussian_problem(20, 2)
    measure = partial(measure, operation="sample, exact", size="100,000")
    job = partial(fp.sample, problem, 10**5, error_bound=0)
    if implementation == "fastpirl":
        measure(job)
    elif implementation == "fastpirl-one-thread":
        measure(partial(job, threads=1), label="one thread")
    else:
        measure_jax_rollouts(measure, implementation, problem, 10**5)


@pytest.mark.table
@pytest.mark.large
@compare_with("fastpirl-float64")
def test_sample_float32(measure, implementation):
    dtype = "float32" if implementation == "fastpirl" else "float64"
    job = partial(fp.sample, build_gaussian_problem(20, 2), 10**5, error_bound=0, dtype=dtype)
    measure(job, "sample, exact, float32", "100,000", label=dtype)


def build_pytorch_mppi_job(n_samples):
    import torch
    from pytorch_mppi import MPPI

    dynamics, features = define_cart_pole(torch)
    controller = MPPI(
        lambda x, u: x + CART_POLE_DT * torch.stack(dynamics(0, x.T, u.T, ()), 1),
        lambda x, u: compute_cart_pole_step_cost(features, x.T, u.T),
        4,
        torch.tensor([[CART_POLE_NOISE**2]], dtype=torch.float64),
        num_samples=n_samples,
        horizon=CART_POLE_STEPS,
    )
    return lambda: controller.command(torch.tensor([0, 0, np.pi, 0], dtype=torch.float64))


@pytest.mark.table
@compare_with("jax-1000", "jax-unchunked", "pytorch_mppi")
@parametrize_sizes("n_samples", [1000], [10**4, 10**5])
def test_pi2_user_functions(measure, implementation, n_samples):
    measure = partial(
        measure, operation="PI² iteration, cart-pole functions", size=f"{n_samples:,}"
    )
    if implementation == "fastpirl":
        job = partial(
            fp.solve,
            build_cart_pole_problem(),
            CART_POLE_WEIGHTS,
            method="pi2",
            n_samples=n_samples,
            max_iter=1,
        )
        assert measure(job, work=n_samples).n_rollouts >= n_samples
    elif implementation == "pytorch_mppi":
        measure(build_pytorch_mppi_job(n_samples), label="pytorch-mppi")
    else:
        from peers.jax_systems import build_cart_pole_rollout_job

        chunk_size = 1000 if implementation == "jax-1000" else n_samples
        measure(build_cart_pole_rollout_job(n_samples, chunk_size), label="JAX")


@compare_with()
def test_pi2_warm_step(measure):
    steps = fp.solve_steps(
        build_cart_pole_problem(), CART_POLE_WEIGHTS, method="pi2", n_samples=64, max_iter=10**9
    )
    measure(partial(next, steps), "warm PI² step, cart-pole functions", "64")


def time_pi2_iteration(n_samples):
    problem, weights = fp.paper_problem(7, n_gaussians=20)
    start_time = time.perf_counter()
    fp.solve(problem, weights, method="pi2", n_samples=n_samples, max_iter=1)
    return time.perf_counter() - start_time


@pytest.mark.large
@requires_procfs
@compare_with()
def test_pi2_memory(measure, notes, run_in_subprocess):
    """One iteration of 10⁸ samples: its peak RSS, and its throughput relative to 10⁵ samples."""
    baseline_seconds = min(run_in_subprocess(time_pi2_iteration, 10**5) for _ in range(10))
    job = partial(run_in_subprocess, time_pi2_iteration, 10**8)
    seconds = measure(job, "PI² iteration", "10⁸", rounds=1, warmup=False, self_timed=True)
    notes["peak RSS, MiB"] = run_in_subprocess(read_peak_rss) / 2**20
    notes["throughput relative to 10⁵"] = 1000 * baseline_seconds / seconds
