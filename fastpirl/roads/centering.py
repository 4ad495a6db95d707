"""Selection of the feature offsets that can be removed from a network without changing the model."""

import numpy as np

from ..core.arrays import Array
from ..optimize.centering import (
    ROUNDING_TOLERANCE,
    compute_offsets,
    copy_with_features,
    find_intercept,
)
from .features import is_distance_feature
from .network import Network


def _subtract_offset(values: Array, carrier_values: Array) -> tuple[Array, float]:
    """`values − offset × carrier_values`, and the offset: their minimum ratio, or 0 if it is constant."""
    is_nonzero = carrier_values != 0
    ratios = values[is_nonzero] / carrier_values[is_nonzero]
    offset = float(compute_offsets(ratios)) if len(ratios) else 0.0
    centered = values - offset * carrier_values
    return np.where(np.abs(centered) <= ROUNDING_TOLERANCE * np.abs(values), 0, centered), offset


def center_features(network: Network) -> tuple[Network, Array, Array]:
    """The same model with centred features, and the `carriers` and `offsets` (2, F) of `restore_offsets`.

    The distance features absorb the offset of a per-kilometre column, and the intercept absorbs that
    of any other. Without such a carrier, an offset is part of the model and is not removed.
    """
    features = network.features
    minima = features.min(axis=0)
    is_distance = np.array([is_distance_feature(name) for name in network.names])
    carriers = np.array([find_intercept(np.array([minima, features.max(axis=0)])), is_distance])
    offsets = np.zeros_like(carriers)
    centered = features.copy()
    for index, name in enumerate(network.names):
        is_per_km = name.startswith("km × ")
        row = int(is_per_km)
        if is_distance[index] or not carriers[row].any() or (minima[index] == 0 and not is_per_km):
            continue
        centered[:, index], offsets[row, index] = _subtract_offset(
            features[:, index], features @ carriers[row]
        )
    # Cache the factorisation before copying, so that both networks share it.
    _ = network.symbolic_factorization
    return copy_with_features(network, centered), carriers, offsets
