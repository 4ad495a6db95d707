"""The evaluation of one polynomial patch of a lookup table.

Samples lie in different cells, so the vector runs along a cell's coefficients and not along the
samples. A cell is rows of eight numbers, in powers of the local coordinates u, v in [−1, 1]:

- FEATURES: eight features, with terms uⁱvʲ up to i + j = DEGREE. A term of degree below
  MIN_FLOAT32_DEGREE has one row. Higher terms are small enough for float32, so two share a row.
- WEIGHTED: one field. Row i holds uⁱ(v⁰ … v⁷), and the last two hold u⁰ and u¹ times v⁸ (v⁰ … v⁷).
- CUBIC: one field in four such rows, interpolated linearly between the layers of a third axis.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .ir_values import DOUBLE, SINGLE, Traced, broadcast_scalar

DEGREE = 9
MIN_FLOAT32_DEGREE = 6
CHANNELS = 8
FEATURES, WEIGHTED, CUBIC = range(3)
FLOAT64_TERMS = [(i, j) for i in range(MIN_FLOAT32_DEGREE) for j in range(MIN_FLOAT32_DEGREE - i)]
# Row (m, k) holds, for i = 2m and 2m + 1, the float32 term uⁱvʲ with
# j = max(0, MIN_FLOAT32_DEGREE − i) + k.
FLOAT32_TERM_PAIRS = [(m, k) for m in range(5) for k in range(min(4, DEGREE + 1 - 2 * m))]
CELL_SIZES = (
    (len(FLOAT64_TERMS) + len(FLOAT32_TERM_PAIRS)) * CHANNELS,
    (DEGREE + 3) * CHANNELS,
    4 * CHANNELS,
)
ROW_TYPE = ir.VectorType(DOUBLE, CHANNELS)
PAIR_TYPE = ir.VectorType(SINGLE, 2 * CHANNELS)
RowLoader = Callable[[int], Traced]


def get_coefficient_index(i: int, j: int) -> int:
    """The index in a FEATURES cell of its first feature's uⁱvʲ, in elements of that term's precision."""
    if i + j < MIN_FLOAT32_DEGREE:
        return CHANNELS * FLOAT64_TERMS.index((i, j))
    row = len(FLOAT64_TERMS) + FLOAT32_TERM_PAIRS.index(
        (i // 2, j - max(0, MIN_FLOAT32_DEGREE - i))
    )
    return CHANNELS * (2 * row + i % 2)


def _evaluate_horner(x: Traced, terms: list[Traced]) -> Traced:
    total = terms[-1]
    for term in terms[-2::-1]:
        total = total.fma(x, term)
    return total


def _evaluate_high_degree_terms(load_row: RowLoader, u: Traced, v: Traced) -> Traced:
    """The float32 terms. Half of the lanes sum even powers of u, and half odd ones divided by u."""
    low = range(CHANNELS)
    high = range(CHANNELS, 2 * CHANNELS)
    repeated_lanes = 2 * [*range(CHANNELS)]
    u, v = (x.cast_precision(SINGLE).shuffle_lanes(repeated_lanes) for x in (u, v))
    pairs: list[list[Traced]] = [[] for _ in range(5)]
    for index, (m, _) in enumerate(FLOAT32_TERM_PAIRS):
        values = load_row(len(FLOAT64_TERMS) + index).value
        pairs[m].append(Traced(u.builder, u.builder.bitcast(values, PAIR_TYPE)))
    sums = [_evaluate_horner(v, terms) for terms in pairs]
    u2 = u * u
    v2 = v * v
    v_terms = sums[2].fma(u2, sums[1] * v2).fma(u2, sums[0] * (v2 * v2))
    v_factor = v2.shuffle_lanes([*low, *(2 * CHANNELS + k for k in high)], v)
    total = v_terms.fma(v_factor, sums[4].fma(u2, sums[3]) * (u2 * u2 * u2))
    return (
        total.shuffle_lanes(high)
        .fma(u.shuffle_lanes(low), total.shuffle_lanes(low))
        .cast_precision(DOUBLE)
    )


def _emit_feature_patch(load_row: RowLoader, u: Traced, v: Traced) -> Traced:
    by_power = [
        [load_row(FLOAT64_TERMS.index((i, j))) for j in range(MIN_FLOAT32_DEGREE - i)]
        for i in range(MIN_FLOAT32_DEGREE)
    ]
    return _evaluate_horner(
        u, [_evaluate_horner(v, terms) for terms in by_power]
    ) + _evaluate_high_degree_terms(load_row, u, v)


def _evaluate_estrin(terms: Traced, v: Traced) -> Traced:
    """Σ terms[j] vʲ by Estrin's scheme."""
    for size, power in ((4, (v * v) * (v * v)), (2, v * v), (1, v)):
        low = range(size)
        high = range(size, 2 * size)
        terms = terms.shuffle_lanes(high).fma(power.shuffle_lanes(low), terms.shuffle_lanes(low))
    return Traced(v.builder, v.builder.extract_element(terms.value, ir.IntType(32)(0)))


def _emit_weighted_patch(load_row: RowLoader, u: Traced, v: Traced) -> Traced:
    # Even and odd powers are two independent Horner chains, which halves the latency.
    even, odd = (
        _evaluate_horner(u * u, [load_row(i) for i in range(k, DEGREE + 1, 2)]) for k in (0, 1)
    )
    v4 = (v * v) * (v * v)
    return _evaluate_estrin(
        load_row(DEGREE + 2).fma(u, load_row(DEGREE + 1)).fma(v4 * v4, odd.fma(u, even)), v
    )


def _emit_cubic_patch(load_row: RowLoader, u: Traced, v: Traced) -> Traced:
    return _evaluate_estrin(_evaluate_horner(u, [load_row(i) for i in range(4)]), v)


def _build_patch_accumulator(formula: Callable[[RowLoader, Traced, Traced], Traced]) -> Any:
    """An intrinsic of (table, offset, u, v, out, index): add the patch at `table[offset]` to `out[index]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = context.make_array(signature.args[0])(context, builder, values[0]).data
        offset = builder.fptosi(values[1], ir.IntType(64))
        cell = builder.bitcast(builder.gep(table, [offset]), ROW_TYPE.as_pointer())

        def load_row(index: int) -> Traced:
            return Traced(builder, builder.load(builder.gep(cell, [offset.type(index)]), align=8))

        u, v = (
            Traced(builder, broadcast_scalar(builder, value, CHANNELS)) for value in values[2:4]
        )
        patch_value = formula(load_row, u, v).value
        out = builder.bitcast(builder.gep(values[4], [values[5]]), patch_value.type.as_pointer())
        builder.store(builder.fadd(builder.load(out, align=8), patch_value), out, align=8)
        return context.get_dummy_value()

    def infer_signature(
        typing: Any, table: Any, offset: Any, u: Any, v: Any, out: Any, index: Any
    ) -> Any:
        return types.none(table, offset, u, v, out, types.intp), emit

    return intrinsic(infer_signature)


accumulate_feature_patch, accumulate_weighted_patch, accumulate_cubic_patch = map(
    _build_patch_accumulator, (_emit_feature_patch, _emit_weighted_patch, _emit_cubic_patch)
)
