"""Model-free estimation of white measurement noise from consecutive rows of a recording."""

import numpy as np

from ..core.arrays import Array


def estimate_noise_variances(demo_indices: Array, times: Array, values: Array, count: int) -> Array:
    """Return the noise variance of each of `count` demos; `demo_indices` gives each row's demo.

    The estimate is the mean squared third divided difference, scaled to be unbiased for white noise.
    """
    window_starts = np.flatnonzero(demo_indices[:-3] == demo_indices[3:])
    nodes = [times[window_starts + k] for k in range(4)]
    coefficients = [
        1 / np.prod([nodes[k] - nodes[j] for j in range(4) if j != k], axis=0) for k in range(4)
    ]
    differences = sum(
        coefficient * (values[window_starts + k] - values[window_starts])
        for k, coefficient in enumerate(coefficients)
    )
    squares = differences**2 / sum(coefficient**2 for coefficient in coefficients)
    return np.bincount(demo_indices[window_starts], squares, count) / np.maximum(
        np.bincount(demo_indices[window_starts], None, count), 1
    )
