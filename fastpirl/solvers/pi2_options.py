"""The options of PI², which its solver and its sampler share."""

from dataclasses import dataclass

from ..core import validation
from ..core.arrays import Array
from ..model.features.gaussian_lookup import validate_accuracy
from .noise import validate_optional_array
from .solution import Solver

MAX_REUSED_SAMPLES = 16_384


@dataclass(frozen=True, eq=False, kw_only=True)
class PI2Options(Solver):
    """Options of `solve(method="pi2")`.

    Parameters
    ----------
    n_samples, max_iter
        The number of rollouts per iteration, and of iterations.
    theta
        The initial point: parameters or an earlier result.
    noise
        A standard deviation, for Σ = γR⁻¹, or a covariance shaped like R. A DMP's ε is added to θ as
        it is. A System's ε enters as ε√dt (eq. 4). If a System's default noise raises the first
        cost by more than trial rollouts can lower it, its level adapts from then on, and only updates
        that lower the cost are accepted.
    noise_on
        "all" draws afresh for every basis function at every step, as in the paper; "active" holds
        one draw on the most active basis function until another becomes the most active.
    anneal
        The fraction of the noise that remains at the last iteration.
    temperature
        A fixed λ. By default P ∝ exp(−10 (S − min)/(max − min)) at each step.
    average
        "activation" averages the steps' δθ with weights (N − i) ψ(i), as the authors' code does.
        "plain" weights them equally, at one λ: slower at first, but its fixed point has zero gradient.
    reuse
        Keep the better half of the rollouts for the next iteration.
    own_control
        Weight step i's noise by eq. 6's cost-to-go plus the control cost of step i itself. Eq. 6
        starts that sum at i + 1, where fresh noise has no effect on it, so without this term the
        update ignores the control cost.
    error_bound, dtype
        Lookup tables of Gaussians may err by this fraction of a feature's peak; 0 disables the
        tables. "float32" evaluates exact Gaussians in single precision, and sums them in double.
    tolerance
        The run has converged if its last iterations lowered the cost by less than this fraction.
    """

    n_samples: int = 1024
    max_iter: int = 100
    theta: Array | None = None
    noise: Array | float | None = None
    noise_on: str = "all"
    anneal: float = 0.1
    temperature: float | None = None
    average: str = "activation"
    reuse: bool = False
    own_control: bool = True
    error_bound: float = 1e-9
    dtype: str = "float64"
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        self._set_fields(
            n_samples=validation.validate_integer(
                "n_samples", self.n_samples, 2, MAX_REUSED_SAMPLES if self.reuse else 2**48
            ),
            max_iter=validation.validate_integer("max_iter", self.max_iter, 1, 2**31),
            theta=validate_optional_array("theta", self.theta),
            noise=validate_optional_array("noise", self.noise),
            **validate_accuracy(self.error_bound, self.dtype),
        )
        validation.validate_choice("noise_on", self.noise_on, ("active", "all"))
        validation.validate_choice("average", self.average, ("activation", "plain"))
        validation.validate_positive("anneal", self.anneal)
        validation.validate_positive("tolerance", self.tolerance, or_zero=True)
        if self.temperature is not None:
            validation.validate_positive("temperature", self.temperature)
