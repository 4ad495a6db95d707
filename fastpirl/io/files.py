"""Path validation, atomic file writes and write locks."""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import validation

if TYPE_CHECKING:
    from filelock import BaseFileLock

PathLike = str | os.PathLike[str]
RENAME_TIMEOUT_SECONDS = 5.0
LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def validate_input_path(path: PathLike) -> Path:
    path = Path(validation.validate_type("path", path, str | os.PathLike, "a string or a Path"))
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory, not a file")
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    return path


def validate_output_path(path: PathLike, overwrite: bool) -> Path:
    """Return `path` as a `Path`, or raise if it is not a valid output file under `overwrite`."""
    path = Path(validation.validate_type("path", path, str | os.PathLike, "a string or a Path"))
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory, not a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: the directory {path.parent} does not exist")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists already; choose another name, or pass overwrite=True")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return path


def get_hidden_sibling_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _copy_permissions(source: Path, target: Path, extra_mode: int = 0) -> None:
    with suppress(FileNotFoundError, PermissionError):
        status = source.stat()
        if hasattr(os, "chown"):
            with suppress(OSError):
                os.chown(target, -1, status.st_gid)
        target.chmod(stat.S_IMODE(status.st_mode) | extra_mode)


def replace_file(source: Path, path: Path) -> None:
    """Rename a file over `path`, keeping the permissions of `path`, and fsync the directory."""
    _copy_permissions(path, source)
    deadline = time.monotonic() + RENAME_TIMEOUT_SECONDS
    while True:
        try:
            os.replace(source, path)
            break
        except PermissionError as error:
            # On Windows the rename fails while a reader has the file open or memory-mapped.
            if not hasattr(error, "winerror"):
                raise
            if time.monotonic() > deadline:
                cause = "another program has it open, or samples loaded from it are still in use"
                raise PermissionError(error.errno, cause, str(path)) from None
            time.sleep(0.02)
    # Windows and some network file systems cannot fsync a directory.
    with suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def write_atomically(path: Path, permissions_source: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, whose file atomically replaces `path` unless the block raises.

    It is created with the permissions of `permissions_source`, by default those of `path`.
    """
    path = path.resolve()
    temporary = get_hidden_sibling_path(path, "partial")
    permissions_source = permissions_source or path
    try:
        temporary.unlink(missing_ok=True)
        temporary.touch(0o600 if permissions_source.exists() else 0o666, exist_ok=False)
        _copy_permissions(permissions_source, temporary, stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        replace_file(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _acquire_lock(path: Path) -> "BaseFileLock":
    """Acquire a native lock next to `path` or, on a file system without locks, a marker file."""
    from filelock import FileLock, SoftFileLock

    options: dict[str, Any] = {"timeout": 0, "thread_local": False}
    lock: BaseFileLock = FileLock(
        get_hidden_sibling_path(path, "lock"), fallback_to_soft=False, **options
    )
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in LOCKS_UNSUPPORTED:
            raise
        Path(lock.lock_file).unlink(missing_ok=True)
        lock = SoftFileLock(get_hidden_sibling_path(path, "writer"), **options)
        lock.acquire()
    return lock


@contextmanager
def acquire_write_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock for `path`. A killed process releases it."""
    from filelock import Timeout

    try:
        lock = _acquire_lock(path.resolve())
    except Timeout as error:
        raise BlockingIOError(
            f"{path} is being written by another run, which holds {error.lock_file}"
        ) from None
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
