"""The kinds of callables and args that both front ends accept."""

import math
import re
import warnings
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from math import sin

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastpirl as fp
from fastpirl.backend import graph_codegen

pytestmark = pytest.mark.usefixtures("front_end")

CONSTANT_DMP = fp.DMP([2.0], [2.0], n_steps=2, n_basis=2)
SETTINGS = {"gain": 3.0, "offsets": [0.0, 1.0]}


def multiply_by_gain(y, gain=3.0):
    return gain * y


def compute_scaled_position(gain, t, x, u, args, shift=0.0):
    return multiply_by_gain(x[0], gain) + shift


@dataclass
class Arm:
    gain: float

    @property
    def half(self):
        return self.gain / 2

    def scale_by_half(self, y):
        return self.half * y

    def cost(self, t, x, u, args):
        return 2 * self.scale_by_half(x[0])

    def __call__(self, t, x, u, args):
        return self.gain * x[0]


ARM = Arm(3.0)
SHIFTED_PRODUCT = partial(lambda y, gain=2.5, shift=0.0: gain * y + shift, shift=1.0)
FUNCTIONS_EQUAL_TO_SIX = {
    "helper": lambda t, x, u, args: multiply_by_gain(x[0]),
    "partial": partial(compute_scaled_position, 2.5, shift=1.0),
    "partial helper": lambda t, x, u, args: SHIFTED_PRODUCT(x[0]),
    "method": ARM.cost,
    "object": ARM,
    "default": lambda t, x, u, args, gain=3.0: gain * x[0],
    "global object": lambda t, x, u, args: ARM.gain * x[0],
    "global dict": lambda t, x, u, args: SETTINGS["gain"] * x[0] * SETTINGS["offsets"][1],
    "NumPy on arrays": lambda t, x, u, args: 6 + np.sin(np.array(x))[0] - sin(2.0),
}


def compute_feature(function, args=()):
    return fp.Problem(CONSTANT_DMP, fp.Features(function, args=args)).feature_values([0, 0])[0]


@pytest.mark.parametrize("form", FUNCTIONS_EQUAL_TO_SIX)
def test_each_kind_of_callable_compiles_and_is_stored(form, tmp_path):
    assert compute_feature(FUNCTIONS_EQUAL_TO_SIX[form]) == pytest.approx(6)
    best = fp.solve(
        fp.Problem(CONSTANT_DMP, fp.Features(FUNCTIONS_EQUAL_TO_SIX[form])),
        [1],
        method="pi2",
        max_iter=1,
        out=tmp_path / "run.h5",
    )
    with warnings.catch_warnings(action="error"):
        assert (
            fp.load(tmp_path / "run.h5", functions=[FUNCTIONS_EQUAL_TO_SIX[form]]).problem.cost(
                best.theta, [1]
            )
            == best.cost
        )


def test_a_changed_attribute_gives_the_new_value():
    arm = Arm(1.0)
    problem = fp.Problem(CONSTANT_DMP, fp.Features(arm.cost))
    arm.gain = 5.0
    assert problem.feature_values([0, 0]) == pytest.approx(10)


def test_args_may_be_a_matrix_or_named(tmp_path):
    def read_named_args(t, x, u, args):
        mass, _, _ = args
        return mass + args.points[1, 0] * args["gains"][1]

    assert (
        compute_feature(
            lambda t, x, u, args: args[1, 2] + args[0][1] + len(args), np.arange(6).reshape(2, 3)
        )
        == 8
    )
    named = {"mass": 1, "points": [[0, 0], [4, 0]], "gains": [0, 10]}
    assert (
        compute_feature(read_named_args, named)
        == compute_feature(read_named_args, namedtuple("Own", named)(**named))
        == 41
    )
    fp.solve(
        fp.Problem(CONSTANT_DMP, fp.Features(read_named_args, args=named)),
        [1],
        out=tmp_path / "run.h5",
    )
    assert (
        fp.load(tmp_path / "run.h5", functions=[read_named_args]).problem.feature_values([0, 0])
        == 41
    )


@pytest.mark.parametrize("space", [math, np, fp.math], ids=lambda space: space.__name__)
def test_elementary_functions_are_accurate_and_vectorized(space, front_end):
    def compute_values(t, x, u, args):
        a, b = u
        return (
            space.sin(a), space.cos(a), space.tan(a), space.tanh(a), space.atan2(a, b),
            space.exp(-abs(a)), space.log(abs(a)), space.sqrt(abs(a)),
        )  # fmt: skip

    system = fp.System(compute_values, np.zeros(8), n_controls=2, n_steps=1, integrator="discrete")
    problem = fp.Problem(system)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20_000, 2)) * 10 ** rng.uniform(-9, 2.3, (20_000, 2))
    points[:4] = [[1, 0], [-1, 0], [1e-300, -1], [2, 2]]
    assert_allclose(
        problem.path(points)[:, 1],
        [compute_values(0, (), u, ()) for u in points],
        rtol=2e-15,
        atol=1e-300,
    )
    (callback,) = problem.code[compute_values].callbacks.values()
    if front_end == "tracing":
        code = str(graph_codegen._build_module(callback.graph, 32, allows_contraction=False))
    else:
        dispatcher = callback._code.dispatcher
        code = dispatcher.inspect_llvm(dispatcher.signatures[0])
    assert not re.search(r'call .*@"?(llvm\.)?(sin|cos|tan|exp|log|atan2)', code)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda t, x, u, args: (np.eye(2) @ x)[int(t)], "cannot be traced.*x and u are tuples"),
        (lambda t, x, u, args: args[3], "args of shape .0,"),
        (lambda t, x, u, args: ARM.mass, "mass"),
        (lambda t, x, u, args: undefined(x), "undefined"),  # noqa: F821
    ],
)
def test_compilation_error_names_the_cause(function, cause):
    with pytest.raises(TypeError, match=cause):
        compute_feature(function)
