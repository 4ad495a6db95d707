"""The state of adaptive importance sampling between rounds, and its initialisations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core import validation
from ...core.arrays import Array
from ...core.iteration import iterate_method
from ...solvers.lbfgs import run_multistart_lbfgs
from ...solvers.whitened_cost import WhitenedCost
from ..kkt import InverseKKT
from ..parameterization import NaturalParameterization
from .mixture_kernels import MixtureComponents
from .mode_covariance import compute_refined_laplace_factor
from .proposal import MAX_RANK, N_COMPONENTS, MixtureProposals
from .uncovered_modes import UncoveredModes
from .whitening import WhiteningTransforms


@dataclass
class MaxEntState:
    eta: Array
    shrinkage: float
    whitening_eta: Array  # the η that defines `proposals.transforms`
    proposals: MixtureProposals
    uncovered_modes: UncoveredModes
    stable_rounds: int = (
        0  # consecutive rounds in which η, the shrinkage and the efficiency were stable
    )
    n_final_rounds: int = 0
    previous_eta: Array | None = None  # the η before the latest step
    recovery: str = ""  # the recovery action after the last round, if any

    @classmethod
    def create_initial(cls, parameterization: NaturalParameterization) -> MaxEntState:
        """At the best Gaussian model."""
        inverse = parameterization.inverse
        n_parameters = parameterization.inverse.problem.n_parameters
        validation.validate_memory_size(
            "the proposals",
            len(inverse.tasks)
            * n_parameters
            * (6 * n_parameters + 30 * min(n_parameters, MAX_RANK)),
            "use fewer basis functions or demos",
        )
        transforms = WhiteningTransforms(
            [task.problem for task in inverse.tasks], inverse.reference_eta
        )
        proposals = MixtureProposals.create_initial(transforms, inverse.threads)
        modes = UncoveredModes.create_empty(parameterization.n_columns, n_parameters)
        return cls(
            parameterization.initial_eta,
            parameterization.initial_shrinkage,
            inverse.reference_eta,
            proposals,
            modes,
        )

    @classmethod
    def from_warm_start(
        cls, parameterization: NaturalParameterization, state: Mapping[str, Any]
    ) -> MaxEntState:
        """At the weights and proposals of an earlier fit, perhaps of other demos."""
        tasks = parameterization.inverse.tasks
        n_parameters = parameterization.inverse.problem.n_parameters
        shape = len(tasks), N_COMPONENTS, n_parameters
        if state["means"].shape != shape or len(state["eta"]) != parameterization.n_columns:
            raise ValueError(
                "start must be a fit of the same features, and of the same starts and goals"
            )
        # A stored state without "tails" has full-rank factors.
        stored = {"tails": np.zeros((*shape[:2], 0)), **state}
        components = MixtureComponents(
            *(np.array(stored[name]) for name in MixtureComponents._fields)
        )
        transforms = WhiteningTransforms([task.problem for task in tasks], state["frame"])
        proposals = MixtureProposals(transforms, components, parameterization.inverse.threads)
        modes = UncoveredModes.create_empty(parameterization.n_columns, n_parameters)
        return cls(state["eta"], state["shrinkage"], state["frame"], proposals, modes)

    @classmethod
    def from_checkpoint(
        cls, parameterization: NaturalParameterization, state: Mapping[str, Any]
    ) -> MaxEntState:
        restored = cls.from_warm_start(parameterization, state)
        restored.stable_rounds = state["calm"]
        restored.n_final_rounds = state["n_final"]
        restored.uncovered_modes = UncoveredModes(**state["rivals"])
        restored.recovery = state.get("recovery", "")
        restored.previous_eta = state.get("previous")
        return restored

    @property
    def checkpoint(self) -> dict[str, Any]:
        """The state as a dict, under the keys of the file format."""
        return {
            "eta": self.eta,
            "frame": self.whitening_eta,
            "shrinkage": self.shrinkage,
            "n_final": self.n_final_rounds,
            "previous": self.previous_eta,
            "recovery": self.recovery,
            **self.proposals.components._asdict(),
            "calm": self.stable_rounds,
            "rivals": self.uncovered_modes._asdict(),
        }

    def restart_from_initial(self, parameterization: NaturalParameterization) -> None:
        """Reset η, the shrinkage and the proposals, and keep `uncovered_modes`."""
        initial = self.create_initial(parameterization)
        self.eta = initial.eta
        self.shrinkage = initial.shrinkage
        self.whitening_eta = initial.whitening_eta
        self.proposals = initial.proposals
        self.stable_rounds = 0
        self.previous_eta = None

    def reinitialize_at_demos(self, parameterization: NaturalParameterization) -> bool:
        """Set η from inverse KKT, and centre the proposals on the modes that contain the demos.

        Tempering from the Gaussian model cannot enter a very narrow mode, as in a swing-up. Returns
        False, with the state unchanged, if the features are not differentiable at the demos.
        """
        inverse = parameterization.inverse
        n_parameters = parameterization.inverse.problem.n_parameters
        try:
            kkt_fit = next(
                iterate_method(InverseKKT(bounds=parameterization.weight_bounds), inverse)
            )
        except ValueError:
            return False
        weights = np.append(kkt_fit.weights, 1)
        minimizers = []
        excess_cost = 0.0
        for task in inverse.tasks:
            whitened = WhitenedCost(task.problem, weights, inverse.threads)
            costs = np.einsum("nj,j->n", task.columns, weights)
            minimum = run_multistart_lbfgs(
                whitened, whitened.from_thetas(task.thetas[[costs.argmin()]])
            )
            minimizers.append(whitened.to_thetas(minimum.point))
            excess_cost += (costs - minimum.cost).sum()
            inverse.n_rollouts += whitened.n_rollouts
        # By equipartition, the mean cost exceeds the minimum by λ/2 for each parameter.
        inverse_temperature = (
            n_parameters
            / 2
            * inverse.demo_counts.sum()
            / max(excess_cost, 1e-9 * np.abs(costs).max(), 1e-100)
        )
        self.eta = parameterization.clip_to_bounds(
            inverse_temperature * weights[: parameterization.n_columns]
        )
        factors = []
        for task, minimizer in zip(inverse.tasks, minimizers, strict=True):
            whitened = WhitenedCost(
                task.problem, np.append(self.eta, 1)[: len(weights)], inverse.threads
            )
            factors.append(compute_refined_laplace_factor(whitened, minimizer))
            inverse.n_rollouts += whitened.n_rollouts
        self.proposals = self.proposals.centre_on_gaussians(
            np.arange(len(factors)), np.array(minimizers), np.array(factors)
        )
        self.stable_rounds = 0
        self.previous_eta = None
        return True
