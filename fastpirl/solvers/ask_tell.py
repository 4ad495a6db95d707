"""PI² for rollouts that run in an outside simulator or on a robot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..model.problem import Problem
from .noise import validate_initial_theta
from .pi2 import PI2
from .pi2_sampler import PI2Sampler
from .solution import ForwardProblem


class AskTell:
    """PI² on rollouts that run elsewhere: `ask` for noisy commands, run them, and `tell` their costs.

    Parameters
    ----------
    problem : Problem
        Its own costs are added to those passed to `tell`.
    weights : (F,) or dict, optional
        Needed if the problem has features.
    n_samples : int, default 32
        K, the rollouts in each iteration.
    seed : int, default 0
    **options
        Those of `solve(method="pi2")`, except `reuse`. The noise anneals over `max_iter` iterations
        (100 by default), and is constant after that.

    Attributes
    ----------
    theta : (P,)
        The current parameters.
    iteration : int
        The number of updates by `tell` so far.
    n_invalid : int
        Rollouts so far whose cost was not finite; they got no weight.

    References
    ----------
    Theodorou, Buchli and Schaal (2010), "A generalized path integral control approach to
    reinforcement learning", JMLR 11.

    Examples
    --------
    >>> import fastpirl as fp
    >>> controls = fp.Controls(n_controls=1, n_steps=10, n_basis=3)
    >>> search = fp.AskTell(fp.Problem(controls, control_cost=None), max_iter=30)
    >>> for _ in range(30):
    ...     search.tell(((search.ask() - 1) ** 2).sum(axis=2))  # step costs (K, n_steps)
    >>> print(abs(search.command - 1).max() < 0.2)
    True
    """

    def __init__(
        self,
        problem: Problem,
        weights: ArrayLike | Mapping[str, float] = (),
        *,
        n_samples: int = 32,
        seed: int = 0,
        **options: Any,
    ) -> None:
        problem = validation.validate_type("problem", problem, Problem).rebuild_if_stale()
        problem.refuse_constraints("AskTell")
        solver = PI2(n_samples=n_samples, **options)
        if solver.reuse:
            raise ValueError("reuse must be False in AskTell, not True")
        if problem.simulator.builder.external_features:
            raise ValueError(
                "AskTell's problem must have no ExternalFeatures; pass their costs to tell, or use solve"
            )
        self.problem = problem
        self.n_samples = solver.n_samples
        task = ForwardProblem(
            problem, problem.build_column_weights(weights), validation.validate_seed(seed)
        )
        self._sampler = PI2Sampler(task, solver, record_all=True)
        self.theta = validate_initial_theta(problem, solver.theta)
        self.iteration = 0
        self.n_invalid = 0
        self._is_awaiting_costs = False

    def _extract_commands(self, traces: Array) -> Array:
        return self.problem.policy.extract_commands(self.problem.simulator, traces)

    @property
    def command(self) -> Array:
        """The current command without noise: controls (n_steps, U), or positions (n_steps + 1, D)."""
        return self._extract_commands(self.problem.simulator.compute_traces(self.theta[None]))[0]

    def ask(self) -> Array:
        """The noisy commands to run. They stay the same until `tell` is called.

        Returns
        -------
        array
            Controls (K, n_steps, U) or, for a DMP, positions to follow (K, n_steps + 1, D).
        """
        model = self.problem.simulator.model
        traces = np.empty((self.n_samples, model.n_total + 1, model.n_rows))
        self._sampler.record_rollouts(self.theta, self.iteration, self.n_samples, traces)
        self._is_awaiting_costs = True
        return self._extract_commands(traces)

    def tell(self, costs: ArrayLike) -> None:
        """Update θ from each rollout's total (K,) or its step costs (K, n_steps).

        With n_steps + 1 columns the last is the terminal cost. NaN or ∞ marks a failed rollout.
        """
        if not self._is_awaiting_costs:
            raise RuntimeError("call ask before each tell")
        costs = validation.validate_array("costs", costs, finite=None)
        n_steps = self.problem.policy.n_steps
        shapes = [(self.n_samples,), (self.n_samples, n_steps), (self.n_samples, n_steps + 1)]
        if costs.shape not in shapes:
            raise ValueError(f"costs must have one of the shapes {shapes}, not {costs.shape}")
        previous_records = self._sampler.records.copy()
        n_invalid = self._sampler.add_costs(costs.reshape(self.n_samples, -1))
        if n_invalid == self.n_samples:
            self._sampler.records[:] = previous_records
            raise ValueError("no rollout has a finite cost")
        self._sampler.accumulate_records()
        self.theta = self._sampler.update_theta(self.theta)
        self._is_awaiting_costs = False
        self.iteration += 1
        self.n_invalid += n_invalid
