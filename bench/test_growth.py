"""The time and the memory of the default `learn` when one size grows tenfold."""

from functools import partial
from itertools import cycle

import pytest
from growth_scenes import (
    build_gaussian_scene,
    build_recorded_scenes,
    build_recordings,
    build_sampled_scenes,
    build_sphere_scene,
)
from support import compare_with, parametrize_sizes

import fastpirl as fp

SEED = 8100
# The base size of each quantity, and the builder of `learn`'s arguments from a seed and a size.
SCENES = {
    "bases": (10, lambda seed, n: build_gaussian_scene(seed, n_basis=n)),
    "features": (6, lambda seed, n: build_gaussian_scene(seed, n_features=n)),
    "dimensions": (2, lambda seed, n: build_gaussian_scene(seed, n_dims=n)),
    "sphere-dimensions": (2, build_sphere_scene),
    "demos": (100, lambda seed, n: build_gaussian_scene(seed, n_demos=n)),
    "recordings": (240, build_recordings),
    "scenes": (100, build_sampled_scenes),
    "recorded-scenes": (100, build_recorded_scenes),
}


@compare_with()
@parametrize_sizes("factor", [1], [10])
@pytest.mark.parametrize("quantity", SCENES)
def test_learn_growth(measure, notes, quantity, factor):
    base_size, build_scene = SCENES[quantity]
    size = factor * base_size
    job = partial(fp.learn, *build_scene(SEED, size))
    fit = measure(job, f"learn, growth in {quantity}", f"{size:,}", work=size, rounds=2)
    notes["iterations"] = fit.n_iterations
    notes["converged"] = int(fit.converged)


@pytest.mark.large
@compare_with()
def test_draw_in_new_scene(measure):
    fit = fp.learn(*build_sampled_scenes(SEED, 1000))
    problems = cycle(build_sampled_scenes(SEED + 5000, 13)[0])
    measure(lambda: fit.draw(100, problem=next(problems)), "draw in a new scene", "100", rounds=11)
