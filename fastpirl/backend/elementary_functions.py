"""Branch-free exponentials, logarithms and sines that stay in vector registers."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from .ir_values import Traced

LOG2_E = 1 / math.log(2)
# Adding 1.5 × 2^(mantissa bits) rounds a float to an integer, which its low bits then hold.
ROUNDING_BIAS = 1.5 * 2.0**52
ROUNDING_BIAS_SINGLE = 1.5 * 2.0**23
# The shift of the variable that makes the roots in `_compute_knuth_eve_coefficients` real.
EVE_OFFSET = 5
# ln 2 and π/2 split for Cody-Waite range reduction: an integer times the leading part is exact.
LN2_PARTS = (0.6931471803691238, 1.9082149292705877e-10)
HALF_PI_PARTS = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)


def _economize_series(
    get_coefficient: Callable[[int], float], low: float, high: float, degree: int
) -> list[float]:
    """Near-minimax coefficients on [low, high] of a power series, by Chebyshev economisation."""
    series = np.polynomial.Polynomial([get_coefficient(k) for k in range(24)])
    chebyshev = series.convert(kind=np.polynomial.Chebyshev, domain=[low, high])
    # Only the small, dropped tail goes through the change of basis, so no digits are lost.
    chebyshev.coef[: degree + 1] = 0
    tail = chebyshev.convert(kind=np.polynomial.Polynomial)
    return list((series - tail).coef[: degree + 1])


@cache
def _compute_exp2_coefficients(degree: int) -> list[float]:
    def compute_term(k: int) -> float:
        return math.log(2) ** (k + 1) / math.factorial(k + 1)

    return [1.0, *_economize_series(compute_term, -0.5, 0.5, degree - 1)]


@cache
def _compute_sine_coefficients(first_power: int) -> list[float]:
    def compute_term(k: int) -> float:
        return (-1) ** (k + 1) / math.factorial(2 * k + first_power)

    return _economize_series(compute_term, 0, (math.pi / 4) ** 2, 8 - first_power)


@cache
def _compute_atanh_coefficients() -> list[float]:
    return _economize_series(lambda k: 2 / (2 * k + 3), 0, 0.0295, 6)


def _evaluate_horner(x: Traced, coefficients: Sequence[float]) -> Traced:
    total = x.coerce_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _reduce_exp2_range(x: Traced, offset: int) -> tuple[Traced, Traced]:
    """2ⁿ and x − n + offset, for the nearest integer n. The power is 0 where it would underflow."""
    rounding_bias = ROUNDING_BIAS_SINGLE if x.is_single else ROUNDING_BIAS
    exponent_bias = 127 if x.is_single else 1023
    mantissa_bits = 23 if x.is_single else 52
    x = x.maximum(-exponent_bias)
    rounded = x + (rounding_bias + exponent_bias)
    return (rounded.to_bits() << mantissa_bits).from_bits(), x - (
        rounded - (rounding_bias + exponent_bias + offset)
    )


def add_exp2(total: Traced, x: Traced) -> Traced:
    """total + 2ˣ in float64, for x below the overflow threshold; relative error 5e-14."""
    power, fraction = _reduce_exp2_range(x, 0)
    return _evaluate_horner(fraction, _compute_exp2_coefficients(9)).fma(power, total)


def get_gaussian_scale(is_single: bool) -> float:
    """The factor that `add_gaussian` omits: the leading coefficient of its polynomial."""
    return _compute_exp2_coefficients(4 if is_single else 9)[-1]


@cache
def _compute_knuth_eve_coefficients() -> tuple[float, list[tuple[float, float]]]:
    """2^(y − EVE_OFFSET) ∝ (…((y + c)(y² − a₁) + b₁)…)(y² − a₄) + b₄, as c and the pairs (a, b).

    This is Knuth and Eve's form. Half of its steps are additions, which the processor runs on other
    execution units than multiply-adds.
    """
    polynomial = np.polynomial.Polynomial
    quotient = polynomial(_compute_exp2_coefficients(9))(
        polynomial([-EVE_OFFSET, 1])
    ) / get_gaussian_scale(False)
    pairs = []
    for root in np.sort(np.roots(quotient.coef[:0:-2]).real)[::-1]:
        quotient, remainder = divmod(quotient, polynomial([-root, 0, 1]))
        pairs.append((root, remainder.coef[0]))
    return quotient.coef[0], pairs[::-1]


def add_gaussian(total: Traced, x: Traced) -> Traced:
    """total + 2ˣ/`get_gaussian_scale` for x ≤ 0; relative error 1e-13, or 1e-5 in float32."""
    if x.is_single:
        power, fraction = _reduce_exp2_range(x, 0)
        terms = np.divide(_compute_exp2_coefficients(4), get_gaussian_scale(True))
        value = fraction + terms[3]
        for term in terms[2::-1]:
            value = value.fma(fraction, term)
    else:
        power, fraction = _reduce_exp2_range(x, EVE_OFFSET)
        constant, pairs = _compute_knuth_eve_coefficients()
        value = fraction + constant
        square = fraction * fraction
        for root, remainder in pairs:
            value = value.fma(square - root, remainder)
    return value.fma(power, total)


def exp(x: Traced) -> Traced:
    """eˣ in float64, over the whole range."""
    x = x.maximum(-750.0).minimum(710.0)
    exponent = x.fma(1 / math.log(2), ROUNDING_BIAS) - ROUNDING_BIAS
    remainder = exponent.fma(-LN2_PARTS[1], exponent.fma(-LN2_PARTS[0], x))
    value = _evaluate_horner(remainder * (1 / math.log(2)), _compute_exp2_coefficients(11))
    # Scale by 2ⁿ in two halves: one exponent field cannot reach the subnormals or infinity.
    half_exponent = exponent.fma(0.5, ROUNDING_BIAS) - ROUNDING_BIAS
    for part in (half_exponent, exponent - half_exponent):
        value = value * ((part + (ROUNDING_BIAS + 1023)).to_bits() << 52).from_bits()
    return value


def convert_integer_to_float(word: Traced) -> Traced:
    """An integer below 2⁵² as a float64, without the conversion instruction that AVX2 lacks."""
    return (word | 0x4330000000000000).from_bits() - 2.0**52


def log_unchecked(x: Traced) -> Traced:
    """ln x for a positive, normal float64."""
    sqrt_half_bits = 0x3FE6A09E667F3BCD
    shifted = x.to_bits() + (0x3FF0000000000000 - sqrt_half_bits)
    exponent = convert_integer_to_float(shifted >> 52) - 1023
    mantissa = ((shifted & (2**52 - 1)) + sqrt_half_bits).from_bits()
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    return exponent.fma(
        math.log(2), ratio * _evaluate_horner(square, [2.0, *_compute_atanh_coefficients()])
    )


def log(x: Traced) -> Traced:
    """ln x in float64: −∞ at zero, NaN below it."""
    is_tiny = x < 1e-300
    value = log_unchecked(is_tiny.where(x * 2.0**100, x)) - is_tiny.where(
        x.coerce_operand(100 * math.log(2)), 0
    )
    value = (x < math.inf).where(value, x)
    return (x > 0).where(value, (abs(x) < 5e-324).where(x.coerce_operand(-math.inf), math.nan))


def sin_cos(x: Traced) -> tuple[Traced, Traced]:
    """sin x and cos x in float64, to 2e-16 for |x| < 1e6; NaN from 1e15 on."""
    x = (abs(x) < 1e15).where(x, math.nan)
    rounded = x.fma(2 / math.pi, ROUNDING_BIAS)
    n_quadrants = rounded - ROUNDING_BIAS
    for part in HALF_PI_PARTS:
        x = n_quadrants.fma(-part, x)
    square = x * x
    sine = (x * square).fma(_evaluate_horner(square, _compute_sine_coefficients(3)), x)
    cosine = square.fma(_evaluate_horner(square, _compute_sine_coefficients(2)), 1.0)
    quadrant = rounded.to_bits()
    is_odd = (quadrant & 1) > 0

    def apply_sign(value: Traced, quadrant_index: Traced) -> Traced:
        return (value.to_bits() ^ ((quadrant_index & 2) << 62)).from_bits()

    return apply_sign(is_odd.where(cosine, sine), quadrant), apply_sign(
        is_odd.where(sine, cosine), quadrant + 1
    )


def tan(x: Traced) -> Traced:
    sine, cosine = sin_cos(x)
    return sine / cosine


@cache
def _compute_expm1_coefficients() -> list[float]:
    return _economize_series(lambda k: 1 / math.factorial(k + 1), -0.7, 0, 11)


def tanh(x: Traced) -> Traced:
    """−m/(2 + m) with m = exp(−2|x|) − 1, which is a polynomial where the subtraction would cancel."""
    y = (abs(x) * -2).maximum(-40.0)
    power, fraction = _reduce_exp2_range(y * LOG2_E, 0)
    large_branch = _evaluate_horner(fraction, _compute_exp2_coefficients(11)).fma(power, -1.0)
    expm1 = (y > -0.7).where(y * _evaluate_horner(y, _compute_expm1_coefficients()), large_branch)
    return (expm1 / (expm1 + 2)).call_intrinsic("copysign", x)


@cache
def _compute_atan_coefficients() -> list[float]:
    return _economize_series(
        lambda k: (-1) ** (k + 1) / (2 * k + 3), 0, math.tan(math.pi / 8) ** 2, 10
    )


def atan2(y: Traced, x: Traced) -> Traced:
    """atan2(y, x), by reduction to within π/8 of an axis or a diagonal, with one division."""
    is_steep = abs(y) > abs(x)
    min_abs = is_steep.where(abs(x), abs(y))
    max_abs = is_steep.where(abs(y), abs(x))
    is_diagonal = min_abs > max_abs * math.tan(math.pi / 8)
    ratio = is_diagonal.where(min_abs - max_abs, min_abs) / is_diagonal.where(
        min_abs + max_abs, max_abs
    ).maximum(5e-324)
    square = ratio * ratio
    angle = (ratio * square).fma(_evaluate_horner(square, _compute_atan_coefficients()), ratio)
    angle = is_diagonal.where(angle + math.pi / 4, angle)
    angle = is_steep.where(x.coerce_operand(math.pi / 2) - angle, angle)
    is_x_negative = x.coerce_operand(1.0).call_intrinsic("copysign", x) < 0
    return is_x_negative.where(x.coerce_operand(math.pi) - angle, angle).call_intrinsic(
        "copysign", y
    )
