"""Compiles a user's function by tracing or, where that is impossible, by Numba, and checks the result."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..backend.caching import load_or_build_graph_code
from ..backend.callbacks import CallbackSignature, call_callback, compile_callback
from ..backend.compilation_context import wrap_compilation
from ..backend.graph_codegen import LoadedCode, emit_object_code
from ..backend.jit_engine import JitEngine
from ..backend.lanes import LANES
from ..backend.vector_memory import ROW_WIDTH
from ..core.arrays import Array
from ..core.expression_graph import Graph
from ..core.fingerprints import FunctionDependencies, is_casadi_function
from .tracing.isolation import Isolation
from .tracing.symbols import UntraceableError
from .tracing.tracer import build_args, flatten_result, trace_function

# The check draws t, x and u at each of these scales: once positive, and once with random signs.
CHECK_SCALES = (0.03, 0.3, 1.0, 3.0, 30.0)
CHECK_TOLERANCE = 1e-6
# A difference also passes if this relative change of the inputs causes a larger one in Python.
ROUNDING_PERTURBATION = 1e-10


class FrontEnd(NamedTuple):
    """How a function was compiled: "tracing", "casadi" or "numba", and for "numba" why it has no graph."""

    name: str
    reason: str = ""


class DerivativeCode(NamedTuple):
    """See `differentiate_graph`. Its rows are `ROW_WIDTH` lanes apart."""

    code: LoadedCode
    pattern: Array  # (nonzeros, 2)


class Callback:
    """A user's function in machine code, for one signature. It has exact derivatives if it has a `graph`."""

    def __init__(
        self,
        signature: CallbackSignature,
        code: Any,
        n_outputs: int,
        front_end: FrontEnd,
        graph: Graph | None = None,
    ) -> None:
        self.signature = signature
        self.address: int = code.address
        self.n_outputs = n_outputs
        self.front_end = front_end
        self.graph = graph
        self._code = code
        self._derivatives: dict[tuple[int, bool], DerivativeCode] = {}

    def get_derivative_code(self, order: int, includes_args: bool) -> DerivativeCode:
        """Compiled on first use, or loaded from the disk cache."""
        graph = self.graph
        assert graph is not None
        options = sum(self.signature[:2]), self.signature.n_args, order, includes_args

        def build_code() -> tuple[bytes, list[tuple[int, int]]]:
            from .casadi_graphs import differentiate_graph

            with wrap_compilation():
                derivative, pattern = differentiate_graph(graph, *options)
                return emit_object_code(derivative, ROW_WIDTH, allows_contraction=True), pattern

        if (order, includes_args) not in self._derivatives:
            object_code, pattern = load_or_build_graph_code((graph, options), build_code)
            derivative = DerivativeCode(
                LoadedCode(object_code), np.array(pattern, int).reshape(-1, 2)
            )
            self._derivatives.setdefault((order, includes_args), derivative)
        return self._derivatives[order, includes_args]


def compile_graph(graph: Graph, signature: CallbackSignature, front_end: str) -> Callback:
    # Without contraction, each arithmetic operation rounds as it does in Python.
    object_code = load_or_build_graph_code(
        graph, lambda: emit_object_code(graph, LANES, allows_contraction=False)
    )
    return Callback(
        signature, LoadedCode(object_code), len(graph.outputs), FrontEnd(front_end), graph
    )


class _Reference:
    """The function in plain Python, on a copy, at points (t, x, u)."""

    def __init__(self, function: Any, signature: CallbackSignature, args: Array) -> None:
        self._function = function
        self._signature = signature
        self._args = args
        self._copy = Isolation(is_symbolic=False).copy_value(function)
        rng = np.random.default_rng(0)
        size = 1 + signature.n_states + signature.n_inputs
        points = np.repeat(CHECK_SCALES, 2)[:, None] * rng.normal(
            size=(2 * len(CHECK_SCALES), size)
        )
        points[::2] = abs(points[::2])
        points[:, 0] = abs(points[:, 0])
        self.samples = list(self._iterate_samples(points))

    def _iterate_samples(self, points: Array) -> Iterator[tuple[Array, Array]]:
        for point in points:
            if (values := self.evaluate_point(point)) is not None:
                yield point, values

    def evaluate_point(self, point: Array) -> Array | None:
        """None outside the function's domain."""
        t, *inputs = point.tolist()
        x = tuple(inputs[: self._signature.n_states])
        u = tuple(inputs[self._signature.n_states :])
        try:
            with np.errstate(all="ignore"):
                if is_casadi_function(self._function):
                    inputs = [
                        np.reshape(value, self._function.size_in(i))
                        for i, value in enumerate((x, u, self._args)[: self._function.n_in()])
                    ]
                    return np.concatenate(
                        [part.full().ravel("F") for part in self._function.call(inputs)]
                    )
                args = build_args(self._signature.args_shape, iter(self._args.tolist()), np.array)
                return np.array(
                    [float(value) for value in flatten_result(self._copy(t, x, u, args))]
                )
        except Exception:
            return None

    def estimate_rounding_error(self, point: Array, values: Array) -> Array:
        factors = 1 + ROUNDING_PERTURBATION * np.random.default_rng(0).normal(size=(8, len(point)))
        changes = [abs(moved - values) for _, moved in self._iterate_samples(point * factors)]
        return np.asarray(2 * np.fmax.reduce([np.zeros_like(values), *changes]))


def _check_against_python(
    callback: Callback, reference: _Reference, name: str, args: Array
) -> None:
    for point, expected in reference.samples:
        actual = call_callback(callback.address, callback.n_outputs, point[0], point[1:], args)
        if actual.shape == expected.shape:
            with np.errstate(invalid="ignore"):
                excess = np.where(
                    np.isfinite(expected),
                    abs(actual - expected) - CHECK_TOLERANCE * abs(expected),
                    0,
                )
                if (excess <= 0).all() or (
                    excess <= reference.estimate_rounding_error(point, expected)
                ).all():
                    continue
        x, u = np.split(point[1:], [callback.signature.n_states])
        front_end, reason = callback.front_end
        cause = (
            f" It was not traced, because {reason}; Numba's integers overflow, and 2**-1 is 0 there."
            * bool(reason)
        )
        raise ValueError(
            f"{name} gives {actual.tolist()} when compiled by the {front_end} front end, but "
            f"{expected.tolist()} in Python, at t={point[0]}, x={tuple(x.tolist())}, "
            f"u={tuple(u.tolist())}.{cause}"
        )


def _summarize_numba_error(error: Exception) -> str:
    """The first lines of one of Numba's long messages, and the location."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines()]
    lines = [line for line in lines if line and not line.startswith("Failed in nopython")] or [
        repr(error)
    ]
    location = next((line for line in lines if line.startswith("File ")), "").rstrip(":")
    summary = lines[:2] if lines[0].endswith(":") else lines[:1]
    summary += [line for line in lines if "out of range" in line][:1]
    if any("Tuple(" in line and "array(" in line for line in summary):
        summary.append("x and u are tuples; index them, or make an array with np.array(x)")
    parts = [line.lstrip("> ") for line in dict.fromkeys(summary)]
    return " ".join([*parts, f"({location})" * bool(location)]).strip()


def _compile_with_numba(
    function: Any,
    name: str,
    signature: CallbackSignature,
    engine: JitEngine,
    reference: _Reference,
    reason: str,
) -> Callback:
    try:
        scalar = engine.jit_callable(function, 4)
        scalar.compile(signature.argument_types)
    except Exception as error:
        raise TypeError(
            f"{name} does not compile for tuples x and u of {signature.n_states} and {signature.n_inputs} "
            f"numbers, and args of shape {signature.args_shape}. It cannot be traced, because {reason}. "
            f"Numba reports: {_summarize_numba_error(error)}."
        ) from error
    array_length = len(reference.samples[0][1]) if reference.samples else None
    try:
        code = compile_callback(engine, scalar, signature, array_length)
    except TypeError as error:
        raise TypeError(f"{name} {error}") from None
    return Callback(signature, code, code.n_outputs, FrontEnd("numba", reason))


def compile_function(
    function: Callable[..., Any],
    name: str,
    signature: CallbackSignature,
    args: Array,
    dependencies: FunctionDependencies,
) -> Callback:
    """Raises if the compiled function differs from Python's at `args` and a few points (t, x, u)."""
    reference = _Reference(function, signature, args)
    if is_casadi_function(function):
        from .casadi_graphs import import_function

        graph = import_function(function, signature.n_states, signature.n_inputs, signature.n_args)
        callback = compile_graph(graph, signature, "casadi")
    else:
        try:
            callback = compile_graph(trace_function(function, signature), signature, "tracing")
        except UntraceableError as error:
            engine = JitEngine(dependencies)
            callback = _compile_with_numba(function, name, signature, engine, reference, str(error))
    if not callback.n_outputs:
        raise TypeError(
            f"{name} must return a tuple or a vector of real numbers, but returns no value"
        )
    _check_against_python(callback, reference, name, args)
    return callback
