"""Write locks and checksums of result files."""

import errno
import os
import subprocess
import sys

import h5py
import pytest

import fastpirl as fp

SECOND_WRITER = """
import fcntl, sys
from pathlib import Path
fcntl.flock = fcntl.lockf
from fastpirl.io.files import acquire_write_lock
with acquire_write_lock(Path(sys.argv[1])):
    pass
"""


def start_run(scene, path):
    steps = fp.solve_steps(*scene[:2], method="pi2", n_samples=8, out=path, resume=True)
    next(steps)
    return steps


def test_second_writer_is_refused_with_nfs_lock_semantics(scene, tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    command = [sys.executable, "-c", SECOND_WRITER, tmp_path / "run.h5"]
    steps = start_run(scene, tmp_path / "run.h5")
    assert (
        "being written by another run"
        in subprocess.run(command, capture_output=True).stderr.decode()
    )
    steps.close()
    assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_second_writer_is_refused_without_native_locks(scene, tmp_path, monkeypatch, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_unsupported)
    steps = start_run(scene, tmp_path / "run.h5")
    with pytest.raises(OSError, match="being written by another run"):
        start_run(scene, tmp_path / "run.h5")
    steps.close()
    start_run(scene, tmp_path / "run.h5").close()
    assert os.listdir(tmp_path) == ["run.h5"]


@pytest.mark.parametrize(
    "dataset", ["result/theta", "setup/weights", "setup/problem/R", "history/cost", "count"]
)
def test_zeroed_bytes_fail_the_checksum(scene, tmp_path, dataset):
    path = tmp_path / "run.h5"
    fp.solve(*scene[:2], method="pi2", n_samples=8, max_iter=3, out=path)
    with h5py.File(path) as file:
        offset = file[dataset].id.get_offset()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(8))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        fp.load(path)
