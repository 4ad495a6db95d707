"""Moving obstacles, per-demo scenes and groups, from input files to plans and figures."""

import numpy as np
import pandas as pd
import pytest
from crossings import crossings

import fastpirl as fp
from fastpirl.plots.fits import plot_fit


def test_learn_plan_and_plot_with_an_obstacle_track_per_group(command, tmp_path):
    demos, obstacle_tracks, cost, out = (
        tmp_path / n for n in ("d.csv", "o.csv", "cost.h5", "path.csv")
    )
    for table, path in zip(crossings(), (demos, obstacle_tracks), strict=True):
        table.to_csv(path, index=False)
    learn = "learn", demos, "--obstacles", obstacle_tracks, "--out", cost, "--overwrite"
    status, _, errors = command(*learn, "--group-column", "day")
    assert status in (0, 3), errors
    fit = fp.load(cost)
    assert fit.demos.groups.tolist() == np.repeat(range(6), 2).tolist()

    plan = "plan", cost, "--start", 0, 0, "--goal", 8, 0, "--out", out, "--overwrite"
    assert "give --scene" in command(*plan)[2]
    assert "start_time" in command(*plan, "--scene", "w1_0")[2]
    for scene, side in (1, 1), (2, -1):
        assert command(*plan, "--scene", f"w{scene}_0", "--start-time", 100 * scene)[0] == 0
        path = pd.read_csv(out)
        assert path.t[32] == pytest.approx(100 * scene + 2)
        assert side * path.y[32] > 0.2

    # Each panel shows a demo and its plan, which pass that scene's obstacle on the same side.
    for axes in plot_fit(fit).subfigs[0].axes:
        demo, planned = (line.get_ydata()[32] for line in axes.lines[-2:])
        assert demo * planned > 0

    pd.read_csv(obstacle_tracks).replace("day3", "day9").to_csv(obstacle_tracks, index=False)
    assert "obstacles for day9" in command(*learn, "--group-column", "day")[2]
    assert (
        "changes within a demo"
        in command(*learn, "--group-column", "t", "--coordinates", "x", "y")[2]
    )


def test_held_out_error_uses_the_obstacles_of_each_demo():
    trajectories, obstacle_tracks = crossings()
    demos = []
    days = []
    scenes = []
    for (day, _), rows in trajectories.groupby(["day", "demo"]):
        track = obstacle_tracks[obstacle_tracks.day == day]
        positions = rows[["x", "y"]].to_numpy().copy()
        positions[[0, 9]] = np.nan
        positions[1, 1] = 0  # otherwise the start reveals the obstacle's side to the baseline fit
        demos.append(fp.Demo(positions, rows.t))
        days.append(day)
        scenes.append(fp.Obstacles(track[["x", "y"]].to_numpy()[:, None], radii=0.5, times=track.t))
    with_obstacles = fp.held_out_error(demos, groups=days, obstacles=scenes, folds=3)
    without_obstacles = fp.held_out_error(demos, groups=days, folds=3)
    assert with_obstacles["learned cost"] < 0.7 * min(
        without_obstacles["learned cost"], without_obstacles["constant-speed line"]
    )
    with pytest.raises(ValueError, match="two groups"):
        fp.held_out_error(demos, groups=[0] * len(demos))


def test_held_out_folds_do_not_split_a_group():
    phase = np.linspace(0, 1, 20)[:, None]
    rng = np.random.default_rng(0)
    paths = [phase * [1, k / 4] + np.sin(np.pi * phase) * rng.normal(0, 0.2, 2) for k in range(4)]
    duplicated = [path for path in paths for _ in range(2)]
    ungrouped_error = fp.held_out_error(duplicated, folds=2, method="kkt")["nearest DMP"]
    grouped = fp.held_out_error(duplicated, groups=np.arange(8) // 2, folds=2, method="kkt")
    assert grouped["nearest DMP"] > 5 * ungrouped_error


def evaluate_double_integrator(t, x, u, args):
    return x[1], u[0]


def evaluate_squared_position(t, x, u, args):
    return (x[0] ** 2,)


def test_fit_plot_marks_unobserved_states(tmp_path):
    system = fp.System(evaluate_double_integrator, [1, 0], n_controls=1, n_steps=20)
    problem = fp.Problem(system, fp.Features(evaluate_squared_position))
    rng = np.random.default_rng(0)
    solution = fp.solve(problem, [2.0])
    observations = solution.path[:, :1] + 0.01 * rng.normal(size=(3, 21, 1))
    fit = fp.learn(
        problem, [fp.Demo(positions, solution.times, observed=[0]) for positions in observations]
    )
    figure = plot_fit(fit)
    figure.savefig(tmp_path / "fit.png")
    position, speed = figure.subfigs[1].axes
    assert 0.003 < np.std([line.get_ydata() for line in position.lines[:3]]) < 0.05
    assert [text.get_text() for text in speed.texts] == ["not observed"]
