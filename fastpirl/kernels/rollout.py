"""The stages that fill a tile's trace: the policy's output, a DMP, a point mass, a user's system."""

from typing import NamedTuple, Protocol

from ..backend.jit import linked_stage, stage
from ..backend.lanes import Lanes, fma, maximum, minimum, zeros
from ..backend.linking import call_address
from ..backend.tiles import Tile, get_tile_pointer
from ..backend.vector_memory import FlatPointer, get_array_pointer
from ..core.arrays import Array
from .workspace import Workspace


class BandedBasis(Protocol):
    """Stage parameters that hold the policy's basis functions in banded form, as in `DmpParams`."""

    @property
    def band(self) -> Array: ...

    @property
    def support(self) -> Array: ...


class DmpParams(NamedTuple):
    band: Array  # (M, ·): at each step, the basis functions in its `support`
    support: Array  # (M, 2): the index range of the nonzero basis functions
    initial: Array  # the first step of the trace
    rates: Array  # (2, 3): ẏ and ÿ from (y − goal, ẏ, forcing)
    goal: Array  # (U,)
    initial_velocity_gain: Array  # (B,) on the parameters; empty for a start at rest


class ClippingParams(NamedTuple):
    band: Array
    support: Array
    initial: Array
    bounds: Array  # (2, U)


class PointMassParams(NamedTuple):
    mass: float
    friction: float
    k_p: float
    k_d: float


class DynamicsParams(NamedTuple):
    callback: int
    n_states: int
    args: Array


@stage
def compute_policy_output(params: BandedBasis, theta: Tile, step: int, channel: int) -> Lanes:
    """gᵀθ for one channel at one step."""
    output = zeros(theta)
    first = params.support[step, 0]
    for b in range(params.support[step, 1] - first):
        output = fma(params.band[step, b], theta[channel, first + b], output)
    return output


@stage
def _compute_noisy_output(
    params: DmpParams | ClippingParams, work: Workspace, step: int, channel: int
) -> Lanes:
    """gᵀθ + ξ, which is also written to the last rows of the trace."""
    row = len(params.initial) - work.n_channels + channel
    if work.is_stepwise:
        return work.trace[step, row]
    value = compute_policy_output(params, work.theta, step, channel)
    if step < work.n_noisy:
        value += work.noise[step, channel]
    work.trace[step, row] = value
    return value


@stage
def _hold_last_input(work: Workspace, last: int, first_row: int, count: int) -> None:
    """Copy the previous step's input to the final state, which has none."""
    if last > work.n_total:
        for row in range(first_row, first_row + count):
            work.trace[work.n_total, row] = work.trace[work.n_total - 1, row]


@stage
def _initialize_trace(params: DmpParams | ClippingParams, work: Workspace) -> None:
    for row in range(len(params.initial)):
        work.trace[0, row] = params.initial[row]


@linked_stage
def run_dmp(params: DmpParams, work: Workspace, first: int, last: int) -> None:
    trace = work.trace
    rates = params.rates
    n = work.n_channels
    if not work.is_stepwise:
        _initialize_trace(params, work)
    for channel in range(n):
        row = len(params.initial) - 4 * n + channel
        position = trace[first, row]
        velocity = trace[first, row + n]
        for b in range(0 if work.is_stepwise else len(params.initial_velocity_gain)):
            velocity = fma(params.initial_velocity_gain[b], work.theta[channel, b], velocity)
        trace[first, row + n] = velocity
        for t in range(first, min(last, work.n_total)):
            forcing = _compute_noisy_output(params, work, t, channel)
            error = position - params.goal[channel]
            drift = fma(rates[0, 0], error, fma(rates[0, 1], velocity, rates[0, 2] * forcing))
            acceleration = fma(
                rates[1, 0], error, fma(rates[1, 1], velocity, rates[1, 2] * forcing)
            )
            position = fma(work.dt, drift, position)
            velocity = fma(work.dt, acceleration, velocity)
            trace[t, row + 2 * n] = acceleration
            trace[t + 1, row] = position
            trace[t + 1, row + n] = velocity
    _hold_last_input(work, last, len(params.initial) - 2 * n, 2 * n)


@linked_stage
def run_point_mass(params: PointMassParams, work: Workspace, first: int, last: int) -> None:
    """The point mass of section IV, whose PD controller tracks the DMP."""
    trace = work.trace
    n = work.n_channels
    for channel in range(n):
        reference_row = 3 * n + channel
        if not work.is_stepwise:
            trace[0, channel + n] = trace[0, reference_row + n]
        position = trace[first, channel]
        velocity = trace[first, channel + n]
        for t in range(first, min(last, work.n_total)):
            force = fma(params.mass, trace[t, reference_row + 2 * n], params.friction * velocity)
            force = fma(params.k_p, trace[t, reference_row] - position, force)
            force = fma(params.k_d, trace[t, reference_row + n] - velocity, force)
            acceleration = fma(-params.friction, velocity, force) * (1 / params.mass)
            position = fma(work.dt, velocity, position)
            velocity = fma(work.dt, acceleration, velocity)
            trace[t, channel + 2 * n] = acceleration
            trace[t + 1, channel] = position
            trace[t + 1, channel + n] = velocity
    _hold_last_input(work, last, 2 * n, n)


@linked_stage
def clip_controls(params: ClippingParams, work: Workspace, first: int, last: int) -> None:
    n = work.n_channels
    _initialize_trace(params, work)
    for channel in range(n):
        low = params.bounds[0, channel]
        high = params.bounds[1, channel]
        for t in range(work.n_total):
            clipped = minimum(maximum(_compute_noisy_output(params, work, t, channel), low), high)
            work.trace[t, len(params.initial) - 2 * n + channel] = clipped
    _hold_last_input(work, last, len(params.initial) - 2 * n, 2 * n)


@stage
def evaluate_callback(
    callback: int, args: Array, work: Workspace, time: float, point: FlatPointer, out: FlatPointer
) -> None:
    call_address(callback, (time, point, get_array_pointer(args, 0), out, work.n_lanes))


@linked_stage
def integrate_euler(params: DynamicsParams, work: Workspace, first: int, last: int) -> None:
    """Eq. 4: xᵢ₊₁ = xᵢ + f(xᵢ) Δt + G(xᵢ)(uᵢ Δt + εᵢ √Δt).

    The user's function is f + Gu, and the input in the trace is u + ε/√Δt.
    """
    trace = work.trace
    rates = work.scratch
    for t in range(first, min(last, work.n_total)):
        evaluate_callback(
            params.callback,
            params.args,
            work,
            t * work.dt,
            get_tile_pointer(trace, (t, 0)),
            get_tile_pointer(rates, 0),
        )
        for i in range(params.n_states):
            trace[t + 1, i] = trace[t, i] + work.dt * rates[i]


@linked_stage
def run_discrete_dynamics(params: DynamicsParams, work: Workspace, first: int, last: int) -> None:
    for t in range(first, min(last, work.n_total)):
        evaluate_callback(
            params.callback,
            params.args,
            work,
            t * work.dt,
            get_tile_pointer(work.trace, (t, 0)),
            get_tile_pointer(work.trace, (t + 1, 0)),
        )
