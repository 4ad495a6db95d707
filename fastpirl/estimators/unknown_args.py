"""The `Parameter` objects in the args of a fit's problems, as one vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.parameter import Parameter
from ..model.problem import Problem


def get_parts_with_args(problem: Problem) -> list[Any]:
    """The policy, plant, features and constraints whose args are named."""
    parts = (problem.policy, problem.plant, *problem.features, *problem.constraints)
    return [part for part in parts if isinstance(getattr(part, "args", None), dict)]


def select_unknown_args(part: Any, values: Mapping[str, Array]) -> dict[str, Array]:
    return {
        name: values[name]
        for name, arg in part.args.items()
        if isinstance(arg, Parameter) and name in values
    }


def substitute_args(problem: Problem, values: Mapping[str, Array]) -> Problem:
    """A copy with plain numbers in place of its parameters; `problem` itself if it has none."""
    replaced = {
        id(part): replace(part, args=part.args | changes)
        for part in get_parts_with_args(problem)
        if (changes := select_unknown_args(part, values))
    }
    if not replaced:
        return problem
    return replace(
        problem,
        policy=replaced.get(id(problem.policy), problem.policy),
        plant=replaced.get(id(problem.plant), problem.plant),
        features=[replaced.get(id(part), part) for part in problem.features],
        constraints=[replaced.get(id(part), part) for part in problem.constraints],
    )


class UnknownArgs:
    """Parameters of one name are one unknown.

    Attributes
    ----------
    initial, lower, upper, scales : (size,)
    labels : list of str
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._parameters: dict[str, Parameter] = {}
        for part in (part for problem in problems for part in get_parts_with_args(problem)):
            for name, arg in part.args.items():
                if not isinstance(arg, Parameter):
                    continue
                first = self._parameters.setdefault(name, arg)
                if not np.array_equal(first.stack_fields(), arg.stack_fields()):
                    raise ValueError(
                        f"the Parameters named {name!r} are one unknown, but are {first} and {arg}"
                    )
        stacks = [parameter.stack_fields() for parameter in self._parameters.values()]
        self.initial, self.lower, self.upper = np.hstack([np.zeros((3, 0)), *stacks])
        widths = self.upper - self.lower
        self.scales = np.where(self.initial != 0, np.abs(self.initial), np.minimum(widths, 1.0))
        self.labels = [name for name, p in self._parameters.items() for _ in range(p.value.size)]

    def __len__(self) -> int:
        return len(self.initial)

    def unpack_vector(self, vector: Array) -> dict[str, Any]:
        """By name, a float or an array of the parameter's shape."""
        labels = np.array(self.labels)
        return {
            name: vector[labels == name].reshape(p.shape)
            if p.shape
            else float(vector[labels == name][0])
            for name, p in self._parameters.items()
        }
