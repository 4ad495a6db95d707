CACHED_CALLER = """
import warnings
import numba
import numpy as np
import fastpirl as fp

@numba.njit(cache=True)
def compute_totals(model, thetas, weights):
    total = fp.compiled.costs(model, thetas, weights=weights).sum()
    return total, fp.compiled.features(model, thetas).sum(), fp.compiled.paths(model, thetas).sum()

problem, weights = fp.paper_problem()
thetas = np.ones((3, problem.n_parameters))
with warnings.catch_warnings(record=True) as caught:
    total = compute_totals(problem.model, thetas, weights)[0]
assert np.isclose(total, problem.cost(thetas, weights).sum())
print(*(warning.message for warning in caught))
"""


def test_numba_does_not_cache_a_caller_of_the_kernels(script, tmp_path):
    # The second process loads the kernels from fastpirl's disk cache.
    for _ in range(2):
        assert 'Cannot cache compiled function "compute_totals"' in script(CACHED_CALLER)
    assert not list(tmp_path.rglob("*.nbc"))
