"""The backward and forward passes of soft value iteration, with one state per SIMD lane.

A tile of states has *slots*, each holding one successor state per lane, and for each action the
*entries* that hold its transition probabilities to those slots. Actions with common successors
load their values once. Only V is stored; the forward pass recomputes the policy from it.
"""

from typing import NamedTuple

import numpy as np

from ...backend.elementary_functions import LOG2_E
from ...backend.jit import kernel, stage
from ...backend.lanes import (
    LANES,
    Lanes,
    add_exp2,
    fma,
    gather,
    keep_alive,
    log,
    maximum,
    select_if_less,
    zeros,
)
from ...backend.parallel import Threads, try_run_parallel
from ...backend.tiles import Tile, get_tile_pointer, view_aligned_tile, view_tile
from ...core.arrays import Array

# The value of a state that cannot reach a required terminal state, and the cost of an action that
# does not exist.
UNREACHABLE_VALUE = -1e200
UNAVAILABLE_ACTION_COST = 1e250


class PackedTransitions(NamedTuple):
    n_actions: int
    slot_offsets: Array  # (tiles + 1,)
    successors: Array  # (slots, LANES)
    entry_offsets: Array  # (tiles × actions + 1,)
    entry_slots: Array  # (entries,): slot indices relative to the tile
    probabilities: Array  # (entries, LANES)
    source_offsets: Array  # (tiles + 1,)
    sources: Array  # (rows, LANES): indices of each state's occurrences in the flat `successors`
    max_slot_count: int  # the maximum over the tiles


class Sweep(NamedTuple):
    """A pass over the steps from `first_step` on. `values[k]` is V at step `first_step + k + 1`."""

    costs: Array  # (tiles, actions, LANES)
    discount: float
    is_tilted: bool  # model="paths": the backup averages exp V over the successors instead of V
    values: Array  # (steps + 1, states), with V at `first_step` in the last row; or one row for all
    n_steps: int
    first_step: int
    # Only the forward pass uses the remaining fields.
    is_adjoint: bool  # propagate the backward pass's adjoint instead of the state distribution
    start: Array  # (states,), at step 0
    flows: Array  # (2, slots + 1, LANES): the outflow of each slot, at even and odd steps
    visits: Array  # (tiles, actions, LANES)
    source_keys: Array  # sorted step × padded states + state
    source_flows: Array  # (keys, actions), added to those actions' flows


@stage
def _compute_action_values(
    table: PackedTransitions,
    sweep: Sweep,
    next_values: Array,
    tile: int,
    successor_values: Tile,
    q: Tile,
) -> Lanes:
    """Fill `successor_values` with each slot's V and `q` with each action's Q; return max Q."""
    first = table.slot_offsets[tile]
    probabilities = view_tile(table.probabilities, 0, 1)
    for slot in range(table.slot_offsets[tile + 1] - first):
        successor_values[slot] = gather(next_values, table.successors, first + slot)
    max_action_value = zeros(q) - UNAVAILABLE_ACTION_COST
    for action in range(table.n_actions):
        index = tile * table.n_actions + action
        total = zeros(q)
        low = table.entry_offsets[index]
        high = table.entry_offsets[index + 1]
        if sweep.is_tilted:
            max_successor_value = zeros(q) - UNAVAILABLE_ACTION_COST
            for e in range(low, high):
                max_successor_value = maximum(
                    max_successor_value,
                    select_if_less(
                        0,
                        probabilities[e],
                        successor_values[table.entry_slots[e]],
                        -UNAVAILABLE_ACTION_COST,
                    ),
                )
            for e in range(low, high):
                total = fma(
                    probabilities[e],
                    _compute_clamped_exp(
                        successor_values[table.entry_slots[e]] - max_successor_value
                    ),
                    total,
                )
            total = select_if_less(0, total, max_successor_value + log(total), 0)
            q[table.n_actions + action] = total
        else:
            for e in range(low, high):
                total = fma(probabilities[e], successor_values[table.entry_slots[e]], total)
        cost = view_tile(sweep.costs, 0, 1)[index]
        value = fma(sweep.discount, total, -cost)
        if sweep.is_tilted:
            value = select_if_less(
                cost,
                UNAVAILABLE_ACTION_COST,
                select_if_less(value, -1e100, UNREACHABLE_VALUE, value),
                -UNAVAILABLE_ACTION_COST,
            )
        q[action] = value
        max_action_value = maximum(value, max_action_value)
    return max_action_value


@stage
def _compute_clamped_exp(exponent: Lanes) -> Lanes:
    """exp(min(exponent, 700)), which cannot overflow. Callers multiply clamped lanes by zero."""
    return add_exp2(zeros(exponent), select_if_less(exponent, 700, exponent, 700) * LOG2_E)


@stage
def _exponentiate_and_sum(q: Tile, n_actions: int, max_action_value: Lanes) -> Lanes:
    """Replace each Q by exp(Q − max_action_value); return their sum, the softmax denominator."""
    total = zeros(q)
    for action in range(n_actions):
        q[action] = add_exp2(zeros(q), (q[action] - max_action_value) * LOG2_E)
        total += q[action]
    return total


@stage
def run_backward_step(
    table: PackedTransitions, sweep: Sweep, iteration: int, low: int, high: int, scratch: Array
) -> None:
    """One step of Ziebart's backward pass, in logarithms: V = ln Z.

    Q(s, a) = −cost(s, a) + γ E[V′(s′)], or −cost(s, a) + γ ln E[exp V′(s′)] if `is_tilted`, and
    V(s) = ln Σₐ exp Q(s, a). `iteration` counts steps backward from the sweep's last step.
    """
    successor_values = view_aligned_tile(scratch, 0, 1)
    q = view_aligned_tile(scratch, table.max_slot_count, 1)
    row = sweep.n_steps - 1 - iteration
    next_values = sweep.values[row]
    current_values = view_tile(sweep.values[row - 1], 0, 1)
    for tile in range(low, high):
        max_action_value = _compute_action_values(
            table, sweep, next_values, tile, successor_values, q
        )
        current_values[tile] = max_action_value + log(
            _exponentiate_and_sum(q, table.n_actions, max_action_value)
        )


@stage
def _find_lower_bound(keys: Array, key: int) -> int:
    low = 0
    high = len(keys)
    while low < high:
        middle = (low + high) // 2
        is_below = keys[middle] < key
        low = middle + 1 if is_below else low
        high = high if is_below else middle
    return low


@stage
def _propagate_flows(
    table: PackedTransitions,
    sweep: Sweep,
    tile: int,
    successor_values: Tile,
    q: Tile,
    outflows: Tile,
) -> None:
    """Add the action flows `q` to the visit counts, and distribute them over the tile's slots."""
    n = table.n_actions
    first = table.slot_offsets[tile]
    visits = view_tile(sweep.visits, 0, n)
    probabilities = view_tile(table.probabilities, 0, 1)
    for slot in range(first, table.slot_offsets[tile + 1]):
        outflows[slot] = 0
    for action in range(n):
        visits[tile, action] += q[action]
        flow = q[action] * sweep.discount
        index = tile * n + action
        for e in range(table.entry_offsets[index], table.entry_offsets[index + 1]):
            slot = table.entry_slots[e]
            probability = probabilities[e]
            if sweep.is_tilted and sweep.is_adjoint:
                probability *= _compute_clamped_exp(successor_values[slot] - q[n + action])
            outflows[first + slot] = fma(probability, flow, outflows[first + slot])


@stage
def run_forward_step(
    table: PackedTransitions, sweep: Sweep, iteration: int, low: int, high: int, scratch: Array
) -> None:
    """One step of Ziebart's forward pass: D[k, t + 1] = γ Σᵢ Σₐ D[i, t] π(a | i) P(k | i, a)."""
    n = table.n_actions
    step = sweep.first_step + iteration
    keys = sweep.source_keys
    successor_values = view_aligned_tile(scratch, 0, 1)
    q = view_aligned_tile(scratch, table.max_slot_count, 1)
    next_values = sweep.values[min(iteration, len(sweep.values) - 1)]
    source = _find_lower_bound(keys, step * len(next_values) + low * LANES)
    for tile in range(low, high):
        state_flow = view_tile(sweep.start, 0, 1)[tile] if step == 0 else zeros(q)
        for row in range(table.source_offsets[tile], table.source_offsets[tile + 1]):
            state_flow += gather(sweep.flows[1 - step % 2], table.sources, row)
        state_flow /= _exponentiate_and_sum(
            q, n, _compute_action_values(table, sweep, next_values, tile, successor_values, q)
        )
        for action in range(n):
            q[action] *= state_flow
        while source < len(keys) and keys[source] < step * len(next_values) + (tile + 1) * LANES:
            for action in range(n):
                get_tile_pointer(q, action)[keys[source] % LANES] += sweep.source_flows[
                    source, action
                ]
            source += 1
        _propagate_flows(
            table, sweep, tile, successor_values, q, view_tile(sweep.flows[step % 2], 0, 1)
        )


@kernel
def run_pass(
    table: PackedTransitions, sweep: Sweep, forward: bool, low: int, high: int,
    first: int, last: int, threads: Threads,
) -> None:  # fmt: skip
    """Steps `first` to `last` of a pass, on tiles `low` to `high`. Parallel over tiles."""
    scratch = np.empty((table.max_slot_count + 2 * table.n_actions + 1) * LANES)
    for iteration in range(first, last):
        if try_run_parallel(
            threads, (table, sweep, forward), low, high, (iteration, iteration + 1)
        ):
            continue
        if forward:
            run_forward_step(table, sweep, iteration, low, high, scratch)
        else:
            run_backward_step(table, sweep, iteration, low, high, scratch)
    keep_alive(scratch)


@kernel
def compute_log_policy(
    table: PackedTransitions, sweep: Sweep, rows: Array, states: Array, out: Array
) -> None:
    """out[i, a] = ln π(a | states[i]), one step before `values[rows[i]]`. Sorted queries are fastest."""
    n = table.n_actions
    scratch = np.empty((table.max_slot_count + 3 * n + 1) * LANES)
    successor_values = view_aligned_tile(scratch, 0, 1)
    q = view_aligned_tile(scratch, table.max_slot_count, 1)
    log_policy = view_aligned_tile(scratch, table.max_slot_count + 2 * n, 1)
    for i in range(len(states)):
        tile = states[i] // LANES
        if i == 0 or rows[i] != rows[i - 1] or tile != states[i - 1] // LANES:
            max_action_value = _compute_action_values(
                table, sweep, sweep.values[rows[i]], tile, successor_values, q
            )
            for action in range(n):
                log_policy[action] = q[action] - max_action_value
            log_normalizer = log(_exponentiate_and_sum(q, n, max_action_value))
            for action in range(n):
                log_policy[action] -= log_normalizer
        for action in range(n):
            out[i, action] = get_tile_pointer(log_policy, action)[states[i] % LANES]
    keep_alive(scratch)
