"""Plans from recordings: their shape, their orientations, and their constraints."""

import numpy as np
import numpy_reference
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import fastpirl as fp

PHASE = np.linspace(0, 1, 201)


def compute_minimum_jerk(phase):
    phase = np.clip(phase, 0, 1)
    return phase**3 * (10 - 15 * phase + 6 * phase**2)


def learn_from_demos(demos, **options):
    return fp.learn(fp.Problem.from_demos(demos, **options), demos)


def compute_velocities(plan):
    return np.diff(plan.path, axis=0) / np.diff(plan.times)[:, None]


def generate_arcs(count=8, seed=0):
    """Reaches over an arc, from rest to rest, in 2 s."""
    rng = np.random.default_rng(seed)
    progress = compute_minimum_jerk(PHASE)[:, None]
    demos = []
    for start, goal in rng.normal([[0, 0], [1, 0]], 0.05, (count, 2, 2)):
        perturbation = np.sin(np.pi * progress * [1, 2, 3]) @ rng.normal(0, 0.015, (3, 2))
        demos.append(
            fp.Demo(
                start
                + progress * (goal - start)
                + [0, 0.3] * np.sin(np.pi * progress)
                + perturbation,
                2 * PHASE,
            )
        )
    return demos


@pytest.fixture(scope="module")
def fit():
    return learn_from_demos(generate_arcs())


@pytest.mark.parametrize("stretch", [0.3, 0.6, 1, 3])
def test_plan_is_monotonic_without_overshoot_for_any_goal_distance(stretch):
    path = (
        learn_from_demos([compute_minimum_jerk(PHASE)[:, None]]).plan([0], [stretch]).path[:, 0]
        / stretch
    )
    assert_allclose(path, compute_minimum_jerk(np.linspace(0, 1, len(path))), atol=0.005)
    lifted = np.column_stack(
        [
            compute_minimum_jerk(3 * PHASE - 1),
            0.3 * (compute_minimum_jerk(3 * PHASE) - compute_minimum_jerk(3 * PHASE - 2)),
        ]
    )
    forward, height = learn_from_demos([lifted]).plan([0, 0], [stretch, 0]).path.T
    assert (np.maximum.accumulate(forward) - forward).max() < 0.02 * stretch
    assert np.abs(forward / stretch - 0.5).max() < 0.52 and height.max() == pytest.approx(
        0.3, rel=0.03
    )


def test_short_movement_between_long_pauses_does_not_overshoot():
    path = (
        learn_from_demos([compute_minimum_jerk(10 * np.linspace(0, 1, 1000) - 3)[:, None]])
        .plan([0], [0.3])
        .path
        / 0.3
    )
    assert np.abs(path - 0.5).max() < 0.525


@pytest.mark.parametrize("method", ["kkt", "paper"])
def test_kkt_and_paper_plans_match_the_maxent_plan(method, fit):
    problem = fp.Problem.from_demos(
        generate_arcs(), obstacles=fp.Obstacles([[0.5, 0.05]], radii=0.1)
    )
    plan = fp.learn(problem, generate_arcs(), method=method).plan([0, 0], [1, 0])
    assert_allclose(plan.path, fit.plan([0, 0], [1, 0]).path, atol=0.03)


def test_plan_reproduces_ten_periods_of_a_circular_movement():
    def compute_circles(times):
        angles = 2 * np.pi * times
        return 0.05 * np.column_stack([np.cos(angles), np.sin(angles)]) + np.outer(times, [0.03, 0])

    times = np.linspace(0, 10, 1001)
    circle_fit = learn_from_demos([fp.Demo(compute_circles(times), times)])
    plan = circle_fit.plan(*compute_circles(times[[0, -1]]))
    assert (
        circle_fit.converged
        and np.linalg.norm(plan.path - compute_circles(plan.times), axis=1).max() < 0.002
    )


def test_plans_and_draws_are_equivariant_to_coordinate_units(fit):
    units = np.array([1000, 0.01])
    scaled_fit = learn_from_demos(
        [fp.Demo(demo.positions * units, demo.times) for demo in generate_arcs()]
    )
    assert_allclose(
        scaled_fit.plan([0, 0], [1.1, 0.1] * units).path / units,
        fit.plan([0, 0], [1.1, 0.1]).path,
        atol=1e-6,
    )
    deviations = [
        np.std([d.positions for d in source.draw(50)], axis=0) for source in (fit, scaled_fit)
    ]
    assert_allclose(deviations[1] / units, deviations[0], rtol=0.5, atol=1e-6)


def test_90_percent_bands_cover_held_out_points():
    arc_fit = learn_from_demos(generate_arcs(30, 1))
    coverages = []
    for demo in generate_arcs(60, 2):
        draws = arc_fit.draw(200, *demo.positions[[0, -1]])
        low, high = np.quantile([draw.positions for draw in draws], [0.05, 0.95], axis=0)
        recorded_path = demo.at(draws[0].phases)
        coverages.append(((low <= recorded_path) & (recorded_path <= high))[4:-4].mean(axis=0))
    assert_allclose(np.mean(coverages, axis=0), 0.89, atol=0.07)


def test_outlier_demo_is_reported_and_does_not_change_the_plan(fit):
    outlier = fp.Demo(
        generate_arcs()[0].positions * [1, -1] + 0.5 * np.sin(2 * np.pi * PHASE)[:, None], 2 * PHASE
    )
    contaminated_fit = learn_from_demos([*generate_arcs(), outlier])
    assert contaminated_fit.outliers == (8,)
    assert_allclose(
        contaminated_fit.plan(*outlier.positions[[0, -1]]).path,
        fit.plan(*outlier.positions[[0, -1]]).path,
        atol=0.01,
    )


def test_dropout_is_reported_and_does_not_change_the_plan(fit):
    demos = generate_arcs()
    demos[3] = fp.Demo(
        np.where(np.arange(201)[:, None] == 77, -9999, demos[3].positions), demos[3].times
    )
    dropout_fit = learn_from_demos(demos)
    assert "dropouts: 1" in dropout_fit.message
    assert_allclose(dropout_fit.plan([0, 0], [1, 0]).path, fit.plan([0, 0], [1, 0]).path, atol=1e-3)


def generate_pouring_demos(order=(3, 0, 1, 2)):
    """A position, and a turn of about 200° as a quaternion."""
    for k, demo in enumerate(generate_arcs(5)):
        turn = Rotation.from_rotvec(
            np.outer(0.4 + (3.5 + 0.02 * k) * compute_minimum_jerk(PHASE), [0.6, 0, 0.8])
        )
        yield np.hstack([100 * demo.positions, turn.as_quat()[:, order]])


@pytest.mark.parametrize("order", [(3, 0, 1, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("seed", [0, 1])
def test_quaternions_are_detected_and_plans_are_sign_invariant(order, seed, tmp_path):
    rng = np.random.default_rng(seed)
    held_out, *training = generate_pouring_demos(order)

    def flip_signs(rows):
        return np.hstack([rows[:, :2], rows[:, 2:] * rng.choice([-1, 1], (len(rows), 1))])

    endpoints = flip_signs(held_out[[0, -1]])
    plan = learn_from_demos([flip_signs(rows) for rows in training]).plan(*endpoints)
    assert_allclose(plan.path[0], endpoints[0], atol=1e-9)
    assert_allclose(np.linalg.norm(plan.path[:, 2:], axis=1), 1)
    same_sign = plan.path * np.r_[1, 1, [endpoints[0, 2:] @ held_out[0, 2:]] * 4]
    assert_allclose(same_sign, learn_from_demos(training).plan(*held_out[[0, -1]]).path, atol=1e-6)
    assert_allclose(same_sign[:, 2:], fp.Demo(held_out).at(plan.times)[:, 2:], atol=0.02)
    fp.save(plan, tmp_path / "plan.h5")
    assert_allclose(fp.load(tmp_path / "plan.h5").path, plan.path, atol=0)


def test_pose_plan_avoids_obstacles_in_its_position_coordinates():
    pose_fit = learn_from_demos(list(generate_pouring_demos()))
    obstacle = fp.Obstacles([[50, 30]], radii=8)
    held_out = next(generate_pouring_demos())
    plan = pose_fit.plan(
        *held_out[[0, -1]], obstacles=obstacle, via=[(0.3, held_out[60] * [1, 1, -1, -1, -1, -1])]
    )
    assert plan.converged and numpy_reference.signed_distances(obstacle, plan.path[:, :2]).min() > 0
    assert_allclose(fp.Demo(plan.path).at([0.3])[0], held_out[60], atol=1e-3)
    with pytest.raises(ValueError, match="goal must have a unit quaternion"):
        pose_fit.plan(held_out[0], 2 * held_out[-1])


def test_coincidental_unit_norm_is_not_detected_as_a_quaternion():
    demos = [
        np.column_stack([0.05 * d.positions, 0.02 * PHASE, 1 + 0 * PHASE]) for d in generate_arcs()
    ]
    assert fp.Problem.from_demos(demos).orientations is None
    with pytest.raises(ValueError, match="no quaternion"):
        fp.Problem.from_demos([3 * demo for demo in demos], quaternion=[0, 1, 2, 3])


def test_planned_angle_takes_the_shortest_arc():
    headings = [
        np.angle(np.exp(1j * (start + 0.8 * compute_minimum_jerk(PHASE))))
        for start in (2.7, 2.9, -3.1, 2.8)
    ]
    demos = [
        np.column_stack([d.positions, heading])
        for d, heading in zip(generate_arcs(4), headings, strict=True)
    ]
    for turns in (0, -1, 2):
        plan = learn_from_demos(demos, angles=[2]).plan(
            [0, 0, 2.75 + 2 * np.pi * turns], [1, 0, 3.55 - 2 * np.pi]
        )
        assert_allclose(
            plan.path[:, 2] - 2 * np.pi * turns,
            2.75 + 0.8 * compute_minimum_jerk(plan.times),
            atol=0.01,
        )
    with pytest.raises(ValueError, match="must be in radians"):
        learn_from_demos([demo * [1, 1, 180 / np.pi] for demo in demos], angles=[2])


def test_plan_and_draw_have_the_demos_duration_and_zero_end_velocities(fit):
    plan = fit.plan([0.1, 0], [0.7, 0.1])
    draw = fit.draw(1, [0.1, 0], [0.7, 0.1])[0]
    assert_allclose(compute_velocities(plan)[[0, -1]], 0, atol=1e-9)
    assert_allclose(np.diff(draw.positions, axis=0)[[0, -1]], 0, atol=1e-9)
    assert plan.times[-1] == draw.duration == 2


def test_replan_from_the_midpoint_matches_the_remaining_path(fit):
    full_plan = fit.plan([0, 0], [1, 0])
    replan = fit.plan(full_plan.path[32], [1, 0], start_velocity=compute_velocities(full_plan)[32])
    assert_allclose(compute_velocities(replan)[0], compute_velocities(full_plan)[32], atol=1e-9)
    assert replan.times[-1] == pytest.approx(1, abs=0.1)
    assert_allclose(replan.path[::2], full_plan.path[32:], atol=0.05)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_combined_constraints_hold_for_the_plan_and_its_resampling(fit, seed, is_blocked):
    rng = np.random.default_rng(seed)
    start_velocity, goal_velocity, via_point = rng.normal([[0.2, 0.1], [0.1, 0], [0.2, 0.15]], 0.03)
    upper_bound, max_speed, via_time = rng.uniform([0.24, 0.8, 0.5], [0.3, 1.0, 0.6])
    obstacle = (
        fp.Obstacles([[rng.uniform(0.5, 0.7), upper_bound - 0.03]], radii=0.06)
        if is_blocked
        else None
    )
    plan = fit.plan(
        [0, 0],
        [1, 0],
        duration=2,
        start_velocity=start_velocity,
        goal_velocity=goal_velocity,
        via=[(via_time, via_point)],
        bounds=([-np.inf, -0.05], [np.inf, upper_bound]),
        max_speed=max_speed,
        obstacles=obstacle,
    )
    assert plan.converged and not plan.unmet, plan.message
    assert_allclose(compute_velocities(plan)[[0, -1]], [start_velocity, goal_velocity], atol=1e-6)
    assert_allclose(fp.Demo(plan.path).at([via_time / 2])[0], via_point, atol=1e-6)
    assert plan.cost == pytest.approx(plan.problem.cost(plan.theta, plan.weights))
    times, positions, velocities = plan.at_rate(500)
    assert_allclose(np.gradient(positions, times, axis=0), velocities, atol=0.02)
    for path, path_velocities in ((plan.path, compute_velocities(plan)), (positions, velocities)):
        assert (
            path[:, 1].max() <= upper_bound + 1e-6
            and np.linalg.norm(path_velocities, axis=1).max() <= max_speed + 1e-6
        )
        assert obstacle is None or numpy_reference.signed_distances(obstacle, path).min() > 0


def test_algorithm_names_the_solver_and_the_sqp_refinement(fit, tmp_path):
    solver = fit.plan([0, 0], [1, 0]).algorithm
    assert solver == "closed_form"
    assert fit.plan([0, 0], [1, 0], bounds=(None, [2, 1])).algorithm == solver
    bounded = fit.plan([0, 0], [1, 0], bounds=(None, [2, 0.2]))
    assert bounded.algorithm == f"{solver}+slsqp"
    fp.save(bounded, tmp_path / "plan.h5")
    assert fp.load(tmp_path / "plan.h5").algorithm == bounded.algorithm


def test_at_rate_preserves_the_ends_and_stays_between_neighbouring_points(fit):
    plan = fit.plan([0, 0], [1, 0], duration=2, start_velocity=[0.2, 0.1], goal_velocity=[0.1, 0])
    step_count = len(plan.path) - 1
    times, positions, velocities = plan.at_rate(4 * step_count)  # eight samples per step
    assert_allclose(positions[[0, -1]], [[0, 0], [1, 0]], atol=1e-9)
    assert_allclose(velocities[[0, -1]], [[0.2, 0.1], [0.1, 0]], atol=1e-9)
    assert_allclose(
        positions[8:-1:8], plan.path[1:-1] + np.diff(plan.path, 2, axis=0) / 8, atol=1e-12
    )
    nearest = np.rint(times / 2 * step_count).astype(int)
    neighbours = plan.path[np.clip(nearest + np.c_[[-1, 0, 1]], 0, step_count)]
    assert_allclose(np.clip(positions, neighbours.min(0), neighbours.max(0)), positions, atol=1e-12)


def test_unmet_lists_the_infeasible_constraint(fit):
    for constraints, unmet in [
        ({"max_speed": 0.3, "duration": 2}, "max_speed"),
        ({"bounds": (None, [0.9, 1])}, "bounds"),
        ({"via": [(0, [0.5, 0.5])]}, "via[0]"),
    ]:
        plan = fit.plan([0, 0], [1, 0], **constraints)
        assert plan.unmet == (unmet,) and unmet in plan.message and not plan.converged
    with pytest.raises(
        ValueError, match=r"via\[0\] is at time 3, but the movement runs from 0 to 2"
    ):
        fit.plan([0, 0], [1, 0], via=[(3, [0, 0])])


def test_max_speed_extends_an_unspecified_duration(fit):
    plan = fit.plan([0, 0], [1, 0], max_speed=0.3)
    assert plan.converged and np.linalg.norm(
        compute_velocities(plan), axis=1
    ).max() == pytest.approx(0.3)
    assert_allclose(plan.path, fit.plan([0, 0], [1, 0]).path, atol=1e-4)


@pytest.mark.parametrize("obstacles", [None, fp.Obstacles([[0.8, 0.3]], radii=0.05)])
def test_draws_satisfy_a_via_point_and_vary_elsewhere(obstacles):
    draws = learn_from_demos(generate_arcs(), obstacles=obstacles).draw(
        30, [0, 0], [1, 0], via=[(1, [0.5, 0.33])]
    )
    paths = np.array([draw.positions for draw in draws])
    assert_allclose(paths[:, 32] - [0.5, 0.33], 0, atol=1e-9)
    assert (paths[:, 24].std(axis=0) > 0.003).all()


def test_plan_command_applies_constraints_and_rate(examples, command, tmp_path):
    fit_path = tmp_path / "cost.h5"
    output_path = tmp_path / "path.csv"
    assert (
        "22 bases"
        in command("learn", examples / "reaches.csv", "--n-basis", 22, "--out", fit_path)[1]
    )
    endpoints = "--start", 0, 0, "--goal", 1, 0, "--duration", 2
    options = (
        "--start-velocity",
        0.1,
        0,
        "--via",
        1,
        0.5,
        0.2,
        "--lower",
        "-inf",
        -0.01,
        "--max-speed",
        0.9,
    )
    assert (
        command("plan", fit_path, *endpoints, *options, "--rate", 125, "--out", output_path)[0] == 0
    )
    table = pd.read_csv(output_path)
    assert_allclose(table.t, np.arange(251) / 125)
    assert_allclose(table.loc[0, ["x_velocity", "y_velocity"]], [0.1, 0], atol=1e-6)
    assert_allclose(table.loc[125, ["x", "y"]], [0.5, 0.2], atol=1e-3)
    assert np.hypot(table.x_velocity, table.y_velocity).max() < 0.9 + 1e-6
    status, _, stderr = command(
        "plan", fit_path, *endpoints, "--max-speed", 0.1, "--out", tmp_path / "slow.csv"
    )
    assert (
        status == 1 and "cannot meet max_speed" in stderr and not (tmp_path / "slow.csv").exists()
    )
