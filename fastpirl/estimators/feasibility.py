"""Weights under which a sum over paths of any length is finite."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from .quasi_newton import GradientObjective


class DivergenceError(ValueError):
    """The sum over paths or routes is infinite under these weights."""


def negate_log_likelihood(
    log_likelihood: Callable[[Array], tuple[Any, Array]],
) -> Callable[[Array], tuple[Any, Array] | None]:
    """The negative log likelihood, as a loss that returns None where the sum diverges."""

    def compute_loss(weights: Array) -> tuple[Any, Array] | None:
        try:
            value, gradient = log_likelihood(weights)
        except DivergenceError:
            return None
        return -value, -gradient

    return compute_loss


def _generate_search_directions(steps: Array) -> Iterator[Array]:
    """Weights that give each step a positive cost: by least squares, then by a linear program."""
    if len(steps) == 0:
        yield np.zeros(steps.shape[1])
        return
    yield np.linalg.lstsq(np.einsum("ti,tj->ij", steps, steps), steps.sum(axis=0), rcond=1e-12)[0]
    from scipy.optimize import linprog

    # Maximise the minimum step cost, which is the last variable.
    steps = np.unique(steps, axis=0)
    rows = np.column_stack([-steps, np.ones(len(steps))])
    yield linprog(-np.eye(rows.shape[1])[-1], rows, np.zeros(len(rows)), bounds=(-9, 9)).x[:-1]


def find_feasible_start(loss: GradientObjective, steps: Array, scales: Array) -> Array:
    """Weights at which `loss` is finite, from the features (n, F) of the steps that can repeat."""
    for direction in _generate_search_directions(steps / scales):
        for magnitude in 2.0 ** np.arange(1, 18, 2):
            if loss(magnitude * direction / scales) is not None:
                return magnitude * direction / scales
    raise DivergenceError(
        "no weights were found under which the sum over paths is finite; add a feature that is "
        "positive on every step, such as a constant"
    )
