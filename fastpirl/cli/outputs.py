"""Validation of a command's output options, before it does any work."""

import os
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..core.results import Result
from ..io.files import validate_output_path

INPUT_ARGUMENTS = ("file", "demos", "obstacles", "links", "nodes", "trips", "test")
FIGURE_FORMATS = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def validate_output_option(arguments: Namespace, name: str) -> Any:
    """Return the validated path of the option `name`, or None if it was not given."""
    if (path := getattr(arguments, name)) is None:
        return None
    for other_name in {*INPUT_ARGUMENTS, "out", "plot"} - {name}:
        value = getattr(arguments, other_name, None) or []
        if os.path.realpath(path) in map(
            os.path.realpath, value if isinstance(value, list) else [value]
        ):
            raise ValueError(
                f"--{name} {path} is a file that the command also uses for something else"
            )
    if name == "plot":
        if Path(path).suffix.lower() not in FIGURE_FORMATS:
            raise ValueError(f"--plot {path} must end in one of {', '.join(FIGURE_FORMATS)}")
        import_module("fastpirl.plots.common")
    try:
        return validate_output_path(
            path, arguments.overwrite or (name == "out" and getattr(arguments, "resume", False))
        )
    except FileExistsError:
        raise FileExistsError(
            f"{path} exists already; choose another name, or add --overwrite"
        ) from None


def is_stderr_terminal() -> bool:
    return sys.stderr.isatty()


def get_failure_message(result: Result) -> str | None:
    return None if result.converged else str(result.message)
