"""Constructors of MDPs: grid worlds and tabular Gymnasium environments."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from .model import MDP

if TYPE_CHECKING:
    import gymnasium

ACTION_OFFSETS = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
# Gymnasium's wrapper classes whose dynamics differ from the transition table P.
DYNAMICS_WRAPPERS = {"ActionWrapper", "RepeatAction", "MaxAndSkipObservation"}


def _build_mdp(
    transitions: sp.csr_array, features: ArrayLike | None, options: dict[str, Any]
) -> MDP:
    if features is None:
        n_states = transitions.shape[1]
        validation.validate_memory_size(
            "one feature for each state", 8 * n_states**2, "give features"
        )
        features = np.eye(n_states)
        options = {"names": validation.validate_labels("names", None, n_states, "state")} | options
    return MDP(transitions, cast(Array, features), **options)


def gridworld(
    side: int, features: ArrayLike | None = None, *, slip: float = 0.2, **options: Any
) -> MDP:
    """Make a square grid, where state = row × side + column.

    The four actions are right, left, down and up. A move into a wall leaves the state unchanged.

    Parameters
    ----------
    side : int
    features : (side², F) or (side², 4, F), optional
        By default, one indicator feature per state.
    slip : float, default 0.2
        The probability that the action is replaced by a uniformly random one.
    **options
        Those of `MDP`. The horizon is by default twice the side.

    Returns
    -------
    MDP

    Examples
    --------
    >>> import fastpirl as fp
    >>> world = fp.mdp.gridworld(4, terminal=[15])
    >>> world.n_states, world.n_actions, world.horizon
    (16, 4, 8)
    """
    side = validation.validate_integer("side", side, 1, 4096)
    if validation.validate_positive("slip", slip, or_zero=True) > 1:
        raise ValueError(f"slip must be a probability in [0, 1], got {slip}")
    cells = np.stack(np.divmod(np.arange(side * side), side), axis=1)
    targets = (np.clip(cells[:, None] + ACTION_OFFSETS, 0, side - 1) @ [side, 1]).astype(np.int32)
    probabilities = np.tile(((1 - slip) * np.eye(4) + slip / 4).ravel(), side * side)
    row_offsets = np.arange(0, len(probabilities) + 1, 4, dtype=np.int32)
    transitions = sp.csr_array(
        (probabilities, np.repeat(targets, 4, axis=0).ravel(), row_offsets), (4 * side**2, side**2)
    )
    return _build_mdp(transitions, features, {"horizon": 2 * side} | options)


def _iterate_wrappers(env: "gymnasium.Env | None") -> Iterator["gymnasium.Env"]:
    """`env` and each environment that it wraps."""
    while env is not None:
        yield env
        env = vars(env).get("env")


def _find_time_limit(env: "gymnasium.Env") -> int | None:
    """The smallest limit of any `TimeLimit` wrapper; one applied by hand may have no `spec`."""
    limits = [vars(wrapper).get("_max_episode_steps") for wrapper in _iterate_wrappers(env)]
    limits.append(getattr(getattr(env, "spec", None), "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def _validate_dynamics(env: "gymnasium.Env") -> None:
    """Raise if `env.step` is known not to follow the table P."""
    base_env = env.unwrapped
    if getattr(base_env, "fickle_passenger", False) and getattr(base_env, "fickle_probability", 1):
        raise ValueError(
            "with fickle_passenger=True, the environment's transitions are not those of its table P; "
            "use fickle_passenger=False"
        )
    for wrapper in _iterate_wrappers(env):
        if DYNAMICS_WRAPPERS & {cls.__name__ for cls in type(wrapper).__mro__}:
            raise ValueError(
                f"the wrapper {type(wrapper).__name__} changes the actions, so the environment's "
                "transitions are not those of its table P; remove the wrapper"
            )


def _validate_terminal_states(world: MDP, rows: Array, targets: Array) -> None:
    """Raise if an episode can enter a terminal state by a transition that does not terminate it.

    `rows` (state × A + action) and `targets` list the transitions that do not terminate.
    """
    from scipy.sparse.csgraph import dijkstra

    sources = rows // world.n_actions
    edges = (sources.astype(np.intc), targets.astype(np.intc))
    graph = sp.csr_array((np.ones(len(rows)), edges), (world.n_states, world.n_states))
    distances = dijkstra(graph, indices=np.flatnonzero(world.start), min_only=True)
    is_ambiguous = (
        np.isfinite(distances[sources])
        & ~world.is_episode_end[sources]
        & world.is_episode_end[targets]
    )
    if is_ambiguous.any():
        raise ValueError(
            f"only some transitions into state {targets[is_ambiguous.argmax()]} are terminated; "
            "redirect the terminated ones to a separate state, or pass terminal"
        )


def from_gymnasium(env: "gymnasium.Env", features: ArrayLike | None = None, **options: Any) -> MDP:
    """Make the MDP of a tabular Gymnasium environment. Its rewards are not used.

    Parameters
    ----------
    env : gymnasium.Env
        One with a transition table `P`, such as FrozenLake, CliffWalking or Taxi.
    features : (S, F) or (S, A, F), optional
        By default, one indicator feature per state. An episode's last state incurs the cost of (S, F)
        features; it takes no action, so it does not incur that of (S, A, F) features.
    **options
        Those of `MDP`. By default `start`, `terminal` and `horizon` are the environment's. The
        horizon counts actions, as a time limit does.

    Returns
    -------
    MDP

    Examples
    --------
    >>> import fastpirl as fp
    >>> import gymnasium
    >>> world = fp.mdp.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    >>> world.n_states, world.terminal.tolist()
    (16, [5, 7, 11, 12, 15])
    """
    table = getattr(getattr(env, "unwrapped", None), "P", None)
    if table is None:
        raise TypeError(
            "env must be a tabular Gymnasium environment with a transition table P, "
            f"got {type(env).__name__}"
        )
    _validate_dynamics(env)
    n_states = len(table)
    n_actions = 1 + max(action for actions in table.values() for action in actions)
    outcomes = [
        (state * n_actions + action, target, probability, bool(is_terminated))
        for state, actions in table.items()
        for action, action_outcomes in actions.items()
        for probability, target, _, is_terminated in action_outcomes
        if probability != 0
    ]
    rows, targets, probabilities, is_terminated = map(np.array, zip(*outcomes, strict=True))
    defaults = {
        "terminal": np.unique(targets[is_terminated]),
        "start": getattr(env.unwrapped, "initial_state_distrib", None),
        "horizon": _find_time_limit(env),
        "has_final_action": False,
    }
    transitions = sp.csr_array((probabilities, (rows, targets)), (n_states * n_actions, n_states))
    world = _build_mdp(transitions, features, defaults | options)
    if "terminal" not in options:
        _validate_terminal_states(world, rows[~is_terminated], targets[~is_terminated])
    return world
