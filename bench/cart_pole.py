"""A cart-pole as user functions, defined once for every library."""

from functools import cache

import numpy as np

import fastpirl as fp

CART_POLE_STEPS = 100
CART_POLE_DT = 0.02
CART_POLE_NOISE = 3.0
CART_POLE_WEIGHTS = (5.0, 1.0, 0.1)


def define_cart_pole(math):
    """The dynamics and the features, on the `sin` and `cos` of the namespace `math`."""
    sin = math.sin
    cos = math.cos

    def compute_dynamics(t, x, u, args):
        s = sin(x[2])
        c = cos(x[2])
        specific_force = (u[0] + 0.05 * x[3] * x[3] * s) * (1 / 1.1)
        angular_acceleration = (9.8 * s - c * specific_force) / (0.5 * (4 / 3 - 0.1 / 1.1 * c * c))
        acceleration = specific_force - 0.05 / 1.1 * angular_acceleration * c
        return x[1], acceleration, x[3], angular_acceleration

    def compute_features(t, x, u, args):
        return 1 - cos(x[2]), x[0] * x[0], x[3] * x[3]

    return compute_dynamics, compute_features


def compute_cart_pole_step_cost(features, x, u):
    values = features(0, x, u, ())
    rate = sum(weight * value for weight, value in zip(CART_POLE_WEIGHTS, values, strict=True))
    return CART_POLE_DT * (rate + 0.01 * u[0] ** 2)


@cache
def build_cart_pole_problem():
    dynamics, features = define_cart_pole(fp.math)
    system = fp.System(
        dynamics,
        [0, 0, np.pi, 0],
        n_controls=1,
        duration=CART_POLE_STEPS * CART_POLE_DT,
        n_steps=CART_POLE_STEPS,
        integrator="euler",
    )
    return fp.Problem(system, fp.Features(features))
