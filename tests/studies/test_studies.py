import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import fastpirl as fp
from fastpirl.estimators import candidate_set
from fastpirl.estimators.demo_fitting import fit_demos
from fastpirl.estimators.inverse_problem import InverseProblem
from fastpirl.plots.studies import study_figure
from fastpirl.studies.toml_cases import read_study

CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
GRID = {"n_samples": [300, 600], "seed": range(3)}


def fit_case(n_samples, seed, marker=None):
    """With a `marker`, one case kills its worker, once."""
    if marker and seed == 1 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    problem, weights = fp.paper_problem(seed, n_gaussians=4)
    fit = fp.learn(problem, fp.solve(problem, weights), n_samples=n_samples, max_iter=4, seed=seed)
    return {"weight": fit.weights[0], "ess": fit.ess}


def exit_worker_at_two(x):
    return os._exit(1) if x == 2 else x


@pytest.fixture(scope="module")
def serial_table():
    return fp.study(fit_case, GRID).drop(columns="seconds")


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, **CLUSTER_OPTIONS) as local_cluster:
        yield local_cluster


def assert_matches_serial_table(serial_table, executor, tmp_path):
    table = fp.study(
        partial(fit_case, marker=str(tmp_path / "died")), GRID, executor=executor, out=tmp_path
    )
    assert (tmp_path / "died").exists()
    assert serial_table["failure"].isna().all()
    pd.testing.assert_frame_equal(table.drop(columns="seconds"), serial_table, check_exact=True)


def test_process_pool_matches_serial_results_after_a_worker_crash(serial_table, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_matches_serial_table(serial_table, pool, tmp_path)


def test_dask_matches_serial_results_after_a_worker_crash(serial_table, cluster, tmp_path):
    with Client(cluster, set_as_default=False) as client:
        assert_matches_serial_table(serial_table, client, tmp_path)


def test_only_the_case_that_crashes_its_worker_fails():
    table = fp.study(exit_worker_at_two, {"x": range(5)}, workers=2)
    assert table["value"].dropna().tolist() == [0, 1, 3, 4]
    assert "worker process died" in table["failure"][2]


def test_sample_on_an_executor_matches_serial_sample(scene, cluster, tmp_path):
    expected = fp.sample(scene[0], 200_000)
    with Client(cluster, set_as_default=False) as client:
        assert_array_equal(
            fp.sample(scene[0], 200_000, executor=client, out=tmp_path / "s.h5").features,
            expected.features,
        )
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(
            fp.sample(scene[0], 200_000, executor=pool).known_costs, expected.known_costs
        )


def test_resume_runs_only_new_failed_or_changed_cases(tmp_path):
    log = tmp_path / "calls"
    settings = {"gain": 2}

    def case(x, name):
        log.write_text(f"{log.read_text()}{x}")
        return {"y": settings["gain"] / x}

    def resume_study(function, xs):
        log.write_text("")
        return fp.study(function, {"x": xs, "name": "../a"}, out=tmp_path, resume=True)

    failures = resume_study(case, [0, 1, 2])["failure"].fillna("").tolist()
    assert failures == ["ZeroDivisionError: division by zero", "", ""]
    assert resume_study(case, [4, 2, 1, 0])["y"].tolist()[:3] == [0.5, 1, 2]
    assert log.read_text() == "40"
    settings["gain"] = 3
    assert resume_study(case, [1])["y"][0] == 3
    assert resume_study(lambda x, name: 7, [1])["value"][0] == 7


def test_resume_after_interrupted_overwrite_returns_no_stale_rows(tmp_path):
    source = tmp_path / "input.txt"
    out = tmp_path / "out"

    def case(x):
        if x == 2 and source.read_text() == "20":
            raise KeyboardInterrupt
        return x * int(source.read_text())

    source.write_text("1")
    fp.study(case, {"x": [1, 2]}, out=out)
    source.write_text("20")
    with pytest.raises(FileExistsError, match="resume or overwrite"):
        fp.study(case, {"x": [1, 2]}, out=out)
    with pytest.raises(KeyboardInterrupt):
        fp.study(case, {"x": [1, 2]}, out=out, overwrite=True)
    assert len(list(out.glob("replaced_cases/*.json"))) == 2
    source.write_text("020")
    assert fp.study(case, {"x": [1, 2]}, out=out, resume=True)["value"].tolist() == [20, 40]
    assert [path.name for path in out.iterdir()] == ["cases"]


EDITS = {
    "method": "class A:\n def f(self): return {}\ndef case(x): return A().f()",
    "inherited": "class A:\n def f(self): return {}\nclass B(A): pass\nb = B()\ndef case(x): return b.f()",
    "property": "class A:\n @property\n def f(self): return {}\ndef case(x): return A().f",
    "static": "class A:\n @staticmethod\n def f(): return {}\ndef case(x): return A.f()",
    "class attribute": "class A: gain = {}\ndef case(x): return A.gain",
    "private": "class A: pass\na = A()\na._gain = {}\ndef case(x): return a._gain",
    "slot": "class A: __slots__ = 'g',\na = A()\na.g = {}\ndef case(x): return a.g",
    "cached": "import functools\n@functools.cache\ndef f(): return {}\ndef case(x): return f()",
    "written dict": "c = dict(g={})\ndef case(x):\n c.update(seen=1)\n return c['g']",
    "chained": "G = {}\ndef case(x): return 1 + (1 < G < 5)",
}


@pytest.mark.parametrize("edit", EDITS)
def test_resume_detects_a_code_change(edit, tmp_path):
    for value in (1, 2):
        namespace = {"__name__": "__main__"}
        exec(EDITS[edit].format(value), namespace)
        assert fp.study(namespace["case"], {"x": 0}, out=tmp_path, resume=True)["value"][0] == value


def set_gain(gain):
    os.environ["GAIN"] = gain


def multiply_by_gain(x, marker):
    if x == 1 and not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)
    return x * int(os.environ.get("GAIN", 1))


def test_replacement_worker_runs_the_pool_initializer(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_gain, ("10",)) as pool:
        table = fp.study(
            multiply_by_gain, {"x": range(3), "marker": str(tmp_path / "died")}, executor=pool
        )
    assert table["value"].tolist() == [0, 10, 20]


def test_only_the_case_that_crashes_a_threaded_dask_worker_fails():
    def sleep_then_exit_at_two(x):
        time.sleep(0.1 if x == 2 else 0.5)
        return os._exit(1) if x == 2 else x

    options = CLUSTER_OPTIONS | {"scheduler_kwargs": {"allowed_failures": 0}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=4, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        table = fp.study(sleep_then_exit_at_two, {"x": range(4)}, executor=client)
    assert table["failure"].notna().tolist() == [False, False, True, False]


BLOCKING_STUDY_SCRIPT = """
import os, pathlib, time
import fastpirl as fp

def case(x):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(60)

if __name__ == "__main__":
    fp.study(case, {"x": range(2)}, workers=2)
"""


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_workers_exit_with_the_parent_process(stop_method, tmp_path):
    (tmp_path / "endless.py").write_text(BLOCKING_STUDY_SCRIPT)
    study = subprocess.Popen([sys.executable, "endless.py"], cwd=tmp_path, stdout=subprocess.PIPE)
    while len(list(tmp_path.glob("*.pid"))) < 2:
        assert study.poll() is None
        time.sleep(0.05)
    getattr(study, stop_method)()
    # The workers hold the pipe open for as long as they live.
    assert study.communicate(timeout=20)[0] == b""


def test_study_command_keeps_existing_results_without_overwrite(command, tmp_path):
    def run_study(counts, *options):
        text = f"task = 'solve'\nmax_iter = 2\nn_samples = {counts}"
        (tmp_path / "study.toml").write_text(text)
        status = command(
            "study", tmp_path / "study.toml", "--out", tmp_path / "out", "--workers", 1, *options
        )[0]
        return status, pd.read_csv(tmp_path / "out/results.csv")["n_samples"].tolist()

    assert run_study([8]) == (0, [8])
    assert run_study([16]) == run_study([16], "--resume") == run_study([8]) == (1, [8])
    assert run_study([8, 16], "--resume") == (0, [8, 16])
    assert run_study([32], "--overwrite") == (0, [32])


def test_study_command_gives_equal_tables_locally_and_on_dask(command, examples, cluster, tmp_path):
    tables = []
    for name, options in (("here", []), ("dask", ["--scheduler", cluster.scheduler_address])):
        assert (
            command("study", examples / "small_study.toml", "--out", tmp_path / name, *options)[0]
            == 0
        )
        tables.append(pd.read_csv(tmp_path / name / "results.csv").drop(columns="seconds"))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert tables[0].groupby("n_samples")["error"].median().is_monotonic_decreasing
    assert (tmp_path / "here/figure.png").exists()


def test_learn_case_recovers_the_weights(examples):
    case, grid = read_study(examples / "study.toml")
    assert grid["n_samples"][-1] == 10**6
    assert case(3000, n_demos=400)["error"] < 0.25


def test_active_samples_preserve_the_paper_methods_partition_function(scene, monkeypatch):
    problem, weights, best = scene
    inverse = InverseProblem(problem, fit_demos(problem, [best])[0], 0, None)
    fit = fp.learn(problem, best, method="paper", n_samples=8000)
    log_masses = []
    assert np.linalg.norm(fit.weights - weights) < 0.02 * np.linalg.norm(weights)
    for max_samples in (candidate_set.MAX_ACTIVE_SAMPLES, 8000):
        monkeypatch.setattr(candidate_set, "MAX_ACTIVE_SAMPLES", max_samples)
        candidates = candidate_set.CandidateSet(inverse, 8000, "multistart", None)
        candidates.select_active_samples(column_weights := np.append(fit.weights, 1))
        assert candidates.columns.shape[1] == max_samples
        log_masses.append(
            np.logaddexp.reduce(-candidates.columns[0] @ column_weights / fit.temperature)
        )
    assert log_masses[0] == pytest.approx(log_masses[1], abs=1e-6)


def test_figure_legend_shows_the_log_log_slope():
    table = fp.study(
        lambda n_samples, seed: {"error": seed * n_samples**-0.5}, {**GRID, "seed": [1, 2]}
    )
    assert "slope -0.50" in study_figure(table).axes[0].get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_samples = [10]\nseeds = 3", "did you mean seed"),
        ("seed = 3", "must give n_samples"),
        ("n_samples = [10.5]", "n_samples must be an integer"),
        ("n_samples = 10\nmethod = 'os:system'", "method must be one of"),
        ("n_samples = ", "not TOML"),
    ],
)
def test_invalid_study_file_raises_value_error(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_study(tmp_path / "study.toml")
