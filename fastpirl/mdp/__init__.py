"""Maximum-entropy IRL on finite MDPs (Ziebart et al. 2008; Ziebart 2010)."""

from .environments import from_gymnasium, gridworld
from .learning import MDPFit, cost_gradient, learn, log_likelihood
from .model import MDP
from .planning import policy, sample, visitation

__all__ = [
    "MDP",
    "MDPFit",
    "cost_gradient",
    "from_gymnasium",
    "gridworld",
    "learn",
    "log_likelihood",
    "policy",
    "sample",
    "visitation",
]
