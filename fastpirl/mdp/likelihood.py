"""The likelihood and the entropy dual of demonstrations in one or several MDPs."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..estimators.feasibility import DivergenceError
from .kernels.bellman import Sweep
from .model import MDP, Visits, Weights
from .value_iteration import SoftValueIteration

# Each value of the `objective` argument, with its name in `MDPFit.algorithm`.
OBJECTIVES = {
    "likelihood": "likelihood",
    "discounted": "discounted likelihood",
    "dual": "Lagrangian dual",
}

# Each demo is (T, 2) states and actions, or (T,) states.
Demos = Sequence[ArrayLike] | Array


def _tabulate_demo_steps(world: MDP, demos: dict[int, ArrayLike]) -> Array:
    """(·, 5): step, state, action, next state and demo; −1 where unobserved."""
    arrays = []
    for index, demo in demos.items():
        is_integer_array = isinstance(demo, np.ndarray) and demo.dtype.kind == "i"
        demo = (
            np.asarray(demo)
            if is_integer_array
            else validation.validate_array(f"demo {index}", demo)
        )
        if demo.ndim not in (1, 2) or demo.shape[1:] not in ((), (2,)) or not len(demo):
            raise ValueError(f"demo {index} must have shape (T, 2) or (T,), not {demo.shape}")
        if len(demo) > (world.horizon or np.inf) + world.has_final_arrival:
            raise ValueError(
                f"demo {index} has {len(demo)} states, more than the horizon {world.horizon} allows"
            )
        arrays.append(demo)
    lengths, has_actions = np.array([(len(array), array.ndim > 1) for array in arrays]).T
    demo_indices = np.repeat(list(demos), lengths)
    last_rows = lengths.cumsum() - 1

    def validate_column(name: str, values: Array, count: int) -> Array:
        if (is_invalid := (values < 0) | (values >= count) | (values % 1 != 0)).any():
            demo_index = demo_indices[is_invalid.argmax()]
            validation.validate_indices(
                f"demo {demo_index}'s {name}", values[demo_indices == demo_index], count
            )
        return values.astype(np.int64)

    states = validate_column(
        "states", np.concatenate([p if p.ndim == 1 else p[:, 0] for p in arrays]), world.n_states
    )
    actions = np.concatenate([p if p.ndim == 1 else p[:, 1] for p in arrays])
    has_action = np.repeat(has_actions > 0, lengths)
    next_states = np.roll(states, -1)
    has_action[last_rows] &= (actions[last_rows] != -1) & ~world.is_episode_end[states[last_rows]]
    actions = np.where(
        has_action, validate_column("actions", actions * has_action, world.n_actions), -1
    )
    next_states[last_rows] = -1
    steps = np.arange(len(states)) - np.repeat(last_rows + 1 - lengths, lengths)
    if (exceeds_horizon := has_action & (steps == world.horizon)).any():
        raise ValueError(
            f"demo {demo_indices[exceeds_horizon.argmax()]} has more actions "
            f"than the horizon {world.horizon}; "
            "set the action of its final state to -1"
        )
    return np.column_stack([steps, states, actions, next_states, demo_indices])


class DemoLikelihood:
    """The likelihood of the demos in one MDP. Distinct steps are sorted by time and state."""

    def __init__(self, world: MDP, demos: dict[int, ArrayLike]) -> None:
        """`demos` maps each demo's index in the user's list to the demo."""
        self.world = world
        self.step_table = rows = _tabulate_demo_steps(world, demos)
        informative_rows = rows[(rows[:, 2] >= 0) | (rows[:, 3] >= 0)]
        # With no horizon, the policy is the same at every step.
        keys = informative_rows[:, :4] * [world.horizon is not None, 1, 1, 1]
        order = np.lexsort(keys.T[::-1])
        is_new = np.diff(keys[order], axis=0, prepend=-2).any(axis=1)
        first_rows = order[is_new]
        self.distinct_step_indices = np.empty(len(order), int)
        self.distinct_step_indices[order] = is_new.cumsum() - 1
        self.counts = np.bincount(self.distinct_step_indices)
        self.times = informative_rows[:, 0]
        self.demo_indices = informative_rows[:, 4]
        self.steps, self.states, actions, next_states = keys[first_rows].T
        all_actions = np.arange(world.n_actions)
        transition_rows = (self.states[:, None] * world.n_actions + all_actions).ravel()
        targets = np.repeat(np.maximum(next_states, 0), world.n_actions)
        probabilities = (
            world.transitions[transition_rows, targets] if len(transition_rows) else np.zeros(0)
        )
        probabilities = np.where(
            next_states[:, None] < 0, 1, probabilities.reshape(-1, world.n_actions)
        )
        likelihoods = np.where(
            actions[:, None] < 0,
            probabilities,
            (actions[:, None] == all_actions) & (probabilities > 0),
        )
        self.action_likelihoods = likelihoods * world.available_actions[self.states]
        self._first_occurrences = informative_rows[first_rows]
        self.reject_invalid_steps(
            self.action_likelihoods.sum(axis=1) == 0, "is not possible in this MDP"
        )

    def reject_invalid_steps(self, is_invalid: Array, cause: str) -> None:
        if is_invalid.any():
            step, state, action, next_state, demo = self._first_occurrences[is_invalid.argmax()]
            description = f" by action {action}" if action >= 0 else ""
            description += f" to state {next_state}" if next_state >= 0 else ""
            raise ValueError(
                f"demo {demo}, row {step}: the move from state {state}{description} {cause}"
            )

    def get_discount(self, objective: str) -> float:
        return 1.0 if objective == "likelihood" else self.world.discount

    def compute_discounted_counts(self, decay: float) -> Array:
        """Σ decayᵗ over the occurrences of each distinct step."""
        return (
            self.counts
            if decay == 1
            else np.bincount(self.distinct_step_indices, decay**self.times, len(self.counts))
        )

    def compute_step_log_likelihoods(
        self, costs: Array, decay: float, threads: int | None
    ) -> tuple[Array, Visits]:
        """ln P of each distinct step, and −∂(Σ decayᵗ ln P)/∂costs as visit counts.

        The gradient takes one adjoint forward pass, whose sources are each step's posterior over the
        actions minus the policy.
        """
        solver = SoftValueIteration(self.world, costs, threads)
        log_likelihoods = np.empty(len(self.steps))
        step_weights = self.compute_discounted_counts(decay)

        def compute_sources(segment: Sweep) -> tuple[Array, Array]:
            rows = slice(
                *np.searchsorted(
                    self.steps, [segment.first_step, segment.first_step + segment.n_steps]
                )
            )
            log_policy = solver.compute_log_policy(segment, self.steps[rows], self.states[rows])
            feasible_log_policy = np.where(self.action_likelihoods[rows] > 0, log_policy, -np.inf)
            max_log_policy = feasible_log_policy.max(axis=1, keepdims=True)
            joint = self.action_likelihoods[rows] * np.exp(feasible_log_policy - max_log_policy)
            log_likelihoods[rows] = max_log_policy[:, 0] + np.log(joint.sum(axis=1))
            residuals = joint / joint.sum(axis=1, keepdims=True) - np.exp(log_policy)
            keys = self.steps[rows] * solver.n_padded_states + self.states[rows]
            return keys, step_weights[rows, None] * residuals

        flows = solver.run_forward_pass(np.zeros(self.world.n_states), True, compute_sources)
        self.reject_invalid_steps(
            log_likelihoods < -1e99,
            "cannot lead to a terminal state within the horizon, as model='paths' requires",
        )
        return log_likelihoods, flows

    def is_shift_invariant(self, threads: int | None) -> bool:
        """Whether a constant added to every cost leaves the demos' probabilities unchanged.

        It does where no action changes an episode's length.
        """
        world = self.world
        if not world.is_episode_end.any():
            return True
        # Above ln A, the cost of a step outweighs its entropy, so the sum over paths is finite.
        costs = np.full(world.features.shape[:-1], np.log(world.n_actions) + 1)
        try:
            log_likelihoods = [
                self.compute_step_log_likelihoods(costs + shift, 1, threads)[0] for shift in (0, 1)
            ]
        except DivergenceError:
            return False
        return bool(np.allclose(log_likelihoods[0], log_likelihoods[1], rtol=0, atol=1e-12))

    def _count_visits(self) -> Visits:
        """The demos' discounted visits. A final state that a demo omits counts by its probability."""
        world = self.world
        steps, states, actions, next_states, demo_indices = self.step_table.T
        is_final = steps == world.horizon
        omits_next_state = (next_states < 0) & ~world.is_episode_end[states] & ~is_final
        is_truncated = omits_next_state & (steps + 1 != world.horizon)
        needs_action = (world.features.ndim > 2) | (omits_next_state & world.has_final_arrival)
        lacks_action = (actions < 0) & ~world.is_episode_end[states] & ~is_final & needs_action
        if (is_incomplete := is_truncated | lacks_action).any():
            raise ValueError(
                "objective='dual' needs complete episodes, with the actions that determine their "
                f"features, but demo {demo_indices[is_incomplete.argmax()]} is incomplete"
            )
        discounts = world.discount**steps
        by_action = np.zeros(world.available_actions.shape)
        np.add.at(by_action, (states, np.maximum(actions, 0)), discounts * ~is_final)
        if not world.has_final_arrival:
            return Visits(by_action)
        last_transitions = world.transitions[(states * world.n_actions + actions)[omits_next_state]]
        omitted_visits = world.discount * discounts[omits_next_state] @ last_transitions
        return Visits(
            by_action, omitted_visits + np.bincount(states, discounts * is_final, world.n_states)
        )

    def evaluate_dual(self, weights: Weights, threads: int | None) -> tuple[float, Array]:
        """−(the demos' cost + V at their starts). Its gradient is expected − observed feature counts."""
        world = self.world
        demo_visits = self._count_visits()
        start_counts = np.bincount(
            self.step_table[self.step_table[:, 0] == 0, 1], minlength=world.n_states
        )
        solver = SoftValueIteration(world, costs := world.compute_costs(weights), threads)
        demo_counts = world.compute_feature_counts(demo_visits)
        solver.validate_start_states(start_counts)
        value = -float(
            (costs * world.compute_cost_counts(demo_visits, costs.ndim > 1)).sum()
            + (start_counts * solver.initial_values).sum()
        )
        expected_counts = world.compute_feature_counts(solver.run_forward_pass(start_counts, True))
        return value, expected_counts - demo_counts

    def evaluate_objective(
        self, name: str, weights: Weights, threads: int | None, power: int = 1
    ) -> tuple[float, Array]:
        if name == "dual":
            return self.evaluate_dual(weights, threads)
        decay = self.get_discount(name) ** power
        costs = self.world.compute_costs(weights)
        log_likelihoods, flows = self.compute_step_log_likelihoods(costs, decay, threads)
        value = float((self.compute_discounted_counts(decay) * log_likelihoods).sum())
        return value, -self.world.compute_feature_counts(flows)


class PooledLikelihood:
    """The sum of one `DemoLikelihood` per distinct MDP. All MDPs have the same feature names."""

    def __init__(self, worlds: MDP | Sequence[MDP], demos: Demos) -> None:
        if not isinstance(demos, list | tuple | np.ndarray) or len(demos) == 0:
            raise ValueError("demos must be a list of at least one episode")
        worlds = worlds if isinstance(worlds, list | tuple) else [cast(MDP, worlds)] * len(demos)
        if len(worlds) != len(demos):
            raise ValueError(
                f"there are {len(worlds)} worlds for {len(demos)} demos; pass one MDP, or one per demo"
            )
        demos_by_world: dict[MDP, dict[int, ArrayLike]] = {}
        for index, (world, demo) in enumerate(zip(worlds, demos, strict=True)):
            validation.validate_type("world", world, MDP)
            demos_by_world.setdefault(world, {})[index] = demo
            if world.names != worlds[0].names:
                raise ValueError(
                    f"world {index} has the features {world.names}, but the first has {worlds[0].names}"
                )
        self.worlds = list(demos_by_world)
        self.n_demos = len(demos)
        self.likelihoods = [
            DemoLikelihood(world, world_demos) for world, world_demos in demos_by_world.items()
        ]
        if not any(len(likelihood.counts) for likelihood in self.likelihoods):
            raise ValueError("demos must contain at least one action or transition, got none")

    def evaluate_objective(
        self, name: str, weights: Weights, threads: int | None, power: int = 1
    ) -> tuple[float, Array]:
        validation.validate_choice("objective", name, tuple(OBJECTIVES))
        values, gradients = zip(
            *(
                likelihood.evaluate_objective(name, weights, threads, power)
                for likelihood in self.likelihoods
            ),
            strict=True,
        )
        return sum(values), np.sum(gradients, axis=0)

    def evaluate_demo_terms(
        self, name: str, weights: Weights, threads: int | None
    ) -> tuple[Array, Array]:
        """Each demo's term, and the gradient of their sum."""
        values = np.zeros(self.n_demos)
        gradient = np.zeros(len(self.worlds[0].names))
        for likelihood in self.likelihoods:
            log_likelihoods, flows = likelihood.compute_step_log_likelihoods(
                likelihood.world.compute_costs(weights), likelihood.get_discount(name), threads
            )
            np.add.at(
                values,
                likelihood.demo_indices,
                log_likelihoods[likelihood.distinct_step_indices]
                * likelihood.get_discount(name) ** likelihood.times,
            )
            gradient -= likelihood.world.compute_feature_counts(flows)
        return values, gradient
