"""Serial or parallel kernel launches that are safe from any thread or forked process."""

import os
import threading
from collections.abc import Hashable
from functools import lru_cache
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import numba

from ..core.executors import default_thread_limit
from .jit import CompiledFunction
from .parallel import SERIAL, get_loop_address

# Work is counted in units of about a nanosecond, estimated from the problem's size.
MIN_PARALLEL_WORK = 150_000
MAX_BACKOFF_WORK = 50_000_000
FIRST_LAUNCH_WORK = 2_000_000
TARGET_LAUNCH_SECONDS = 0.06
PF_FORKNOEXEC = 0x40
MAX_SAVED_SECONDS = 0.01
INITIAL_BACKOFF_SECONDS = 0.01
MAX_BACKOFF_SECONDS = 2.0


class _ThreadPoolState:
    """Numba's thread pool supports one caller at a time, and is unusable after a fork."""

    lock = threading.Lock()
    is_usable = True
    saved_seconds = 0.0  # seconds recently saved by threading, net of losses
    backoff_seconds = INITIAL_BACKOFF_SECONDS
    backoff_deadline = 0.0
    backoff_work_limit = 0.0


def _reset_pool_after_fork() -> None:
    _ThreadPoolState.lock = threading.Lock()
    try:
        numba.threading_layer()
    except ValueError:
        return  # No pool was started in the parent, so the child may start its own.
    _ThreadPoolState.is_usable = False


def _is_forked_process() -> bool:
    """Whether Linux reports that this process was forked and has not called exec since."""
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False
    return bool(int(status.rpartition(b")")[2].split()[6]) & PF_FORKNOEXEC)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool_after_fork)
    # The calling program may have started the pool and forked before this module was imported.
    if _is_forked_process():
        _reset_pool_after_fork()


def launch_kernel(
    kernel: CompiledFunction,
    arguments: tuple[Any, ...],
    n_items: int,
    work: float,
    threads: int | None,
    grain: int = 1,
    kind: Hashable | None = (),
) -> None:
    """Call `kernel(*arguments, first, last, threads)` on all items, in interruptible chunks.

    `work` is the estimated cost of one item, and ranges are multiples of `grain` items. Jobs with the
    same `kind` share one measured serial time per item; None disables that measurement, for items that
    may end early. Timing affects only the chunk sizes and the thread count, never the result.
    """
    total_work = n_items * work
    if total_work < MIN_PARALLEL_WORK or (
        total_work < _ThreadPoolState.backoff_work_limit
        and perf_counter() < _ThreadPoolState.backoff_deadline
    ):
        kernel(*arguments, 0, n_items, SERIAL)
        return
    first = 0
    chunk_size = FIRST_LAUNCH_WORK / work
    serial_timings = _get_serial_timings(kernel, work, kind)
    # Time a short serial run. The first may include compilation, so the second is the one used.
    if kind is not None and len(serial_timings) < 2 and chunk_size >= grain:
        first = min(n_items, int(chunk_size / grain) * grain)
        cpu_start = thread_time()
        start_time = perf_counter()
        kernel(*arguments, 0, first, SERIAL)
        seconds = perf_counter() - start_time
        # On some systems the thread's CPU clock is too coarse to time the run.
        serial_timings.append(min(thread_time() - cpu_start or seconds, seconds) / first)
    thread_limit = _get_thread_limit(threads)
    seconds_per_item = serial_timings[1] if len(serial_timings) > 1 else None
    chunk_size = thread_limit * (
        chunk_size if seconds_per_item is None else TARGET_LAUNCH_SECONDS / 4 / seconds_per_item
    )
    while first < n_items:
        chunk_size = thread_limit * grain * max(1, int(chunk_size / thread_limit / grain))
        last = min(first + chunk_size, n_items)
        start_time = perf_counter()
        parallel_seconds = _run_on_thread_pool(
            kernel, (*arguments, first, last), min(thread_limit, last - first)
        )
        if parallel_seconds is None:
            kernel(*arguments, first, last, SERIAL)
        elif seconds_per_item is not None:
            _update_backoff((last - first) * seconds_per_item - parallel_seconds, total_work)
        first = last
        chunk_size = chunk_size * min(
            TARGET_LAUNCH_SECONDS / max(perf_counter() - start_time, 1e-9), 32
        )


@lru_cache(maxsize=256)
def _get_serial_timings(kernel: CompiledFunction, work: float, kind: Hashable) -> list[float]:
    """A cached list for the CPU seconds per item in the first two serial runs of such a job."""
    return []


def _run_on_thread_pool(
    kernel: CompiledFunction, arguments: tuple[Any, ...], n_chunks: int
) -> float | None:
    """Run `kernel` on the thread pool and return the elapsed seconds.

    Returns None without running it if the pool is busy or unusable, or if `n_chunks` < 2.
    """
    lock = _ThreadPoolState.lock
    if n_chunks < 2 or not _ThreadPoolState.is_usable or not lock.acquire(blocking=False):
        return None
    try:
        threads = (get_loop_address(), min(n_chunks, numba.get_num_threads()))
        start_time = perf_counter()
        kernel(*arguments, threads)
        return perf_counter() - start_time
    finally:
        lock.release()


def _update_backoff(saved_seconds: float, work: float) -> None:
    """Record the time that threading saved or lost, and back off to serial runs after a net loss.

    On busy cores a launch waits for a descheduled thread. Once that has cost more than threading has
    saved, jobs of about this size run serially until a deadline (exponential backoff). The first
    interval is short, since another library's spinning threads may be about to sleep.
    """
    _ThreadPoolState.saved_seconds = min(
        _ThreadPoolState.saved_seconds + saved_seconds, MAX_SAVED_SECONDS
    )
    if _ThreadPoolState.saved_seconds < 0:
        now = perf_counter()
        is_consecutive = now - _ThreadPoolState.backoff_deadline < max(
            _ThreadPoolState.backoff_seconds, -4 * saved_seconds
        )
        _ThreadPoolState.backoff_seconds = (
            min(3 * _ThreadPoolState.backoff_seconds, MAX_BACKOFF_SECONDS)
            if is_consecutive
            else INITIAL_BACKOFF_SECONDS
        )
        _ThreadPoolState.backoff_deadline = now + _ThreadPoolState.backoff_seconds
        _ThreadPoolState.backoff_work_limit = min(4 * work, MAX_BACKOFF_WORK)
        _ThreadPoolState.saved_seconds = 0.0


def _get_thread_limit(threads: int | None) -> int:
    return min(
        threads or default_thread_limit.get() or numba.config.NUMBA_NUM_THREADS,
        numba.config.NUMBA_NUM_THREADS,
    )
