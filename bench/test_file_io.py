"""Reading tables, and writing and loading HDF5 files."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from support import compare_with, parametrize_sizes, requires_procfs
from workloads import WEIGHTS, build_gaussian_problem, write_reaches

import fastpirl as fp

parametrize_iterations = parametrize_sizes("max_iter", [20, 200], [2000])
READ_SCRIPT = """
import sys, time, warnings, pandas, fastpirl
sys.path.append({directory!r})
from support import read_peak_rss
warnings.simplefilter("ignore")
read = {reader}
initial_rss = read_peak_rss()
start_time = time.perf_counter()
read(sys.argv[1])
print(time.perf_counter() - start_time, read_peak_rss() - initial_rss)
"""


def read_with_pandas(path):
    return [rows.sort_values("t").to_numpy() for _, rows in pd.read_csv(path).groupby("demo")]


@pytest.mark.table
@compare_with("pandas")
@parametrize_sizes("n_demos", [10, 200], [2000])
def test_read_demos(measure, tmp_path, implementation, n_demos):
    read = fp.read_demos if implementation == "fastpirl" else read_with_pandas
    job = partial(read, write_reaches(tmp_path / "demos.csv", n_demos))
    demos = measure(
        job, "read_demos", f"{n_demos:,} demos", label="pandas, unchecked", work=n_demos
    )
    assert len(demos) == n_demos


def write_log(path, n_demos, decimals, n_rows):
    rng = np.random.default_rng(0)
    steps = np.arange(n_rows)
    joints = {f"q{k}": rng.normal(0, 1e-3, n_rows).cumsum().round(decimals) for k in range(7)}
    labels = {"demo": steps * n_demos // n_rows} if n_demos > 1 else {}
    timestamps = {"timestamp": 1_700_000_000 * 10**9 + steps * 10**6}
    pd.DataFrame(labels | timestamps | joints).to_csv(path, index=False)


@pytest.mark.large
@requires_procfs
@compare_with("pandas")
@pytest.mark.parametrize(
    ("n_demos", "decimals", "n_rows"), [(1, 6, 2_400_000), (500, 4, 2_700_000)]
)
def test_read_log(measure, notes, tmp_path, implementation, n_demos, decimals, n_rows):
    """A CSV file of about 200 MB, read in a new process each time for its peak RSS."""
    path = tmp_path / "log.csv"
    write_log(path, n_demos, decimals, n_rows)
    reader = "fastpirl.read_demos" if implementation == "fastpirl" else "pandas.read_csv"
    script = READ_SCRIPT.format(directory=str(Path(__file__).parent), reader=reader)

    def time_read():
        output = subprocess.check_output([sys.executable, "-c", script, path], cwd=tmp_path)
        seconds, rss_increase = map(float, output.split())
        notes["memory over file size"] = rss_increase / path.stat().st_size
        return seconds

    measure(
        time_read, "read a 200 MB log", f"{n_demos} demos", rounds=3, warmup=False, self_timed=True
    )
    path.unlink()


def get_pi2_options(max_iter):
    return {"method": "pi2", "n_samples": 32, "max_iter": max_iter}


def solve_into_file(path, max_iter):
    fp.solve(
        build_gaussian_problem(4, 2), WEIGHTS, out=path, overwrite=True, **get_pi2_options(max_iter)
    )


def solve_into_plain_file(path, max_iter):
    with h5py.File(path, "w") as file:
        thetas = file.create_dataset("theta", (0, 20), float, maxshape=(None, 20))
        for step in fp.solve_steps(
            build_gaussian_problem(4, 2), WEIGHTS, **get_pi2_options(max_iter)
        ):
            thetas.resize(step.n_iterations, 0)
            thetas[-1] = step.theta
            file.flush()


@pytest.mark.table
@compare_with("h5py")
@parametrize_iterations
def test_solve_into_hdf5(measure, tmp_path, implementation, max_iter):
    solve = solve_into_file if implementation == "fastpirl" else solve_into_plain_file
    job = partial(solve, tmp_path / "run.h5", max_iter)
    measure(
        job,
        "solve into HDF5",
        f"{max_iter:,} iterations",
        label="h5py, not kill-safe",
        work=max_iter,
    )


def read_arrays(path):
    arrays = []
    with h5py.File(path) as file:
        file.visititems(lambda _, item: arrays.append(item[()] if hasattr(item, "shape") else None))
    return arrays


@pytest.mark.table
@compare_with("h5py")
@parametrize_iterations
def test_load(measure, tmp_path, implementation, max_iter):
    solve_into_file(tmp_path / "run.h5", max_iter)
    job = partial(fp.load if implementation == "fastpirl" else read_arrays, tmp_path / "run.h5")
    measure(job, "load", f"{max_iter:,} iterations", label="h5py (the arrays alone)", work=max_iter)


@pytest.mark.large
@compare_with("fastpirl-in-memory")
def test_stream_samples(measure, tmp_path, implementation):
    problem = fp.paper_problem(7, n_gaussians=20)[0]
    path = tmp_path / "samples.h5"
    options = {"out": path} if implementation == "fastpirl" else {}
    fp.sample(problem, 10**5)  # Loads the kernels.
    job = partial(fp.sample, problem, 10**7, **options)
    measure(
        job,
        "sample into HDF5",
        "10⁷",
        label="in memory",
        rounds=1,
        warmup=False,
        trace_memory=False,
    )
    path.unlink(missing_ok=True)
