"""Chunking and backoff in `launch_kernel`, tested with a stub kernel that records its calls."""

import time

import numba
import pytest

from fastpirl.backend import launch
from fastpirl.backend.parallel import SERIAL

pytestmark = pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")


@pytest.fixture(autouse=True)
def reset_pool_state(monkeypatch):
    monkeypatch.setattr(launch, "INITIAL_BACKOFF_SECONDS", 60.0)
    for name in ("saved_seconds", "backoff_seconds", "backoff_deadline"):
        monkeypatch.setattr(launch._ThreadPoolState, name, 0.0)


@pytest.mark.parametrize(("n_items", "work"), [(1, 1e9), (77, 10), (1000, 3e3), (100_001, 1e4)])
def test_chunks_cover_all_items_and_start_at_multiples_of_grain(n_items, work):
    calls = []
    launch.launch_kernel(lambda *call: calls.append(call), (), n_items, work, None, grain=32)
    firsts, lasts, _ = zip(*calls, strict=True)
    assert (*firsts, n_items) == (0, *lasts)
    assert all(first % 32 == 0 for first in firsts)


def test_backoff_after_slow_parallel_launch_applies_only_to_small_jobs():
    was_parallel = []

    def run_contended_kernel(first, last, threads):
        was_parallel.append(threads != SERIAL)
        time.sleep(0.005 * was_parallel[-1])

    for _ in range(20):
        launch.launch_kernel(run_contended_kernel, (), 100, 3000, None)
    assert sum(was_parallel) == 1
    launch.launch_kernel(run_contended_kernel, (), 100_000, 3000, None)
    assert was_parallel[-1]
