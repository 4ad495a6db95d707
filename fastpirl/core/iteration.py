"""The one loop that iterates a method, records each step, and resumes from a record."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar, cast

from . import validation
from .results import History, Result
from .validation import Frozen

UNFINISHED_MESSAGE = "The run is not finished; continue iterating or resume it."

StepT = TypeVar("StepT")
TaskT_contra = TypeVar("TaskT_contra", contravariant=True)
ResultT = TypeVar("ResultT", bound=Result)
ResultT_co = TypeVar("ResultT_co", bound=Result, covariant=True)


OptionsT = TypeVar("OptionsT")


class TerminationStatus(NamedTuple):
    converged: bool
    message: str


class Run(Protocol[ResultT_co]):
    """One run of a method on one task."""

    def step(self, history: History) -> dict[str, Any]:
        """Run the iteration that follows `history`, and return its history row."""

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus | None:
        """The termination status, or None to continue. Must not return None if `is_last`."""

    def build_result(self, **progress: Any) -> ResultT_co:
        """The current result, with the `state` that `Method.start_run` needs to resume from it."""


class RunFactory(Protocol[TaskT_contra, ResultT]):
    """The interface that `iterate_method` requires of a `Method` or of a wrapper around one."""

    @property
    def max_iter(self) -> int: ...

    def start_run(self, task: TaskT_contra, last: ResultT | None, /) -> Run[ResultT]: ...


class RunJournal(Protocol):
    """A context manager that stores the results of a run."""

    @property
    def resumed_result(self) -> Result | None:
        """The stored result to resume from, if any. Valid after `__enter__`."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exc_info: object) -> None: ...

    def write_result(self, result: Result) -> None: ...


class Method(Frozen, Generic[TaskT_contra, ResultT]):
    """The options of a solver or an estimator. `name` is its value of `method=`."""

    name: ClassVar[str]
    max_iter: int = 1

    def start_run(self, task: TaskT_contra, last: ResultT | None, /) -> Run[ResultT]:
        """A new run or, if `last` is a result of an earlier one, a run that resumes from it."""
        raise NotImplementedError


def build_method_options(
    classes: Sequence[type[OptionsT]], method: str, options: Mapping[str, Any]
) -> OptionsT:
    """An instance of the one of `classes` whose `name` is `method`. An unknown option is a TypeError."""
    by_name: dict[str, Any] = {getattr(cls, "name"): cls for cls in classes}  # noqa: B009
    options_class = by_name[validation.validate_choice("method", method, by_name)]
    option_names = [field.name for field in dataclasses.fields(options_class)]
    if unknown := sorted(options.keys() - option_names):
        raise TypeError(
            f"method {method!r} has no option {unknown[0]!r}, only {', '.join(option_names)}"
        )
    return options_class(**options)


class SingleStepRun(Run[ResultT]):
    """The run of a method that does not iterate. `result_factory` builds its result from `fields`."""

    def __init__(
        self,
        result_factory: Callable[..., ResultT],
        status: TerminationStatus,
        row: dict[str, Any],
        **fields: Any,
    ) -> None:
        self._result_factory = result_factory
        self._status = status
        self._row = row
        self._fields = fields

    def step(self, history: History) -> dict[str, Any]:
        return self._row

    def check_termination(self, history: History, is_last: bool) -> TerminationStatus:
        return self._status

    def build_result(self, **progress: Any) -> ResultT:
        return self._result_factory(**self._fields, **progress)


def iterate_method(
    method: RunFactory[TaskT_contra, ResultT],
    task: TaskT_contra,
    journal: RunJournal | None = None,
    only_last: bool = False,
) -> Iterator[ResultT]:
    """Yield a complete result for each iteration or, if `only_last`, for the last.

    With a `journal`, resume from its `resumed_result` and write each new result to it.
    """
    with journal or nullcontext():
        last = cast("ResultT | None", journal.resumed_result) if journal else None
        if last and last.finished:
            yield last
            return
        run = method.start_run(task, last)
        history = last.history if last else History()
        status = None
        while status is None:
            history = history.append_row(**run.step(history))
            status = run.check_termination(history, history.n_rows >= method.max_iter)
            if status is None and only_last and not journal:
                continue
            converged, message = status or TerminationStatus(False, UNFINISHED_MESSAGE)
            result = run.build_result(
                converged=converged, message=message, finished=bool(status), history=history
            )
            if journal:
                journal.write_result(result)
            yield result


def run_to_completion(steps: Iterable[StepT]) -> StepT:
    """Exhaust `steps` and return the last one."""
    return deque(steps, maxlen=1)[0]
