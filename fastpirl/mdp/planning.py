"""The maximum-entropy policy for given weights, its visit counts, and episodes sampled from it."""

import numpy as np

from ..core import validation
from ..core.arrays import Array
from ..estimators.feasibility import DivergenceError
from .model import MDP, Weights
from .value_iteration import SoftValueIteration

MAX_EPISODE_STEPS = 10**6


def visitation(
    world: MDP, weights: Weights, *, by_action: bool = False, threads: int | None = None
) -> Array:
    """The expected discounted visits of one episode under the maximum-entropy policy.

    Parameters
    ----------
    world : MDP
    weights : (F,)
    by_action : bool, default False
        Count the uses of each action in each state.
    threads : int, optional
        The maximum number of threads; all by default.

    Returns
    -------
    (S,) or, by action, (S, A) array

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI.

    Examples
    --------
    >>> import fastpirl as fp
    >>> visits = fp.mdp.visitation(fp.mdp.gridworld(2, horizon=5), [0, 1, 1, 1])
    >>> print(visits.argmax(), visits.sum().round(6))  # the cheapest state; the horizon
    0 5.0
    """
    solver = SoftValueIteration.from_weights(world, weights, threads)
    solver.validate_start_states(world.start)
    visits = solver.run_forward_pass(world.start)
    return visits.by_action * world.available_actions if by_action else visits.by_state


def policy(world: MDP, weights: Weights, *, threads: int | None = None) -> Array:
    """The maximum-entropy policy π(a | s), by soft value iteration.

    Parameters
    ----------
    world : MDP
    weights : (F,)
    threads : int, optional
        The maximum number of threads; all by default.

    Returns
    -------
    (horizon, S, A) or, with no horizon, (S, A) array
        Zero for actions that cannot be taken, and so at states that end an episode.

    References
    ----------
    Ziebart, Maas, Bagnell and Dey (2008), "Maximum entropy inverse reinforcement learning", AAAI;
    Ziebart (2010).

    Examples
    --------
    >>> import fastpirl as fp
    >>> policy = fp.mdp.policy(fp.mdp.gridworld(2), [1, 0, 1, 1])
    >>> print(policy.shape, policy[0, 0].argmax())  # from state 0, right to the cheap state 1
    (4, 4, 4) 0
    """
    horizon = validation.validate_type("world", world, MDP).horizon or 1
    states = np.arange(world.n_states)
    validation.validate_memory_size(
        "the policy", horizon * world.available_actions.size, "use visitation or sample"
    )
    solver = SoftValueIteration.from_weights(world, weights, threads)
    probabilities = np.empty((horizon, *world.available_actions.shape))
    for segment in solver.iterate_segments():
        for step in range(segment.first_step, min(segment.first_step + segment.n_steps, horizon)):
            probabilities[step] = np.exp(
                solver.compute_log_policy(segment, np.full(len(states), step), states)
            )
        if step + 1 == horizon:
            break
    probabilities *= world.available_actions
    return probabilities if world.horizon else probabilities[0]


def sample(
    world: MDP, weights: Weights, n_demos: int, *, seed: int = 0, max_steps: int | None = None
) -> list[Array]:
    """Draw episodes from the maximum-entropy policy.

    Parameters
    ----------
    world : MDP
    weights : (F,)
    n_demos : int
    seed : int, default 0
    max_steps : int, optional
        The maximum number of states in an episode. Required without a horizon or terminal states.

    Returns
    -------
    list of (T, 2) arrays
        Rows of state and action. At a state that ends the episode, the action is a dummy 0.
        There are at most `horizon` rows.

    Examples
    --------
    >>> import fastpirl as fp
    >>> demos = fp.mdp.sample(fp.mdp.gridworld(2, horizon=5), [0, 1, 1, 1], 10)
    >>> len(demos), demos[0].shape
    (10, (5, 2))
    """
    rng = np.random.default_rng(validation.validate_seed(seed))
    n_demos = validation.validate_integer("n_demos", n_demos, 1, 10**7)
    validation.validate_type("world", world, MDP)
    if max_steps is None and world.horizon is None and not world.is_episode_end.any():
        raise ValueError("episodes never end without a horizon or terminal states; give max_steps")
    step_limit = min(
        world.horizon or np.inf,
        np.inf if max_steps is None else validation.validate_integer("max_steps", max_steps),
    )
    solver = SoftValueIteration.from_weights(world, weights)
    matrix = world.transitions
    rows = []
    solver.validate_start_states(world.start)
    cumulative = np.append(0, matrix.data.cumsum())
    n_rows = 0
    episodes = np.arange(n_demos)
    states = rng.choice(world.n_states, n_demos, p=world.start / world.start.sum())
    steps = (
        (s, t)
        for s in solver.iterate_segments()
        for t in range(s.first_step, s.first_step + s.n_steps)
    )
    for segment, step in steps:
        log_policy = solver.compute_log_policy(segment, np.full(len(states), step), states)
        actions = (log_policy + rng.gumbel(size=log_policy.shape)).argmax(axis=1)
        rows.append(np.column_stack([episodes, states, actions]))
        is_active = ~world.is_episode_end[states]
        if step + 1 == step_limit or not is_active.any():
            break
        validation.validate_memory_size(
            "the episodes", 8 * (n_rows := n_rows + len(states)), "give max_steps"
        )
        if step == MAX_EPISODE_STEPS:
            raise DivergenceError(
                f"some episodes never end, or exceed {MAX_EPISODE_STEPS:,} steps; give max_steps"
            )
        transition_rows = (states * world.n_actions + actions)[is_active]
        low = matrix.indptr[transition_rows]
        high = matrix.indptr[transition_rows + 1]
        entry_indices = (
            np.searchsorted(cumulative, cumulative[low] + rng.random(len(transition_rows)), "right")
            - 1
        )
        episodes = episodes[is_active]
        states = matrix.indices[np.clip(entry_indices, low, high - 1)]
    table = np.concatenate(rows)
    table = table[np.argsort(table[:, 0], kind="stable")]
    return np.split(table[:, 1:], np.flatnonzero(np.diff(table[:, 0])) + 1)
