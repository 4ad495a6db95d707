"""Machine code for an expression graph, with one sample in each vector lane.

The function has the signature of every callback: (t, point, args, out, count), in Numba's calling
convention. Row i of `point` and of `out` begins at i × stride.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from ..core.expression_graph import LEAVES, Graph, get_operands
from . import elementary_functions as elementary
from .ir_values import DOUBLE, WORD, Traced, broadcast_scalar

ENTRY_NAME = "evaluate_graph"
_POINTER = DOUBLE.as_pointer()
_STATUS = ir.IntType(32)
# The first two are Numba's pointers to the result and to an exception.
_FUNCTION_TYPE = ir.FunctionType(_STATUS, [_POINTER] * 2 + [DOUBLE] + [_POINTER] * 3 + [WORD])
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_RELATIONS = {"lt": "<", "le": "<=", "eq": "=="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "copysign": "copysign"}
_FORMULAS: dict[str, Callable[..., Traced]] = {
    "exp": elementary.exp,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "atan2": elementary.atan2,
}


@cache
def _get_processor() -> tuple[str, str, str]:
    """The triple, name and features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


def _build_target_machine() -> Any:
    triple, name, features = _get_processor()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=name, features=features, opt=1, jit=True)


def _get_vector_width() -> int:
    return 8 if "+avx512f" in _get_processor()[2] else 4


class _Emitter:
    """Emits nodes as vector instructions. A condition is kept as a mask until it is used as a number."""

    def __init__(self, builder: Any, width: int, allows_contraction: bool) -> None:
        self.builder = builder
        self.vector = ir.VectorType(DOUBLE, width)
        self.flags = ("contract",) if allows_contraction else ()
        self.values: dict[int, Any] = {}
        self._sines_and_cosines: dict[int, tuple[Traced, Traced]] = {}

    def build_constant(self, value: float) -> Any:
        return self.vector([value] * self.vector.count)

    def get_number(self, index: int) -> Any:
        value = self.values[index]
        return value if value.type == self.vector else self.builder.uitofp(value, self.vector)

    def _get_mask(self, index: int) -> Any:
        value = self.values[index]
        if value.type != self.vector:
            return value
        return self.builder.fcmp_unordered("!=", value, self.build_constant(0.0))

    def _call_libm(self, name: str, operands: list[Any]) -> Any:
        kind = ir.FunctionType(DOUBLE, [DOUBLE] * len(operands))
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        result = self.vector(ir.Undefined)
        for lane in map(_STATUS, range(self.vector.count)):
            scalars = [self.builder.extract_element(operand, lane) for operand in operands]
            result = self.builder.insert_element(result, self.builder.call(function, scalars), lane)
        return result

    def emit_operation(self, name: str, indices: tuple[int, ...]) -> Any:
        builder = self.builder
        if name in ("and", "or", "not"):
            return getattr(builder, f"{name}_")(*map(self._get_mask, indices))
        if name == "select":
            return builder.select(self._get_mask(indices[0]), *map(self.get_number, indices[1:]))
        operands = [self.get_number(index) for index in indices]
        if name in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[name])(*operands, flags=self.flags)
        if name == "neg":
            return builder.fneg(*operands, flags=self.flags)
        if name in _RELATIONS:
            return builder.fcmp_ordered(_RELATIONS[name], *operands)
        if name == "ne":
            return builder.fcmp_unordered("!=", *operands)
        first, *rest = (Traced(builder, operand) for operand in operands)
        if name in _INTRINSICS:
            return first.call_intrinsic(_INTRINSICS[name], *rest).value
        if name in _FORMULAS:
            return _FORMULAS[name](first, *rest).value
        if name not in ("sin", "cos", "tan"):
            return self._call_libm(name, operands)
        if indices[0] not in self._sines_and_cosines:
            self._sines_and_cosines[indices[0]] = elementary.sin_cos(first)
        sine, cosine = self._sines_and_cosines[indices[0]]
        return (sine if name == "sin" else cosine if name == "cos" else sine / cosine).value


def _build_module(graph: Graph, stride: int, allows_contraction: bool) -> Any:
    module = ir.Module()
    module.triple = _get_processor()[0]
    function = ir.Function(module, _FUNCTION_TYPE, ENTRY_NAME)
    time, point, args, out, count = function.args[2:]
    out.add_attribute("noalias")
    entry, loop, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    width = _get_vector_width()
    emitter = _Emitter(builder, width, allows_contraction)

    def get_row_pointer(base: Any, row: int) -> Any:
        element = builder.gep(base, [WORD(row * stride)], inbounds=True)
        return builder.bitcast(element, emitter.vector.as_pointer())

    # Nodes that are the same in every lane go before the loop.
    is_varying: list[bool] = []
    for index, node in enumerate(graph.nodes):
        is_varying.append(node[0] == "point" or any(is_varying[i] for i in get_operands(node)))
        if node[0] == "constant":
            emitter.values[index] = emitter.build_constant(float.fromhex(node[1]))
        elif node[0] in ("time", "arg"):
            scalar = time if node[0] == "time" else builder.load(builder.gep(args, [WORD(node[1])]))
            emitter.values[index] = broadcast_scalar(builder, scalar, width)
        elif not is_varying[index]:
            emitter.values[index] = emitter.emit_operation(node[0], node[1:])
    builder.branch(loop)

    builder.position_at_end(loop)
    lane = builder.phi(WORD)
    lane_point, lane_out = (builder.gep(base, [lane], inbounds=True) for base in (point, out))
    output_rows: dict[int, list[int]] = {}
    for row, index in enumerate(graph.outputs):
        output_rows.setdefault(index, []).append(row)
    for index, node in enumerate(graph.nodes):
        if node[0] == "point":
            emitter.values[index] = builder.load(get_row_pointer(lane_point, node[1]), align=8)
        elif node[0] not in LEAVES and is_varying[index]:
            emitter.values[index] = emitter.emit_operation(node[0], node[1:])
        for row in output_rows.get(index, ()):
            builder.store(emitter.get_number(index), get_row_pointer(lane_out, row), align=8)
    next_lane = builder.add(lane, WORD(width))
    lane.add_incoming(WORD(0), entry)
    lane.add_incoming(next_lane, loop)
    builder.cbranch(builder.icmp_signed("<", next_lane, count), loop, end)
    ir.IRBuilder(end).ret(_STATUS(0))
    return module


@global_compiler_lock
def emit_object_code(graph: Graph, stride: int, allows_contraction: bool) -> bytes:
    """With `allows_contraction`, a product and a sum may be fused, and so rounded once."""
    module = binding.parse_assembly(
        str(_build_module(graph, stride, allows_contraction)), binding.create_context()
    )
    return bytes(_build_target_machine().emit_object(module))


class LoadedCode:
    """Object code in executable memory, which is freed with this object."""

    @global_compiler_lock
    def __init__(self, object_code: bytes) -> None:
        empty = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(empty, _build_target_machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address = int(self._engine.get_function_address(ENTRY_NAME))
