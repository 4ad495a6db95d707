"""Crash-safe HDF5 files, which stay valid if the process is killed at any moment.

HDF5 itself only ever writes a temporary file, which is then renamed. Appendable datasets are
contiguous and allocated in advance, so appending is a plain write to a known offset that changes no
metadata: first the rows, then the count that makes them valid.
"""

import atexit
import errno
import json
import math
import os
import platform
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...backend.jit import NUMBA_VERSION
from ...core.arrays import Array
from ...version import __version__
from ..files import PathLike, validate_input_path, write_atomically
from .codec import encode_value, migrate_description
from .schema import FORMAT_VERSION

SYNC_INTERVAL_SECONDS = 1.0
PreallocatedDatasets = Mapping[str, tuple[tuple[int, ...], DTypeLike]]


@contextmanager
def _annotate_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        raise OSError(
            error.errno, f"cannot write {path}: {cause}; its previous contents are intact"
        ) from None


class _DeferredErrorFile:
    """A file wrapper that defers I/O errors, since HDF5 cannot close cleanly after a failed write."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call_deferring_errors(*arguments: Any) -> Any:
            try:
                return getattr(self.file, name)(*arguments)
            except OSError as error:
                self.error = self.error or error
                return 0

        return call_deferring_errors


@contextmanager
def _open_new_file(path: Path) -> Iterator[h5py.File]:
    with open(path, "w+b") as raw_file:
        wrapper = _DeferredErrorFile(raw_file)
        try:
            with h5py.File(wrapper, "w") as file:
                yield file
        finally:
            if wrapper.error is not None:
                raise wrapper.error


def _compute_checksum(datasets: Mapping[str, Array | str | bytes]) -> int:
    """CRC-32 of the names and the contents of arrays and strings."""
    checksum = 0
    for name, values in sorted(datasets.items()):
        content: Any = values.encode() if isinstance(values, str) else values
        if not isinstance(content, bytes):
            content = np.ascontiguousarray(content).reshape(-1).view(np.uint8).data
        checksum = zlib.crc32(content, zlib.crc32(name.encode(), checksum))
    return checksum


def _compute_group_checksums(datasets: Mapping[str, Any]) -> dict[str, int]:
    """Return a checksum for each top-level group or dataset."""
    groups: dict[str, dict[str, Any]] = {}
    for name, values in datasets.items():
        groups.setdefault(name.partition("/")[0], {})[name] = values
    return {name: _compute_checksum(members) for name, members in groups.items()}


def create_file(
    path: Path,
    kind: str,
    groups: Mapping[str, Any],
    data: Mapping[str, Array],
    preallocated: PreallocatedDatasets,
    permissions_source: Path,
) -> None:
    """Write a complete file atomically.

    Each of `groups` is encoded as an HDF5 group, and `data` become datasets. `preallocated` datasets
    are allocated in full, and take their first rows from `data`.
    """
    datasets = dict(data)
    descriptions = {}
    for name, value in groups.items():
        arrays: dict[str, Array] = {}
        descriptions[f"{name}/description"] = json.dumps(encode_value(value, arrays))
        datasets |= {f"{name}/{key}": values for key, values in arrays.items()}
    required_bytes = sum(values.nbytes + 2048 for values in datasets.values()) + 2**15
    required_bytes += sum(
        math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in preallocated.values()
    )
    versions = {"fastpirl": __version__, "python": platform.python_version()}
    versions |= {"numba": NUMBA_VERSION, "numpy": np.__version__, "h5py": h5py.__version__}
    with _annotate_disk_errors(path), write_atomically(path, permissions_source) as temporary:
        if (free_bytes := shutil.disk_usage(temporary.parent).free) < required_bytes:
            raise OSError(
                errno.ENOSPC,
                f"no space on the disk ({required_bytes:,} bytes needed, {free_bytes:,} free)",
            )
        with _open_new_file(temporary) as file:
            file.attrs.update(format="fastpirl", format_version=FORMAT_VERSION, kind=kind)
            file.attrs["versions"] = json.dumps(versions)
            for name, (shape, dtype) in preallocated.items():
                properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                dataset = file.create_dataset(name, shape, dtype, dcpl=properties)
                if (first_rows := datasets.pop(name, None)) is not None:
                    dataset[: len(first_rows)] = first_rows
            contents = descriptions | datasets
            for name, values in contents.items():
                file[name] = values
            if preallocated:
                del contents["count"]  # The appender updates it.
            file.attrs["checksums"] = json.dumps(_compute_group_checksums(contents))


class Appender:
    """Writes rows into the datasets of an existing file, without the HDF5 library.

    Every `SYNC_INTERVAL_SECONDS`, if there are new rows, a background thread calls `commit`, which
    calls `sync_file`. A run therefore does not block on fsync, and a long iteration does not delay
    the fsync of the previous one.
    """

    def __init__(
        self, path: Path, preallocated: PreallocatedDatasets, commit: Callable[[], None]
    ) -> None:
        self.path = path
        self.dataset_layouts = {}
        with open_stored_file(path) as file:
            for name, (shape, dtype) in {**preallocated, "count": ((), np.int64)}.items():
                dataset = file.datasets[name]
                offset = dataset.id.get_offset()
                row_bytes = math.prod(shape[1:]) * dataset.dtype.itemsize
                if (dataset.shape, dataset.dtype) != (shape, dtype) or (
                    offset is None and dataset.size
                ):
                    raise ValueError(
                        f"{path} was repacked by another program, so its run cannot be resumed; resume "
                        "the original file, or restart with overwrite=True"
                    )
                self.dataset_layouts[name] = offset or 0, row_bytes, dtype
        self.file = open(path, "r+b", buffering=0)  # noqa: SIM115  (see close)
        self._commit_callback = commit
        self._is_dirty = False
        self._error: OSError | None = None
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_commit_loop, daemon=True)
        self._thread.start()
        # An abandoned run is closed during shutdown, when joining a live thread can hang.
        atexit.register(self._stop_commit_thread)

    def write_rows(self, name: str, row: int, values: ArrayLike) -> None:
        offset, row_bytes, dtype = self.dataset_layouts[name]
        remaining = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data
        with self._lock, _annotate_disk_errors(self.path):
            self.file.seek(offset + row * row_bytes)
            while len(remaining):
                remaining = remaining[self.file.write(remaining) :]

    def mark_dirty(self) -> None:
        """Schedule a commit, and raise the error of an earlier commit if it failed."""
        self._is_dirty = True
        if self._error is not None:
            raise self._error

    def sync_file(self) -> None:
        with _annotate_disk_errors(self.path):
            os.fsync(self.file.fileno())

    def _commit_if_dirty(self) -> None:
        if self._is_dirty and self._error is None:
            self._is_dirty = False
            try:
                self._commit_callback()
            except OSError as error:
                self._error = error

    def _run_commit_loop(self) -> None:
        while not self._stop_event.wait(SYNC_INTERVAL_SECONDS):
            self._commit_if_dirty()

    def _stop_commit_thread(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def close(self, commit: bool = True) -> None:
        with self.file:
            self._stop_commit_thread()
            atexit.unregister(self._stop_commit_thread)
            if commit:
                self._commit_if_dirty()
        if self._error is not None:
            raise self._error


class StoredFile:
    """An open fastpirl file. Links and datasets that refer to other files are rejected."""

    def __init__(self, path: Path, raw_file: BinaryIO, file: h5py.File) -> None:
        self.raw_file = raw_file
        if str(file.attrs.get("format")) != "fastpirl":
            raise ValueError(f"{path} is a foreign HDF5 file: fastpirl did not write it")
        self.version = int(file.attrs["format_version"])
        self.kind = str(file.attrs["kind"])
        if self.version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has the newer format version {self.version}, and this fastpirl reads up to "
                f"{FORMAT_VERSION}; upgrade fastpirl"
            )
        self._checksums = json.loads(file.attrs.get("checksums", "{}"))
        self.datasets: dict[str, h5py.Dataset] = {}
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
        for name, link_type in links:
            item = h5py.h5o.open(file.id, name) if link_type == h5py.h5l.TYPE_HARD else None
            if isinstance(item, h5py.h5d.DatasetID):
                item = self.datasets[name.decode()] = h5py.Dataset(item, readonly=True)
            if item is None or (
                isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
            ):
                raise ValueError(
                    f"{path} keeps {name.decode()!r} as a link, or as an external or virtual dataset; "
                    "fastpirl reads only what is in the file itself"
                )

    def _read_verified(self, name: str) -> dict[str, Any]:
        """Read the datasets at or under the top-level `name`, and verify their checksum."""
        contents = {
            key: dataset[()]
            for key, dataset in self.datasets.items()
            if key.partition("/")[0] == name
        }
        if name in self._checksums and _compute_checksum(contents) != self._checksums[name]:
            raise OSError(f"its {name!r} does not match the stored checksum")
        return contents

    @property
    def row_count(self) -> int:
        return int(self._read_verified("count")["count"])

    def read_group(self, name: str) -> dict[str, Array]:
        """Return the arrays of the top-level group `name`, by their relative paths."""
        return {key[len(name) + 1 :]: array for key, array in self._read_verified(name).items()}

    def read_setup(self) -> tuple[Any, dict[str, Array]]:
        """Return the migrated description of the run's inputs, and its arrays."""
        arrays = self.read_group("setup")
        return migrate_description(
            json.loads(bytes(arrays.pop("description"))), self.version
        ), arrays


@contextmanager
def open_stored_file(path: PathLike) -> Iterator[StoredFile]:
    """Open `path` for reading without locks, so that a run can continue to write it."""
    path = validate_input_path(path)
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not an HDF5 file, so fastpirl did not write it")
    try:
        with open(path, "rb", buffering=0) as raw_file, h5py.File(raw_file, "r") as file:
            yield StoredFile(path, raw_file, file)
    except PermissionError:
        raise
    except (
        OSError,
        KeyError,
        RuntimeError,
        OverflowError,
        UnicodeError,
        json.JSONDecodeError,
    ) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
