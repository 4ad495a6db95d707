"""A result is that of the values which a user's function reads now, never of earlier ones."""

import gc
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastpirl as fp

pytestmark = pytest.mark.usefixtures("front_end")

CONSTANT_DMP = fp.DMP([5.0], [5.0], n_steps=4, n_basis=2)
READERS = {
    "chained": "def f(t, x, u, args): return 1.0 + (0 < G - 1 < x[0])",
    "or": "def f(t, x, u, args): return 1.0 + (1.5 < G or x[0] < 0)",
    "jitted helper": "@numba.njit\ndef h(): return G\nh()\ndef f(t, x, u, args): return h()",
    "typed helper": "@numba.njit('i8()')\ndef h(): return G + 0.5\ndef f(t, x, u, args): return h()",
    "nested": "g = numba.njit(lambda: G)\nh = numba.njit(lambda: g())\nf = lambda t, x, u, args: h()",
    "jitable": "@register_jitable\ndef h(): return G\ndef f(t, x, u, args): return h()",
    "ufunc": "@numba.vectorize\ndef h(y): return G\ndef f(t, x, u, args): return h(t)",
    "jitted": "@numba.njit\ndef f(t, x, u, args): return G",
    "module": "h = numba.njit(lambda: G)\ndef f(t, x, u, args): return settings.h()",
    "array": "def f(t, x, u, args): return LARGE[-1]",
}


@pytest.fixture
def module(monkeypatch):
    settings = types.ModuleType("settings")
    monkeypatch.setitem(sys.modules, "settings", settings)
    header = "import numba, numpy, settings\nfrom numba.extending import register_jitable\n"
    exec(header + "G, LARGE = 1.0, numpy.ones(200_000)", vars(settings))
    return settings


@pytest.mark.parametrize("reader", READERS)
def test_a_changed_global_gives_the_new_value(reader, module):
    exec(READERS[reader], vars(module))
    early = fp.Problem(CONSTANT_DMP, fp.Features(module.f))
    assert early.feature_values([0, 0]) == 1
    module.G = module.LARGE[-1] = 2.0
    for problem in (fp.Problem(CONSTANT_DMP, fp.Features(module.f)), early):
        assert problem.feature_values([0, 0]) == 2
        assert problem.cost([0, 0], [1]) == pytest.approx(2)
        assert fp.sample(problem, 1, noise=0).features[0] == 2


def test_a_result_keeps_the_code_that_made_it(module, tmp_path):
    exec("def f(t, x, u, args): return (G + u[0],)", vars(module))
    problem = fp.Problem(fp.System(module.f, [0], n_controls=1, n_steps=4))
    first = fp.solve(problem, [])
    second = fp.solve(problem, [])
    batch = fp.sample(problem, 2, paths=True)
    module.G = 2.0
    assert first.path[-1] == pickle.loads(pickle.dumps(second)).path[-1] == pytest.approx(1)
    assert_array_equal(batch.path(1), batch.paths[1])
    fp.save(first, tmp_path / "first.h5")
    assert fp.solve(problem, [], out=tmp_path / "later.h5").path[-1] == pytest.approx(2)
    assert fp.load(tmp_path / "later.h5", functions=[module.f]).path[-1] == pytest.approx(2)
    with pytest.warns(UserWarning, match="not the code that made this file"):
        fp.load(tmp_path / "first.h5", functions=[module.f])
    with pytest.raises(ValueError, match="is not as it was"):
        pickle.loads(pickle.dumps(batch)).path(0)
    module.G = 1.0
    with pytest.raises(ValueError, match="f has changed"):
        fp.solve(problem, [], out=tmp_path / "later.h5", resume=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_compiled_closures_are_freed():
    def measure_memory_after(gains):
        for gain in gains:
            problem = fp.Problem(CONSTANT_DMP, fp.Features(lambda t, x, u, args: gain * x[0]))  # noqa: B023
            assert problem.feature_values(np.zeros(2)) == pytest.approx(5 * gain)
            gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    gc.freeze()  # Each collection would scan all that earlier tests have compiled.
    try:
        before = measure_memory_after(range(20))
        assert measure_memory_after(range(20, 50)) - before < 0.25 * 30
    finally:
        gc.unfreeze()
