"""Baselines that predict a path between two endpoints without learning a cost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.arrays import Array
from ..demos.demo import Demo
from ..model.features.kernel_average import KernelAverageDeviation, select_kernel_parameters
from ..model.policies.dmp import DMP
from ..model.policies.dmp_fitting import build_dmp_simulator, fit_dmp

# Candidate noise variances for ProMP's conditioning, as fractions of the endpoints' scatter.
ENDPOINT_NOISE_FRACTIONS = np.geomspace(1e-4, 1e2, 7)


class ReplayBaselines:
    """The baselines fitted to `demos`, with the time steps and bases of the DMP `pinned`."""

    def __init__(self, demos: Sequence[Demo], pinned: DMP) -> None:
        self.pinned_dmp = pinned
        self.phases = np.linspace(0, 1, pinned.n_steps + 1)[:, None]
        self.dmp: DMP = replace(pinned, pinned=False, alpha_z=25, beta_z=6.25, alpha_x=4)
        self.endpoints = np.array([demo.positions[[0, -1]].ravel() for demo in demos])
        self.thetas, self.pinned_thetas = (
            np.array(
                [
                    fit_dmp(
                        self._copy_with_endpoints(dmp, d), d.phases, d.positions, d.positions[-1]
                    )[2]
                    for d in demos
                ]
            )
            for dmp in (self.dmp, pinned)
        )
        self.weighted_average = KernelAverageDeviation(
            self.endpoints,
            self.pinned_thetas,
            *select_kernel_parameters(pinned, self.endpoints, self.pinned_thetas),
        )
        self.conditioning_gains = self._compute_conditioning_gains()

    def _compute_conditioning_gains(self) -> Array:
        """(2 D, P): the gains of ProMP's conditioning of θ on the endpoints.

        The endpoints' noise is chosen by leave-one-out cross-validation.
        """
        centered_endpoints = self.endpoints - self.endpoints.mean(axis=0)
        centered_thetas = self.pinned_thetas - self.pinned_thetas.mean(axis=0)
        simulator = build_dmp_simulator(
            replace(self.pinned_dmp, start=0 * self.pinned_dmp.start, goal=0 * self.pinned_dmp.goal)
        )
        candidates = []
        scatter = centered_endpoints.T @ centered_endpoints
        for noise in ENDPOINT_NOISE_FRACTIONS * (np.trace(scatter) / len(scatter) or 1.0):
            inverse = np.linalg.solve(scatter + noise * np.eye(len(scatter)), centered_endpoints.T)
            leverage_complements = np.maximum(
                1
                - 1 / len(centered_endpoints)
                - np.einsum("ne,en->n", centered_endpoints, inverse),
                1e-12,
            )
            residual_paths = simulator.compute_paths(
                (centered_thetas - centered_endpoints @ (gains := inverse @ centered_thetas))
                / leverage_complements[:, None]
            )
            candidates.append((np.linalg.norm(residual_paths, axis=2).mean(), gains))
        return min(candidates, key=lambda candidate: candidate[0])[1]

    @staticmethod
    def _copy_with_endpoints(dmp: DMP, demo: Demo) -> DMP:
        return replace(dmp, start=demo.positions[0], goal=demo.positions[-1])

    def predict_paths(self, demo: Demo) -> dict[str, Array]:
        """Each baseline's path between the endpoints of `demo`."""
        endpoints = demo.positions[[0, -1]]
        start, goal = endpoints
        phase = self.phases
        pinned = self._copy_with_endpoints(self.pinned_dmp, demo)
        nearest = np.linalg.norm(self.endpoints - endpoints.ravel(), axis=1).argmin()
        replays = build_dmp_simulator(self._copy_with_endpoints(self.dmp, demo)).compute_paths(
            np.array([self.thetas.mean(axis=0), self.thetas[nearest]])
        )
        conditioned = (
            self.pinned_thetas.mean(axis=0)
            + (endpoints.ravel() - self.endpoints.mean(axis=0)) @ self.conditioning_gains
        )
        averages = build_dmp_simulator(pinned).compute_paths(
            np.array([self.weighted_average.compute_reference_theta(pinned), conditioned])
        )
        return {
            "constant-speed line": start + phase * (goal - start),
            "minimum jerk": start + phase**3 * (10 - 15 * phase + 6 * phase**2) * (goal - start),
            "mean DMP": replays[0],
            "nearest DMP": replays[1],
            "weighted average": averages[0],
            "ProMP": averages[1],
        }
