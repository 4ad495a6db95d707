"""fastpirl embedded in a host program: threads, forks, global state and signals."""

import sys

import pytest

CONCURRENT_SCRIPT = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import numba
import fastpirl as fp

def pendulum(t, x, u, args): return x[1], u[0] - 9.81 * fp.math.sin(x[0])
def upright(t, x, u, args): return 1 + fp.math.cos(x[0]), x[1] ** 2

def run_job(seed):
    problem, weights = fp.paper_problem(seed)
    system = fp.System(pendulum, start=[0, 0], n_controls=1)
    system_problem = fp.Problem(system, fp.Features(upright))
    best = fp.solve(problem, weights, seed=seed)
    return [
        best.theta.tobytes(),
        fp.sample(problem, 3000, seed=seed).features.tobytes(),
        fp.solve(
            system_problem, [5, 0.1], method="pi2", n_samples=5000, max_iter=2, seed=seed
        ).theta.tobytes(),
        fp.learn(problem, best, max_iter=3).weights.tobytes(),
    ]

if __name__ == "__main__":
    serial = [run_job(seed) for seed in range(8)]
    pools = [ThreadPoolExecutor(8)]
    for start_method in ("fork", "spawn"):
        pools.append(ProcessPoolExecutor(2, multiprocessing.get_context(start_method)))
    for pool in pools:
        with pool:
            print(list(pool.map(run_job, range(8))) == serial)
    print(numba.threading_layer())
"""


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_thread_fork_and_spawn_pools_match_serial_results_bitwise(script, layer):
    if layer == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    output = script(CONCURRENT_SCRIPT, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="2")
    assert output.split() == ["True", "True", "True", layer]


def test_importing_and_solving_change_no_global_state(script):
    source = """
import logging, os, random, threading, warnings
import h5py, numba, numpy as np, pandas, scipy.linalg, scipy.optimize, scipy.sparse

def get_global_state():
    settings = {k: str(v) for k, v in vars(numba.config).items() if k.isupper()}
    return (dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), np.geterr(), settings,
            logging.root.handlers[:], logging.root.level, threading.active_count())

before = get_global_state()
threads = len(os.listdir("/proc/self/task")) if os.path.isdir("/proc") else 0
import fastpirl as fp
[getattr(fp, name) for name in fp.__all__]
assert not threads or threads == len(os.listdir("/proc/self/task"))
problem, weights = fp.paper_problem()
fp.learn(problem, fp.solve(problem, weights), max_iter=2)
assert get_global_state() == before
"""
    assert script(source) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP aborts a forked child")
@pytest.mark.parametrize("preamble", ["import fastpirl", ""])
def test_child_forked_after_host_prange_can_sample(script, preamble):
    source = f"""
{preamble}
import os, numba
@numba.njit(parallel=True)
def sum_range(n):
    result = 0
    for i in numba.prange(n):
        result += i
    return result
sum_range(100)
if os.fork() == 0:
    import fastpirl as fp
    os._exit(fp.sample(fp.paper_problem()[0], 10_000).n_invalid)
print(os.wait()[1])
"""
    assert script(source, NUMBA_NUM_THREADS="2") == "0\n"


def test_sigint_interrupts_solve_and_leaves_file_resumable(script):
    source = """
import os, signal, threading, time
import fastpirl as fp

signal.signal(signal.SIGINT, signal.default_int_handler)
problem, weights = fp.paper_problem()
steps = fp.solve_steps(problem, weights, method="pi2", n_samples=10**6, out="run.h5")
next(steps)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    next(steps)
except KeyboardInterrupt:
    print(fp.load("run.h5").n_iterations)
resumed = fp.solve_steps(problem, weights, method="pi2", n_samples=10**6, out="run.h5", resume=True)
print(next(resumed).n_iterations)
"""
    assert script(source, NUMBA_NUM_THREADS="2").split() == ["1", "2"]
