"""The `show` command."""

import dataclasses
import json
import math
from argparse import Namespace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import api
from ..core.arrays import Array
from ..estimators.estimate import Estimate
from ..fit import Fit
from ..io.hdf5 import container, runs, samples
from ..io.hdf5.codec import MissingFunctionError
from ..solvers.solution import Solution
from .outputs import validate_output_option

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUMMARY_FIELDS = (
    "method algorithm converged finished message names weights stderr mc_error temperature ess "
    "unidentified noise outliers cost n_demos n_groups n_iterations n_samples n_rollouts n_invalid"
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _FitSummary(Estimate):
    """The fields of a `Fit` that can be shown without its problem."""

    n_rollouts: int
    noise: Array | None
    outliers: tuple[int, ...]


def to_json_value(value: Any) -> Any:
    """Convert `value` for strict JSON: arrays become lists, and non-finite numbers None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _plot_result(result: object) -> "Figure":
    from ..plots import fits, maps, movements
    from ..roads.fit import RouteFit

    if isinstance(result, Fit):
        return fits.plot_fit(result)
    if isinstance(result, Solution):
        return movements.plot_solution(result)
    if isinstance(result, Estimate):
        return (
            maps.plot_routes(result) if isinstance(result, RouteFit) else maps.plot_weights(result)
        )
    raise ValueError(f"--plot does not support a result of type {type(result).__name__}")


def _load_without_functions(path: str) -> tuple[str, Any]:
    """Return the kind of result in `path`, and an object with its problem-independent fields."""
    with container.open_stored_file(path) as file:
        if file.kind == samples.FILE_KIND:
            return file.kind, SimpleNamespace(**samples.read_sample_counts(file))
        fields = runs.read_result_fields(file)
    if file.kind != "Fit":
        return file.kind, SimpleNamespace(**fields, n_iterations=fields["history"].n_rows)
    names = [field.name for field in dataclasses.fields(_FitSummary)]
    return file.kind, _FitSummary(**{name: fields[name] for name in names})


def run_show(arguments: Namespace) -> None:
    plot = validate_output_option(arguments, "plot")
    try:
        result = api.load(arguments.file)
        kind = type(result).__name__
    except MissingFunctionError as error:
        if plot:
            raise ValueError(f"--plot needs the problem's functions, and {error}") from None
        kind, result = _load_without_functions(arguments.file)
    summary = {"kind": kind}
    summary |= {
        name: to_json_value(getattr(result, name))
        for name in SUMMARY_FIELDS.split()
        if hasattr(result, name)
    }
    if plot:
        from ..plots.common import save_figure

        save_figure(_plot_result(result), plot)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    elif isinstance(result, Estimate):
        if result.algorithm is None:  # Otherwise the estimate's table includes it.
            print("algorithm: None")
        print(result)
    else:
        print("\n".join(f"{name}: {value}" for name, value in summary.items()))
