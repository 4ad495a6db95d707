"""Traced functions give Python's values, and exact derivatives."""

import dataclasses
import math
import sys
from collections import namedtuple
from functools import partial
from math import sin

import casadi
import mpmath
import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

import fastpirl as fp
from fastpirl.compiler.derivatives import StepDerivatives


def build_problem(function, n_states, n_controls=3, args=()):
    system = fp.System(
        function,
        np.zeros(n_states),
        n_controls=n_controls,
        n_steps=1,
        integrator="discrete",
        args=args,
    )
    return fp.Problem(system)


def evaluate_compiled(function, controls, args=(), front_end="tracing"):
    """The compiled function's values at rows of controls, with the state at zero."""
    n_outputs = np.hstack([function(0.0, (), tuple(controls[0]), args)]).size
    problem = build_problem(function, n_outputs, len(controls[0]), args)
    assert [value.name for value in problem.front_ends.values()] == [front_end]
    return problem.path(controls)[:, 1]


def evaluate_python(function, controls, args=()):
    return np.array(
        [np.hstack([function(0.0, (), tuple(u), args)]) for u in controls.tolist()], float
    )


CONTROLS = np.random.default_rng(0).normal(size=(40, 3))

# Each template is defined for all real operands, although a branch that is not taken may not be.
TEMPLATES = [
    "({} + {})", "({} - {})", "({} * {})", "(-{})", "({} / (1.5 + {} ** 2))", "({} ** 3)", "abs({})",
    "m.sin({})", "m.cos({})", "m.tanh({})", "m.atan({})", "m.exp(m.sin({}))", "m.erf({})",
    "m.log(1 + {} ** 2)", "m.sqrt(2 + m.cos({}))", "m.atan2({}, 2 + m.sin({}))", "m.asinh({})",
    "((1.5 + m.sin({})) ** m.cos({}))", "min({}, {} + 0.1)", "max({}, {} - 0.1, 0.3)", "({} % 1.7)",
    "({} if {} < 0.37 else {})", "(m.sqrt(v) if (v := {}) > 0.01 else {})",
    "(m.log(w) if 0.01 < (w := {}) < 5 else {})", "(({} > 0.21) * {})",
]  # fmt: skip
LEAVES = st.sampled_from(["u[0]", "u[1]", "u[2]", "args[0]", "0.7", "2", "2 ** -1"])


def fill_template(operands):
    return st.builds(
        lambda template, parts: template.format(*parts),
        st.sampled_from(TEMPLATES),
        st.tuples(*[operands] * 3),
    )


EXPRESSIONS = fill_template(fill_template(fill_template(LEAVES) | LEAVES) | LEAVES)


@settings(max_examples=80)
@given(EXPRESSIONS, st.integers(0, 2**32))
def test_generated_functions_match_python_and_high_precision_derivatives(expression, seed):
    source = f"lambda t, x, u, args: ({expression},)"
    function = eval(source, {"m": math})
    controls = np.random.default_rng(seed).normal(size=(8, 3))
    actual = evaluate_compiled(function, controls, args=(0.9,))
    assert_allclose(actual, evaluate_python(function, controls, (0.9,)), rtol=1e-12, atol=1e-14)

    reference = eval(source, {"m": mpmath})
    simulator = build_problem(function, 1, args=(0.9,)).simulator
    steps = StepDerivatives(simulator, includes_args=True).linearize(
        np.r_[0, controls[0]][None], np.ones(4)
    )
    hessian = steps.quadratize(np.zeros((1, 1)), np.ones((1, 1, 1)))[0, 0, 1:, 1:]
    with mpmath.workdps(60):

        def differentiate(orders):
            def evaluate(*inputs):
                return mpmath.mpf(reference(0, (), inputs[:3], inputs[3:])[0])

            return float(
                mpmath.diff(evaluate, [*controls[0], 0.9], tuple(orders), h=mpmath.mpf(2) ** -60)
            )

        unit = np.eye(4, dtype=int).tolist()
        expected_hessian = [[differentiate(np.add(a, b).tolist()) for b in unit] for a in unit]
        assert_allclose(
            steps.jacobians[0, 0, 1:], [*map(differentiate, unit)], rtol=1e-10, atol=1e-12
        )
    assert_allclose(hessian, expected_hessian, rtol=1e-9, atol=1e-10)


MATRIX = np.array([[0.0, 2, 1], [1, 0.5, -1], [3, 1, 0]])
TABLE = np.array([-1.0, -0.2, 0.5, 1.5])
Gains = namedtuple("Gains", "position velocity")


def fill_arrays(t, x, u, args):
    matrix = MATRIX.copy()
    matrix[0, 0] = u[0]
    matrix[1] *= np.cos(u[1])
    total = np.zeros(3)
    for row in matrix:
        total += row * u[2]
    out = np.empty(6)
    out[:3] = np.linalg.solve(matrix, np.array(u))
    out[3:] = total
    return out


def mask_array(t, x, u, args):
    values = np.array(u, dtype=float)
    values[values < 0] = 0
    return values


def sum_branches(t, x, u, args):
    total = 0.0
    for center in np.linspace(-1, 1, 9):
        distance = math.hypot(u[0] - center, u[1])
        if distance < 0.8:
            total += (0.8 - distance) ** 2
    return (total,)


def scale_by_keyword(value, *, factor=2.0):
    return factor * value


def compute_drag(speed, density=1.2, area=2.0):
    return 0.5 * density * area * speed**2


@numba.njit
def compute_jitted_norm(values):
    total = 0.0
    for i in numba.prange(len(values)):
        total += values[i] ** 2
    return np.sqrt(total)


class Spring:
    stiffness = 3.0

    def compute_force(self, extension):
        return -self.stiffness * math.tanh(extension)


class DampedSpring(Spring):
    __slots__ = ("damping",)

    def __init__(self, damping):
        self.damping = damping

    def compute_force(self, extension, speed=0.0):
        return super().compute_force(extension) - self.damping * sin(speed)


def import_in_body(t, x, u, args):
    from math import cos

    import numpy.linalg as la

    return cos(u[0]), la.norm(u)


SPRING = DampedSpring(0.4)
MASS = 2
EARTH_RADIUS = 6371000
SETTINGS = {"drag": 0.5, "activation": math.tanh}
SMALL_DRAG = partial(compute_drag, area=0.5)
SPLINE = CubicSpline([0, 1, 2], [0, 1, 4])
FUNCTIONS = {
    "integer powers": lambda t, x, u, args: (
        u[0] * MASS**-1,
        3.986e14 * EARTH_RADIUS / EARTH_RADIUS**3,
    ),
    "dict membership": lambda t, x, u, args: (SETTINGS["drag"] if "drag" in SETTINGS else 0.0,),  # noqa: SIM401
    "function in a dict": lambda t, x, u, args: (SETTINGS["activation"](u[0]),),
    "partial helper": lambda t, x, u, args: (SMALL_DRAG(u[0]),),
    "keyword-only helper": lambda t, x, u, args: (
        scale_by_keyword(u[0]),
        scale_by_keyword(u[1], factor=3),
    ),
    "jitted helper": lambda t, x, u, args: (compute_jitted_norm(np.array(u)),),
    "inheritance": lambda t, x, u, args: (
        SPRING.compute_force(u[0], u[1]),
        DampedSpring(u[2]).compute_force(1, 2),
    ),
    "named tuple": lambda t, x, u, args: (Gains(u[0], 2).position * Gains(1, u[1]).velocity,),
    "library constant": lambda t, x, u, args: (float(SPLINE(1.5)) * u[0],),
    "imports": import_in_body,
    "arrays": fill_arrays,
    "mask": mask_array,
    "branches in a loop": sum_branches,
    "list": lambda t, x, u, args: [
        float(u[0]),
        int(3 * u[1]),
        round(4 * u[2]),
        isinstance(u[0], float),
    ],
    "clip": lambda t, x, u, args: (
        np.clip(u[0], -0.5, 0.5),
        *np.array(u).clip(0, 1),
        np.sign(u[1]),
    ),
    "logarithms": lambda t, x, u, args: (
        math.log(1 + u[0] ** 2, 10),
        np.log2(2 + np.sin(u[1])),
        np.logaddexp(u[0], u[2]),
    ),
    "division": lambda t, x, u, args: (
        u[0] // 0.3,
        u[1] % -0.7,
        math.floor(u[2]),
        math.ceil(u[2]),
        math.fmod(u[0], 0.4),
    ),
    "where": lambda t, x, u, args: np.where((np.array(u) > 0) & (np.array(u) < 1), np.exp(u), -1.0),
    "interp": lambda t, x, u, args: np.interp(u, TABLE, TABLE**2),
    "products": lambda t, x, u, args: np.concatenate(
        [MATRIX @ u, np.cross(u, MATRIX[0]), [np.dot(u, u)]]
    ),
    "reductions": lambda t, x, u, args: (
        np.max(u),
        np.outer(u, u).sum(),
        np.mean(u),
        np.trace(np.diag(u)),
        np.einsum("i,ij,j", u, MATRIX, u),
    ),
    "linear algebra": lambda t, x, u, args: (
        np.linalg.det(MATRIX + np.diag(u)),
        np.linalg.inv(np.eye(3) + np.outer(u, u))[0, 1],
        np.linalg.cholesky(np.eye(3) + np.outer(u, u))[2, 1],
        np.linalg.norm(u, 1),
        np.linalg.norm(np.stack([u, MATRIX[1]]), axis=0)[1],
    ),
    "inverse functions": lambda t, x, u, args: (
        math.asin(math.tanh(u[0])),
        np.arccos(np.sin(u[1])),
        np.arctan2(u[0], u[2]),
        math.cosh(u[0]),
        np.cbrt(u[1]),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_traced_to_pythons_values(name):
    expected = evaluate_python(FUNCTIONS[name], CONTROLS)
    assert_allclose(evaluate_compiled(FUNCTIONS[name], CONTROLS), expected, rtol=1e-12, atol=1e-14)


def test_independent_branches_give_a_graph_of_linear_size():
    (callback,) = build_problem(sum_branches, 1).code[sum_branches].callbacks.values()
    assert len(callback.graph.nodes) < 200  # 2⁹ paths


def index_table(t, x, u, args):
    return np.array([TABLE[int(abs(u[0])) % 4], u[1]])


def halve_until_small(t, x, u, args):
    value = 10 * abs(u[0])
    while value > 1:
        value /= 2
    return (value,)


@pytest.mark.parametrize(
    ("function", "reason"), [(index_table, "an index"), (halve_until_small, "loop")]
)
def test_untraceable_function_gets_the_numba_front_end_and_a_reason(function, reason):
    actual = evaluate_compiled(function, CONTROLS, front_end="numba")
    assert_array_equal(actual, evaluate_python(function, CONTROLS))
    assert reason in build_problem(function, actual.shape[1]).front_ends[function].reason


def test_numba_front_end_that_differs_from_python_is_an_error():
    def scale_table(t, x, u, args):
        return (TABLE[int(abs(u[0])) % 4] * MASS**-1,)

    with pytest.raises(ValueError, match=r"scale_table gives \[-?0\.0\].*in Python, at t=.*u=\("):
        build_problem(scale_table, 1)


def test_traced_function_that_differs_from_python_is_an_error():
    def branch_on_type(t, x, u, args):
        return (u[0] if type(u[0]).__name__ == "float" else 2 * u[0],)

    with pytest.raises(ValueError, match=r"branch_on_type gives .* by the tracing front end"):
        build_problem(branch_on_type, 1)


def test_tracing_changes_no_module_or_object():
    scratch = np.zeros(2)
    observations = set()

    def write_scratch(t, x, u, args):
        scratch[0] = math.sin(u[0]) + np.zeros(1)[0]
        return scratch

    # Other threads would see whatever the modules hold while the function runs.
    sys.setprofile(lambda *_: observations.add((math.sin, np.zeros)))
    try:
        problem = build_problem(write_scratch, 2)
    finally:
        sys.setprofile(None)
    assert problem.front_ends[write_scratch].name == "tracing"
    assert observations == {(math.sin, np.zeros)}
    assert_array_equal(scratch, 0)


@pytest.mark.parametrize("symbol", [casadi.SX, casadi.MX])
def test_casadi_function_is_accepted_and_stored(symbol, tmp_path):
    x, u, args = (symbol.sym(name, size) for name, size in [("x", 2), ("u", 1), ("args", 1)])
    rates = casadi.vertcat(x[1], casadi.fmin(u[0], 4) - args * casadi.sin(x[0]))
    dynamics = casadi.Function("pendulum", [x, u, args], [rates])
    features = fp.Features(casadi.Function("miss", [x, u], [(x[0] - 1) ** 2]))
    problem = fp.Problem(
        fp.System(dynamics, [0, 0], n_controls=1, n_steps=10, args=[9.81]), features
    )
    twin = fp.Problem(
        fp.System(
            lambda t, x, u, args: (x[1], min(u[0], 4) - 9.81 * math.sin(x[0])),
            [0, 0],
            n_controls=1,
            n_steps=10,
        ),
        fp.Features(lambda t, x, u, args: ((x[0] - 1) ** 2,)),
    )
    theta = np.linspace(-3, 6, 10)
    assert problem.cost(theta, [2]) == pytest.approx(twin.cost(theta, [2]), rel=1e-13)
    assert problem.names == ("miss_0",)
    best = fp.solve(problem, [2], method="pi2", max_iter=1, out=tmp_path / "run.h5")
    assert_array_equal(
        fp.load(tmp_path / "run.h5", functions=[dynamics, features.running]).path, best.path
    )
    with pytest.raises(TypeError, match=r"pendulum has inputs of sizes \[2, 1, 1\]"):
        fp.System(dynamics, [0, 0, 0], n_controls=1)


@dataclasses.dataclass
class Vehicle:
    name: str = "cart"

    def compute_rates(self, t, x, u, args):
        return (u[0] / self.mass,)


class Cart(Vehicle):
    def __init__(self, mass):
        super().__init__()
        self.mass = mass


@dataclasses.dataclass
class Truck(Vehicle):
    load: dataclasses.InitVar[float] = 0.0

    def __post_init__(self, load):
        self.mass = load


def close_over_named_tuple(mass):
    values = namedtuple("Values", "mass drag" if mass == 1 else "drag mass")(1.0, 10.0)
    return lambda t, x, u, args: (u[0] / values.mass,)


def close_over_spline(mass):
    spline = CubicSpline([0, 1], [mass, mass])
    return lambda t, x, u, args: (u[0] / float(spline(0.5)),)


@pytest.mark.parametrize(
    "build_function",
    [
        lambda mass: Cart(mass).compute_rates,
        lambda mass: Truck(load=mass).compute_rates,
        close_over_named_tuple,
        close_over_spline,
    ],
)
def test_objects_that_differ_do_not_share_code(build_function):
    for mass in (1.0, 10.0):
        assert build_problem(build_function(mass), 1, 1).path([1.0])[1, 0] == 1 / mass


def test_mutated_library_object_gives_the_new_value():
    spline = CubicSpline([0, 1], [2.0, 2.0])
    problem = build_problem(lambda t, x, u, args: (float(spline(0.5)),), 1, 1)
    spline.c *= 3
    assert problem.path([0.0])[1, 0] == 6


def test_repeated_name_is_one_feature_with_one_weight():
    def compute_running(t, x, u, args):
        return (x[0] - 1) ** 2, x[1] ** 2

    def compute_terminal(t, x, u, args):
        return (4 * (x[0] - 1) ** 2,)

    system = fp.System(lambda t, x, u, args: (x[1], u[0]), [0, 0], n_controls=1, n_steps=20)
    tied, separate = (
        fp.Problem(system, fp.Features(compute_running, terminal=compute_terminal, names=names))
        for names in (["goal", "speed", "goal"], ["goal", "speed", "end"])
    )
    assert tied.names == ("goal", "speed")
    best = fp.solve(tied, {"goal": 5, "speed": 0.3})
    assert_allclose(best.theta, fp.solve(separate, [5, 0.3, 5]).theta, atol=1e-7)
    assert_allclose(fp.learn(tied, [best], method="kkt").weights, [5, 0.3], rtol=1e-4)


CACHED_SOLVE = """
import sys
from numpy import sin
import fastpirl as fp

GRAVITY = {}
system = fp.System(lambda t, x, u, args: (x[1], u[0] - GRAVITY * sin(x[0])), [1, 0], n_controls=1, n_steps=10)
best = fp.solve(fp.Problem(system, fp.Features(lambda t, x, u, args: (x[0] ** 2,))), [3], n_starts=0)
print(best.cost, "casadi" in sys.modules)
"""


def test_new_process_loads_derivatives_from_disk_without_casadi(script):
    first, cached, changed = (script(CACHED_SOLVE.format(g)).split() for g in (9.5, 9.5, 1.5))
    assert cached == [first[0], "False"]
    assert changed[0] != first[0]
