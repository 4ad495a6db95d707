"""The file of a `sample` run: arrays of the final size, filled block by block.

Rows are counted only after an fsync, so a power cut cannot leave unwritten rows among those counted.
"""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ...core import validation
from ...core.arrays import Array
from ...solvers.sampling import Sampler, Samples, find_invalid_samples
from . import container
from .output_file import OutputFile

FILE_KIND = "Samples"
BlockGenerator = Callable[[int], Iterable[dict[str, Array]]]


def _append_blocks(
    sampler: Sampler,
    generate_blocks: BlockGenerator,
    path: Path,
    preallocated: container.PreallocatedDatasets,
    n_written: int,
) -> None:
    def commit_row_count() -> None:
        count = n_written
        appender.sync_file()
        appender.write_rows("count", 0, count)

    with closing(container.Appender(path, preallocated, commit_row_count)) as appender:
        for block in generate_blocks(n_written):
            for name, rows in block.items():
                appender.write_rows(name, n_written, rows)
            n_invalid, first_invalid = find_invalid_samples(block)
            appender.write_rows(
                "invalid", n_written // sampler.block_size, [n_invalid, n_written + first_invalid]
            )
            n_written += len(block["known_costs"])
            appender.mark_dirty()
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def write_samples(
    sampler: Sampler, generate_blocks: BlockGenerator, destination: OutputFile
) -> Samples:
    """Write or resume a sample file. `generate_blocks(first)` yields the blocks from sample `first`."""
    n_samples = sampler.options.n_samples
    n_written = 0
    preallocated: dict[str, Any] = {
        name: ((n_samples, *shape), np.float64)
        for name, shape in sampler.get_sample_shapes().items()
    }
    preallocated["invalid"] = ((-(-n_samples // sampler.block_size), 2), np.int64)
    with destination.acquire_lock() as is_resumed:
        if is_resumed:
            with container.open_stored_file(destination.working_path) as file:
                n_written = file.row_count
        else:
            destination.create_file(FILE_KIND, {}, {"count": np.array(0, np.int64)}, preallocated)
        if n_written < n_samples:
            _append_blocks(
                sampler, generate_blocks, destination.working_path, preallocated, n_written
            )
        destination.finalize_file()
        with container.open_stored_file(destination.path) as file:
            return read_samples(file, sampler)


def read_sample_counts(file: container.StoredFile) -> dict[str, Any]:
    """Return the fields of `Samples` that do not depend on the problem."""
    count = file.row_count
    # The last block's row may have been written before its samples were counted.
    invalid_counts, first_indices = file.datasets["invalid"][()].T
    return {"n_samples": count, "n_invalid": int(invalid_counts[first_indices < count].sum())}


def read_samples(file: container.StoredFile, sampler: Sampler) -> Samples:
    """Return the samples written so far, as memory maps."""
    n_written = file.row_count
    arrays = {}
    invalid = file.datasets["invalid"][: -(-n_written // sampler.block_size)]
    for name, shape in sampler.get_sample_shapes().items():
        dataset = file.datasets[name]
        if dataset.shape[1:] != shape or not 0 <= n_written <= len(dataset):
            raise OSError(
                f"its {name!r} has shape {dataset.shape}, expected {n_written:,} rows of shape {shape}"
            )
        offset = dataset.id.get_offset()
        shape = (n_written, *shape)
        if dataset.dtype != "<f8" or offset is None or 0 in shape:
            validation.validate_memory_size(
                f"the repacked {name}", math.prod(shape), "load the original file"
            )
            arrays[name] = dataset[:n_written]
        else:
            arrays[name] = np.memmap(file.raw_file, "<f8", "r", offset, shape)
    first_invalid = invalid[invalid[:, 0] > 0, 1][:1].sum()
    return sampler.build_result(arrays, int(invalid[:, 0].sum()), int(first_invalid))
