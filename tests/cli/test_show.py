"""`fastpirl show`."""

import json
from dataclasses import replace

import format_2_runs
import pytest

import fastpirl as fp

pytestmark = pytest.mark.filterwarnings("ignore:.*is not the code that made this file")


@pytest.mark.parametrize("name", ["multistart", "system", "maxent", "noisy_system", "routes"])
def test_show_prints_the_stored_algorithm_or_none(command, tmp_path, name):
    result = replace(format_2_runs.load_result(name), algorithm="test_algorithm")
    fp.save(result, tmp_path / "new.h5")
    for path, expected in [
        (format_2_runs.DIRECTORY / f"{name}.h5", None),
        (tmp_path / "new.h5", "test_algorithm"),
    ]:
        assert json.loads(command("show", path, "--json")[1])["algorithm"] == expected
        assert command("show", path)[1].count(f"algorithm: {expected}") == 1


@pytest.mark.parametrize("name", ["system", "mppi_unfinished", "noisy_system", "external"])
def test_show_prints_a_run_with_user_functions(command, name):
    path = format_2_runs.DIRECTORY / f"{name}.h5"
    expected = format_2_runs.load_result(name)
    status, output, _ = command("show", path, "--json")
    fields = json.loads(output)
    assert not status
    assert fields["kind"] == type(expected).__name__
    assert fields["weights"] == expected.weights.tolist()
    assert fields["n_iterations"] == expected.n_iterations
    assert fields.get("cost") == getattr(expected, "cost", None)
    assert expected.message in command("show", path)[1]


def test_show_counts_samples_with_user_functions(command, tmp_path):
    fp.sample(format_2_runs.build_pendulum_problem(), 25, out=tmp_path / "samples.h5")
    assert "n_samples: 25\nn_invalid: 0" in command("show", tmp_path / "samples.h5")[1]


def test_plot_of_a_run_with_user_functions_names_the_function(command, tmp_path):
    path = format_2_runs.DIRECTORY / "system.h5"
    status, _, error = command("show", path, "--plot", tmp_path / "figure.png")
    assert status
    assert "pendulum" in error
