"""The `measure` fixture, on pytest-benchmark, and the summary of speedups."""

import multiprocessing
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from report import format_summary, summarize_groups

sys.path.append(str(Path(__file__).parent.parent / "experiments"))

RECORDS = pytest.StashKey[list]()
BLAS_SPIN_SECONDS = 0.15  # OpenBLAS threads spin for 0.1 s after their last job.


def pytest_configure(config):
    config.stash[RECORDS] = []
    config.addinivalue_line("markers", "large: a benchmark that the quick run leaves out")
    config.addinivalue_line("markers", "table: a row of docs/benchmarks.md")


def pytest_terminal_summary(terminalreporter, config):
    if groups := summarize_groups(config.stash[RECORDS]):
        terminalreporter.section("speedup over the fastest peer")
        for group in groups:
            terminalreporter.write_line(format_summary(group))


def measure_peak_allocation(job):
    """The peak of Python's and NumPy's allocations during `job()`, in MiB."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture
def notes(benchmark):
    """Results other than the time, by name. They are saved, and printed in the summary."""
    return benchmark.extra_info.setdefault("notes", {})


@pytest.fixture
def measure(benchmark, request, implementation):
    """A function that times one implementation of a job."""

    def measure_job(
        job,
        operation,
        size,
        *,
        label=None,
        work=None,
        work_fraction=1,
        rounds=None,
        warmup=True,
        self_timed=False,
        trace_memory=True,
    ):
        """Time `job()` in the group of `operation` and `size`, and return its last result.

        label: a peer's name in the reports. Variants of one peer, such as chunk sizes, share it.
        work: the size as a number, in any unit that all sizes of `operation` share.
        work_fraction: the fraction of the group's job that one call does. Times are divided by it.
        rounds: a fixed number of calls, for slow jobs. By default pytest-benchmark calibrates it.
        self_timed: `job` returns the seconds to record, and needs `rounds`.
        """
        benchmark.group = f"{operation}: {size}"
        info = benchmark.extra_info
        info.update(
            operation=operation,
            size=size,
            implementation=implementation,
            label=label if label and implementation != "fastpirl" else implementation,
            work=work,
            work_fraction=work_fraction,
            in_table=request.node.get_closest_marker("table") is not None,
        )
        if benchmark.disabled:
            return benchmark(job)
        if warmup:
            job()
        time.sleep(BLAS_SPIN_SECONDS)
        reported_seconds = []

        def run_self_timed():
            reported_seconds.append(job())
            return reported_seconds[-1]

        if rounds is None:
            result = benchmark(job)
        else:
            result = benchmark.pedantic(run_self_timed if self_timed else job, rounds=rounds)
        samples = benchmark.stats.stats.data
        samples[:] = [seconds / work_fraction for seconds in reported_seconds[:rounds] or samples]
        if implementation == "fastpirl" and trace_memory and not self_timed:
            info["peak_mib"] = measure_peak_allocation(job)
        request.config.stash[RECORDS].append({"extra_info": info, "stats": {"min": min(samples)}})
        return result

    return measure_job


@pytest.fixture
def run_in_subprocess():
    """A function that runs `function(*args)` in one new process, which lasts for the test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield lambda function, *args: executor.submit(function, *args).result()
