"""Rollouts and costs that can be called from the user's own `@njit` code.

Pass `problem.model` in as an argument. Each call is serial and releases the GIL, so it can run inside
a `prange`. Rollouts run 32 at a time, so batches are cheapest. Numba does not cache a caller on
disk, even with `cache=True`, so an upgrade of fastpirl always takes effect.
"""

import numpy as np

from .backend.caching import forbid_caching_in_callers
from .backend.jit import kernel
from .backend.parallel import SERIAL
from .core.arrays import Array
from .kernels.batch import Batch, evaluate_batch
from .kernels.workspace import Model

__all__ = ["costs", "features", "paths"]


@kernel
def _evaluate_columns(model: Model, thetas: Array, traces: Array) -> Array:
    forbid_caching_in_callers()
    if thetas.shape[1] != model.n_channels * model.n_basis:
        raise ValueError("thetas must have shape (K, problem.n_parameters)")
    columns = np.empty((len(thetas), model.n_columns))
    float_thetas = thetas.copy().astype(np.float64)
    batch = Batch(float_thetas, columns, traces, np.zeros(0), np.zeros((0, 0)), 0, 0, 0)
    evaluate_batch(model, batch, 0, len(thetas), SERIAL)
    return columns


@kernel
def features(model: Model, thetas: Array) -> Array:
    """The features and the known cost of a batch of parameters.

    Parameters
    ----------
    model
        `problem.model`.
    thetas : (K, P) array

    Returns
    -------
    (K, F + 1) array
        Each row's features, then its known cost.

    Examples
    --------
    >>> import fastpirl as fp
    >>> import numpy as np
    >>> problem, _ = fp.paper_problem()
    >>> fp.compiled.features(problem.model, np.zeros((4, problem.n_parameters))).shape
    (4, 7)
    """
    return _evaluate_columns(model, thetas, np.zeros((0, 0, 0)))


@kernel
def costs(model: Model, thetas: Array, weights: Array) -> Array:
    """The total costs of a batch of parameters.

    Parameters
    ----------
    model
        `problem.model`.
    thetas : (K, P) array
    weights : (F,) array

    Returns
    -------
    (K,) array
        As `problem.cost`, except that a NaN cost is returned unchanged.

    Examples
    --------
    >>> import fastpirl as fp
    >>> import numpy as np
    >>> problem, weights = fp.paper_problem()
    >>> thetas = np.ones((4, problem.n_parameters))
    >>> costs = fp.compiled.costs(problem.model, thetas, weights)
    >>> np.allclose(costs, problem.cost(thetas, weights))
    True
    """
    if len(weights) != model.n_columns - 1:
        raise ValueError("weights must have one entry for each feature")
    columns = features(model, thetas)
    totals = np.empty(len(columns))
    for k in range(len(columns)):
        totals[k] = columns[k, -1]
        for j in range(len(weights)):
            totals[k] += columns[k, j] * weights[j]
    return totals


@kernel
def paths(model: Model, thetas: Array) -> Array:
    """The noise-free paths of a batch of parameters.

    Parameters
    ----------
    model
        `problem.model`.
    thetas : (K, P) array

    Returns
    -------
    (K, n_steps + 1, D) array

    Examples
    --------
    >>> import fastpirl as fp
    >>> import numpy as np
    >>> problem, _ = fp.paper_problem()
    >>> fp.compiled.paths(problem.model, np.zeros((4, problem.n_parameters))).shape
    (4, 101, 2)
    """
    positions = np.empty((len(thetas), model.n_steps + 1, len(model.origin)))
    _evaluate_columns(model, thetas, positions)
    flat = positions.reshape(-1)
    for i in range(len(flat)):
        flat[i] += model.origin[i % len(model.origin)]
    return positions
