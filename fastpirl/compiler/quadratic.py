"""The part of each column that is exactly quadratic in the parameters."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..core import validation
from ..core.arrays import Array
from .builder import ModelBuilder
from .protocols import SimulatorProtocol
from .terms import CostTerm

# The maximum parameter count of methods that store a dense (P, P) matrix.
MAX_DENSE_PARAMETERS = 4096


class TermSource(SimulatorProtocol, Protocol):
    """The members of `Simulator` that `QuadraticColumns` reads."""

    @property
    def terms(self) -> Sequence[CostTerm]: ...
    @property
    def builder(self) -> ModelBuilder: ...


class QuadraticColumns:
    """Column `columns[q]` holds ½θᵀ hessians[q] θ + gradients[q]·θ + constants[q].

    A Hessian is stored as its diagonal blocks (k, b, b), or as one if they are all equal.
    `is_exact` (F + 1,) is true for the columns that have no other term.
    """

    def __init__(self, simulator: TermSource) -> None:
        terms = simulator.terms
        n_parameters = simulator.policy.n_parameters
        validation.validate_integer(
            "the number of parameters", n_parameters, 1, MAX_DENSE_PARAMETERS
        )
        columns = sorted({term.columns[0] for term in terms if term.quadratic_form})
        self.columns = np.array(columns, int)
        self.is_exact = np.ones(simulator.model.n_columns, bool)
        parts = [
            (term.columns[0], term.quadratic_form(simulator))
            for term in terms
            if term.quadratic_form
        ]
        n_blocks = max((len(part[0]) for _, part in parts), default=1)
        block_size = simulator.policy.block_size
        self.hessians = np.zeros((len(columns), n_blocks, block_size, block_size))
        self.gradients = np.zeros((len(columns), n_parameters))
        self.constants = np.zeros(len(columns))
        for column_slice, _ in simulator.builder.external_features:
            self.is_exact[column_slice] = False
        self.is_exact[
            [c for term in terms if term.quadratic_form is None for c in term.columns]
        ] = False
        for column, quadratic_form in parts:
            for total, part in zip(
                (self.hessians, self.gradients, self.constants), quadratic_form, strict=True
            ):
                total[columns.index(column)] += part

    def compute_weighted_sum(self, column_weights: Array) -> tuple[Array, Array]:
        """The Hessian's blocks and the gradient at θ = 0 of the weighted sum."""
        weights = column_weights[self.columns]
        return np.einsum("q,qkij->kij", weights, self.hessians), weights @ self.gradients
