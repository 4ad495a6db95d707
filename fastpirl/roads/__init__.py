"""Route choice on road networks (Ziebart et al. 2008). Links are states, and turns are actions."""

from .baselines import compare
from .fit import RouteFit
from .learning import learn
from .likelihood import expected_counts, log_likelihood, log_partition
from .network import Network
from .routing import likeliest, sample

__all__ = [
    "Network",
    "RouteFit",
    "compare",
    "expected_counts",
    "learn",
    "likeliest",
    "log_likelihood",
    "log_partition",
    "sample",
]
