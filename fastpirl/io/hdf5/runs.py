"""The file of an iterative run: its setup, a history row for each iteration, and its result.

During the run, the latest result is an NPZ archive in checkpoint slot 0 or 1, written alternately
(double buffering), so a kill leaves one of them intact. A power cut may corrupt both. So slot 2 or 3
gets a copy at each fsync, and an archive holds a checksum of the history that it belongs to. The
last iteration rewrites the file with a plain `result` group in place of the slots.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from ...core.arrays import Array
from ...core.results import History, Result
from . import container
from .codec import decode_value, encode_value, get_stored_fields, migrate_description
from .output_file import OutputFile
from .schema import get_class_schema, get_class_tag

# Properties that are stored with a result, for readers that use h5py directly.
DERIVED_FIELDS = ("path", "times", "stderr")
N_CHECKPOINT_SLOTS = 4


def _compute_checksums(columns: Mapping[str, Any], previous: Mapping[str, int]) -> dict[str, int]:
    """Return the CRC-32 of each column, continuing from the checksums `previous` of earlier rows."""
    return {
        name: zlib.crc32(np.asarray(rows).tobytes(), previous.get(name, 0))
        for name, rows in columns.items()
    }


def _pack_checkpoint(values: dict[str, Any], count: int, checksums: dict[str, int]) -> Array:
    arrays: dict[str, Any] = {}
    description = json.dumps(
        [count, encode_value(values, arrays) | {"checksums": checksums}]
    ).encode()
    archive = io.BytesIO()
    np.savez(archive, description=np.frombuffer(description, np.uint8), **arrays)
    return np.frombuffer(archive.tell().to_bytes(8, "little") + archive.getvalue(), np.uint8)


def _unpack_checkpoint(slot: Array) -> tuple[int, Any, dict[str, Array]] | None:
    """Return the row count, description and arrays, or None for an empty or partly written slot."""
    size = int.from_bytes(slot[:8].tobytes(), "little")
    try:
        with np.load(io.BytesIO(slot[8 : 8 + size].tobytes()), allow_pickle=False) as archive:
            arrays = dict(archive)
        count, description = json.loads(arrays.pop("description").tobytes())
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError, OSError):
        return None
    return count, description, arrays


class Journal:
    """A context manager that locks a run's file and records its results.

    `resumed_result` is the stored result to continue from, or None.
    """

    def __init__(self, destination: OutputFile) -> None:
        self.destination = destination
        self.appender: container.Appender | None = None
        self.row_capacity = self.slot_size = 0
        self.checksums: dict[str, int] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.resumed_result = None
            if stack.enter_context(self.destination.acquire_lock()):
                with container.open_stored_file(self.destination.working_path) as file:
                    self.resumed_result = read_result(file, self.destination.setup)
                if self.resumed_result.finished:
                    self.destination.finalize_file()
            stack.callback(self.close)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def write_result(self, result: Result) -> None:
        values = {
            k: v for k, v in get_stored_fields(result).items() if k not in self.destination.setup
        }
        count = result.history.n_rows
        if result.finished:
            derived = {
                f"result/{n}": v
                for n in DERIVED_FIELDS
                if (v := getattr(result, n, None)) is not None
            }
            self._rewrite_file(result, {"result": values}, derived, {})
            self.destination.finalize_file()
            return
        row = result.history.get_row(-1)
        if self.appender is not None and count <= self.row_capacity:
            checksums = _compute_checksums(row, self.checksums)
            if len(packed := _pack_checkpoint(values, count, checksums)) <= self.slot_size:
                for name, value in row.items():
                    self.appender.write_rows(f"history/{name}", count - 1, value)
                self.appender.write_rows(f"checkpoint/{count % 2}", 0, packed)
                self.appender.write_rows("count", 0, count)
                self.checksums = checksums
                self.latest_checkpoint = packed
                self.appender.mark_dirty()
                return
        self._grow_file(result, values)

    def _grow_file(self, result: Result, values: dict[str, Any]) -> None:
        """Rewrite the file with twice the capacity that `result` requires."""
        count = result.history.n_rows
        self.checksums = _compute_checksums(result.history, {})
        packed = _pack_checkpoint(values, count, self.checksums)
        self.row_capacity = max(64, 2 * count)
        self.slot_size = 2 * len(packed) + 1024
        preallocated: dict[str, Any] = {
            f"history/{name}": ((self.row_capacity, *np.shape(value)), np.asarray(value).dtype)
            for name, value in result.history.get_row(-1).items()
        }
        preallocated |= {
            f"checkpoint/{slot}": ((self.slot_size,), np.uint8)
            for slot in range(N_CHECKPOINT_SLOTS)
        }
        self._rewrite_file(
            result, {}, {f"checkpoint/{slot}": packed for slot in (count % 2, 2)}, preallocated
        )
        self.latest_checkpoint = packed
        self.synced_slot = 2
        self.appender = container.Appender(
            self.destination.working_path, preallocated, self._commit_checkpoint
        )

    def _commit_checkpoint(self) -> None:
        assert self.appender is not None
        self.synced_slot ^= 1
        self.appender.write_rows(f"checkpoint/{self.synced_slot}", 0, self.latest_checkpoint)
        self.appender.sync_file()

    def _rewrite_file(
        self,
        result: Result,
        groups: Mapping[str, Any],
        data: dict[str, Array],
        preallocated: container.PreallocatedDatasets,
    ) -> None:
        self.close(commit=False)
        data = data | {f"history/{name}": column for name, column in result.history.items()}
        data["count"] = np.array(result.history.n_rows, dtype=np.int64)
        self.destination.create_file(str(get_class_tag(type(result))), groups, data, preallocated)

    def close(self, commit: bool = True) -> None:
        try:
            if self.appender is not None:
                self.appender.close(commit)
        finally:
            self.appender = None


def _read_latest_checkpoint(
    file: container.StoredFile,
) -> tuple[int, Any, dict[str, Array], dict[str, Array]]:
    """Return the row count, description and arrays of the latest intact checkpoint, and the history."""
    # A concurrent writer writes the history before the checkpoint, so read the checkpoint first.
    checkpoints = [
        checkpoint
        for slot in file.read_group("checkpoint").values()
        if (checkpoint := _unpack_checkpoint(slot))
    ]
    columns = file.read_group("history")
    for count, description, arrays in sorted(checkpoints, key=lambda checkpoint: -checkpoint[0]):
        checksums = _compute_checksums(
            {name: column[:count] for name, column in columns.items()}, {}
        )
        if description.get("checksums", checksums) == checksums:
            return count, description, arrays, columns
    raise OSError("none of its checkpoints can be read")


def _read_latest_result(file: container.StoredFile) -> tuple[Any, dict[str, Array], History]:
    """Return the migrated description, the arrays and the history of the latest result."""
    if arrays := file.read_group("result"):
        count = file.row_count
        columns = file.read_group("history")
        description = json.loads(bytes(arrays.pop("description")))
    else:
        count, description, arrays, columns = _read_latest_checkpoint(file)
    rows = [{name: column[i] for name, column in columns.items()} for i in range(count)]
    return (
        migrate_description(description | {"class": file.kind}, file.version),
        arrays,
        History(rows),
    )


def read_result(file: container.StoredFile, setup: Mapping[str, Any]) -> Any:
    description, arrays, history = _read_latest_result(file)
    setup_fields = {
        name: setup[key]
        for key, name in get_class_schema(file.kind).fields_by_key.items()
        if key in setup
    }
    return decode_value(description, arrays, history=history, **setup_fields)


def read_result_fields(file: container.StoredFile) -> dict[str, Any]:
    """Return the fields of the latest result that do not depend on the problem, and its history."""
    description, arrays, history = _read_latest_result(file)
    setup, setup_arrays = file.read_setup()
    fields = decode_value({"fields": description["fields"]}, arrays)
    if "weights" in setup["fields"]:
        fields["weights"] = decode_value(setup["fields"]["weights"], setup_arrays)
    names = get_class_schema(file.kind).fields_by_key
    return {names[key]: value for key, value in fields.items()} | {"history": history}


def save_result(result: Result, destination: OutputFile) -> None:
    with Journal(destination) as journal:
        journal.write_result(result)
        journal.close()
        destination.finalize_file()
