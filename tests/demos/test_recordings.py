import numpy as np
import numpy_reference
import pytest
from numpy.testing import assert_allclose

import fastpirl as fp
from fastpirl.model.policies.dmp_fitting import fit_dmp

TIMES = np.linspace(0, 1, 201)
BUMP = np.sin(np.pi * TIMES)[:, None] ** 2


def learn_from_demos(demos, **options):
    return fp.learn(fp.Problem.from_demos(demos, **options), demos)


def test_a_demo_that_ends_where_it_starts_is_reproduced():
    plan = learn_from_demos([BUMP]).plan([0], [0])
    assert_allclose(plan.path[:, 0], np.sin(np.pi * plan.times) ** 2, atol=0.02)


@pytest.mark.parametrize(("count", "message"), [(1, "one demo"), (4, "identical")])
def test_single_or_identical_demos_give_finite_weights_and_a_message(count, message):
    fit = learn_from_demos([BUMP] * count)
    assert np.isfinite([fit.weights, fit.stderr]).all()
    assert message in fit.message


def test_a_plan_at_twice_the_duration_has_the_same_shape_and_can_be_saved(examples, tmp_path):
    fit = learn_from_demos(fp.read_demos(examples / "reaches.csv"))
    short, long = (fit.plan([0, 0], [1, 0], duration=d) for d in (1.5, 3))
    assert_allclose(long.path, short.path, atol=1e-9)
    fp.save(long, tmp_path / "plan.h5")
    loaded = fp.load(tmp_path / "plan.h5")
    assert (loaded.times[-1], loaded.clearance) == (3, np.inf)
    assert_allclose(loaded.path, long.path, atol=0)


def test_moving_a_goal_near_the_start_does_not_amplify_the_path():
    plan = learn_from_demos([BUMP + 0.001 * TIMES[:, None]]).plan([0], [0.1])
    assert plan.path.max() == pytest.approx(1.05, abs=0.03)
    assert plan.path[-1, 0] == pytest.approx(0.1, abs=1e-12)


def test_plan_is_invariant_to_time_origin_and_sample_spacing():
    def compute_plan_path(times, origin=0):
        demo = fp.Demo(np.column_stack([times**2, np.sin(3 * times)]), origin + times)
        return learn_from_demos([demo]).plan([0, 0], [1, np.sin(3)]).path

    assert_allclose(compute_plan_path(TIMES, origin=5), compute_plan_path(TIMES), atol=1e-6)
    assert_allclose(compute_plan_path(TIMES**1.7), compute_plan_path(TIMES), atol=2e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1000, 0), (1, 1e6)])
def test_plan_is_invariant_to_units_and_offsets(examples, unit, offset):
    def compute_plan_path(unit, offset):
        demos = [
            fp.Demo(d.positions * unit + offset, d.times)
            for d in fp.read_demos(examples / "reaches.csv")
        ]
        obstacles = fp.read_obstacles(examples / "obstacles.csv")
        moved = fp.Obstacles(
            obstacles.centres * unit + offset,
            sizes=obstacles.sizes * unit,
            radii=obstacles.radii * unit,
        )
        endpoints = np.array([[0, 0.03], [1, 0]]) * unit + offset
        return (learn_from_demos(demos, obstacles=moved).plan(*endpoints).path - offset) / unit

    assert_allclose(compute_plan_path(unit, offset), compute_plan_path(1, 0), atol=1e-4)


def test_fitting_recovers_a_goal_that_the_path_does_not_reach(scene):
    theta = np.random.default_rng(0).normal(0, 15, 20)
    path = scene[0].between([0.2, 0.9], [0.8, 0.1]).path(theta)
    start, goal, fitted_theta = fit_dmp(scene[0].policy, np.linspace(0, 1, 101), path)
    assert np.abs(path[-1] - [0.8, 0.1]).max() > 0.01
    assert_allclose([start, goal], [[0.2, 0.9], [0.8, 0.1]], atol=1e-7)
    assert_allclose(fitted_theta, theta, atol=1e-4)


def test_measurement_noise_does_not_inflate_the_parameters(scene):
    problem, _, solution = scene
    noisy = solution.path + np.random.default_rng(0).normal(0, 0.01, solution.path.shape)
    _, goal, theta = fit_dmp(problem.policy, np.linspace(0, 1, 101), noisy)
    assert_allclose(goal, [1, 1])
    assert np.linalg.norm(theta) < 1.2 * np.linalg.norm(solution.theta)
    assert np.abs(problem.path(theta) - solution.path).max() < 0.012


def test_plan_avoids_obstacles_absent_from_the_demos(examples):
    fit = learn_from_demos(fp.read_demos(examples / "reaches.csv"))
    moved = fp.read_obstacles(examples / "moved.csv")
    assert numpy_reference.signed_distances(moved, fit.plan([0, 0], [1, 0]).path).min() < 0
    plan = fit.plan([0, 0], [1, 0], obstacles=moved, duration=3)
    assert plan.converged
    assert numpy_reference.signed_distances(moved, plan.path).min() >= plan.clearance > 0
    assert plan.times[-1] == 3


def test_converged_is_false_without_a_collision_free_path(examples):
    fit = learn_from_demos(fp.read_demos(examples / "reaches.csv"))
    inside = fit.plan([0, 0], [1, 0], obstacles=fp.Obstacles([[1, 0]], radii=0.1))
    assert not inside.converged
    assert "goal lies inside" in inside.message
    centres = [[0.8, 0], [1.2, 0], [1, 0.2], [1, -0.2]]
    sizes = [[0.05, 0.45]] * 2 + [[0.45, 0.05]] * 2
    enclosed = fit.plan([0, 0], [1, 0], obstacles=fp.Obstacles(centres, sizes=sizes))
    assert not enclosed.converged
    assert "No clear path" in enclosed.message


def test_jaco_plans_reach_the_goal_without_entering_a_box(real_data, command, tmp_path):
    reaches = real_data / "jaco/reaches.csv"
    boxes = real_data / "jaco/obstacles.csv"
    command("learn", reaches, "--obstacles", boxes, "--out", tmp_path / "cost.h5")
    for demo in fp.read_demos(reaches):
        start = demo.positions[0]
        goal = demo.positions[-1]
        out = tmp_path / f"{demo.name}.csv"
        assert (
            command("plan", tmp_path / "cost.h5", "--start", *start, "--goal", *goal, "--out", out)[
                0
            ]
            == 0
        )
        path = fp.read_demos(out)[0].at(np.linspace(0, 1, 2000))
        assert_allclose(path[[0, -1]], [start, goal], atol=1e-9)
        assert numpy_reference.signed_distances(fp.read_obstacles(boxes), path).min() > 0


def test_the_learned_cost_predicts_held_out_reaches(examples, command, tmp_path):
    errors = fp.held_out_error(fp.read_demos(examples / "reaches.csv"))
    assert errors["learned cost"] < min(0.03, errors["nearest DMP"], errors["minimum jerk"])
    output = command(
        "learn", examples / "reaches.csv", "--held-out", "--out", tmp_path / "cost.h5"
    )[1]
    assert f"{errors['learned cost']:.4g}" in output


def test_cost_map_plan_is_near_a_held_out_demo(examples, tmp_path):
    demos = fp.read_demos(examples / "reaches.csv")
    fp.learn(fp.Problem.from_demos(demos[1:], cost_map=True), demos[1:], out=tmp_path / "map.h5")
    fit = fp.load(tmp_path / "map.h5")
    path = fit.plan(*demos[0].positions[[0, -1]]).path
    assert fit.converged
    assert np.linalg.norm(path - demos[0].at(np.linspace(0, 1, 65)), axis=1).mean() < 0.04


def test_learned_weights_alone_clear_a_moved_jaco_box(real_data):
    held_out, *training = fp.read_demos(real_data / "jaco/reaches.csv")
    boxes = fp.read_obstacles(real_data / "jaco/obstacles.csv")
    moved = fp.Obstacles(held_out.at(np.array([0.4])), sizes=boxes.sizes[:1])
    plan = learn_from_demos(training, obstacles=boxes).plan(
        *held_out.positions[[0, -1]], obstacles=moved, raise_weight=False
    )
    assert numpy_reference.signed_distances(moved, plan.path).min() > 0.025


def make_noisy_arcs(rng, heights, noise, n_rows):
    times = np.linspace(0, 1, n_rows)
    return [
        np.column_stack([times, height * np.sin(np.pi * times)])
        + noise * rng.normal(size=(n_rows, 2))
        for height in heights
    ]


def test_outlying_demo_has_less_influence_than_on_the_mean():
    heights = np.array([0.48, 0.49, 0.5, 0.5, 0.51, 0.52, 0.54, 0.46, 0.7])
    demos = make_noisy_arcs(np.random.default_rng(0), heights, 0, 60)
    peak = learn_from_demos(demos).plan([0, 0], [1, 0]).path[:, 1].max()
    assert abs(peak - np.median(heights)) < 0.7 * (heights.mean() - np.median(heights))


@pytest.mark.parametrize(("noise", "n_rows"), [(0.02, 12), (0.05, 30)])
def test_distant_obstacle_does_not_change_stderr_of_noisy_recordings(noise, n_rows):
    rng = np.random.default_rng(0)
    demos = make_noisy_arcs(rng, rng.normal(0.5, 0.05, 30), noise, n_rows)
    exact = learn_from_demos(demos)
    sampled = learn_from_demos(demos, obstacles=fp.Obstacles([[0.5, -5]], radii=[0.1]))
    assert sampled.stderr[0] == pytest.approx(exact.stderr[0], rel=0.3)
