"""Task submission to any `concurrent.futures.Executor`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")

# The most tasks submitted at a time; more would only hold results in memory.
MAX_PENDING_FUTURES = 16
# The thread limit for calls made with `threads=None`, local to one thread or task.
default_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def to_executor(executor: Any) -> Executor:
    """`executor` itself or, for a Dask client, its executor with call deduplication disabled."""
    if hasattr(executor, "get_executor"):
        return executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}"
        )
    return executor


def call_with_thread_limit(
    threads: int | None, function: Callable[..., ResultT], *arguments: Any
) -> ResultT:
    """Call a function with its kernels limited to `threads`, so that workers do not oversubscribe cores."""
    token = default_thread_limit.set(threads)
    try:
        return function(*arguments)
    finally:
        default_thread_limit.reset(token)


def map_ordered(
    executor: Executor,
    function: Callable[..., ResultT],
    calls: Iterable[tuple[Any, ...]],
    threads: int,
) -> Iterator[ResultT]:
    """Yield the results of `calls` in order, with at most `MAX_PENDING_FUTURES` submitted at a time."""
    pending: deque[Future[ResultT]] = deque()
    try:
        for arguments in calls:
            pending.append(executor.submit(call_with_thread_limit, threads, function, *arguments))
            if len(pending) == MAX_PENDING_FUTURES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
