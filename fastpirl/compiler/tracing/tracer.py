"""Runs a function of (t, x, u, args) on symbols, once for each execution path, and merges the paths."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...backend.callbacks import MAX_TUPLE_LENGTH, CallbackSignature
from ...backend.records import get_record_class
from ...core.expression_graph import LEAVES, Graph, get_operands
from .arrays import to_object_array, to_symbol_arrays
from .isolation import Isolation
from .symbols import Symbol, Trace, UntraceableError

MAX_PATHS = 4096
MAX_ARGS = 20_000
# Python's recursion limit bounds how far a select is pushed towards the inputs.
MAX_MERGE_DEPTH = 100


def build_args(shape: tuple[Any, ...], values: Iterator[Any], to_array: Callable[..., Any]) -> Any:
    """The args as a user's function gets them, from their values laid end to end."""
    if shape and isinstance(shape[0], tuple):
        names, shapes = zip(*shape, strict=True)
        return get_record_class(names)._make(build_args(part, values, to_array) for part in shapes)
    items = tuple(itertools.islice(values, math.prod(shape)))
    if len(shape) > 1 or len(items) > MAX_TUPLE_LENGTH:
        return to_array(items).reshape(shape)
    return items if shape else items[0]


def flatten_result(result: Any) -> list[Any]:
    """The scalars of a number, a vector, or a tuple or list of those."""
    if isinstance(result, np.ndarray):
        if sum(size > 1 for size in result.shape) > 1:
            raise TypeError(f"expected a vector, got an array of shape {result.shape}")
        result = result.ravel().tolist()
    if isinstance(result, list | tuple):
        return [value for item in result for value in flatten_result(item)]
    return [result]


def _has_dependency(trace: Trace, index: int, dependency: int) -> bool:
    pending = [index]
    visited = {index}
    while pending:
        operands = {
            i for i in get_operands(trace.nodes[pending.pop()]) if i >= dependency
        } - visited
        visited |= operands
        pending += operands
    return dependency in visited


def _merge_paths(
    trace: Trace, condition: int, if_true: list[int], if_false: list[int]
) -> list[int]:
    """Selects between two paths' outputs, placed where the paths differ.

    select(c, f(a), f(b)) becomes f(select(c, a, b)). So k independent branches give a graph of size
    O(k), although they have 2ᵏ paths.
    """
    if len(if_true) != len(if_false):
        raise TypeError(f"its branches return {len(if_true)} and {len(if_false)} values")
    merged: dict[tuple[int, int], int] = {}

    def merge_nodes(first: int, second: int, depth: int) -> int:
        if first == second or (first, second) in merged:
            return merged.get((first, second), first)
        name, *left = trace.nodes[first]
        other_name, *right = trace.nodes[second]
        is_comparable = name == other_name and name not in LEAVES and depth < MAX_MERGE_DEPTH
        if not is_comparable or _has_dependency(trace, max(first, second), min(first, second)):
            return trace.add_operation("select", condition, first, second)
        if name in ("add", "mul") and (left[0] == right[1] or left[1] == right[0]):
            right.reverse()
        operands = map(functools.partial(merge_nodes, depth=depth + 1), left, right)
        merged[first, second] = trace.add_operation(name, *operands)
        return merged[first, second]

    return [merge_nodes(*pair, 0) for pair in zip(if_true, if_false, strict=True)]


def trace_function(function: Callable[..., Any], signature: CallbackSignature) -> Graph:
    """The function's graph. Raises `UntraceableError`, with the reason, if there is none."""
    if signature.n_args > MAX_ARGS:
        raise UntraceableError(f"its args have over {MAX_ARGS:,} entries")
    trace = Trace()
    time = Symbol(trace, trace.add_node("time", 0))
    point_size = signature.n_states + signature.n_inputs
    point = tuple(Symbol(trace, trace.add_node("point", i)) for i in range(point_size))
    args = [Symbol(trace, trace.add_node("arg", i)) for i in range(signature.n_args)]
    path_counter = itertools.count(1)

    def trace_paths(forced_outcomes: dict[int, bool]) -> list[int]:
        if next(path_counter) > MAX_PATHS:
            raise UntraceableError(f"its branches make over {MAX_PATHS:,} execution paths")
        trace.outcomes = outcomes = dict(forced_outcomes)
        result = Isolation(is_symbolic=True).copy_value(function)(
            time,
            point[: signature.n_states],
            point[signature.n_states :],
            build_args(
                signature.args_shape, iter(args), lambda v: to_symbol_arrays(to_object_array(v))
            ),
        )
        outputs = [trace.to_index(value) for value in flatten_result(result)]
        decisions = list(outcomes.items())
        for depth in reversed(range(len(forced_outcomes), len(decisions))):
            condition = decisions[depth][0]
            alternative = trace_paths(dict(decisions[:depth]) | {condition: False})
            outputs = _merge_paths(trace, condition, outputs, alternative)
        return outputs

    try:
        with np.errstate(all="ignore"):
            return trace.build_graph(trace_paths({}))
    except Exception as error:
        raise UntraceableError(f"it raises {type(error).__name__}: {error}") from error
