"""Conversion of the `demos` argument (arrays, DataFrames, solutions) to validated `Demo` objects."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from .demo import Demo

if TYPE_CHECKING:
    import pandas as pd


class SupportsAsDemo(Protocol):
    """A result that converts to a demo, such as a `Solution`."""

    def as_demo(self) -> Demo: ...


DemoLike: TypeAlias = "Demo | SupportsAsDemo | ArrayLike | pd.DataFrame"
DemosLike: TypeAlias = "DemoLike | Sequence[DemoLike]"


def _pad_unobserved_states(demo: Demo, width: int) -> Demo:
    """Return `demo` with a column for each of `width` states, and NaN in the unobserved ones."""
    observed = list(demo.observed or ())
    if max(observed) >= width:
        raise ValueError(
            f"demo {demo.name} observes state {max(observed)}, but there are only {width}"
        )
    if demo.goal is not None and len(observed) < width:
        raise ValueError(f"demo {demo.name} has a goal in only some of the coordinates")
    positions = np.full((len(demo.positions), width), np.nan)
    positions[:, observed] = demo.positions
    goal = None if demo.goal is None else demo.goal[np.argsort(observed)]
    return replace(demo, positions=positions, goal=goal, observed=None, coordinates=None)


def to_demo_list(demos: DemosLike) -> list[Any]:
    """Return one demo or a sequence of demos as a list. DataFrames are parsed by `read_demos`."""
    frames: Any = demos if isinstance(demos, list | tuple) and len(demos) else [demos]
    if all(hasattr(frame, "iloc") and frame.ndim == 2 for frame in frames) and any(
        isinstance(name, str) for name in frames[0]
    ):
        from .reader import read_demos  # deferred: it imports pandas

        return read_demos(frames)
    if isinstance(demos, Demo) or hasattr(demos, "as_demo") or getattr(demos, "ndim", 0) == 2:
        return [demos]
    if not isinstance(demos, list | tuple | np.ndarray) or getattr(demos, "ndim", 1) == 0:
        raise TypeError(f"demos must be a list of demos, not {type(demos).__name__}")
    if len(demos) == 0:
        raise ValueError("there are no demos")
    return list(demos)


def select_valid_demos(demos: DemosLike, width: int | None = None) -> dict[int, Demo]:
    """Map the index of each demo with at least two points to a named `Demo` of `width` columns."""
    valid_demos = {}
    single_point_names = []
    for index, demo in enumerate(to_demo_list(demos)):
        if hasattr(demo, "as_demo"):
            demo = demo.as_demo()
        elif not isinstance(demo, Demo):
            demo = Demo(demo, name=str(index))
        demo = demo if demo.name else replace(demo, name=str(index))
        width = width or demo.positions.shape[1]
        demo = demo if demo.observed is None else _pad_unobserved_states(demo, width)
        if (column_count := demo.positions.shape[1]) != width:
            hint = "; if it shows only some states, name them in Demo(observed=)" * (
                column_count < width
            )
            raise ValueError(f"demo {demo.name} has {column_count} coordinates, not {width}{hint}")
        if np.count_nonzero(~np.isnan(demo.positions).all(axis=1)) > 1:
            valid_demos[index] = demo
        else:
            single_point_names.append(str(demo.name))
    if not valid_demos:
        raise ValueError("a demo needs at least two points, and none has them")
    if single_point_names:
        warnings.warn(
            f"left out {len(single_point_names)} demos of a single point: "
            f"{validation.format_names(single_point_names)}",
            stacklevel=3,
        )
    return valid_demos


def to_demo_tuple(demos: DemosLike, width: int | None = None) -> tuple[Demo, ...]:
    """Convert one or several `Demo` objects, (T, D) arrays or results of `solve` to valid demos."""
    return tuple(select_valid_demos(demos, width).values())
