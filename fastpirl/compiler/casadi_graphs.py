"""Conversion of expression graphs to and from CasADi's, which differentiates them.

Importing this module imports CasADi, which a process with a warm disk cache never needs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import casadi

from ..core.expression_graph import LEAVES, PREDICATES, Graph, GraphBuilder, get_operands

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: getattr(casadi, f"logic_{name}") for name in ("and", "or", "not")},
    "div": operator.truediv,
    "abs": casadi.fabs,
    "select": casadi.if_else,
}
_IMPORTED_NAMES = (
    "add sub mul div neg lt le eq ne and or not sqrt floor copysign fmod pow exp expm1 log log1p "
    "sin cos tan asin acos atan2 sinh cosh tanh asinh acosh atanh erf"
)
_OPCODES = {getattr(casadi, f"OP_{name.upper()}"): name for name in _IMPORTED_NAMES.split()}
_OPCODES |= {casadi.OP_FABS: "abs", casadi.OP_CONSTPOW: "pow"}
# CasADi's other operations in terms of ours. An integer is an operand's position, and a float a constant.
_EXPANSIONS: dict[int, Any] = {
    casadi.OP_ASSIGN: 0,
    casadi.OP_SQ: ("mul", 0, 0),
    casadi.OP_TWICE: ("add", 0, 0),
    casadi.OP_INV: ("div", 1.0, 0),
    casadi.OP_ATAN: ("atan2", 0, 1.0),
    casadi.OP_CEIL: ("neg", ("floor", ("neg", 0))),
    casadi.OP_SIGN: ("sub", ("lt", 0.0, 0), ("lt", 0, 0.0)),
    casadi.OP_FMIN: ("select", ("lt", 1, 0), 1, 0),
    casadi.OP_FMAX: ("select", ("lt", 0, 1), 1, 0),
    casadi.OP_HYPOT: ("sqrt", ("add", ("mul", 0, 0), ("mul", 1, 1))),
    casadi.OP_IF_ELSE_ZERO: ("select", 0, 1, 0.0),
}
# Operations whose value or derivative may not be finite, and an operand at which both are.
_SAFE_OPERANDS = {
    **dict.fromkeys(("div", "sqrt", "fmod", "pow", "log", "log1p", "atan2"), 0.5),
    **dict.fromkeys(("exp", "expm1", "sinh", "cosh", "asin", "acos", "atanh"), 0.5),
    "acosh": 2.0,
}


def import_expression(
    builder: GraphBuilder, inputs: Any, outputs: Any, input_nodes: Sequence[int]
) -> list[int]:
    """Add the SX vector `outputs` to a graph, with `input_nodes` for the symbols of `inputs`."""
    function = casadi.Function("expression", [inputs], [casadi.densify(outputs)])
    registers: dict[int, int] = {}
    results = [0] * function.nnz_out(0)

    def add_expansion(expression: Any, operands: list[int]) -> int:
        if isinstance(expression, tuple):
            parts = (add_expansion(part, operands) for part in expression[1:])
            return builder.add_operation(expression[0], *parts)
        return (
            operands[expression]
            if isinstance(expression, int)
            else builder.add_constant(expression)
        )

    for k in range(function.n_instructions()):
        opcode = function.instruction_id(k)
        sources = function.instruction_input(k)
        target = function.instruction_output(k)
        if opcode == casadi.OP_OUTPUT:
            results[target[1]] = registers[sources[0]]
        elif opcode == casadi.OP_INPUT:
            registers[target[0]] = input_nodes[sources[1]]
        elif opcode == casadi.OP_CONST:
            registers[target[0]] = builder.add_constant(function.instruction_constant(k))
        elif opcode in _OPCODES:
            registers[target[0]] = builder.add_operation(
                _OPCODES[opcode], *(registers[i] for i in sources)
            )
        elif opcode in _EXPANSIONS:
            registers[target[0]] = add_expansion(
                _EXPANSIONS[opcode], [registers[i] for i in sources]
            )
        else:
            name = next(
                n for n in dir(casadi) if n.startswith("OP_") and getattr(casadi, n) == opcode
            )
            raise TypeError(f"CasADi's operation {name} is not supported")
    return results


def _apply_operator(name: str, operands: list[Any]) -> Any:
    return (_OPERATORS.get(name) or getattr(casadi, name))(*operands)


def _compute_usage_conditions(graph: Graph, values: list[Any]) -> list[Any]:
    """For each node, when a derivative flows through it: True if always, and None if never."""
    conditions: list[Any] = [None] * len(graph.nodes)
    for index in graph.outputs:
        conditions[index] = True

    def add_usage(index: int, condition: Any) -> None:
        previous = conditions[index]
        if previous is None or condition is True:
            conditions[index] = condition
        elif previous is not True and previous is not condition:
            conditions[index] = casadi.logic_or(previous, condition)

    for index, node in reversed(list(enumerate(graph.nodes))):
        if conditions[index] is None or node[0] in PREDICATES:
            continue
        if node[0] != "select":
            for operand in get_operands(node):
                add_usage(operand, conditions[index])
            continue
        for operand, is_taken in zip(
            node[2:], (values[node[1]], casadi.logic_not(values[node[1]])), strict=True
        ):
            is_always_used = conditions[index] is True
            add_usage(
                operand,
                is_taken if is_always_used else casadi.logic_and(conditions[index], is_taken),
            )
    return conditions


def export_graph(graph: Graph, leaves: dict[str, Any]) -> Any:
    """The outputs as an SX vector that is safe to differentiate. `leaves` holds each kind's symbols.

    Reverse mode multiplies the partial derivatives of a branch not taken by zero, which leaves a NaN.
    So where its result is unused, an operation gets an operand at which it is finite. The square root
    of zero, as in the norm of a zero vector, gets the subgradient zero.
    """
    values: list[Any] = []
    for node in graph.nodes:
        if node[0] == "constant":
            values.append(casadi.SX(float.fromhex(node[1])))
        elif node[0] in LEAVES:
            values.append(leaves[node[0]][node[1]])
        else:
            values.append(_apply_operator(node[0], [values[i] for i in node[1:]]))
    conditions = _compute_usage_conditions(graph, values)
    guarded = list(values)
    for index, (name, *indices) in enumerate(graph.nodes):
        if name in LEAVES or name in PREDICATES or conditions[index] is None:
            continue
        operands = [guarded[i] for i in indices]
        if name in _SAFE_OPERANDS and conditions[index] is not True:
            operands = [
                operand
                if operand.is_constant()
                else casadi.if_else(conditions[index], operand, _SAFE_OPERANDS[name])
                for operand in operands
            ]
        if name == "sqrt" or (
            name == "pow" and operands[1].is_constant() and float(operands[1]) > 0
        ):
            is_nonzero = casadi.ne(operands[0], 0)
            operands[0] = casadi.if_else(is_nonzero, operands[0], 1)
            guarded[index] = casadi.if_else(is_nonzero, _apply_operator(name, operands), 0)
        elif name == "atan2":
            operands[1] += casadi.logic_and(casadi.eq(operands[0], 0), casadi.eq(operands[1], 0))
            guarded[index] = _apply_operator(name, operands)
        elif any(operand is not values[i] for operand, i in zip(operands, indices, strict=True)):
            guarded[index] = _apply_operator(name, operands)
    return casadi.vertcat(*(guarded[index] for index in graph.outputs))


def import_function(function: Any, n_states: int, n_inputs: int, n_args: int) -> Graph:
    """The graph of a `casadi.Function` of (x, u) or (x, u, args). Its results are laid end to end."""
    sizes = [function.numel_in(i) for i in range(function.n_in())]
    if sizes not in ([n_states, n_inputs, n_args], [n_states, n_inputs] * (n_args == 0)):
        raise TypeError(
            f"{function.name()} has inputs of sizes {sizes}, but must take (x, u) or (x, u, args) "
            f"with {n_states} states, {n_inputs} controls and {n_args} args"
        )
    inputs = [casadi.SX.sym("input", *function.size_in(i)) for i in range(len(sizes))]
    try:
        results = function.call(inputs, True, False)
    except RuntimeError as error:
        raise TypeError(
            f"{function.name()} cannot be expanded to scalar (SX) operations"
        ) from error
    builder = GraphBuilder()
    nodes = [builder.add_node("point", i) for i in range(n_states + n_inputs)]
    nodes += [builder.add_node("arg", i) for i in range(n_args)]
    # Row-major, as NumPy lays out a matrix of args.
    symbols = casadi.vertcat(*(casadi.vec(symbol.T) for symbol in inputs))
    return builder.build_graph(import_expression(builder, symbols, casadi.veccat(*results), nodes))


def differentiate_graph(
    graph: Graph, point_size: int, n_args: int, order: int, includes_args: bool
) -> tuple[Graph, list[tuple[int, int]]]:
    """A graph of derivatives by the point and, if `includes_args`, by the args, and their sparsity pattern.

    Order 1 gives the outputs, then the Jacobian's nonzeros (output, variable). Its point is (t, point).
    Order 2 gives the nonzeros (i, j ≤ i) of the Hessian of multipliers · outputs. Its point is
    (multipliers, t, point).
    """
    multipliers = casadi.SX.sym("multiplier", len(graph.outputs) * (order == 2))
    leaves = {
        "time": casadi.SX.sym("t"),
        "point": casadi.SX.sym("point", point_size),
        "arg": casadi.SX.sym("arg", n_args),
    }
    outputs = export_graph(graph, leaves)
    variables = casadi.vertcat(leaves["point"], leaves["arg"]) if includes_args else leaves["point"]
    if order == 1:
        derivative = casadi.jacobian(outputs, variables)
    else:
        derivative = casadi.tril(casadi.hessian(casadi.dot(multipliers, outputs), variables)[0])
    builder = GraphBuilder()
    nodes = [builder.add_node("point", i) for i in range(multipliers.numel() + 1 + point_size)]
    nodes += [builder.add_node("arg", i) for i in range(n_args)]
    n_values = len(graph.outputs) * (order == 1)
    results = import_expression(
        builder,
        casadi.vertcat(multipliers, *leaves.values()),
        casadi.vertcat(*([outputs] if order == 1 else []), casadi.vec(derivative.nz[:])),
        nodes,
    )
    entries = zip(
        zip(*derivative.sparsity().get_triplet(), strict=True), results[n_values:], strict=True
    )
    nonzeros = {position: node for position, node in entries if builder.constants.get(node) != 0}
    return builder.build_graph([*results[:n_values], *nonzeros.values()]), list(nonzeros)
