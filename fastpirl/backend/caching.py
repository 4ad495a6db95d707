"""An on-disk cache of compiled kernels, kept outside the package.

Numba's own cache is stamped with the caller's file alone, so it misses a changed callee, and two
processes that fill its numbered files at once can swap their code. Here each entry is one file,
named by a hash of all that it depends on, and written atomically.
"""

import hashlib
import marshal
import os
import pickle
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import cgutils, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numba.misc.appdirs import user_cache_dir

PACKAGE_DIRECTORY = Path(__file__).parent.parent
SOURCE_PATTERNS = (
    "backend/*.py",
    "kernels/*.py",
    "*/kernels/*.py",
    "core/expression_graph.py",
    "compiler/casadi_graphs.py",
)
# Numba's settings that change the machine code.
CODEGEN_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")
MAX_CACHED_VERSIONS = 3
MAX_CACHE_AGE_DAYS = 30
# Past this many compiled graphs of users' functions, the older half is deleted.
MAX_GRAPH_ENTRIES = 2000
DIRECTORY_NAME_PATTERN = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")

# Numba refuses to cache a function whose module holds a global variable with this prefix.
NO_CACHE_MARKER = "numba.dynamic.globals.fastpirl"


@intrinsic
def forbid_caching_in_callers(typing: Any) -> Any:
    """Keep Numba's own cache from storing any function that links the calling kernel.

    Numba validates `cache=True` against the caller's source file alone. A cached caller would keep
    the kernels of an earlier fastpirl, and run them on the data layout of the installed one.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        marker = cgutils.add_global_variable(builder.module, cgutils.int8_t, NO_CACHE_MARKER)
        marker.linkage = "linkonce"
        marker.initializer = cgutils.int8_t(0)
        # An atomic load, so that the optimizer keeps the variable.
        builder.load_atomic(marker, "monotonic", 1)
        return context.get_dummy_value()

    return numba.types.none(), emit


def _compute_digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _compute_file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


# Hashed on import, so that a program that is upgraded while it runs does not cache its old code
# under the new hash.
_SOURCE_DIGESTS = [
    _compute_file_digest(path)
    for pattern in SOURCE_PATTERNS
    for path in sorted(PACKAGE_DIRECTORY.glob(pattern))
]


@cache
def get_cache_directory() -> Path:
    """`<machine>-<code>`, under NUMBA_CACHE_DIR or else the user's cache directory."""
    root = numba.config.CACHE_DIR
    root = Path(root, "fastpirl") if root else Path(user_cache_dir("fastpirl", False))
    processor = cpu_target.target_context.codegen().magic_tuple()
    settings = [str(getattr(numba.config, name) or 0) for name in CODEGEN_SETTINGS]
    machine = _compute_digest(processor, sys.implementation.cache_tag, settings)
    code = _compute_digest(_SOURCE_DIGESTS, numba.__version__, llvmlite.__version__, np.__version__)
    directory = root.absolute() / f"{machine}-{code}"
    with suppress(OSError):
        os.utime(directory)
    return directory


def _remove_stale_directories(current: Path) -> None:
    """Keep this machine's last few versions, and other machines' for as long as they are used."""
    ages = {
        directory: time.time() - directory.stat().st_mtime
        for directory in current.parent.iterdir()
        if DIRECTORY_NAME_PATTERN.fullmatch(directory.name) and directory != current
    }
    same_machine = sorted(
        (d for d in ages if d.name[:16] == current.name[:16]), key=ages.__getitem__
    )
    expired = [directory for directory, age in ages.items() if age > MAX_CACHE_AGE_DAYS * 86_400]
    for directory in {*same_machine[MAX_CACHED_VERSIONS - 1 :], *expired}:
        shutil.rmtree(directory, ignore_errors=True)


def _read_entry(name: str) -> bytes | None:
    """None for an entry that is missing, or truncated as after a power failure."""
    try:
        content = (get_cache_directory() / name).read_bytes()
    except OSError:
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def _write_entry(name: str, content: bytes) -> None:
    """On a disk error, nothing is cached."""
    directory = get_cache_directory()
    with suppress(OSError):
        if not directory.exists():
            directory.mkdir(parents=True, exist_ok=True)
            _remove_stale_directories(directory)
        with tempfile.TemporaryDirectory(dir=directory) as temporary:
            Path(temporary, "entry").write_bytes(hashlib.sha256(content).digest() + content)
            os.replace(Path(temporary, "entry"), directory / name)


def load_or_build_graph_code(key: object, build: Callable[[], Any]) -> Any:
    """The result of `build`, cached on disk under the `repr` of `key`. It holds only builtin types."""
    name = f"graph-{hashlib.sha256(repr(key).encode()).hexdigest()}"
    if (content := _read_entry(name)) is not None:
        return marshal.loads(content)
    result = build()
    _write_entry(name, marshal.dumps(result))
    with suppress(OSError):
        entries = list(get_cache_directory().glob("graph-*"))
        if len(entries) > MAX_GRAPH_ENTRIES:
            for entry in sorted(entries, key=os.path.getmtime)[: MAX_GRAPH_ENTRIES // 2]:
                entry.unlink()
    return result


class KernelCache(NullCache):
    """One function's cache entries."""

    def __init__(self, function: Any) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.source_digest = _compute_file_digest(Path(function.__code__.co_filename))

    def _get_entry_name(self, signature: Any) -> str:
        return f"{self.name}-{_compute_digest(self.source_digest, str(signature))}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        content = _read_entry(self._get_entry_name(signature))
        return None if content is None else CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not set(result.library._dynamic_globals) - {NO_CACHE_MARKER}:
            _write_entry(self._get_entry_name(signature), serialize.dumps(result._reduce()))
