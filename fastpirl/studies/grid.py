"""A study: the cases of a grid, their files, and the table of their results."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import validation
from ..core.executors import to_executor
from ..core.fingerprints import compute_fingerprint
from ..core.progress import track_progress
from ..io.files import PathLike, acquire_write_lock, write_atomically
from ..version import __version__
from .execution import run_cases

if TYPE_CHECKING:
    import pandas as pd

MAX_CASES = 1_000_000
CASE_FILE_GLOB = "[0-9a-f]" * 24 + ".json"
REPLACED_CASES_DIRECTORY = "replaced_cases"
RESERVED_COLUMNS = ("seconds", "failure")


def _validate_grid_value(name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple):
        return tuple(_validate_grid_value(name, item) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"the grid's {name} must hold numbers, text or tuples of them, not {type(value).__name__}"
    )


def expand_grid(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The Cartesian product of the `grid`'s values; a scalar is shared by all cases."""
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(name, str) for name in grid):
        raise TypeError(
            f"grid must map the names of parameters to lists of values, got {grid!r:.80}"
        )
    axes = {}
    case_count = 1
    for name, values in grid.items():
        is_iterable = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        values = list(itertools.islice(values, MAX_CASES + 1)) if is_iterable else [values]
        if name in RESERVED_COLUMNS or not values:
            raise ValueError(
                f"the grid's {name} " + ("is the name of a result" if values else "is empty")
            )
        case_count = validation.validate_integer(
            "the number of cases", case_count * len(values), 1, MAX_CASES
        )
        axes[name] = list(
            {
                repr(value): value for value in (_validate_grid_value(name, v) for v in values)
            }.values()
        )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _read_finished_case(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_text())
        return record if record["failure"] is None and isinstance(record["results"], dict) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def read_finished_cases(out: PathLike) -> Iterator[dict[str, Any]]:
    """The records of the cases in the directory `out` that finished without a failure."""
    return filter(None, map(_read_finished_case, Path(out, "cases").glob(CASE_FILE_GLOB)))


def _delete_cases(case_directory: Path) -> None:
    for path in case_directory.glob(CASE_FILE_GLOB):
        path.unlink()
    with suppress(OSError):
        case_directory.rmdir()


@contextmanager
def _lock_case_directory(out: PathLike, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Lock and yield `out`/cases. With `overwrite`, its files are moved to `REPLACED_CASES_DIRECTORY`."""
    if Path(validation.validate_type("out", out, str | os.PathLike, "text or a Path")).is_file():
        raise NotADirectoryError(f"out={out} is a file, but a study needs a directory")
    case_directory = Path(out).resolve() / "cases"
    case_directory.mkdir(parents=True, exist_ok=True)
    with acquire_write_lock(case_directory):
        if not resume and any(read_finished_cases(out)):
            if not overwrite:
                raise FileExistsError(
                    f"{out} holds finished cases; choose another directory, or ask to resume or overwrite it"
                )
            case_directory.with_name(REPLACED_CASES_DIRECTORY).mkdir(exist_ok=True)
            for path in case_directory.glob(CASE_FILE_GLOB):
                path.replace(case_directory.with_name(REPLACED_CASES_DIRECTORY) / path.name)
        yield case_directory


def study(
    case: Callable[..., Any],
    grid: Mapping[str, Any],
    *,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    executor: Any = None,
    workers: int | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> "pd.DataFrame":
    """Call `case(**parameters)` at each point of a grid, and tabulate the results.

    Parameters
    ----------
    case : function
        It returns a dict of numbers or text, or one number, whose column is "value".
    grid : dict
        Each parameter's list of values, or one value for all cases. Every combination is run.
    out : path, optional
        A directory with one file per case. If it holds finished cases, set `resume` or `overwrite`.
    resume : bool, default False
        Reuse finished cases from `out`, unless the fingerprint of `case` has changed. Edits to the
        files that a case opens, or to the libraries that it calls, are not detected.
    overwrite : bool, default False
        Run every case. Those in `out` are kept in its `replaced_cases` until all have finished.
    executor : concurrent.futures.Executor or Dask client, optional
        Where to run the cases. Only this process writes files.
    workers : int, optional
        Start this many local processes instead. With neither, the cases run serially in this process.
    threads : int, optional
        Threads per case: by default 1 in a worker, and all cores in this process.
    progress : bool, default False
        Show a progress bar.

    Returns
    -------
    pandas.DataFrame
        A row for each case: its parameters, its results, its "seconds" and, if it raised, the
        "failure".

    Examples
    --------
    >>> import fastpirl as fp
    >>> def case(n_basis, seed):
    ...     return {"cost": fp.solve(*fp.paper_problem(seed, n_basis=n_basis)).cost}
    >>> table = fp.study(case, {"n_basis": [5, 10], "seed": range(2)})
    >>> len(table), list(table)
    (4, ['n_basis', 'seed', 'cost', 'seconds', 'failure'])
    """
    import pandas as pd

    if not callable(case):
        raise TypeError(f"case must be a function, not {type(case).__name__}")
    executor = None if executor is None else to_executor(executor)
    workers = None if workers is None else validation.validate_integer("workers", workers, 1, 1024)
    if executor is not None and workers is not None:
        raise ValueError("give an executor or a number of workers, not both")
    if resume and (overwrite or out is None):
        raise ValueError(
            f"resume=True needs a directory as out and overwrite=False, got {out=} and {overwrite=}"
        )
    points = expand_grid(grid)
    fingerprint = compute_fingerprint(case)
    keys = [
        hashlib.sha256(json.dumps([fingerprint, p], sort_keys=True).encode()).hexdigest()[:24]
        for p in points
    ]
    records: dict[int, dict[str, Any]] = {}
    with ExitStack() as stack:
        if out is not None:
            case_directory = stack.enter_context(_lock_case_directory(out, resume, overwrite))
            stored = (
                _read_finished_case(case_directory / f"{key}.json") or {} for key in keys if resume
            )
            records = {i: r for i, r in enumerate(stored) if r.get("fastpirl") == __version__}
        pending = {i: point for i, point in enumerate(points) if i not in records}
        outcomes = run_cases(case, pending, executor, workers, validation.validate_threads(threads))
        stack.callback(outcomes.close)
        for index, outcome in track_progress(outcomes, progress, "cases", len(pending)):
            records[index] = {
                "fastpirl": __version__,
                "code": fingerprint,
                "parameters": points[index],
                **outcome,
            }
            if out is not None:
                with write_atomically(case_directory / f"{keys[index]}.json") as temporary:
                    temporary.write_text(json.dumps(records[index]))
        if out is not None and all(record["failure"] is None for record in records.values()):
            _delete_cases(case_directory.with_name(REPLACED_CASES_DIRECTORY))
    rows = [point | records[i]["results"] | point for i, point in enumerate(points)]
    table = pd.DataFrame(rows)
    table["seconds"] = [row.get("seconds", records[i]["seconds"]) for i, row in enumerate(rows)]
    table["failure"] = [records[i]["failure"] for i in range(len(rows))]
    return table
