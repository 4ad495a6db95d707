"""Selection of the feature offsets that can be removed from an MDP without changing the model."""

import numpy as np

from ..core.arrays import Array
from ..optimize.centering import compute_offsets, copy_with_features, find_intercept
from .likelihood import PooledLikelihood


def center_features(pooled: PooledLikelihood, threads: int | None) -> tuple[Array, Array]:
    """Replace the MDPs in `pooled.likelihoods` by centred copies.

    Returns the `carriers` and `offsets` (1, F) of `restore_offsets`. An offset has no effect in a
    shift-invariant MDP; in any other, the intercept absorbs it, if a feature is constant.
    """
    paid_features = [likelihood.world.select_paid_features() for likelihood in pooled.likelihoods]
    ranges = [np.array([rows.min(axis=0), rows.max(axis=0)]) for rows in paid_features]
    all_ranges = np.concatenate(ranges)
    intercept = find_intercept(all_ranges)
    shared_offsets = np.zeros(len(intercept))
    for likelihood, feature_range in zip(pooled.likelihoods, ranges, strict=True):
        if not compute_offsets(feature_range).any() and not intercept.any():
            continue
        if likelihood.is_shift_invariant(threads):
            offsets = compute_offsets(feature_range)
        else:
            shared_offsets = compute_offsets(all_ranges) * intercept.any()
            offsets = shared_offsets
        likelihood.world = copy_with_features(likelihood.world, likelihood.world.features - offsets)
    return intercept[None], shared_offsets[None]
