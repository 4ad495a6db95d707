"""The transpose of a square block of `ROW_WIDTH` rows, in vector registers."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from .ir_values import Traced
from .lanes import LanesType
from .vector_memory import ROW_WIDTH


@intrinsic
def transpose_block(typing: Any, source: Any, n_rows: Any, target: Any, stride: Any) -> Any:
    """target[lane × stride + row] = source[row × ROW_WIDTH + lane], or zero from row `n_rows` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(LanesType(types.float64, ROW_WIDTH))
        word = values[1].type

        def get_row_pointer(base: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(base, [offset]), vector.as_pointer())

        rows = []
        for row in range(ROW_WIDTH):
            loaded = builder.load(get_row_pointer(values[0], word(row * ROW_WIDTH)), align=8)
            is_used = builder.icmp_signed("<", word(row), values[1])
            rows.append(Traced(builder, builder.select(is_used, loaded, vector(None))))
        # Each pass exchanges one bit of the row's index with that bit of the lane's.
        for bit in (1, 2, 4):
            low = [lane - bit + ROW_WIDTH if lane & bit else lane for lane in range(ROW_WIDTH)]
            high = [lane + bit for lane in low]
            rows = [
                rows[row & ~bit].shuffle_lanes(high if row & bit else low, rows[row | bit])
                for row in range(ROW_WIDTH)
            ]
        for lane, column in enumerate(rows):
            offset = builder.mul(values[3], word(lane))
            builder.store(column.value, get_row_pointer(values[2], offset), align=8)
        return context.get_dummy_value()

    return types.none(source, types.intp, target, types.intp), emit
