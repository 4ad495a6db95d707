"""The one `prange` loop, through which a kernel calls itself on chunks of its range.

Kernels call it by address. So each is compiled once, gives the same bits on any number of threads,
and starts no thread pool unless it is given threads.
"""

from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .ir_values import WORD
from .jit import get_function_address, prange_loop

# The address of the loop, and the number of chunks.
Threads = tuple[int, int]
SERIAL = (0, 1)
# failed = chunk_function(arguments, first, last)
CHUNK_FUNCTION_TYPE = ir.FunctionType(WORD, [WORD] * 3)
# n_failures = loop(chunk_function, arguments, first, last, n_chunks)
LOOP_SIGNATURE = types.intp(*[types.intp] * 5)


@intrinsic
def _call_chunk(typing: Any, chunk_function: Any, arguments: Any, first: Any, last: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(
            builder.inttoptr(values[0], CHUNK_FUNCTION_TYPE.as_pointer()), values[1:]
        )

    return types.intp(*[types.intp] * 4), emit


@prange_loop
def _run_parallel_loop(
    chunk_function: int, arguments: int, first: int, last: int, n_chunks: int
) -> int:
    n_failures = 0
    size = last - first
    for index in numba.prange(n_chunks):
        k = numba.int64(index)
        n_failures += _call_chunk(
            chunk_function,
            arguments,
            first + size * k // n_chunks,
            first + size * (k + 1) // n_chunks,
        )
    return n_failures


@cache
def get_loop_address() -> int:
    """The address of the `prange` loop. The first call starts Numba's threads."""
    _run_parallel_loop(0, 0, 0, 0, 0)
    return get_function_address(_run_parallel_loop, LOOP_SIGNATURE.args)


def _emit_chunk_function(context: Any, kernel: Any, leading_args: Any, trailing_args: Any) -> Any:
    """A chunk function that calls `kernel(*leading_args, first, last, *trailing_args, SERIAL)`."""
    chunk_function = ir.Function(
        kernel.module, CHUNK_FUNCTION_TYPE, kernel.module.get_unique_name("chunk")
    )
    chunk_function.linkage = "internal"
    builder = ir.IRBuilder(chunk_function.append_basic_block())
    struct_type = ir.LiteralStructType(
        [context.get_value_type(kind) for kind in (leading_args, trailing_args)]
    )
    packed_args = builder.load(builder.inttoptr(chunk_function.args[0], struct_type.as_pointer()))
    head, tail = (
        cgutils.unpack_tuple(builder, p) for p in cgutils.unpack_tuple(builder, packed_args)
    )
    threads_type = types.UniTuple(types.intp, 2)
    arg_types = [*leading_args, types.intp, types.intp, *trailing_args, threads_type]
    values = [*head, *chunk_function.args[1:], *tail, context.get_value_type(threads_type)(SERIAL)]
    status, _ = context.call_conv.call_function(builder, kernel, types.none, arg_types, values)
    builder.ret(builder.zext(status.is_error, WORD))
    return chunk_function


@intrinsic
def try_run_parallel(
    typing: Any, threads: Any, leading_args: Any, first: Any, last: Any, trailing_args: Any
) -> Any:
    """Run the calling kernel on one chunk of `range(first, last)` per thread; return whether it ran.

    That kernel's arguments must be `(*leading_args, first, last, *trailing_args, threads)`. If a chunk
    raises, this returns False, so the kernel repeats the range serially and raises the exception itself.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, n_chunks = cgutils.unpack_tuple(builder, values[0])
        succeeded = cgutils.alloca_once(builder, cgutils.bool_t)
        builder.store(cgutils.false_bit, succeeded)
        with builder.if_then(builder.icmp_signed(">", n_chunks, WORD(1))):
            packed_args = cgutils.make_anonymous_struct(builder, [values[1], values[4]])
            chunk_function = _emit_chunk_function(
                context, builder.function, leading_args, trailing_args
            )
            pointers = [chunk_function, cgutils.alloca_once_value(builder, packed_args)]
            operands = [*(builder.ptrtoint(p, WORD) for p in pointers), *values[2:4], n_chunks]
            function_type = context.call_conv.get_function_type(
                LOOP_SIGNATURE.return_type, LOOP_SIGNATURE.args
            )
            status, n_failures = context.call_conv.call_function(
                builder,
                builder.inttoptr(address, function_type.as_pointer()),
                types.intp,
                LOOP_SIGNATURE.args,
                operands,
            )
            builder.store(
                builder.and_(status.is_ok, cgutils.is_null(builder, n_failures)), succeeded
            )
        return builder.load(succeeded)

    return types.boolean(threads, leading_args, types.intp, types.intp, trailing_args), emit
