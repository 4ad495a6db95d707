"""The `study` command."""

import os
from argparse import Namespace
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..io.files import validate_output_path
from ..io.tables.csv_writer import write_table
from ..studies import grid, toml_cases
from .outputs import is_stderr_terminal


def _get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _validate_output_directory(out: Path, axes: dict[str, list[Any]], resume: bool) -> None:
    """Raise if rewriting the table and figure in `out` would drop cases that they now include."""
    finished_cases = [record["parameters"] for record in grid.read_finished_cases(out)]
    if finished_cases and not resume:
        raise FileExistsError(
            f"{out} holds finished cases; choose another directory, or add --resume or --overwrite"
        )
    if any(
        parameters.keys() != axes.keys() or any(parameters[n] not in axes[n] for n in parameters)
        for parameters in finished_cases
    ):
        raise FileExistsError(
            f"{out} holds cases that are not in this study; choose another directory, or use --overwrite"
        )
    for name in ("results.csv", "figure.png"):
        validate_output_path(out / name, resume and (out / "cases").is_dir())


def run_study(arguments: Namespace) -> str | None:
    case, axes = toml_cases.read_study(arguments.file)
    out = Path(arguments.out)
    if not arguments.overwrite and out.is_dir():
        _validate_output_directory(out, axes, arguments.resume)
    with ExitStack() as stack:
        client = None
        workers = _get_cpu_count() if arguments.workers is None else arguments.workers
        if arguments.scheduler:
            if not find_spec("distributed"):
                raise ModuleNotFoundError("--scheduler needs Dask: pip install distributed")
            from distributed import Client

            client = stack.enter_context(Client(arguments.scheduler, set_as_default=False))
            workers = None
        table = grid.study(
            case,
            axes,
            out=out,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
            executor=client,
            workers=workers,
            progress=is_stderr_terminal(),
        )
    write_table(out / "results.csv", dict(table))
    group_columns = [n for n in axes if len(axes[n]) > 1 and n not in ("seed", "n_samples")]
    failures = table["failure"].dropna()
    if "error" in table:
        print(
            table.groupby([*group_columns, "n_samples"])[["error", "seconds"]]
            .median()
            .to_string(float_format="%.3g")
        )
        if find_spec("matplotlib"):
            from ..plots import common, studies

            common.save_figure(studies.study_figure(table, by=group_columns), out / "figure.png")
        else:
            print("For the figure, install Matplotlib and run this again with --resume.")
    print(f"{len(table) - len(failures)} of {len(table)} cases are in {out / 'results.csv'}")
    if len(failures):
        raise ValueError(f"{len(failures)} cases failed, the first with {failures.iloc[0]}")
    return None
