"""Symbolic scalars, whose operators add nodes to a graph."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ...core.expression_graph import PREDICATES, GraphBuilder

MAX_BRANCH_DEPTH = 64
MAX_NODES = 1_000_000
MAX_UNROLLED_POWER = 64
CONSTANT_TYPES = (float, int, np.floating, np.integer, np.bool_)


class UntraceableError(BaseException):
    """The function does something that a graph cannot hold. A user's `except Exception` does not catch it."""


class Trace(GraphBuilder):
    """A graph, and the outcome of each symbolic condition on the execution path being traced."""

    def __init__(self) -> None:
        super().__init__()
        self.outcomes: dict[int, bool] = {}
        self.operation_count = 0

    def decide_condition(self, index: int) -> bool:
        """The outcome on this path. A new condition is true; the tracer runs its other path later."""
        name, *operands = self.nodes[index]
        # Complementary conditions share one decision, so that `if a < b … elif a >= b` has two paths.
        if name == "not":
            return not self.decide_condition(operands[0])
        if name == "le":
            return not self.decide_condition(self.add_operation("lt", *operands[::-1]))
        if name == "ne":
            return not self.decide_condition(self.add_operation("eq", *operands))
        if name not in PREDICATES:
            return not self.decide_condition(self.add_operation("eq", index, self.add_constant(0)))
        if len(self.outcomes) >= MAX_BRANCH_DEPTH:
            raise UntraceableError("the length of a loop depends on t, x, u or args")
        return self.outcomes.setdefault(index, True)

    def to_index(self, value: Any) -> int:
        if type(value) is Symbol:
            return value.index
        if not isinstance(value, CONSTANT_TYPES):
            raise TypeError(f"expected a real number, got {type(value).__name__}")
        return self.add_constant(float(value))


def apply_operation(name: str, *operands: Any) -> Any:
    """A graph operation on symbols and numbers. The result is a float if it folds to a constant."""
    trace = (
        next((operand.trace for operand in operands if type(operand) is Symbol), None) or Trace()
    )
    trace.operation_count += 1
    if trace.operation_count > MAX_NODES:
        raise UntraceableError(f"it takes over {MAX_NODES:,} operations, counting every branch")
    index = trace.add_operation(name, *map(trace.to_index, operands))
    return trace.constants[index] if index in trace.constants else Symbol(trace, index)


def select_value(condition: Any, if_true: Any, if_false: Any) -> Any:
    return apply_operation("select", condition, if_true, if_false)


def compute_power(base: Any, exponent: Any) -> Any:
    if type(exponent) is Symbol:
        return apply_operation("pow", base, exponent)
    if exponent == 0.5:
        return apply_operation("sqrt", base)
    if abs(exponent) > MAX_UNROLLED_POWER or exponent % 1:
        return apply_operation("pow", base, exponent)
    if exponent <= 0:
        return 1 / compute_power(base, -exponent) if exponent else 1.0
    half = compute_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def compute_modulo(dividend: Any, divisor: Any) -> Any:
    """Python's remainder, which has the sign of the divisor."""
    remainder = apply_operation("fmod", dividend, divisor)
    has_wrong_sign = select_value(divisor < 0, remainder > 0, remainder < 0)
    return select_value(has_wrong_sign, remainder + divisor, remainder)


def compute_floor_quotient(dividend: Any, divisor: Any) -> Any:
    return apply_operation("floor", (dividend - compute_modulo(dividend, divisor)) / divisor + 0.5)


def round_half_even(value: Any) -> Any:
    lower = apply_operation("floor", value)
    is_odd = apply_operation("floor", lower / 2) * 2 != lower
    return lower + select_value(is_odd, value - lower >= 0.5, value - lower > 0.5)


def _build_operator(operation: str | Callable[..., Any], is_reflected: bool = False) -> Any:
    def apply_operator(self: Symbol, other: Any) -> Any:
        if type(other) is not Symbol and not isinstance(other, CONSTANT_TYPES):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        if isinstance(operation, str):
            return apply_operation(operation, *operands)
        return operation(*operands)

    return apply_operator


class Symbol:
    """A real number that depends on the inputs. A comparison gives a symbol that is 0 or 1."""

    __slots__ = ("index", "trace")

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace = trace
        self.index = index

    __add__ = __radd__ = _build_operator("add")
    __mul__ = __rmul__ = _build_operator("mul")
    __and__ = __rand__ = _build_operator("and")
    __or__ = __ror__ = _build_operator("or")
    __ne__ = __xor__ = __rxor__ = _build_operator("ne")
    __eq__ = _build_operator("eq")
    __sub__ = _build_operator("sub")
    __rsub__ = _build_operator("sub", is_reflected=True)
    __truediv__ = _build_operator("div")
    __rtruediv__ = _build_operator("div", is_reflected=True)
    __pow__ = _build_operator(compute_power)
    __rpow__ = _build_operator(compute_power, is_reflected=True)
    __mod__ = _build_operator(compute_modulo)
    __rmod__ = _build_operator(compute_modulo, is_reflected=True)
    __floordiv__ = _build_operator(compute_floor_quotient)
    __rfloordiv__ = _build_operator(compute_floor_quotient, is_reflected=True)
    __lt__ = _build_operator("lt")
    __gt__ = _build_operator("lt", is_reflected=True)
    __le__ = _build_operator("le")
    __ge__ = _build_operator("le", is_reflected=True)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return apply_operation("neg", self)

    def __abs__(self) -> Any:
        return apply_operation("abs", self)

    def __invert__(self) -> Any:
        return apply_operation("not", self)

    def __floor__(self) -> Any:
        return apply_operation("floor", self)

    def __ceil__(self) -> Any:
        return -apply_operation("floor", -self)

    def __trunc__(self) -> Any:
        return apply_operation("copysign", apply_operation("floor", abs(self)), self)

    def __round__(self, n_digits: int = 0) -> Any:
        return round_half_even(self * 10.0**n_digits) / 10.0**n_digits

    def __bool__(self) -> bool:
        return self.trace.decide_condition(self.index)

    def __pos__(self, *_: Any) -> Symbol:
        return self

    __copy__ = __deepcopy__ = conjugate = item = __pos__

    def __index__(self) -> NoReturn:
        raise UntraceableError("an index or the length of a loop depends on t, x, u or args")

    def __float__(self) -> NoReturn:
        raise UntraceableError("it passes t, x, u or args to a function that takes only floats")

    __int__ = __hash__ = __index__
    __reduce__ = __float__

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        return self.apply_ufunc(*arguments, **options)

    # Set by `arrays`, which depends on this module.
    apply_ufunc: Callable[..., Any]


numbers.Real.register(Symbol)
