import errno
import io
import itertools
import os
import signal
import stat
import time
from functools import partial

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastpirl as fp
from fastpirl.io.hdf5 import container
from fastpirl.solvers import sampling

needs_fork = pytest.mark.skipif(
    not hasattr(os, "fork"), reason="killing a child process needs fork"
)
pytestmark = pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
PROBLEM, WEIGHTS = fp.paper_problem(1, n_gaussians=3, n_steps=20, n_basis=4)
SOLVE_OPTIONS = [{"method": "pi2", "n_samples": 12, "max_iter": 5, "reuse": True}, {"n_starts": 3}]
LEARN_OPTIONS = [
    {"method": "paper", "max_iter": 6},
    {"method": "apprenticeship", "max_iter": 5},
    {"method": "maxent"},
]


def assert_same_result(actual, expected):
    for name in (
        "theta",
        "weights",
        "covariance",
        "n_rollouts",
        "message",
        "features",
        "known_costs",
        "paths",
    ):
        if not callable(getattr(expected, name, print)):
            assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert sorted(actual.history) == sorted(expected.history)
    for name in expected.history:
        assert_array_equal(actual.history[name], expected.history[name])


@pytest.mark.parametrize("options", SOLVE_OPTIONS + LEARN_OPTIONS, ids=str)
def test_resuming_after_every_iteration_matches_an_uninterrupted_run(options, tmp_path):
    weights_or_demo = WEIGHTS if options in SOLVE_OPTIONS else fp.solve(PROBLEM, WEIGHTS)
    steps = fp.solve_steps if options in SOLVE_OPTIONS else fp.learn_steps
    *_, expected = steps(PROBLEM, weights_or_demo, **options)
    for count in range(1, expected.n_iterations + 2):
        run = steps(PROBLEM, weights_or_demo, out=tmp_path / "run.h5", resume=True, **options)
        step = next(run)
        run.close()
        assert step.n_iterations == min(count, expected.n_iterations)
    assert_same_result(step, expected)


def test_changed_setup_and_second_writer_are_rejected(tmp_path, command):
    out = tmp_path / "run.h5"
    options = {"method": "pi2", "n_samples": 8, "resume": True}
    running = fp.solve_steps(PROBLEM, WEIGHTS, out=out, **options)
    next(running)
    with pytest.raises(OSError, match="being written by another run"):
        fp.solve(PROBLEM, WEIGHTS, out=out, **options)
    assert "n_iterations: 1" in command("show", out)[1]
    running.close()
    for problem, weights, changes, message in [
        (PROBLEM, WEIGHTS, {"n_samples": 9}, "options.n_samples was 8 and is now 9"),
        (PROBLEM, WEIGHTS, {"seed": 1}, "seed was 0 and is now 1"),
        (PROBLEM, 2 * WEIGHTS, {}, "weights has other values"),
        (PROBLEM.between([0, 0], [1, 2]), WEIGHTS, {}, "problem.policy.goal has other values"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp.solve(problem, weights, out=out, **options | changes)


def run_solve(out, acknowledge=lambda count: None, overwrite=False):
    options = {"overwrite": True} if overwrite else {"resume": bool(out)}
    for step in fp.solve_steps(PROBLEM, WEIGHTS, out=out, **options, **SOLVE_OPTIONS[0]):
        acknowledge(step.n_iterations)
    return step


def run_sample(out, acknowledge=None, overwrite=False):
    options = {"overwrite": True} if overwrite else {"resume": bool(out)}
    return fp.sample(PROBLEM, 130, paths=True, out=out, **options)


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "ELEMENTS_PER_BLOCK", 2000)


def make_faulty_open(write_index, fault):
    """Return an `open` whose write call `write_index` writes half its bytes, then calls `fault`."""
    calls = itertools.count()

    class FaultyFile(io.FileIO):
        def write(self, content):
            if next(calls) == write_index:
                content = memoryview(content).cast("B")
                # An aligned eight-byte write is atomic.
                super().write(content[: len(content) // 16 * 8])
                fault()
            return super().write(content)

    return lambda path, mode, buffering=0: FaultyFile(path, mode.replace("b", ""))


def run_in_child(run, out, prepare):
    """Call `run` in a child process. Return whether it was killed, and its last acknowledged iteration."""
    reader, writer = os.pipe()
    if (child_pid := os.fork()) == 0:
        try:
            prepare()
            run(out, lambda count: os.write(writer, count.to_bytes(2)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        return os.waitpid(child_pid, 0)[1] != 0, int.from_bytes(pipe.read()[-2:])


def check_and_resume(run, out, acknowledged, expected):
    if out.exists() or acknowledged:
        h5py.File(out).close()
        assert fp.load(out).n_iterations >= acknowledged
    assert_same_result(run(out), expected)
    out.unlink()


@needs_fork
@pytest.mark.parametrize("run", [run_solve, run_sample])
def test_kill_in_any_write_call_loses_no_acknowledged_iteration(run, tmp_path):
    expected = run(None)
    out = tmp_path / "run.h5"
    for write_index in itertools.count():
        opener = make_faulty_open(write_index, lambda: os.kill(os.getpid(), signal.SIGKILL))
        was_killed, acknowledged = run_in_child(
            run, out, lambda opener=opener: setattr(container, "open", opener)
        )
        check_and_resume(run, out, acknowledged, expected)
        if not was_killed:
            break
    assert write_index > 30


@needs_fork
@pytest.mark.parametrize("run", [run_solve, run_sample])
def test_a_kill_while_overwriting_loses_neither_run(run, tmp_path):
    expected = run(None)
    out = tmp_path / "run.h5"
    replacement_path = tmp_path / ".run.h5.new"
    old = fp.solve(PROBLEM, WEIGHTS, out=out)
    content = out.read_bytes()
    for write_index in itertools.count():
        out.write_bytes(content)
        opener = make_faulty_open(write_index, lambda: os.kill(os.getpid(), signal.SIGKILL))
        was_killed, acknowledged = run_in_child(
            partial(run, overwrite=True), out, partial(setattr, container, "open", opener)
        )
        if not was_killed:
            break
        assert_same_result(fp.load(out), old)
        if replacement_path.exists() or acknowledged:
            assert fp.load(replacement_path).n_iterations >= acknowledged
            assert_same_result(run(out), expected)
    assert_same_result(fp.load(out), expected)
    assert write_index > 30


@pytest.mark.parametrize("kind", ["solve", "sample"])
def test_power_loss_keeps_the_rows_before_the_last_fsync(kind, tmp_path, monkeypatch):
    """After a power loss the disk holds the synced data, and any subset of the later sector writes."""
    out = tmp_path / "run.h5"
    crashed_path = tmp_path / "crashed.h5"
    synced_images = []
    fsync = os.fsync
    images = []
    write = container.Appender.write_rows
    write_counter = itertools.count()

    def run(path):
        if kind == "sample":
            return fp.sample(PROBLEM, 1000, paths=True, out=path, resume=True)
        return fp.solve(
            PROBLEM, WEIGHTS, method="pi2", n_samples=8, max_iter=20, out=path, resume=True
        )

    def record_fsync(descriptor):
        fsync(descriptor)
        if out.exists():
            synced_images.append(out.read_bytes())

    def record_write(self, name, *arguments):
        write(self, name, *arguments)
        images.append((synced_images[-1], out.read_bytes()))
        if next(write_counter) % 23 == 22:
            self._commit_if_dirty()

    with monkeypatch.context() as patch:
        patch.setattr(container, "SYNC_INTERVAL_SECONDS", 1000)
        patch.setattr(os, "fsync", record_fsync)
        patch.setattr(container.Appender, "write_rows", record_write)
        expected = run(out)

    def load_row_count(content):
        crashed_path.write_bytes(content)
        return fp.load(crashed_path).n_iterations or fp.load(crashed_path).n_samples

    rng = np.random.default_rng(0)
    synced_counts = []
    for synced, latest in images[::3]:
        is_persisted = rng.random(len(synced) // 512 + 1).repeat(512)[: len(synced)] < 0.5
        synced_counts.append(load_row_count(synced))
        mixed = np.where(is_persisted, np.frombuffer(latest, "B"), np.frombuffer(synced, "B"))
        assert load_row_count(mixed.tobytes()) >= synced_counts[-1] - 1
        assert_same_result(run(crashed_path), expected)
    assert len(set(synced_counts)) > 2


def test_idle_run_syncs_its_file_and_directory_once(tmp_path, monkeypatch):
    synced_is_directory = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced_is_directory.append(stat.S_ISDIR(os.fstat(file).st_mode))
    )
    steps = fp.solve_steps(PROBLEM, WEIGHTS, method="pi2", n_samples=8, out=tmp_path / "run.h5")
    list(itertools.islice(steps, 30))
    time.sleep(2.2)
    assert synced_is_directory[:3] == [False, True, False]
    assert len(synced_is_directory) <= 4


@needs_fork
def test_kills_at_random_times_lose_no_acknowledged_iteration(tmp_path):
    def run(out, acknowledge=lambda count: None):
        for step in fp.solve_steps(
            PROBLEM, WEIGHTS, method="pi2", n_samples=8, max_iter=80, out=out, resume=True
        ):
            acknowledge(step.n_iterations)
        return step

    expected = run(tmp_path / "expected.h5")
    out = tmp_path / "run.h5"
    start_time = time.perf_counter()
    run(tmp_path / "timed.h5")
    seconds = time.perf_counter() - start_time
    rng = np.random.default_rng(0)
    kill_count = 0
    while kill_count < 80:

        def set_kill_timer(delay=None):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, delay)

        delay = rng.uniform(1e-4, 1.2 * seconds)
        was_killed, acknowledged = run_in_child(run, out, lambda delay=delay: set_kill_timer(delay))
        check_and_resume(run, out, acknowledged, expected)
        kill_count += was_killed


@pytest.mark.parametrize("run", [run_solve, run_sample])
def test_full_disk_raises_and_leaves_the_file_readable(run, tmp_path, monkeypatch):
    def raise_enospc():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = run(None)
    out = tmp_path / "run.h5"
    for write_index in itertools.count(0, 3):
        counts = [0]
        with monkeypatch.context() as patch:
            patch.setattr(
                container, "open", make_faulty_open(write_index, raise_enospc), raising=False
            )
            try:
                run(out, counts.append)
                break
            except OSError as error:
                assert "cannot write" in str(error)
                assert "No space left" in str(error)
        assert {path.name for path in tmp_path.iterdir()} <= {"run.h5"}
        check_and_resume(run, out, counts[-1], expected)
    assert write_index > 30


def test_streamed_samples_are_read_back_lazily(tmp_path):
    streamed = run_sample(tmp_path / "samples.h5")
    assert_same_result(streamed, run_sample(None))
    loaded = fp.load(tmp_path / "samples.h5")
    assert isinstance(loaded.features, np.memmap)
    assert_array_equal(loaded.path(129), streamed.paths[129])
    with h5py.File(tmp_path / "samples.h5") as file:
        assert_array_equal(file["features"], streamed.features)
    with pytest.raises(OSError, match="no space on the disk"):
        fp.sample(PROBLEM, 10**14, out=tmp_path / "huge.h5")
