"""A task of control_tasks.py as a multiple-shooting nonlinear program, for CasADi's solvers."""

import casadi as ca
import numpy as np


class ShootingProgram:
    """Euler steps. Unknowns and constraints are ordered by time step, as fatrop requires."""

    def __init__(self, task, n_steps):
        dynamics, running, terminal = task.functions(ca)
        n_x = len(task.start)
        n_u = len(task.R)
        dt = task.duration / n_steps
        x = ca.SX.sym("x", n_x)
        u = ca.SX.sym("u", n_u)
        start = ca.MX.sym("start", n_x)
        arguments = (0, ca.vertsplit(x), ca.vertsplit(u), ())
        running_values = ca.vertcat(*running(*arguments))
        terminal_values = ca.vertcat(*terminal(*arguments))
        rate = (
            ca.dot(task.weights[: running_values.numel()], running_values)
            + ca.dot(task.R, u * u) / 2
        )
        step = ca.Function(
            "step", [x, u], [x + dt * ca.vertcat(*dynamics(*arguments)), dt * rate], {"cse": True}
        )
        end = ca.Function(
            "end", [x], [ca.dot(task.weights[running_values.numel() :], terminal_values)]
        )

        def stack_constraints(include_terminal):
            """A function of the state, and its bounds (2, values)."""
            values = [ca.SX(0, 1)]
            bounds = [np.zeros((2, 0))]
            for function, lower, upper, is_terminal in task.constraints(ca):
                if include_terminal or not is_terminal:
                    values.append(ca.vertcat(*function(*arguments)))
                    ones = np.ones(values[-1].numel())
                    bounds.append([lower * ones, upper * ones])
            return ca.Function("limits", [x], [ca.vertcat(*values)]), np.hstack(bounds)

        compute_running, running_bounds = stack_constraints(False)
        compute_last, last_bounds = stack_constraints(True)
        z = ca.MX.sym("z", (n_x + n_u) * n_steps + n_x)
        stages = ca.reshape(z[:-n_x], n_x + n_u, n_steps)
        next_states, costs = step.map(n_steps)(stages[:n_x, :], stages[n_x:, :])
        defects = ca.horzcat(stages[:n_x, 1:], z[-n_x:]) - next_states
        later = ca.vertcat(defects[:, 1:], compute_running.map(n_steps - 1)(stages[:n_x, 1:]))
        constraints = ca.vertcat(
            defects[:, 0], z[:n_x] - start, ca.vec(later), compute_last(z[-n_x:])
        )
        later_bounds = np.tile(np.hstack([np.zeros((2, n_x)), running_bounds]), n_steps - 1)
        lower, upper = np.hstack([np.zeros((2, 2 * n_x)), later_bounds, last_bounds])
        self.nlp = {"x": z, "p": start, "f": ca.sum2(costs) + end(z[-n_x:]), "g": constraints}
        self.is_equality = (lower == upper).tolist()

        def tile_stages(state, control):
            return np.r_[np.tile(np.r_[state, control], n_steps), state]

        state_bounds = np.broadcast_to(task.state_bounds or [[-np.inf], [np.inf]], (2, n_x))
        box = np.array(
            [
                tile_stages(*side)
                for side in zip(state_bounds, np.outer([-1, 1], task.limits), strict=True)
            ]
        )
        box[:, :n_x] = [[-np.inf], [np.inf]]
        inputs = {"lbx": box[0], "ubx": box[1], "lbg": lower, "ubg": upper}
        self.inputs = {name: ca.DM(values) for name, values in inputs.items()}
        self.guess = ca.DM(tile_stages(task.start, np.zeros(n_u)))
        self.start = task.start


def solve_with_ipopt(task, n_steps):
    """The cost of IPOPT's optimum, from a constant state."""
    program = ShootingProgram(task, n_steps)
    settings = {"print_level": 0, "sb": "yes", "tol": 1e-9, "bound_relax_factor": 0}
    options = {"print_time": False, "expand": True, "error_on_fail": True, "ipopt": settings}
    solve = ca.nlpsol("solve", "ipopt", program.nlp, options)
    return float(solve(x0=program.guess, p=program.start, **program.inputs)["f"])
