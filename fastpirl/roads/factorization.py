"""Sparse LU factorisation of I − M, whose inverse sums over the routes between all link pairs."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from ..backend.panels import PANEL_WIDTH
from ..backend.tiles import allocate_aligned_zeros
from ..core.arrays import Array
from ..estimators.feasibility import DivergenceError
from . import ordering
from .kernels import elimination, selected_inversion, symbolic
from .kernels.elimination import LUFactors
from .kernels.extended_float import LN2, ONE, ZERO
from .kernels.panels import CSRMatrix
from .kernels.selected_inversion import PairBatch, Workspace

# A step multiplies one entry of U into a panel of rows.
MAX_ELIMINATION_STEPS = 2 * 10**9
# Up to this many steps per link, the minimum-degree order is used without trying nested dissection.
ACCEPTABLE_STEPS_PER_LINK = 20
# Pairs are solved in batches whose panels hold at most this many links, which bounds Ctrl-C latency.
MAX_LINKS_PER_BATCH = 5_000_000


def _argsort_stable(keys: Array, n: int) -> Array:
    """The indices that sort integers below `n`. NumPy uses radix sort for 8- and 16-bit integers."""
    return np.argsort(keys.astype(np.min_scalar_type(n)), kind="stable")


def _build_csr_pattern(rows: Array, columns: Array, n: int) -> tuple[tuple[Array, Array], Array]:
    """A CSR pattern, and the order of the entries in it."""
    order = _argsort_stable(rows, n)
    offsets = np.append(0, np.bincount(rows, minlength=n).cumsum())
    return (offsets.astype(np.uint32), columns[order].astype(np.uint32)), order


class SymbolicFactorization:
    """The elimination order and the sparsity patterns of the factors, which do not depend on the costs."""

    def __init__(self, from_link: Array, to_link: Array, positions: Array, max_steps: int) -> None:
        """`positions` is the elimination order. The patterns are not set if `n_steps` > `max_steps`."""
        n_links = len(positions)
        rows = positions[from_link]
        columns = positions[to_link]
        high = np.maximum(rows, columns)
        low = np.minimum(rows, columns)
        parents = symbolic.build_elimination_tree(*_build_csr_pattern(high, low, n_links)[0])
        postorder = symbolic.compute_postorder(parents)
        self.permutation = postorder[positions]
        self.parents = np.empty_like(parents)
        self.parents[postorder] = np.append(postorder, -1)[parents]
        self.turn_pattern, self.turn_order = _build_csr_pattern(
            postorder[rows], postorder[columns], n_links
        )
        upper_offsets = np.zeros(n_links + 1, np.uint32)
        panel_offsets = np.zeros(-(-n_links // PANEL_WIDTH) + 1, np.int64)
        upper, links, masks, self.n_steps = symbolic.compute_fill_pattern(
            *self.turn_pattern, max_steps, upper_offsets, panel_offsets
        )
        if self.n_steps > max_steps:
            return
        self.upper_pattern = (upper_offsets, upper.copy())
        self.panel_pattern = (panel_offsets, links.copy())
        lower_offsets, lower = symbolic.build_lower_csc_pattern(
            panel_offsets, links, masks, n_links
        )
        self.lower_pattern = lower_offsets.astype(np.uint32), lower
        self.max_panel_size = int(np.diff(panel_offsets).max())

    def iterate_pair_batches(self, origins: Array, destinations: Array) -> Iterator[PairBatch]:
        """The pairs, in panels of destinations that are close in the elimination tree."""
        n = len(self.permutation)
        destination_positions = self.permutation[destinations]
        pair_indices = _argsort_stable(destination_positions, n)
        origin_positions = self.permutation[origins[pair_indices]]
        destination_positions = destination_positions[pair_indices]
        is_new = np.diff(destination_positions, prepend=-1) > 0
        offsets = np.append(np.flatnonzero(is_new)[::PANEL_WIDTH], len(destination_positions))
        ranks = is_new.cumsum() - 1
        panels_per_batch = max(1, MAX_LINKS_PER_BATCH // n)
        for first in range(0, len(offsets) - 1, panels_per_batch):
            yield PairBatch(
                offsets[first : first + panels_per_batch + 1],
                pair_indices,
                origin_positions,
                destination_positions,
                ranks,
            )

    def allocate_panel(self, size: int) -> tuple[Array, Array]:
        """Allocate a panel of `size` links, and the map from links to its slots."""
        return allocate_aligned_zeros(size, 2, PANEL_WIDTH), np.empty(
            len(self.permutation), np.uint32
        )


def build_symbolic_factorization(
    from_link: Array, to_link: Array, n_links: int, geometry: Array | None
) -> SymbolicFactorization:
    """Use minimum degree (best on sparse networks) or nested dissection (best on street grids)."""
    factorize = partial(SymbolicFactorization, from_link, to_link)
    minimum_degree_order = ordering.order_by_minimum_degree(from_link, to_link, n_links)
    acceptable_steps = min(ACCEPTABLE_STEPS_PER_LINK * n_links, MAX_ELIMINATION_STEPS)
    if (best := factorize(minimum_degree_order, acceptable_steps)).n_steps <= acceptable_steps:
        return best
    best = factorize(
        ordering.order_by_nested_dissection(from_link, to_link, n_links, geometry),
        MAX_ELIMINATION_STEPS,
    )
    best = min(
        best,
        factorize(minimum_degree_order, min(best.n_steps, MAX_ELIMINATION_STEPS)),
        key=lambda candidate: candidate.n_steps,
    )
    if best.n_steps > MAX_ELIMINATION_STEPS:
        raise ValueError(
            "the network is too densely connected to sum over its routes exactly: "
            f"its factorisation needs more than {MAX_ELIMINATION_STEPS:,} elimination steps"
        )
    return best


def _allocate_csr_matrix(pattern: tuple[Array, Array]) -> CSRMatrix:
    return CSRMatrix(*pattern, np.empty((len(pattern[1]), 2)), np.zeros(len(pattern[1])))


class NumericFactorization:
    """G = (I − M)⁻¹ for M = exp(−costs), in factored form. An infinite cost closes a turn."""

    def __init__(self, structure: SymbolicFactorization, costs: Array) -> None:
        self.symbolic = structure
        self.turn_matrix = _allocate_csr_matrix(structure.turn_pattern)
        n = len(structure.permutation)
        self.lu_factors = LUFactors(
            _allocate_csr_matrix(structure.lower_pattern),
            _allocate_csr_matrix(structure.upper_pattern),
            *np.zeros((2, n)),
        )
        buffers = (
            structure.lower_pattern[0][:-1].astype(np.int64),
            *structure.allocate_panel(structure.max_panel_size),
        )
        failed_position = elimination.compute_lu_factors(
            costs[structure.turn_order],
            self.turn_matrix,
            self.lu_factors,
            *structure.panel_pattern,
            *buffers,
        )
        if failed_position >= 0:
            raise DivergenceError(
                "the sum over routes diverges, "
                f"on cycles through link index {np.argmax(structure.permutation == failed_position)}: "
                "the spectral radius of exp(-costs) must be below 1; increase the weights"
            )

    def compute_log_entries(self, batches: Iterable[PairBatch], coefficients: Array) -> Array:
        """ln G of the batches' pairs. Accumulates the derivative of Σ coefficients × ln G in the factors."""
        log_entries = np.empty(len(coefficients))
        n = len(self.symbolic.permutation)
        y, slots = self.symbolic.allocate_panel(n)
        z, links = self.symbolic.allocate_panel(n)
        workspace = Workspace(
            y, z, allocate_aligned_zeros(n, PANEL_WIDTH), slots, links, np.zeros(n, bool)
        )
        for batch in batches:
            selected_inversion.compute_inverse_entries(
                self.lu_factors, self.symbolic.parents, batch, coefficients, workspace, log_entries
            )
        return log_entries

    def compute_turn_flows(self) -> Array:
        """Each turn's expected count: −∂/∂cost of the sum from `compute_log_entries`. Call it only once."""
        structure = self.symbolic
        buffers = (
            structure.lower_pattern[0][1:].astype(np.int64),
            *structure.allocate_panel(structure.max_panel_size),
            allocate_aligned_zeros(1, PANEL_WIDTH),
        )
        elimination.backpropagate_factorization(
            self.turn_matrix, self.lu_factors, *structure.panel_pattern, *buffers
        )
        flows = np.empty(len(self.turn_matrix.flows))
        flows[structure.turn_order] = self.turn_matrix.flows
        return flows

    def compute_log_sums(self, links: Array | slice | int, to_links: bool) -> Array:
        """ln Σ G[·, links] if `to_links`, otherwise ln Σ G[links, ·], for every link."""
        lower, upper, inverse_pivots, _ = self.lu_factors
        vector = np.tile(ZERO, (len(inverse_pivots), 1))
        vector[self.symbolic.permutation[links]] = ONE
        factors = (lower, upper) if to_links else (upper, lower)
        elimination.solve_factored_system(*factors, inverse_pivots, vector)
        with np.errstate(divide="ignore"):
            return (np.log(vector[:, 0]) + LN2 * vector[:, 1])[self.symbolic.permutation]
