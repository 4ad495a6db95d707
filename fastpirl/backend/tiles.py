"""Tiles, which are arrays of lanes: `tile[i]` and `tile[i, j]` read and write all the samples at once.

A tile is a view of memory laid out as (i, j, lane). It does not own the memory or check bounds.
"""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..core.arrays import Array
from .lanes import LANES, LanesType, to_lanes

Tile = Any
CACHE_LINE_BYTES = 64


class TileType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Tile({dtype})")


@register_model(TileType)
class _TileModel(models.StructModel):
    def __init__(self, manager: Any, tile_type: TileType) -> None:
        super().__init__(
            manager, tile_type, [("data", types.CPointer(tile_type.dtype)), ("width", types.intp)]
        )


def _build_view_intrinsic(aligned: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, first, width = values
        data = context.make_array(signature.args[0])(context, builder, array).data
        if aligned:
            raw = builder.add(builder.ptrtoint(data, first.type), first.type(CACHE_LINE_BYTES - 1))
            data = builder.inttoptr(builder.and_(raw, first.type(-CACHE_LINE_BYTES)), data.type)
        tile = cgutils.create_struct_proxy(signature.return_type)(context, builder)
        tile.data = builder.gep(data, [builder.mul(first, first.type(LANES))])
        tile.width = width
        return tile._getvalue()

    def infer_signature(typing: Any, array: Any, first: Any, width: Any) -> Any:
        return TileType(array.dtype)(array, types.intp, types.intp), emit

    return intrinsic(infer_signature)


# view_tile(array, first, width): a contiguous array as a tile, starting at vector index `first`,
# with `width` vectors per row.
view_tile = _build_view_intrinsic(aligned=False)
# The same, aligned to a cache line, for scratch arrays that have one vector of padding.
view_aligned_tile = _build_view_intrinsic(aligned=True)


def _emit_element_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    tile = cgutils.create_struct_proxy(signature.args[0])(context, builder, value=values[0])
    index_type = signature.args[1]
    index = values[1]
    if isinstance(index_type, types.BaseTuple):
        row, column = (
            context.cast(builder, part, part_type, types.intp)
            for part, part_type in zip(
                cgutils.unpack_tuple(builder, index), index_type, strict=True
            )
        )
        index = builder.add(builder.mul(row, tile.width), column)
    else:
        index = context.cast(builder, index, index_type, types.intp)
    return builder.gep(tile.data, [builder.mul(index, index.type(LANES))], inbounds=True)


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda tile, index: LanesType(tile.dtype) if isinstance(tile, TileType) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda tile, index, value: types.none if isinstance(tile, TileType) else None


@lower_builtin(operator.getitem, TileType, types.Any)
def _lower_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    pointer = builder.bitcast(
        _emit_element_pointer(context, builder, signature, values), vector.as_pointer()
    )
    return builder.load(pointer, align=4)


@lower_builtin(operator.setitem, TileType, types.Any, types.Any)
def _lower_setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes_type = LanesType(signature.args[0].dtype)
    value = to_lanes(context, builder, values[2], signature.args[2], lanes_type)
    pointer = _emit_element_pointer(context, builder, signature, values)
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)
    return context.get_dummy_value()


@intrinsic
def get_tile_pointer(typing: Any, tile: Any, index: Any) -> Any:
    """A scalar pointer into `tile`, at the first lane of `tile[index]`."""
    return types.CPointer(tile.dtype)(tile, index), _emit_element_pointer


@intrinsic
def reshape_tile(typing: Any, tile: Any, first: Any, width: Any) -> Any:
    """The tile from `tile[first]` on, with another width. At width 0, all rows alias the first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        reshaped = cgutils.create_struct_proxy(tile)(context, builder)
        data = cgutils.create_struct_proxy(tile)(context, builder, value=values[0]).data
        reshaped.data = builder.gep(data, [builder.mul(values[1], values[1].type(LANES))])
        reshaped.width = values[2]
        return reshaped._getvalue()

    return tile(tile, types.intp, types.intp), emit


def allocate_aligned_zeros(*shape: int) -> Array:
    """Zeros that start on a cache line, where vector loads are twice as fast."""
    memory = np.zeros(int(np.prod(shape)) + 8)
    offset = -memory.ctypes.data % 64 // 8
    return memory[offset : offset + len(memory) - 8].reshape(shape)
