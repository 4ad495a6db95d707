"""Unaligned vector loads and stores on flat buffers.

A *strip* is as many lanes as fill two AVX-512 registers, or four of AVX2: enough independent work
to hide instruction latency, and little enough to avoid register spills.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from .lanes import LANES, LanesType, to_lanes

FlatPointer = Any
STRIP_BITS = 1024
# Buffers are padded to a multiple of this, two float32 strips. With one, PI² in 7-D is 60% slower on AVX2.
MAX_STRIP_WIDTH = 64
ROW_WIDTH = 8


def _get_strip_type(dtype: Any) -> LanesType:
    return LanesType(dtype, STRIP_BITS // dtype.bitwidth)


def _emit_vector_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    pointer = builder.bitcast(builder.gep(values[0], [values[1]]), vector.as_pointer())
    return builder.load(pointer, align=4)


@intrinsic
def load_strip(typing: Any, flat: Any, offset: Any) -> Any:
    return _get_strip_type(flat.dtype)(flat, types.intp), _emit_vector_load


@intrinsic
def load_lanes(typing: Any, flat: Any, offset: Any) -> Any:
    return LanesType(flat.dtype, LANES)(flat, types.intp), _emit_vector_load


@intrinsic
def store_vector(typing: Any, flat: Any, offset: Any, lanes: Any) -> Any:
    """Write lanes of any width, in the precision of `flat`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = to_lanes(context, builder, values[2], lanes, LanesType(flat.dtype, lanes.count))
        pointer = builder.bitcast(builder.gep(values[0], [values[1]]), value.type.as_pointer())
        builder.store(value, pointer, align=4)
        return context.get_dummy_value()

    return types.none(flat, types.intp, lanes), emit


@intrinsic
def get_strip_width(typing: Any, flat: Any) -> Any:
    count = _get_strip_type(flat.dtype).count
    return types.intp(flat), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def cast_pointer_like(typing: Any, like: Any, memory: Any, offset: Any) -> Any:
    """`memory` cast to the element type of `like`, and advanced by `offset` elements."""
    pointer_type = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(
            builder.bitcast(values[1], context.get_value_type(pointer_type)), [values[2]]
        )

    return pointer_type(like, memory, types.intp), emit


@intrinsic
def to_float32_pointer(typing: Any, memory: Any) -> Any:
    pointer_type = types.CPointer(types.float32)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(pointer_type))

    return pointer_type(memory), emit


@intrinsic
def get_array_pointer(typing: Any, array: Any, offset: Any) -> Any:
    """The address of `array[offset]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])

    return types.CPointer(array.dtype)(array, types.intp), emit


@intrinsic
def load_row(typing: Any, flat: Any, offset: Any) -> Any:
    """`ROW_WIDTH` numbers, for small matrices whose rows are padded to a multiple of that."""
    return LanesType(flat.dtype, ROW_WIDTH)(flat, types.intp), _emit_vector_load
