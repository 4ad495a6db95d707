"""The tasks of tests/control_tasks.py in fatrop, through CasADi."""

import shutil
from contextlib import chdir
from tempfile import TemporaryDirectory

import casadi as ca
import numpy as np
from nlp_reference import ShootingProgram

BUILD_DIRECTORY = TemporaryDirectory()  # CasADi compiles into the working directory.


class Fatrop:
    """Multiple shooting with compiled derivatives. The initial state is a parameter, for closed loops."""

    def __init__(self, task, n_steps, **settings):
        program = ShootingProgram(task, n_steps)
        options = {
            "print_time": False,
            "calc_lam_p": False,
            "structure_detection": "auto",
            "equality": program.is_equality,
            "fatrop": {"print_level": 0, "tol": 1e-8} | settings,
        }
        jit = {
            "jit": True,
            "jit_cleanup": False,
            "compiler": "shell",
            "jit_options": {"flags": ["-O3", "-march=native"], "cleanup": False},
        }
        options |= jit if shutil.which("gcc") else {"expand": True}
        with chdir(BUILD_DIRECTORY.name):
            self.solve = ca.nlpsol("solve", "fatrop", program.nlp, options)
        self.inputs = program.inputs
        self.guess = program.guess
        self.start = task.start
        self.n_u = len(task.R)

    def compute_optimal_cost(self):
        return float(self.solve(x0=self.guess, p=self.start, **self.inputs)["f"])

    def build_controller(self, solution):
        """A controller warm-started at `solution`, so that both sides track the same local optimum."""
        guess = np.r_[
            np.hstack([solution.states[:-1], solution.controls]).ravel(), solution.states[-1]
        ]
        n_x = len(self.start)

        def compute_control(state):
            optimum = self.solve(x0=guess, p=state, **self.inputs)["x"].full().ravel()
            guess[:] = optimum
            guess[: -n_x - self.n_u] = optimum[n_x + self.n_u :]
            return optimum[n_x : n_x + self.n_u]

        return compute_control
