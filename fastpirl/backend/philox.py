"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw 2011), with the Box-Muller transform.

The key is the 64-bit seed, and the counter is (sample's low word, sample's high word, block, stream).
Each block gives four normals.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .elementary_functions import convert_integer_to_float, log_unchecked, sin_cos
from .ir_values import WORD, Traced, broadcast_scalar
from .lanes import LANES, LanesType

LOW_WORD_MASK = 2**32 - 1
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)


def _apply_philox_rounds(counter: list[Traced], seed: Traced) -> list[Traced]:
    key = [seed, seed >> 32]
    for _ in range(10):
        # The upper 32 bits are masked only where they affect the result: before a product.
        first, second = ((counter[2 * i] & LOW_WORD_MASK) * MULTIPLIERS[i] for i in range(2))
        counter = [
            (second >> 32) ^ counter[1] ^ key[0],
            second,
            (first >> 32) ^ counter[3] ^ key[1],
            first,
        ]
        key = [part + step for part, step in zip(key, KEY_INCREMENTS, strict=True)]
    return [word & LOW_WORD_MASK for word in counter]


def _apply_box_muller(first: Traced, second: Traced) -> list[Traced]:
    radius = (
        log_unchecked(convert_integer_to_float(first).fma(2.0**-32, 2.0**-33)) * -2
    ).call_intrinsic("sqrt")
    sine, cosine = sin_cos(convert_integer_to_float(second) * (2 * math.pi * 2.0**-32))
    return [radius * cosine, radius * sine]


@intrinsic
def generate_four_normals(
    typing: Any, seed: Any, stream: Any, first_sample: Any, block: Any
) -> Any:
    result_type = types.UniTuple(LanesType(types.float64), 4)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        key, stream, first, block = (
            Traced(builder, broadcast_scalar(builder, v, LANES)) for v in values
        )
        sample = first + Traced(builder, ir.VectorType(WORD, LANES)(list(range(LANES))))
        words = _apply_philox_rounds([sample, sample >> 32, block, stream], key)
        normals = _apply_box_muller(*words[:2]) + _apply_box_muller(*words[2:])
        return context.make_tuple(builder, result_type, [normal.value for normal in normals])

    return result_type(*[types.int64] * 4), emit
