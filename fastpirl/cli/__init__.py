"""The `fastpirl` command. It imports nothing slow until the arguments are parsed."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import TextIO

from .arguments import build_parser

CONTROL_CHARACTER_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != ord("\n")
}


class _EscapingStream:
    """A stream that escapes control and unencodable characters, since names come from users' files."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.flush = stream.flush

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        escaped = text.translate(CONTROL_CHARACTER_ESCAPES).encode(encoding, "backslashreplace")
        return self.stream.write(escaped.decode(encoding))


def _print_diagnostic(kind: str, text: object) -> None:
    _EscapingStream(sys.stderr).write(f"fastpirl: {kind}: {' '.join(str(text).split())}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 on an error, 2 on bad usage, and 3 if the result did not converge."""
    arguments = build_parser().parse_args(argv)
    module, function = arguments.run.split(":")
    try:
        with warnings.catch_warnings(), redirect_stdout(_EscapingStream(sys.stdout)):
            warnings.showwarning = lambda message, *_: _print_diagnostic("warning", message)
            command = getattr(import_module(f"{__name__}.{module}"), function)
            failure_message = command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _print_diagnostic("error", "interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        is_user_error = isinstance(error, ValueError | TypeError | OSError | ImportError)
        _print_diagnostic("error", error if is_user_error else f"{type(error).__name__}: {error}")
        return 1
    if failure_message:
        _print_diagnostic("not converged", failure_message)
    return 3 if failure_message else 0
