"""A finite Markov decision process with features."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from ..backend.lanes import LANES
from ..backend.tiles import allocate_aligned_zeros
from ..core import validation
from ..core.arrays import Array
from .kernels.bellman import UNAVAILABLE_ACTION_COST, UNREACHABLE_VALUE, PackedTransitions
from .kernels.packing import pack_transitions

# In the order of the features, or by name.
Weights = ArrayLike | Mapping[str, float]


def _to_sparse_transitions(transitions: ArrayLike | sp.sparray) -> sp.csr_array:
    if not sp.issparse(transitions):
        dense = validation.validate_array("transitions", transitions)
        if (
            dense.ndim not in (2, 3)
            or (dense.ndim == 3 and dense.shape[0] != dense.shape[2])
            or not dense.size
        ):
            raise ValueError(
                f"transitions must have shape (S, A, S) or (S × A, S), not {dense.shape}"
            )
        transitions = dense.reshape(-1, dense.shape[-1])
    matrix = sp.csr_array(transitions, dtype=np.float64, copy=True)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1]:
        raise ValueError(f"sparse transitions must have shape (S × A, S), not {matrix.shape}")
    matrix.check_format()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    validation.validate_integer(
        "the number of transitions", max(matrix.nnz, matrix.shape[0]), 0, 2**28
    )
    matrix.indices = matrix.indices.astype(np.int32, copy=False)
    matrix.indptr = matrix.indptr.astype(np.int32, copy=False)
    n_actions = matrix.shape[0] // matrix.shape[1]
    sums = matrix @ np.ones(matrix.shape[1])
    if not (is_valid := matrix.data >= 0).all():
        row = np.searchsorted(matrix.indptr, is_valid.argmin(), "right") - 1
        reason = "contain a negative value or NaN"
    elif not (is_valid := (sums == 0) | (np.abs(sums - 1) < 1e-6)).all():
        row = is_valid.argmin()
        reason = f"sum to {sums[is_valid.argmin()]:.6g}, not 1"
    else:
        return matrix
    raise ValueError(
        f"the transitions of state {row // n_actions}, action {row % n_actions} {reason}"
    )


class Visits(NamedTuple):
    """Discounted visit counts."""

    by_action: Array  # (S, A); the count of a state that ends the episode is under action 0
    final: Array | float = 0.0  # (S,): arrivals after the last action, if `MDP.has_final_arrival`

    @property
    def by_state(self) -> Array:
        return np.asarray(np.einsum("sa->s", self.by_action) + self.final)


@dataclass(frozen=True, eq=False)
class MDP(validation.Frozen):
    """A finite Markov decision process. Each step of an episode costs weights · features.

    Parameters
    ----------
    transitions : dense (S, A, S), or sparse (S × A, S) with row s × A + a
        An all-zero row is an action that the state does not have.
    features : (S, F) or (S, A, F)
    horizon : int, optional
        The maximum number of states in an episode. None requires a discount or terminal states.
    start : (S,), optional
        Probabilities of the first state; by default uniform over those that do not end an episode.
    terminal : list of int, optional
        States that end an episode, after incurring their cost (the mean over the actions).
        A state without actions also ends it.
    discount : float, default 1
    model : {"causal", "paths"}, default "causal"
        "causal" is maximum causal entropy. "paths" is maximum entropy over paths: these must end
        in a terminal state if there is one, and it is risk-seeking under stochastic transitions.
    names : list of F str, optional
    has_final_action : bool, default True
        If False, as in Gymnasium, an episode's last state takes no action: it incurs the cost of
        (S, F) features but not of (S, A, F) features, and `horizon` counts the actions before it.

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI,
    for "paths"; Ziebart (2010), for "causal".

    Examples
    --------
    >>> import fastpirl as fp
    >>> stay_or_leave = [[[1, 0], [0, 1]], [[0, 0], [0, 0]]]
    >>> world = fp.mdp.MDP(stay_or_leave, features=[[1], [0]], terminal=[1])
    >>> fp.mdp.policy(world, [1.0])[0].round(3).tolist()  # staying has probability 1/e
    [0.368, 0.632]
    """

    transitions: sp.csr_array
    features: Array
    _: KW_ONLY
    horizon: int | None = None
    start: Array = None  # type: ignore[assignment]
    terminal: Array = ()  # type: ignore[assignment]
    discount: float = 1.0
    model: str = "causal"
    names: tuple[str, ...] = None  # type: ignore[assignment]
    has_final_action: bool = True

    def __post_init__(self) -> None:
        self._set_fields(transitions=_to_sparse_transitions(self.transitions))
        n = self.n_states
        features = validation.validate_array("features", self.features)
        action_shape = (self.n_actions,) * (features.ndim > 2)
        self._set_fields(
            features=validation.validate_array("features", features, n, *action_shape, "F"),
            terminal=validation.validate_indices(
                "terminal", () if self.terminal is None else self.terminal, n
            ),
            names=validation.validate_labels("names", self.names, features.shape[-1], "feature"),
            discount=validation.validate_positive("discount", self.discount),
        )
        validation.validate_choice("model", self.model, ("causal", "paths"))
        validation.validate_type("has_final_action", self.has_final_action, bool)
        if self.discount > 1:
            raise ValueError(f"discount must be at most 1, not {self.discount}")
        if self.horizon is not None:
            self._set_fields(horizon=validation.validate_integer("horizon", self.horizon, 1, 10**6))
        elif self.discount == 1 and not self.is_episode_end.any():
            raise ValueError(
                "an episode never ends with horizon=None and discount=1; "
                "pass a horizon, a discount below 1, or terminal states"
            )
        is_default_start = ~self.is_episode_end | self.is_episode_end.all()
        start = validation.validate_array(
            "start",
            is_default_start / is_default_start.sum() if self.start is None else self.start,
            n,
        )
        if (start < 0).any() or abs(start.sum() - 1) > 1e-6:
            raise ValueError(
                f"start must be non-negative and sum to 1, "
                f"got minimum {start.min():.6g} and sum {start.sum():.6g}"
            )
        self._set_fields(start=start)

    @property
    def n_states(self) -> int:
        """S, the number of states."""
        return int(self.transitions.shape[1])

    @property
    def n_actions(self) -> int:
        """A, the number of actions."""
        return int(self.transitions.shape[0] // self.n_states)

    @cached_property
    def available_actions(self) -> Array:
        """(S, A): the actions that can be taken."""
        available = (np.diff(self.transitions.indptr) > 0).reshape(self.n_states, -1)
        available[self.terminal] = False
        return available

    @cached_property
    def is_episode_end(self) -> Array:
        """(S,): whether an episode ends there."""
        return self.available_actions.sum(axis=1) == 0

    @property
    def has_final_arrival(self) -> bool:
        """Whether the state after the horizon's last action belongs to the episode."""
        return self.horizon is not None and not self.has_final_action

    def select_paid_features(self) -> Array:
        """(n, F): the rows of `features` whose cost an episode can incur."""
        if self.features.ndim == 2:
            return self.features
        return self.features[
            self.available_actions | (self.is_episode_end[:, None] & self.has_final_action)
        ]

    @property
    def requires_terminal_state(self) -> bool:
        """Whether only episodes that reach a terminal state count, as with model="paths"."""
        return self.model == "paths" and len(self.terminal) > 0

    @cached_property
    def nonterminal_transitions(self) -> sp.csr_array:
        """The transition matrix, with the rows of terminal states zeroed."""
        if not len(self.terminal):
            return self.transitions
        matrix = sp.csr_array(
            sp.diags_array(self.available_actions.ravel() * 1.0) @ self.transitions
        )
        matrix.eliminate_zeros()
        return matrix

    @cached_property
    def bandwidth(self) -> int:
        """The bandwidth of the transition graph in reverse Cuthill-McKee order, excluding hub states."""
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        rows, columns = self.nonterminal_transitions.nonzero()
        rows = rows // self.n_actions
        n = self.n_states
        is_not_hub = np.bincount(columns, minlength=n)[columns] < 10 * self.n_actions * n**0.5
        edge_indices = rows[is_not_hub].astype(np.intc), columns[is_not_hub].astype(np.intc)
        positions = np.argsort(
            reverse_cuthill_mckee(
                sp.csr_array((np.ones(len(edge_indices[0])), edge_indices), (n, n))
            )
        )
        return int(np.abs(positions[edge_indices[0]] - positions[edge_indices[1]]).max(initial=0))

    @cached_property
    def packed_transitions(self) -> PackedTransitions:
        """The transitions, in the layout of the kernels."""
        matrix = self.nonterminal_transitions
        row_offsets = matrix.indptr.astype(np.int32, copy=False)
        targets = matrix.indices.astype(np.int32, copy=False)
        return pack_transitions(row_offsets, targets, matrix.data, self.n_actions)

    @cached_property
    def _action_penalties(self) -> Array:
        """(padded S, A): penalties on unavailable actions. A state without actions gets a dummy one."""
        penalties = np.full(
            (-(-self.n_states // LANES) * LANES, self.n_actions), UNAVAILABLE_ACTION_COST
        )
        penalties[: self.n_states][self.available_actions] = 0
        penalties[self.n_states :, 0] = 0
        penalties[: self.n_states, 0][self.is_episode_end] = 1e150 * self.requires_terminal_state
        penalties[self.terminal, 0] = 0
        return penalties

    def compute_costs(self, weights: Weights) -> Array:
        """(S,) or (S, A), like the features: the costs under `weights` (F,), given in order or by name."""
        if isinstance(weights, Mapping):
            if set(weights) != set(self.names):
                raise ValueError(f"weights must have the names {self.names}, not {tuple(weights)}")
            weights = [weights[name] for name in self.names]
        with np.errstate(over="ignore", invalid="ignore"):
            return np.einsum(
                "...f,f->...",
                self.features,
                validation.validate_array("weights", weights, len(self.names)),
            )

    def tile_costs(self, costs: Array) -> Array:
        """(tiles, A, LANES): costs (S,) or (S, A), in the layout of the kernels."""
        if not (np.abs(costs) < 1e90).all():
            raise ValueError(
                f"the costs are too large: expected magnitudes below 1e90, got {np.abs(costs).max():.3g}; "
                "scale the weights down"
            )
        is_by_action = costs.ndim > 1
        costs = np.array(costs).reshape(self.n_states, -1)
        padded_costs = self._action_penalties.copy()
        if is_by_action:
            costs[self.is_episode_end] = (
                costs[self.is_episode_end].mean(axis=1, keepdims=True) * self.has_final_action
            )
        padded_costs[: self.n_states] += costs
        tiles = allocate_aligned_zeros(len(padded_costs) // LANES, self.n_actions, LANES)
        tiles[:] = padded_costs.reshape(-1, LANES, self.n_actions).transpose(0, 2, 1)
        return tiles

    def compute_final_values(self, costs: Array) -> Array:
        """(padded S,): V after the horizon's last action, under `costs` (S,) or (S, A)."""
        values = np.full(
            len(self._action_penalties), UNREACHABLE_VALUE * self.requires_terminal_state
        )
        if self.has_final_arrival:
            states = self.terminal if self.requires_terminal_state else np.arange(self.n_states)
            values[states] = -costs[states] if costs.ndim == 1 else 0
        return values

    def compute_cost_counts(self, visits: Visits, by_action: bool) -> Array:
        """How often each cost is incurred: (S, A) if `by_action`, otherwise (S,)."""
        if not by_action:
            return visits.by_state
        terminal_counts = visits.by_action[:, :1] / self.n_actions * self.has_final_action
        return np.where(self.is_episode_end[:, None], terminal_counts, visits.by_action)

    def compute_feature_counts(self, visits: Visits) -> Array:
        """(F,): the feature counts of `visits`."""
        cost_counts = self.compute_cost_counts(visits, self.features.ndim > 2)
        return np.einsum(
            "k,kf->f", cost_counts.ravel(), self.features.reshape(cost_counts.size, -1)
        )
