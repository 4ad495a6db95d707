"""Counter-based Gaussian noise: a pure function of (seed, stream, sample, position)."""

import numpy as np

from ..backend.jit import kernel, stage
from ..backend.lanes import LANES, keep_alive
from ..backend.philox import generate_four_normals
from ..backend.tiles import Tile, get_tile_pointer, view_aligned_tile
from ..core.arrays import Array


@stage
def fill_normals(out: Tile, count: int, seed: int, stream: int, first_sample: int) -> None:
    """Write `count` normals, rounded up to a multiple of four, for each sample of a tile."""
    for block in range((count + 3) // 4):
        i = 4 * block
        out[i], out[i + 1], out[i + 2], out[i + 3] = generate_four_normals(
            seed, stream, first_sample, block
        )


@stage
def write_rows(tile: Tile, out: Array, first: int) -> None:
    """Copy a tile's samples to the rows of `out` from `first` on, stopping at its last row."""
    values = get_tile_pointer(tile, 0)
    for lane in range(min(LANES, len(out) - first)):
        for i in range(out.shape[1]):
            out[first + lane, i] = values[i * LANES + lane]


@kernel
def generate_normals(seed: int, stream: int, first_sample: int, out: Array) -> None:
    """Fill `out` (samples, positions) with standard normals."""
    memory = np.empty((out.shape[1] + 4) * LANES)
    tile = view_aligned_tile(memory, 0, 1)
    for first in range(0, len(out), LANES):
        fill_normals(tile, out.shape[1], seed, stream, first_sample + first)
        write_rows(tile, out, first)
    keep_alive(memory)
