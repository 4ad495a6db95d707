"""Scalar expression graphs: the form in which a traced function is compiled and differentiated."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

# An operation's name, then its operands' node indices. A leaf holds an input index or a constant's hex text.
Node = tuple[Any, ...]
LEAVES = ("constant", "time", "point", "arg")
PREDICATES = ("lt", "le", "eq", "ne", "and", "or", "not")
COMMUTATIVE = ("add", "mul", "eq", "ne", "and", "or")
# Each operation on floats, for constant folding. "select" takes (condition, if true, if false).
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "copysign", "fmod", "pow")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "atan2")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "div": np.divide,
    "erf": math.erf,
    "select": np.where,
}


class Graph(NamedTuple):
    """Nodes in evaluation order, each of which an output depends on."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


def get_operands(node: Node) -> tuple[int, ...]:
    return () if node[0] in LEAVES else node[1:]


class GraphBuilder:
    """Builds a graph with common subexpressions shared and constants folded.

    Every rewrite gives the same floating-point result, except that 0 × x is 0 for any x.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[int, float] = {}
        self._indices: dict[Node, int] = {}

    def add_node(self, *node: Any) -> int:
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def add_constant(self, value: float) -> int:
        index = self.add_node("constant", float(value).hex())
        self.constants[index] = float(value)
        return index

    def add_operation(self, name: str, *operands: int) -> int:
        values = [self.constants.get(operand) for operand in operands]
        if None not in values:
            with np.errstate(all="ignore"):
                return self.add_constant(OPERATIONS[name](*values))
        simplified = self._simplify_operation(name, operands, values)
        if simplified is not None:
            return simplified
        return self.add_node(name, *(sorted(operands) if name in COMMUTATIVE else operands))

    def _get_negated_operand(self, index: int) -> int | None:
        node = self.nodes[index]
        return node[1] if node[0] == "neg" else None

    def _simplify_operation(
        self, name: str, operands: tuple[int, ...], values: list[float | None]
    ) -> int | None:
        if name == "neg":
            return self._get_negated_operand(operands[0])
        if name == "select":
            if values[0] is not None:
                return operands[1] if values[0] else operands[2]
            return operands[1] if operands[1] == operands[2] else None
        if name == "div" and values[1] == 1:
            return operands[0]
        if name == "sub":
            if values[1] == 0:
                return operands[0]
            if values[0] == 0:
                return self.add_operation("neg", operands[1])
            negated = self._get_negated_operand(operands[1])
            return None if negated is None else self.add_operation("add", operands[0], negated)
        for first, second in ((0, 1), (1, 0)) if name in ("add", "mul") else ():
            other = operands[second]
            negated = self._get_negated_operand(operands[first])
            if values[first] == (name == "mul"):
                return other
            if name == "add":
                if negated is not None:
                    return self.add_operation("sub", other, negated)
            elif values[first] == 0:
                return self.add_constant(0.0)
            elif values[first] == -1:
                return self.add_operation("neg", other)
            elif negated is not None:
                return self.add_operation("neg", self.add_operation("mul", negated, other))
        return None

    def build_graph(self, outputs: Sequence[int]) -> Graph:
        """The nodes that `outputs` depend on, renumbered."""
        live = set(outputs)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(get_operands(self.nodes[index]))
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        nodes = tuple(
            node if node[0] in LEAVES else (node[0], *(renumbered[i] for i in node[1:]))
            for node in map(self.nodes.__getitem__, renumbered)
        )
        return Graph(nodes, tuple(renumbered[output] for output in outputs))
