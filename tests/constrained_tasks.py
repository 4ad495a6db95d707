"""Twelve constrained tasks: state limits, obstacles, terminal equalities and rate limits."""

import numpy as np
from control_tasks import TASKS

INF = np.inf


def limit_states(task, limits):
    """`limits` maps a state's index to its (lower, upper)."""
    bounds = np.tile([[-INF], [INF]], len(task.start))
    for index, (lower, upper) in limits.items():
        bounds[:, index] = lower, upper
    return task._replace(state_bounds=bounds.tolist())


def fix_final_state(task, targets):
    """`targets` maps a state's index to its final value."""
    indices = tuple(targets)
    values = np.array(list(targets.values()), float)

    def select_states(t, x, u, args):
        return tuple(x[i] for i in indices)

    earlier = task.constraints
    return task._replace(
        constraints=lambda math: [*earlier(math), (select_states, values, values, True)]
    )


def avoid_balls(task, get_position, balls):
    """`balls` is a list of (centre, radius), for the point `get_position(math, x)`."""

    def build_constraints(math):
        def compute_squared_distances(t, x, u, args):
            position = get_position(math, x)
            return tuple(
                sum((p - c) ** 2 for p, c in zip(position, centre, strict=True))
                for centre, _ in balls
            )

        return [(compute_squared_distances, np.array([r * r for _, r in balls]), INF, False)]

    return task._replace(constraints=build_constraints)


def limit_rates(task, rates):
    """The controls become states within their limits, and their rates the new controls."""
    n = len(task.start)
    costs = np.divide(task.R, 2 * task.weights[0]).tolist()

    def build_functions(math):
        dynamics, running, terminal = task.functions(math)

        def compute_rates(t, x, u, args):
            return (*dynamics(t, x[:n], x[n:], args), *u)

        def compute_running(t, x, u, args):
            first, *rest = running(t, x[:n], x[n:], args)
            return first + sum(c * v**2 for c, v in zip(costs, x[n:], strict=True)), *rest

        return compute_rates, compute_running, terminal

    extended = task._replace(
        functions=build_functions,
        start=[*task.start, *[0] * len(rates)],
        R=np.multiply(task.R, 0.01).tolist(),
        limits=rates,
    )
    return limit_states(extended, {n + i: (-limit, limit) for i, limit in enumerate(task.limits)})


def get_hand_position(math, x):
    return (
        0.3 * math.cos(x[0]) + 0.33 * math.cos(x[0] + x[1]),
        0.3 * math.sin(x[0]) + 0.33 * math.sin(x[0] + x[1]),
    )


PENDULUM, ARM, BICYCLE, CART_POLE, QUADROTOR = TASKS.values()
CONSTRAINED_TASKS = {
    "pendulum, speed limit": limit_states(PENDULUM, {1: (-2.5, 2.5)}),
    "cart-pole, short track": limit_states(CART_POLE, {0: (-0.4, 0.4)}),
    "quadrotor, tilt and speed limits": limit_states(
        QUADROTOR, {3: (-0.2, 0.2), 4: (-0.2, 0.2), 6: (-1, 1), 7: (-1, 1), 8: (-1, 1)}
    ),
    "arm, obstacle": avoid_balls(ARM, get_hand_position, [((0.06, 0.48), 0.06)]),
    "bicycle, parked car": limit_states(
        avoid_balls(BICYCLE, lambda math, x: x[:2], [((30, 4.5), 2.5)]), {1: (-0.5, 4)}
    ),
    "quadrotor, two spheres": avoid_balls(
        QUADROTOR, lambda math, x: x[:3], [((0.6, 0.4, 0.7), 0.35), ((1.5, 0.6, 1.1), 0.3)]
    ),
    "pendulum, upright end": fix_final_state(PENDULUM, {0: np.pi, 1: 0}),
    "arm, fixed end": fix_final_state(ARM, {0: 1.2, 1: 1.4, 2: 0, 3: 0}),
    "quadrotor, landing": fix_final_state(
        QUADROTOR, dict(enumerate([2, 1, 1.5, 0, 0, 0, 0, 0, 0, 0, 0, 0]))
    ),
    "bicycle, rate limits": limit_rates(BICYCLE, [2, 0.15]),
    "cart-pole, rate limit": limit_rates(CART_POLE, [60]),
    "arm, rate limits and fixed end": fix_final_state(
        limit_rates(ARM._replace(limits=[1.5, 0.5]), [8, 3]), {0: 1.1, 1: 1.4, 2: 0, 3: 0}
    ),
}
