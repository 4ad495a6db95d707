"""The exact Gaussian kernel's multiply-add rate, as a fraction of one core's peak."""

import timeit
from functools import partial

import numpy as np
import pytest
from support import compare_with
from workloads import build_gaussian_problem

import fastpirl as fp

N_REPEATS = 10**7


@pytest.fixture(scope="module")
def peak_rate():
    """Multiply-adds per second in three independent dependency chains. This uses internals."""
    import numba

    lanes = pytest.importorskip("fastpirl.backend.lanes")
    fma = lanes.fma
    get_lane_indices = lanes.get_lane_indices
    lane_sum = lanes.lane_sum

    @numba.njit
    def run_multiply_adds(dtype_template):
        a = get_lane_indices(dtype_template)
        b = a + 1
        c = a + 2
        for _ in range(N_REPEATS):
            a = fma(a, 0.5, 1)
            b = fma(b, 0.5, 1)
            c = fma(c, 0.5, 1)
        return lane_sum(a + b + c)

    seconds = min(timeit.repeat(partial(run_multiply_adds, np.zeros(1)), number=1, repeat=10))
    return 3 * lanes.LANES * N_REPEATS / seconds


@pytest.mark.large
@compare_with()
@pytest.mark.parametrize("n_dims", [2, 3, 7])
def test_exact_kernel(measure, benchmark, notes, peak_rate, n_dims):
    job = partial(fp.sample, build_gaussian_problem(20, n_dims), 10**4, error_bound=0, threads=1)
    measure(job, f"exact kernel, {n_dims}-D", "10,000")
    # For each sample, step and Gaussian: the quadratic form, and six for the exponential.
    n_multiply_adds = 10**4 * 100 * 120 * (n_dims * (n_dims + 3) / 2 + 6)
    if benchmark.enabled:
        notes["peak, 10⁹ multiply-adds/s"] = peak_rate / 1e9
        notes["fraction of the peak"] = n_multiply_adds / benchmark.stats["min"] / peak_rate
