"""Learn cost functions from demonstrations, by maximum-entropy IRL with path integrals.

Names are imported on first use, so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import compiled as compiled
    from . import math as math
    from . import mdp as mdp
    from . import roads as roads
    from .api import learn as learn
    from .api import learn_steps as learn_steps
    from .api import load as load
    from .api import sample as sample
    from .api import save as save
    from .api import solve as solve
    from .api import solve_steps as solve_steps
    from .forward.ask_tell import AskTell as AskTell
    from .holdout import held_out_error as held_out_error
    from .inverse.arrays import learn_from_features as learn_from_features
    from .io.recordings import read_demos as read_demos
    from .io.recordings import read_obstacles as read_obstacles
    from .io.roads import read_network as read_network
    from .io.roads import read_trips as read_trips
    from .model.demo import Demo as Demo
    from .model.dmp import DMP as DMP
    from .model.dmp import PointMass as PointMass
    from .model.features import Effort as Effort
    from .model.features import GaussianSums as GaussianSums
    from .model.grid_cost import GridCost as GridCost
    from .model.obstacles import Obstacles as Obstacles
    from .model.problem import Problem as Problem
    from .model.problem import paper_problem as paper_problem
    from .model.system import Controls as Controls
    from .model.system import System as System
    from .model.user_features import Features as Features
    from .studies.grid import study as study

_HOMES = {
    name: module
    for module, names in {
        "api": "learn learn_steps load sample save solve solve_steps",
        "holdout": "held_out_error",
        "inverse.arrays": "learn_from_features",
        "io.recordings": "read_demos read_obstacles",
        "io.roads": "read_network read_trips",
        "studies.grid": "study",
        "model.demo": "Demo",
        "model.dmp": "DMP PointMass",
        "model.features": "Effort GaussianSums",
        "forward.ask_tell": "AskTell",
        "model.system": "Controls System",
        "model.user_features": "Features",
        "model.grid_cost": "GridCost",
        "model.obstacles": "Obstacles",
        "model.problem": "Problem paper_problem",
    }.items()
    for name in names.split()
}
_MODULES: tuple[str, ...] = ("compiled", "math", "mdp", "roads")
__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
