import errno
import json
import os
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastpirl as fp


def test_fit_round_trips_through_a_file(scene, tmp_path):
    problem, _, solution = scene
    fit = fp.learn(problem, solution, method="paper", max_iter=5, seed=7, out=tmp_path / "run.h5")
    loaded = fp.load(tmp_path / "run.h5")
    assert str(loaded) == str(fit)
    for name in fit.history:
        assert_array_equal(loaded.history[name], fit.history[name])
    assert_array_equal(loaded.plan([0, 0], [1, 0.5]).path, fit.plan([0, 0], [1, 0.5]).path)
    with h5py.File(tmp_path / "run.h5") as file:
        assert file.attrs["format_version"] == 2
        assert "numba" in json.loads(file.attrs["versions"])
        assert json.loads(file["setup/description"][()])["fields"]["seed"] == 7
        assert_array_equal(file["result/weights"], fit.weights)
        assert_array_equal(file["setup/problem/features/0/means"], problem.features[0].means)
    assert [path.name for path in tmp_path.iterdir()] == ["run.h5"]


def test_each_iteration_is_stored_when_it_completes(scene, tmp_path):
    out = tmp_path / "run.h5"
    for step in fp.solve_steps(*scene[:2], method="pi2", n_samples=8, max_iter=70, out=out):
        loaded = fp.load(out)
        assert_array_equal(loaded.theta, step.theta)
        assert_array_equal(loaded.history["cost"], step.history["cost"])
        assert loaded.finished == (step.n_iterations == 70)


def test_existing_file_is_replaced_only_with_overwrite(scene, tmp_path):
    out = tmp_path / "run.h5"
    out.write_text("existing")
    with pytest.raises(FileExistsError):
        fp.solve(*scene[:2], out=out)
    with pytest.raises(ValueError, match="theta"):
        fp.solve(*scene[:2], theta=[1], out=out, overwrite=True)
    with pytest.raises(ValueError, match="not an HDF5 file"):
        fp.solve(*scene[:2], out=out, resume=True)
    assert out.read_text() == "existing"
    assert fp.solve(*scene[:2], out=out, overwrite=True).cost == fp.load(out).cost


def test_missing_truncated_newer_and_foreign_files_raise(scene, tmp_path):
    out = tmp_path / "run.h5"
    with pytest.raises(FileNotFoundError, match="no such file"):
        fp.load(out)
    fp.solve(*scene[:2], out=out)
    (tmp_path / "cut.h5").write_bytes(out.read_bytes()[:5000])
    with pytest.raises(ValueError, match="truncated"):
        fp.load(tmp_path / "cut.h5")
    with h5py.File(out, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match="newer format version 99"):
        fp.load(out)
    with h5py.File(out, "w") as file:
        file["x"] = np.ones(3)
    with pytest.raises(ValueError, match="foreign"):
        fp.load(out)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, GeneratorExit])
def test_overwrite_keeps_the_old_file_until_the_run_finishes(scene, tmp_path, failure):
    out = tmp_path / "run.h5"
    options = {"method": "pi2", "n_samples": 8, "max_iter": 4}
    old = fp.solve(*scene[:2], out=out)
    out.chmod(0o600)
    steps = fp.solve_steps(*scene[:2], out=out, overwrite=True, **options)
    next(steps)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.new")} <= {0o600}
    with pytest.raises(failure):
        steps.throw(failure)
    assert_array_equal(fp.load(out).theta, old.theta)
    assert next(fp.solve_steps(*scene[:2], out=out, resume=True, **options)).n_iterations == 2
    new = fp.solve(*scene[:2], out=out, resume=True, **options)
    assert_array_equal(fp.load(out).theta, new.theta)
    assert (os.listdir(tmp_path), out.stat().st_mode & 0o777) == (["run.h5"], 0o600)


def test_overwrite_preserves_permissions(scene, tmp_path):
    for write in (
        partial(fp.save, scene[2]),
        lambda out, **o: fp.sample(scene[0], 9, out=out, **o),
    ):
        (tmp_path / "run.h5").touch()
        (tmp_path / "run.h5").chmod(0o600)
        write(tmp_path / "run.h5", overwrite=True)
        assert (tmp_path / "run.h5").stat().st_mode & 0o777 == 0o600


def test_relative_output_path_is_unaffected_by_chdir(scene, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.h5").write_text("existing")
    monkeypatch.chdir(tmp_path)
    for _ in fp.solve_steps(*scene[:2], method="pi2", n_samples=8, max_iter=3, out="run.h5"):
        monkeypatch.chdir(tmp_path / "other")
    assert (tmp_path / "other/run.h5").read_bytes() == b"existing"
    assert fp.load(tmp_path / "run.h5").finished


def test_a_repacked_file_loads_but_is_not_appended_to(scene, tmp_path):
    out = tmp_path / "samples.h5"
    expected = np.array(fp.sample(scene[0], 50, out=out).features)
    with h5py.File(out, "r+") as file:
        del file["features"]
        file.create_dataset("features", data=expected, compression="gzip")
    assert_array_equal(fp.sample(scene[0], 50, out=out, resume=True).features, expected)
    with h5py.File(out, "r+") as file:
        file["count"][()] = file["features"][:] = 0
    with pytest.raises(ValueError, match="repacked"):
        fp.sample(scene[0], 50, out=out, resume=True)


@pytest.mark.parametrize("reference_kind", ["external", "virtual", "link"])
def test_references_to_other_files_are_rejected(scene, tmp_path, reference_kind):
    out = tmp_path / "samples.h5"
    other = str(tmp_path / "other.h5")
    for path in (out, other):
        fp.sample(scene[0], 50, out=path)
    with h5py.File(out, "r+") as file:
        del file["features"]
        if reference_kind == "external":
            file.create_dataset("features", (50, 6), float, external=[(other, 0, 2400)])
        elif reference_kind == "virtual":
            layout = h5py.VirtualLayout((50, 6), float)
            layout[:] = h5py.VirtualSource(other, "features", (50, 6))
            file.create_virtual_dataset("features", layout)
        else:
            file["features"] = h5py.ExternalLink(other, "features")
    with pytest.raises(ValueError, match="only what is in the file itself"):
        fp.load(out)


def test_rename_is_retried_after_a_windows_sharing_violation(scene, tmp_path, monkeypatch):
    sharing_violation = PermissionError(errno.EACCES, "in use")
    replace = os.replace
    sharing_violation.winerror = 32
    pending_errors = [sharing_violation] * 3

    def replace_after_errors(*paths):
        if pending_errors:
            raise pending_errors.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_after_errors)
    fp.save(scene[2], tmp_path / "run.h5")
    assert fp.load(tmp_path / "run.h5").cost == scene[2].cost


def test_oversized_inputs_are_rejected_before_allocation(tmp_path):
    long_problem = fp.Problem(fp.DMP([0, 0], [1, 1], n_steps=100_000, n_basis=2))
    (tmp_path / "wide.csv").write_text(
        ",".join(f"{'marker_position_' * 3}{k:05}" for k in range(2500))
        + "\n"
        + ("1," * 2499 + "1\n") * 3
    )
    tracemalloc.start()
    for call in (
        lambda: long_problem.path(np.zeros((6100, 4))),
        lambda: fp.GridCost(np.broadcast_to(0.0, (9000, 9000)), 0, 1),
        lambda: fp.read_demos(tmp_path / "wide.csv"),
    ):
        with pytest.raises(ValueError, match="past the limit"):
            call()
    assert tracemalloc.get_traced_memory()[1] < 1e8
    tracemalloc.stop()
