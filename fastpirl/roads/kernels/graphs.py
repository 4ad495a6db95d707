"""Shortest paths and random walks on the graph whose vertices are links and whose edges are turns."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from ...backend.jit import kernel
from ...core.arrays import Array


class Graph(NamedTuple):
    from_link: Array
    to_link: Array
    out_offsets: Array
    out_turns: Array
    in_offsets: Array
    in_turns: Array


@kernel
def build_shortest_path_tree(
    graph: Graph, costs: Array, destination: int, origins: Array
) -> tuple[Array, Array, Array]:
    """Dijkstra's algorithm backward from `destination`, until `origins` (all if empty) are settled.

    Returns each link's cost-to-go and next turn, and the links in the order they were settled.
    """
    n = len(graph.in_offsets) - 1
    costs_to_go = np.full(n, math.inf)
    next_turns = np.full(n, -1)
    order = np.empty(n, np.int64)
    is_origin = np.zeros(n, np.bool_)
    unsettled_count = 0
    settled_count = 0
    for link in origins:
        unsettled_count = unsettled_count + (not is_origin[link])
        is_origin[link] = True
    costs_to_go[destination] = 0.0
    queue = [(0.0, destination)]
    while len(queue) and (unsettled_count or len(origins) == 0):
        cost_to_go, link = heapq.heappop(queue)
        if cost_to_go > costs_to_go[link]:
            continue
        order[settled_count] = link
        settled_count = settled_count + 1
        unsettled_count = unsettled_count - is_origin[link]
        for turn in graph.in_turns[graph.in_offsets[link] : graph.in_offsets[link + 1]]:
            predecessor = graph.from_link[turn]
            if cost_to_go + costs[turn] < costs_to_go[predecessor]:
                costs_to_go[predecessor] = cost_to_go + costs[turn]
                next_turns[predecessor] = turn
                heapq.heappush(queue, (costs_to_go[predecessor], predecessor))
    return costs_to_go, next_turns, order[:settled_count]


@kernel
def trace_path_to_root(graph: Graph, next_turns: Array, link: int) -> Array:
    """The turns from `link` to the root of a tree."""
    turns = [0][:0]
    while next_turns[link] >= 0:
        turns.append(next_turns[link])
        link = graph.to_link[next_turns[link]]
    return np.array(turns)


@kernel
def accumulate_tree_flows(
    graph: Graph, next_turns: Array, order: Array, link_flows: Array, flows: Array
) -> None:
    """Propagate `link_flows` along the tree to its root, and add them to the turns' `flows`."""
    for link in order[:0:-1]:
        flows[next_turns[link]] += link_flows[link]
        link_flows[graph.to_link[next_turns[link]]] += link_flows[link]


@kernel
def sample_random_walk(
    graph: Graph, costs: Array, log_z: Array, link: int, destination: int, uniforms: Array
) -> Array:
    """The links of a random route after `link`, until `destination` or the end of `uniforms`."""
    links = [0][:0]
    for remainder in uniforms:
        if link == destination:
            break
        current_link = link
        for turn in graph.out_turns[
            graph.out_offsets[current_link] : graph.out_offsets[current_link + 1]
        ]:
            probability = math.exp(log_z[graph.to_link[turn]] - log_z[current_link] - costs[turn])
            if probability > 0 and remainder >= 0:
                link = graph.to_link[turn]
                remainder = remainder - probability
        links.append(link)
    return np.array(links)
