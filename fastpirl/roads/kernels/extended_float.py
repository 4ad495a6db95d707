"""Non-negative numbers with a separate exponent, so that a sum over routes never underflows.

An extended float is a pair: a mantissa, and an exponent of 2. Both are doubles or SIMD vectors.
"""

import math
from functools import partial
from typing import Any

from ...backend.elementary_functions import ROUNDING_BIAS, convert_integer_to_float
from ...backend.ir_values import Traced
from ...backend.jit import stage
from ...backend.panels import build_elementwise_intrinsic

ExtendedFloat = tuple[Any, Any]
ZERO = (0.0, -1e300)
ONE = (1.0, 0.0)
LN2 = math.log(2)


def _exp2_integer(n: Traced) -> Traced:
    """2ⁿ for an integer n up to 1023, and zero below the normal range."""
    return ((n.maximum(-1023) + (ROUNDING_BIAS + 1023)).to_bits() << 52).from_bits()


def _mask_nonpositive(condition_value: Traced, mantissa: Traced, exponent: Traced) -> ExtendedFloat:
    return (condition_value > 0).where(mantissa, ZERO[0]), (condition_value > 0).where(
        exponent, ZERO[1]
    )


@stage
def from_log(x: float) -> ExtendedFloat:
    if not x > -1e15:
        return ZERO
    exponent = math.floor(x / LN2) * 1.0
    return math.exp(x - exponent * LN2), exponent


@stage
def to_log(a: ExtendedFloat) -> float:
    return math.log(a[0]) + a[1] * LN2 if a[0] > 0 else -math.inf


@partial(build_elementwise_intrinsic, gives_pair=False)
def to_float(a: ExtendedFloat) -> Any:
    return a[0] * _exp2_integer(a[1].minimum(1023))


@build_elementwise_intrinsic
def multiply_extended(a: ExtendedFloat, b: ExtendedFloat) -> ExtendedFloat:
    return a[0] * b[0], a[1] + b[1]


@build_elementwise_intrinsic
def scale_extended(a: ExtendedFloat, factor: Any) -> ExtendedFloat:
    return a[0] * factor, a[1]


@build_elementwise_intrinsic
def add_extended(a: ExtendedFloat, b: ExtendedFloat) -> ExtendedFloat:
    # Adding zero keeps LLVM from making a masked store of this, which is slow on AMD processors.
    max_exponent = a[1].maximum(b[1]) + 0.0
    return a[0].fma(
        _exp2_integer(a[1] - max_exponent), b[0] * _exp2_integer(b[1] - max_exponent)
    ), max_exponent


@build_elementwise_intrinsic
def normalize_extended(a: ExtendedFloat) -> ExtendedFloat:
    """The same number with its mantissa in [1, 2)."""
    shift = convert_integer_to_float(a[0].to_bits() >> 52) - 1023
    return _mask_nonpositive(a[0], a[0] * _exp2_integer(-shift), a[1] + shift)


@build_elementwise_intrinsic
def divide_by_extended(numerator: Any, a: ExtendedFloat) -> ExtendedFloat:
    """numerator/a, or zero where a is zero. Only this operation can give a negative mantissa."""
    return _mask_nonpositive(a[0], numerator / a[0], -a[1])
