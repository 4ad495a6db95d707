"""Square grids of two-way streets, as networks."""

import numpy as np
import scipy.sparse as sp

import fastpirl as fp


def street_grid(side, mapped=True, missing=0.0, bearing=0.0):
    """`side` × `side` junctions with every turn allowed. Streets are dropped with probability `missing`."""
    rng = np.random.default_rng(0)
    ids = np.arange(side * side).reshape(side, side)
    streets = np.hstack([np.reshape([grid[:-1], grid[1:]], (2, -1)) for grid in (ids, ids.T)])
    streets = streets[:, rng.random(streets.shape[1]) >= missing]
    starts, ends = rng.permutation(np.hstack([streets, streets[::-1]]), axis=1)
    head_incidence, tail_incidence = (
        sp.csr_array((np.ones(len(nodes)), (np.arange(len(nodes)), nodes)), (len(nodes), ids.size))
        for nodes in (ends, starts)
    )
    turns = (head_incidence @ tail_incidence.T).tocoo()
    cos = np.cos(bearing)
    sin = np.sin(bearing)
    positions = 100.0 * np.column_stack(np.divmod(ids.ravel(), side)) @ [[cos, sin], [-sin, cos]]
    positions += rng.normal(0, 5, positions.shape)
    geometry = np.stack([positions[starts], positions[ends]], axis=1) if mapped else None
    return fp.roads.Network(turns.row, turns.col, np.ones((turns.nnz, 1)), geometry=geometry)
