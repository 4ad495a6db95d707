"""Straight-line arithmetic, written as Python expressions and emitted as LLVM instructions.

A function of `Traced` values serves scalars and vectors, in either precision, from one source.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

DOUBLE = ir.DoubleType()
SINGLE = ir.FloatType()
WORD = ir.IntType(64)


def _get_element_type(ir_type: Any) -> Any:
    return ir_type.element if isinstance(ir_type, ir.VectorType) else ir_type


def _get_intrinsic_suffix(ir_type: Any) -> str:
    prefix = f"v{ir_type.count}" if isinstance(ir_type, ir.VectorType) else ""
    return prefix + _get_element_type(ir_type).intrinsic_name


def broadcast_scalar(builder: Any, scalar: Any, count: int) -> Any:
    """A vector with `scalar` in each of `count` lanes."""
    index_type = ir.IntType(32)
    undefined = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(undefined, scalar, index_type(0))
    return builder.shuffle_vector(
        first, undefined, ir.Constant(ir.VectorType(index_type, count), None)
    )


@dataclass(frozen=True)
class Traced:
    """A float or an unsigned integer, or a vector of them, inside the function being built."""

    builder: Any
    value: Any

    @property
    def is_float(self) -> bool:
        return _get_element_type(self.value.type) in (DOUBLE, SINGLE)

    @property
    def is_single(self) -> bool:
        return _get_element_type(self.value.type) == SINGLE

    def _build_matching_type(self, element: Any) -> Any:
        ir_type = self.value.type
        return (
            ir.VectorType(element, ir_type.count) if isinstance(ir_type, ir.VectorType) else element
        )

    def coerce_operand(self, other: Traced | float) -> Traced:
        """`other`, as a value of this one's type if it is a Python number."""
        if isinstance(other, Traced):
            return other
        ir_type = self.value.type
        number = _get_element_type(ir_type)(float(other) if self.is_float else other)
        if isinstance(ir_type, ir.VectorType):
            number = broadcast_scalar(self.builder, number, ir_type.count)
        return Traced(self.builder, number)

    def _emit_instruction(self, instruction: str, *operands: Any) -> Traced:
        return Traced(self.builder, getattr(self.builder, instruction)(*operands))

    def _emit_binary(self, instruction: str, other: Traced | float) -> Traced:
        return self._emit_instruction(instruction, self.value, self.coerce_operand(other).value)

    def call_intrinsic(self, name: str, *others: Traced | float) -> Traced:
        """The LLVM intrinsic `name` of this value and `others`."""
        ir_type = self.value.type
        signature = ir.FunctionType(ir_type, [ir_type] * (1 + len(others)))
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.{name}.{_get_intrinsic_suffix(ir_type)}"
        )
        return self._emit_instruction(
            "call", function, [self.value, *(self.coerce_operand(o).value for o in others)]
        )

    def fma(self, factor: Traced | float, addend: Traced | float) -> Traced:
        return self.call_intrinsic("fmuladd", factor, addend)

    def where(self, if_true: Traced, if_false: Traced | float) -> Traced:
        return self._emit_instruction(
            "select", self.value, if_true.value, if_true.coerce_operand(if_false).value
        )

    def maximum(self, bound: Traced | float) -> Traced:
        """The larger of this value and `bound`; a NaN in this value propagates."""
        return (self < bound).where(self.coerce_operand(bound), self)

    def minimum(self, bound: Traced | float) -> Traced:
        """The smaller of this value and `bound`; a NaN in this value propagates."""
        return (self > bound).where(self.coerce_operand(bound), self)

    def shuffle_lanes(self, lanes: Iterable[int], other: Traced | None = None) -> Traced:
        """A vector of the given lanes; those of `other` are numbered after this one's."""
        indices = list(lanes)
        mask = ir.VectorType(ir.IntType(32), len(indices))(indices)
        return self._emit_instruction("shuffle_vector", self.value, (other or self).value, mask)

    def cast_precision(self, element: Any) -> Traced:
        """Convert float32 to float64 or the reverse; `element` is the target's element type."""
        return self._emit_instruction(
            "fpext" if self.is_single else "fptrunc", self.value, self._build_matching_type(element)
        )

    def to_bits(self) -> Traced:
        width = 32 if self.is_single else 64
        return self._emit_instruction(
            "bitcast", self.value, self._build_matching_type(ir.IntType(width))
        )

    def from_bits(self) -> Traced:
        element = SINGLE if _get_element_type(self.value.type).width == 32 else DOUBLE
        return self._emit_instruction("bitcast", self.value, self._build_matching_type(element))

    def __add__(self, other: Traced | float) -> Traced:
        return self._emit_binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Traced | float) -> Traced:
        return self._emit_binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Traced | float) -> Traced:
        return self._emit_binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Traced | float) -> Traced:
        return self._emit_binary("fdiv", other)

    def __neg__(self) -> Traced:
        return self._emit_instruction("fneg", self.value)

    def __abs__(self) -> Traced:
        return self.call_intrinsic("fabs")

    def __and__(self, other: Traced | int) -> Traced:
        return self._emit_binary("and_", other)

    def __or__(self, other: Traced | int) -> Traced:
        return self._emit_binary("or_", other)

    def __xor__(self, other: Traced | int) -> Traced:
        return self._emit_binary("xor", other)

    def __lshift__(self, other: int) -> Traced:
        return self._emit_binary("shl", other)

    def __rshift__(self, other: int) -> Traced:
        return self._emit_binary("lshr", other)

    def _emit_comparison(self, predicate: str, other: Traced | float) -> Traced:
        instruction = "fcmp_ordered" if self.is_float else "icmp_unsigned"
        return self._emit_instruction(
            instruction, predicate, self.value, self.coerce_operand(other).value
        )

    def __lt__(self, other: Traced | float) -> Traced:
        return self._emit_comparison("<", other)

    def __gt__(self, other: Traced | float) -> Traced:
        return self._emit_comparison(">", other)
