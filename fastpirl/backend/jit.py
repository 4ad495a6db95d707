"""Decorators for the kinds of compiled function: inlined stage, serial kernel, and `prange` loop.

None uses fastmath. Fused multiply-adds are written out, so the order of every sum is fixed.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from .caching import KernelCache
from .compilation_context import wrap_compilation

if numba.config.DISABLE_JIT:
    raise ImportError("fastpirl's kernels exist only as compiled code; unset NUMBA_DISABLE_JIT")

CompiledFunction = Callable[..., Any]
NUMBA_VERSION = numba.__version__


class _LinkOnlyLibrary(JITCodeLibrary):
    """A code library that is optimised and emitted only after it is linked into a caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


def build_target(codegen: Any, link_only: bool = False) -> Any:
    """A Numba target descriptor that uses `codegen` instead of the default code generator."""
    if link_only:
        codegen = copy.copy(codegen)
        codegen._library_class = _LinkOnlyLibrary
        codegen.set_env = lambda *_: None
    context = cpu_target.target_context.subtarget(_internal_codegen=codegen)
    return SimpleNamespace(
        options=cpu_target.options, typing_context=cpu_target.typing_context, target_context=context
    )


def build_dispatcher(function: CompiledFunction, target: Any = None, **options: Any) -> Any:
    dispatcher: Any = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    if target is not None:
        dispatcher.targetdescr = dispatcher._compiler.targetdescr = target
        dispatcher.targetctx = target.target_context
    return dispatcher


def _build_unliteral_dispatcher(
    function: CompiledFunction, target: Any = None, **options: bool
) -> Any:
    dispatcher = build_dispatcher(function, target, **options)
    template = dispatcher.get_call_template
    # Numba would compile a callee again for each constant that it is passed.
    dispatcher.get_call_template = lambda arg_types, keyword_types: template(
        tuple(map(numba.types.unliteral, arg_types)), keyword_types
    )
    return dispatcher


def _enable_disk_cache(dispatcher: Any, source: CompiledFunction) -> Any:
    dispatcher._compiler.compile = wrap_compilation()(dispatcher._compiler.compile)
    # A package that is frozen or zipped has no sources to key a cache on.
    with suppress(OSError):
        dispatcher._cache = KernelCache(source)
    return dispatcher


_LINK_ONLY_TARGET = build_target(cpu_target.target_context.codegen(), link_only=True)


def stage(function: CompiledFunction, inline: bool = True) -> CompiledFunction:
    """Compile a kernel's helper. Without reference counting, it must not allocate or return arrays."""
    return _build_unliteral_dispatcher(
        function, _LINK_ONLY_TARGET, forceinline=inline, _nrt=False, no_cpython_wrapper=True
    )


def noinline_stage(function: CompiledFunction) -> CompiledFunction:
    """A stage that is not inlined, so that its loop gets its own register allocation."""
    return stage(function, inline=False)


def linked_stage(function: CompiledFunction) -> CompiledFunction:
    """A stage of (params, workspace, first step, last step) that kernels call by address.

    It is compiled and cached separately, so a problem compiles only the stages that it uses.
    """
    body = stage(function)

    def entry(params: Any, work: Any, first: int, last: int) -> None:
        body(params[0], work[0], first, last)

    # Symbol names derive from the function's name, and must not clash between loaded stages.
    entry.__module__ = function.__module__
    entry.__qualname__ = f"{function.__qualname__}_entry"
    return _enable_disk_cache(
        _build_unliteral_dispatcher(entry, _nrt=False, no_cpython_wrapper=True), function
    )


def kernel(function: CompiledFunction) -> CompiledFunction:
    """A serial kernel that releases the GIL."""
    return _enable_disk_cache(
        _build_unliteral_dispatcher(function, nogil=True, _nrt=True), function
    )


def prange_loop(function: CompiledFunction) -> CompiledFunction:
    return _enable_disk_cache(
        _build_unliteral_dispatcher(function, nogil=True, parallel=True), function
    )


def get_function_address(function: Any, arguments: tuple[Any, ...]) -> int:
    """The entry point of a function compiled for these types, in Numba's calling convention."""
    function.compile(arguments)
    result = function.overloads[arguments]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
