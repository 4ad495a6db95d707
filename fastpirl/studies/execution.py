"""Execution of cases, in which neither an exception nor a crashed worker stops the other cases."""

import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    ProcessPoolExecutor,
    as_completed,
)
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ..core.executors import call_with_thread_limit

MAX_WINDOWS_WORKERS = 61
CaseFunction = Callable[..., Any]
CaseResults = Generator[tuple[int, dict[str, Any]], None, None]


def _build_failure_record(error: BaseException, seconds: float | None = None) -> dict[str, Any]:
    return {"results": {}, "seconds": seconds, "failure": f"{type(error).__name__}: {error}"}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a case must return numbers or text, not a {type(value).__name__}")


def run_case(case: CaseFunction, parameters: dict[str, Any]) -> dict[str, Any]:
    start_time = time.perf_counter()
    try:
        results = case(**parameters)
        results = dict(results) if isinstance(results, Mapping) else {"value": results}
        # Round-trip through JSON, so that a new result equals the one read from its file.
        results = json.loads(json.dumps(results, default=_to_json_value))
    except (Exception, SystemExit) as error:
        return _build_failure_record(error, time.perf_counter() - start_time)
    return {"results": results, "seconds": time.perf_counter() - start_time, "failure": None}


def _is_worker_crash(error: BaseException) -> bool:
    """Whether the error means that a worker died, in a process pool or on Dask."""
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _run_on_executor(
    executor: Executor,
    case: CaseFunction,
    pending: dict[int, dict[str, Any]],
    indices: list[int],
    threads: int,
) -> CaseResults:
    """Run the cases at `indices`, and remove each finished one from `pending`."""
    futures = {}
    try:
        for index in indices:
            try:
                futures[
                    executor.submit(call_with_thread_limit, threads, run_case, case, pending[index])
                ] = index
            except BrokenExecutor:
                break
        for future in as_completed(futures):
            try:
                outcome = future.result()
            except (Exception, CancelledError) as error:
                if _is_worker_crash(error):
                    continue
                outcome = _build_failure_record(error)
            del pending[futures[future]]
            yield futures[future], outcome
    finally:
        for future in futures:
            future.cancel()


def _initialize_worker(initializer: Callable[..., Any] | None, arguments: tuple[Any, ...]) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if initializer is not None:
        initializer(*arguments)


@contextmanager
def _create_process_pool(template: Any, worker_count: int) -> Iterator[ProcessPoolExecutor]:
    """A pool configured like `template`, if given, whose workers exit when this process does."""
    pool = ProcessPoolExecutor(
        min(worker_count, MAX_WINDOWS_WORKERS) if sys.platform == "win32" else worker_count,
        template._mp_context if template else multiprocessing.get_context("spawn"),
        _initialize_worker,
        (template._initializer, template._initargs) if template else (None, ()),
        max_tasks_per_child=template._max_tasks_per_child if template else None,
    )
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run_cases(
    case: CaseFunction,
    cases: dict[int, dict[str, Any]],
    executor: Any,
    workers: int | None,
    threads: int | None,
) -> CaseResults:
    """Yield each case's index and outcome, in order of completion."""
    if executor is None and workers is None:
        for index, parameters in cases.items():
            yield index, call_with_thread_limit(threads, run_case, case, parameters)
        return
    pending = dict(cases)
    threads = threads or 1
    # A process pool is unusable once a worker has died. Other executors recover by themselves, or
    # fail.
    is_pool = executor is None or type(executor) is ProcessPoolExecutor
    worker_count = (workers or executor._max_workers) if is_pool else len(pending)

    def run_attempt(indices: list[int]) -> CaseResults:
        with (
            _create_process_pool(executor, min(worker_count, len(indices)))
            if is_pool
            else nullcontext(executor) as active_executor
        ):
            yield from _run_on_executor(active_executor, case, pending, indices, threads)

    if executor is not None:
        yield from _run_on_executor(executor, case, pending, list(pending), threads)
    elif pending:
        yield from run_attempt(list(pending))
    while pending:
        # A worker's death also aborts other running cases. Each is retried alone, so that only a
        # case that kills its worker a second time is marked as failed.
        for index in list(pending)[:worker_count]:
            yield from run_attempt([index])
            if pending.pop(index, None) is not None:
                yield index, _build_failure_record(BrokenExecutor("the case's worker process died"))
        if pending:
            yield from run_attempt(list(pending))
