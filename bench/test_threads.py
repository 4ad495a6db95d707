"""Several threads or workers against one."""

import os
import subprocess
import sys
import timeit
from functools import partial

import numpy as np
import pytest
from growth_scenes import build_gaussian_scene, build_recorded_scenes
from support import compare_with, count_available_cores
from workloads import build_gaussian_problem

import fastpirl as fp

THREAD_COUNTS = [2**k for k in range(1, count_available_cores().bit_length())]


def build_solve_job(**options):
    return partial(fp.solve, *fp.paper_problem(7, n_gaussians=20), **options)


def build_visitation_job():
    world = fp.mdp.gridworld(138, np.random.default_rng(7).random((138**2, 4)))
    return partial(fp.mdp.visitation, world, np.ones(4))


JOB_BUILDERS = {
    "solve": build_solve_job,
    "pi2-10x1000": partial(build_solve_job, method="pi2", n_samples=1000, max_iter=10),
    "pi2-1x1000000": partial(build_solve_job, method="pi2", n_samples=10**6, max_iter=1),
    "sample-exact-100000": lambda: partial(
        fp.sample, fp.paper_problem(7, n_gaussians=20)[0], 10**5, error_bound=0
    ),
    "learn-100-demos": lambda: partial(fp.learn, *build_gaussian_scene(7)),
    "learn-100-scenes": lambda: partial(fp.learn, *build_recorded_scenes(7, 100)),
    "mdp-gradient-138": build_visitation_job,
}
QUICK_JOBS = ("solve", "pi2-10x1000")


@compare_with("fastpirl-one-thread")
@pytest.mark.parametrize("n_threads", THREAD_COUNTS)
@pytest.mark.parametrize(
    "job_name",
    [
        pytest.param(name, marks=[] if name in QUICK_JOBS else pytest.mark.large)
        for name in JOB_BUILDERS
    ],
)
def test_thread_scaling(measure, implementation, job_name, n_threads):
    threads = n_threads if implementation == "fastpirl" else 1
    job = partial(JOB_BUILDERS[job_name](), threads=threads)
    measure(job, job_name, f"{n_threads} threads", label="one thread")


@pytest.fixture
def busy_cores():
    """One spinning process for each core."""
    command = [sys.executable, "-c", "while True: pass"]
    processes = [subprocess.Popen(command) for _ in range(os.cpu_count())]
    yield
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.large
@pytest.mark.usefixtures("busy_cores")
@compare_with()
@pytest.mark.parametrize("n_samples", [32, 100, 300, 1000, 3000])
def test_busy_cores(measure, notes, n_samples):
    """The mean time on two threads. One and two run in random order, to share the same contention."""
    problem = build_gaussian_problem(20, 2)
    for _ in range(3):
        fp.sample(problem, 3000)  # Starts the threads.
    jobs = {threads: partial(fp.sample, problem, n_samples, threads=threads) for threads in (1, 2)}
    thread_counts = np.random.default_rng(n_samples).integers(1, 3, size=10**6 // n_samples)

    def time_interleaved():
        seconds = np.array([timeit.timeit(jobs[threads], number=1) for threads in thread_counts])
        serial = seconds[thread_counts == 1]
        parallel = seconds[thread_counts == 2]
        notes["mean over one thread's"] = parallel.mean() / serial.mean()
        notes["median over one thread's"] = np.median(parallel) / np.median(serial)
        return parallel.mean()

    measure(
        time_interleaved,
        "sample on busy cores",
        f"{n_samples:,}",
        rounds=1,
        warmup=False,
        self_timed=True,
    )


def run_study_case(n_samples, seed):
    """The relative excess cost of 100 PI² iterations over the default solve."""
    problem, weights = fp.paper_problem(seed)
    optimum = fp.solve(problem, weights, seed=seed)
    solution = fp.solve(
        problem, weights, method="pi2", n_samples=n_samples, max_iter=100, seed=seed
    )
    return {"excess_cost": solution.cost / optimum.cost - 1}


@pytest.mark.large
@compare_with("fastpirl-one-worker")
def test_study_workers(measure, implementation):
    """Two single-threaded workers against one, with their start-up."""
    workers = 2 if implementation == "fastpirl" else 1
    run_study_case(32, 0)  # Fills the compile cache.
    job = partial(fp.study, run_study_case, {"n_samples": 2048, "seed": range(96)}, workers=workers)
    table = measure(
        job,
        "study, two workers",
        "96 cases",
        label="one worker",
        rounds=1,
        warmup=False,
        trace_memory=False,
    )
    assert table.excess_cost.notna().sum() == 96
