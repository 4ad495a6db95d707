"""Rollouts, solves and MPPI for user dynamics in JAX, in float64, with Euler steps."""

import jax
import jax.numpy as jnp
import numpy as np
from cart_pole import (
    CART_POLE_DT,
    CART_POLE_NOISE,
    CART_POLE_STEPS,
    CART_POLE_WEIGHTS,
    build_cart_pole_problem,
    compute_cart_pole_step_cost,
    define_cart_pole,
)

from peers.jax_dmp import build_multistart_job

jax.config.update("jax_enable_x64", True)


def compute_cart_pole_costs(controls):
    """The costs (K,) of `controls` (steps, K)."""
    dynamics, features = define_cart_pole(jnp)

    def advance_state(carry, u):
        x, cost = carry
        next_x = tuple(
            a + CART_POLE_DT * b for a, b in zip(x, dynamics(0, x, (u,), ()), strict=True)
        )
        return (next_x, cost + compute_cart_pole_step_cost(features, x, (u,))), None

    zero = jnp.zeros(controls.shape[1])
    return jax.lax.scan(advance_state, ((zero, zero, zero + np.pi, zero), zero), controls)[0][1]


def _check_cart_pole_costs():
    controls = np.random.default_rng(0).normal(0, CART_POLE_NOISE, (4, CART_POLE_STEPS))
    expected = build_cart_pole_problem().cost(controls, CART_POLE_WEIGHTS)
    assert np.allclose(compute_cart_pole_costs(controls.T), expected, rtol=1e-9)


def build_cart_pole_rollout_job(n_samples, chunk_size):
    _check_cart_pole_costs()
    shape = n_samples // chunk_size, CART_POLE_STEPS, chunk_size
    run = jax.jit(
        lambda key: jax.lax.map(
            compute_cart_pole_costs, CART_POLE_NOISE * jax.random.normal(key, shape)
        )
    )
    return lambda: run(jax.random.key(0)).block_until_ready()


def build_cart_pole_solve_job(n_starts=16):
    _check_cart_pole_costs()
    starts = np.random.default_rng(0).normal(0, CART_POLE_NOISE, (n_starts, CART_POLE_STEPS))
    return build_multistart_job(lambda u: compute_cart_pole_costs(u[:, None])[0], starts)


def build_mppi_controller(task, horizon, n_samples, noise, temperature):
    """An MPPI controller for `task`, as a function from the state to the control."""
    dynamics, running, terminal = task.functions(jnp)
    dt = task.duration / horizon
    limits = np.array(task.limits, float)[:, None]

    def compute_weighted_sum(weights, values):
        return sum(weight * value for weight, value in zip(weights, values, strict=False))

    def advance_state(carry, u):
        x, cost = carry
        rate = (
            compute_weighted_sum(task.weights, running(0, x, u, ()))
            + compute_weighted_sum(task.R, u * u) / 2
        )
        return (
            tuple(a + dt * b for a, b in zip(x, dynamics(0, x, u, ()), strict=True)),
            cost + dt * rate,
        ), None

    @jax.jit
    def update_plan(state, plan, key):
        key, subkey = jax.random.split(key)
        normals = jax.random.normal(subkey, (*plan.shape, n_samples))
        controls = jnp.clip(plan[..., None] + noise * normals, -limits, limits)
        initial = tuple(jnp.full(n_samples, value) for value in state), jnp.zeros(n_samples)
        (x, cost), _ = jax.lax.scan(advance_state, initial, controls)
        terminal_values = terminal(0, x, controls[-1], ())
        plan = controls @ jax.nn.softmax(
            -(cost + compute_weighted_sum(task.weights[-len(terminal_values) :], terminal_values))
            / temperature
        )
        return plan[0], jnp.roll(plan, -1, axis=0).at[-1].set(0), key

    controller_state = [jnp.zeros((horizon, len(task.R))), jax.random.key(0)]

    def compute_control(state):
        control, *controller_state[:] = update_plan(state, *controller_state)
        return np.asarray(control)

    return compute_control
