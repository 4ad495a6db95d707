"""The reference path leaves out the demos' avoidance of obstacles. The demos come from a formula."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp

PHASES = np.linspace(0, 1, 41)
AVOIDANCE_OFFSET = 0.9
NO_OBSTACLES = fp.Obstacles([[4, 1000]], radii=0.1)


def make_cart(side, arc_height=0, margin=0.5):
    track = [[[x, arc_height + 0.3 * side]] for x in (8, 0)]
    return fp.Obstacles(track, radii=0.5, times=[0, 4], margin=margin)


def make_post(side, x=4):
    return fp.Obstacles([[x, 0.3 * side]], radii=0.5, margin=0.5)


def make_path(side, arc_height=0, x=4):
    """With the largest lateral offset at `x`, away from an obstacle on `side`."""
    bump = np.sin(np.pi * np.interp(8 * PHASES, [0, x, 8], [0, 0.5, 1])) ** 2
    return np.column_stack(
        [8 * PHASES, arc_height * np.sin(np.pi * PHASES) - AVOIDANCE_OFFSET * side * bump]
    )


def make_scenes(paths, obstacles, seed, repeat_count=3):
    rng = np.random.default_rng(seed)
    modes = np.sin(np.pi * np.outer(PHASES, [1, 2, 3, 4]))
    demos = [
        fp.Demo(path + modes @ rng.normal(0, 0.03, (4, 2)), 4 * PHASES)
        for path in paths
        for _ in range(repeat_count)
    ]
    problem = fp.Problem.from_demos(demos)
    scenes = [
        problem.with_obstacles(obstacle) for obstacle in obstacles for _ in range(repeat_count)
    ]
    return scenes, demos


def make_cart_scenes(majority_count, seed, arc_height=0, margin=0.5, repeat_count=3):
    sides = [1] * majority_count + [-1] * (8 - majority_count)
    paths = [make_path(side, arc_height) for side in sides]
    carts = [make_cart(side, arc_height, margin) for side in sides]
    return make_scenes(paths, carts, seed, repeat_count)


def plan_path(fit, **scene):
    plan = fit.plan([0, 0], [8, 0], duration=4, raise_weight=False, **scene)
    return fp.Demo(plan.path, plan.times).at(PHASES)


@pytest.fixture(scope="module")
def imbalanced_fit():
    scenes, demos = make_cart_scenes(6, seed=0)
    return scenes, demos, fp.learn(scenes, demos)


@pytest.mark.parametrize(("seed", "margin"), [(0, 0.5), (1, 0.5), (2, None)])
@pytest.mark.parametrize("majority_count", [4, 6, 7, 8])
def test_a_plan_passes_as_the_demos_do_for_any_split(majority_count, seed, margin):
    fit = fp.learn(*make_cart_scenes(majority_count, seed, margin=margin))
    assert fit.converged
    for side in (1, -1):
        path = plan_path(fit, obstacles=make_cart(side, margin=margin))
        assert_allclose(path, make_path(side), atol=0.12)
    assert_allclose(plan_path(fit, obstacles=NO_OBSTACLES), make_path(0), atol=0.15)


def test_a_single_demo_on_the_other_side_is_no_outlier():
    fit = fp.learn(*make_cart_scenes(7, seed=3, repeat_count=1))
    assert fit.outliers == ()
    assert_allclose(plan_path(fit, obstacles=make_cart(-1)), make_path(-1), atol=0.12)


@pytest.mark.parametrize(("majority_count", "seed"), [(6, 4), (7, 5), (1, 6)])
def test_the_reference_keeps_the_curve_of_the_movement(majority_count, seed):
    fit = fp.learn(*make_cart_scenes(majority_count, seed, arc_height=2))
    for side in (1, -1):
        assert_allclose(plan_path(fit, obstacles=make_cart(side, 2)), make_path(side, 2), atol=0.15)
    assert_allclose(plan_path(fit, obstacles=NO_OBSTACLES), make_path(0, 2), atol=0.2)


def test_a_curved_movement_past_one_side_is_reproduced_and_clears_the_other():
    fit = fp.learn(*make_cart_scenes(8, seed=7, arc_height=2))
    assert_allclose(plan_path(fit, obstacles=make_cart(1, 2)), make_path(1, 2), atol=0.05)
    assert fit.plan([0, 0], [8, 0], obstacles=make_cart(-1, 2), duration=4).clearance > 0


@pytest.mark.parametrize(("majority_count", "seed"), [(6, 8), (7, 9)])
def test_static_obstacles_may_differ_between_scenes(majority_count, seed):
    sides = [1] * majority_count + [-1] * (8 - majority_count)
    layouts = list(zip(sides, np.random.default_rng(seed).uniform(3, 5, 8), strict=True))
    paths = [make_path(side, x=x) for side, x in layouts]
    fit = fp.learn(*make_scenes(paths, [make_post(*layout) for layout in layouts], seed))
    for side in (1, -1):
        midpoint = plan_path(fit, obstacles=make_post(side))[20]
        assert midpoint[1] == pytest.approx(-AVOIDANCE_OFFSET * side, abs=0.15)


def test_draws_pass_on_the_side_of_the_demos(imbalanced_fit):
    fit = imbalanced_fit[2]
    draws = fit.draw(100, [0, 0], [8, 0], problem=fit.problem.with_obstacles(make_cart(-1)))
    midpoints = np.array([draw.positions[32, 1] for draw in draws])
    assert np.median(midpoints) == pytest.approx(AVOIDANCE_OFFSET, abs=0.1)
    assert (midpoints > 0).mean() > 0.95


def test_a_scene_made_before_the_fit_gets_its_reference(imbalanced_fit):
    scenes, demos, fit = imbalanced_fit
    learned_scene = fit.problem.with_obstacles(make_cart(-1))
    assert_allclose(plan_path(fit, problem=scenes[-1]), make_path(-1), atol=0.12)
    assert_array_equal(
        fit.log_likelihood(demos[-1:], problems=scenes[-1]),
        fit.log_likelihood(demos[-1:], problems=learned_scene),
    )


def test_a_resumed_or_loaded_fit_keeps_the_reference(imbalanced_fit, tmp_path):
    scenes, demos, fit = imbalanced_fit
    steps = fp.learn_steps(scenes, demos, out=tmp_path / "run.h5")
    assert not next(steps).finished
    steps.close()
    resumed = fp.learn(scenes, demos, out=tmp_path / "run.h5", resume=True)
    fp.save(fit, tmp_path / "fit.h5")
    expected = plan_path(fit, obstacles=make_cart(-1))
    for other in (resumed, fp.load(tmp_path / "run.h5"), fp.load(tmp_path / "fit.h5")):
        assert_array_equal(other.weights, fit.weights)
        assert_allclose(plan_path(other, obstacles=make_cart(-1)), expected, atol=1e-9)
        assert all(scene.has_obstacle_free_reference for scene in other.demos.scenes)


def test_a_distant_obstacle_does_not_explain_an_arc():
    distant = replace(make_post(-1), centres=[[4, -6]])
    fit = fp.learn(*make_scenes([make_path(-1)] * 8, [distant] * 8, seed=0))
    assert_allclose(plan_path(fit, obstacles=NO_OBSTACLES), make_path(-1), atol=0.05)
