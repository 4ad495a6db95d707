"""Files of format version 2, of every class and method, must open in every later release."""

import re
import shutil
import sys

import format_1_runs
import h5py
import pytest
from format_2_runs import DIRECTORY, ITERATIVE_RUNS, PLAN_ENDPOINTS, load_result
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp

pytestmark = pytest.mark.filterwarnings("ignore:.*is not the code that made this file")


def read_datasets(path):
    datasets = {}

    def collect_dataset(name, item):
        if isinstance(item, h5py.Dataset):
            datasets[name] = item[()]

    with h5py.File(path) as file:
        file.visititems(collect_dataset)
    return datasets


def list_names(*kinds):
    """Return the names of the finished files that hold a result of one of `kinds`."""
    names = []
    for path in sorted(DIRECTORY.glob("*.h5")):
        with h5py.File(path) as file:
            assert file.attrs["format_version"] == 2
            if file.attrs["kind"] in kinds and "result" in file:
                names.append(path.stem)
    return names


SOLUTIONS = list_names("Solution", "Plan")
ESTIMATES = list_names("Fit", "Estimate", "MDPFit", "RouteFit")


def test_every_class_of_version_2_has_a_file():
    tags = set()
    for path in DIRECTORY.glob("*.h5"):
        with h5py.File(path) as file:
            description = file["setup/description"][()].decode()
            tags |= {file.attrs["kind"], *re.findall(r'"class": "(\w+)"', description)}
    assert len(tags - {"csr", "Samples"}) == 35


@pytest.mark.parametrize("name", SOLUTIONS)
def test_solution_keeps_its_path_and_cost(name):
    solution = load_result(name)
    expected_path = read_datasets(DIRECTORY / f"{name}.h5")["result/path"]
    assert_allclose(solution.path, expected_path, atol=1e-12)
    cost = solution.problem.cost(solution.theta, solution.weights)
    assert cost == pytest.approx(solution.cost, rel=1e-11)


@pytest.mark.parametrize("name", ESTIMATES)
def test_estimate_keeps_its_weights_and_errors(name):
    fit = load_result(name)
    expected = read_datasets(DIRECTORY / f"{name}.h5")
    assert_array_equal(fit.weights, expected["result/weights"])
    assert_array_equal(fit.stderr, expected.get("result/stderr"))


@pytest.mark.parametrize("name", SOLUTIONS + ESTIMATES)
def test_saving_a_loaded_result_loses_no_array(name, tmp_path):
    fp.save(load_result(name), tmp_path / "copy.h5")
    copied = {
        key.partition("/")[2]: array
        for key, array in read_datasets(tmp_path / "copy.h5").items()
        if not key.startswith("history")
    }
    for key, expected in read_datasets(DIRECTORY / f"{name}.h5").items():
        group, _, member = key.partition("/")
        if group == "history":
            assert_array_equal(load_result(name).history[member], expected)
        elif member != "description" and not member.startswith("options"):
            assert_allclose(copied[member], expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", PLAN_ENDPOINTS)
def test_fit_gives_the_stored_plan(name):
    expected_path = read_datasets(DIRECTORY / f"{name}_plan.h5")["result/path"]
    assert_allclose(load_result(name).plan(*PLAN_ENDPOINTS[name]).path, expected_path, atol=1e-5)


@pytest.mark.parametrize("name", ITERATIVE_RUNS)
def test_unfinished_run_resumes_to_the_stored_result(name, tmp_path):
    expected = load_result(name)
    if expected.problem.code and sys.version_info[:2] != (3, 11):
        pytest.skip("a function's fingerprint holds its bytecode")
    shutil.copy(DIRECTORY / f"{name}_unfinished.h5", tmp_path / "run.h5")
    steps = list(ITERATIVE_RUNS[name](out=tmp_path / "run.h5", resume=True))
    assert steps[0].n_iterations == 2
    if isinstance(expected, fp.Solution):
        assert steps[-1].cost == pytest.approx(expected.cost, rel=1e-7)
    elif expected.stderr is None:
        assert_allclose(steps[-1].weights, expected.weights, rtol=1e-3, atol=1e-6)
    else:
        assert (abs(steps[-1].weights - expected.weights) < expected.stderr).all()


def test_unfinished_samples_resume_to_the_stored_result(tmp_path):
    shutil.copy(DIRECTORY / "samples_unfinished.h5", tmp_path / "run.h5")
    resumed = format_1_runs.sample_paths(out=tmp_path / "run.h5", resume=True)
    assert_allclose(resumed.features, load_result("samples").features, rtol=1e-11)
    assert_allclose(resumed.paths, load_result("samples").paths, atol=1e-12)
