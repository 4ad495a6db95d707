"""The context in which a kernel is compiled after a cache miss."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@cache
def _print_compilation_notice() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("fastpirl: compiling for this processor; later runs use the cache.", file=sys.stderr)


@contextmanager
def wrap_compilation() -> Iterator[None]:
    """Print a one-time notice, and disable garbage collection during the compilation.

    Numba allocates millions of small objects, which the collector would scan repeatedly.
    """
    _print_compilation_notice()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
