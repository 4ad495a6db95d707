"""Files of fits with a scene for each demo."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastpirl as fp


def make_problems_and_demos(count, noise=0.0):
    rng = np.random.default_rng(0)
    phase = np.linspace(0, 1, 17)[:, None]
    modes = np.sin(np.pi * phase * [1, 2, 3])
    paths = [phase * [1, 0] + modes @ rng.normal(0, 0.05, (3, 2)) for _ in range(count)]
    demos = [
        fp.Demo(path + noise * rng.normal(size=path.shape), 10 * k + phase[:, 0])
        for k, path in enumerate(paths)
    ]
    problem = fp.Problem.from_demos(demos, n_steps=16, n_basis=4)
    tracks = [
        fp.Obstacles(rng.random((2, 1, 2)), radii=0.05, times=[10 * k, 10 * k + 1])
        for k in range(count)
    ]
    return [problem.with_obstacles(track) for track in tracks], demos


def test_shared_scene_data_is_stored_and_built_once(tmp_path):
    problems, demos = make_problems_and_demos(40)
    fit = fp.learn(problems, demos, method="kkt")
    fp.save(fit, tmp_path / "fit.h5")
    with h5py.File(tmp_path / "fit.h5") as file:
        names = []
        file["setup"].visit(names.append)
    # One array for the fitted demos, and one for the imitation feature.
    assert sum(name.endswith("thetas") for name in names) == 2
    loaded = fp.load(tmp_path / "fit.h5").demos.scenes
    assert len({scene.features[0] for scene in loaded}) == 1
    for old, new in zip(problems, loaded, strict=True):
        assert_array_equal(old.obstacles.centres, new.obstacles.centres)
        assert_array_equal(old.obstacles.times, new.obstacles.times)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_run_with_scenes_and_groups_resumes(tmp_path, noise):
    problems, demos = make_problems_and_demos(6, noise)
    out = tmp_path / "run.h5"
    groups = list("aabbcc")
    expected = fp.learn(problems, demos, groups=groups)
    steps = fp.learn_steps(problems, demos, groups=groups, out=out)
    next(steps)
    steps.close()
    with pytest.raises(ValueError, match="groups"):
        fp.learn(problems, demos, groups=list("abcabc"), out=out, resume=True)
    with pytest.raises(ValueError, match=r"scenes\[4\]"):
        moved = problems[4].with_obstacles(fp.Obstacles([[0.5, 0.5]], radii=0.05))
        fp.learn([*problems[:4], moved, problems[5]], demos, groups=groups, out=out, resume=True)
    fp.learn(problems, demos, groups=groups, out=out, resume=True)
    loaded = fp.load(out)
    assert_array_equal(loaded.intervals(), expected.intervals())
    assert str(loaded) == str(expected)
