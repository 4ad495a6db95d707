"""Files of format version 1, of every class and method, must open in every later release."""

import dataclasses
import json
import re
import shutil
import sys

import format_1_runs
import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp
from fastpirl.io.hdf5 import codec, container, schema

DIRECTORY = format_1_runs.DIRECTORY


def load_result(name):
    return fp.load(DIRECTORY / f"{name}.h5", functions=format_1_runs.FUNCTIONS)


def read_dataset(name, dataset):
    with h5py.File(DIRECTORY / f"{name}.h5") as file:
        assert file.attrs["format_version"] == 1
        return file[dataset][()]


@pytest.mark.filterwarnings("ignore:.*is not the code that made this file")
@pytest.mark.parametrize(
    "name",
    [
        "solution",
        "system",
        "plan",
        "multistart",
        "pi2",
        "swing",
        "controls",
        "grid",
        "driven",
        "imitation_plan",
        "cost_map_plan",
    ],
)
def test_solution_keeps_its_path_and_cost(name):
    solution = load_result(name)
    assert_allclose(solution.path, read_dataset(name, "result/path"), atol=1e-12)
    assert solution.problem.cost(solution.theta, solution.weights) == pytest.approx(
        solution.cost, rel=1e-12
    )


def test_unfinished_run_loads_its_last_iteration():
    step = load_result("unfinished")
    assert (step.finished, step.n_iterations) == (False, 3)
    assert step.problem.cost(step.theta, step.weights) == pytest.approx(
        read_dataset("unfinished", "history/best_cost")[2]
    )


def test_regenerated_sample_matches_the_stored_features():
    batch = load_result("samples")
    assert_allclose(
        batch.problem.feature_values(batch.theta(4)),
        read_dataset("samples", "features")[4],
        rtol=1e-12,
    )


@pytest.mark.parametrize("name", ["fit", "estimate", "mdp", "routes"])
def test_fit_keeps_its_weights_and_stderr(name):
    fit = load_result(name)
    assert_array_equal(fit.weights, read_dataset(name, "result/weights"))
    assert_array_equal(fit.stderr, read_dataset(name, "result/stderr"))


def test_loaded_fits_plan_and_predict():
    assert load_result("fit").plan([0, 0], [1, 0]).clearance > 0
    assert fp.mdp.visitation(
        load_result("mdp").world, load_result("mdp").weights
    ).sum() == pytest.approx(6)
    assert np.array(load_result("routes").likeliest(0, 3)).tolist() == [[0, 2, 3]]


def test_class_outside_the_schema_is_rejected(tmp_path):
    (tmp_path / "odd.h5").write_bytes((DIRECTORY / "solution.h5").read_bytes())
    with h5py.File(tmp_path / "odd.h5", "r+") as file:
        file["setup/description"][()] = json.dumps({"class": "Popen", "fields": {}})
    with pytest.raises(ValueError, match="Popen"):
        fp.load(tmp_path / "odd.h5")


def read_groups(path):
    """Return a file's kind, and the datasets of its setup, result and history groups."""
    with container.open_stored_file(path) as file:
        return file.kind, {name: file.read_group(name) for name in ("setup", "result", "history")}


def test_every_class_of_version_1_has_a_file():
    tags = set()
    for path in DIRECTORY.glob("*.h5"):
        kind, groups = read_groups(path)
        tags |= {kind, *re.findall(r'"class": "(\w+)"', groups["setup"]["description"].decode())}
    assert len(tags - {"csr"}) == 30
    assert tags - {"csr", "Samples"} <= schema.CLASS_SCHEMAS.keys()


@pytest.mark.parametrize("tag", schema.CLASS_SCHEMAS)
def test_every_field_has_a_key(tag):
    class_schema = schema.CLASS_SCHEMAS[tag]
    assert {f.name for f in dataclasses.fields(class_schema.cls)} - {"history"} == {
        *class_schema.fields_by_key.values()
    }


@pytest.mark.filterwarnings("ignore:.*is not the code that made this file")
@pytest.mark.parametrize(
    "name", sorted(p.stem for p in DIRECTORY.glob("*.h5") if "samples" not in p.stem)
)
def test_saving_a_loaded_result_loses_no_array(name, tmp_path):
    fp.save(load_result(name), tmp_path / "again.h5")
    kind, old = read_groups(DIRECTORY / f"{name}.h5")
    new_kind, new = read_groups(tmp_path / "again.h5")
    assert (kind, load_result(name).finished) == (new_kind, "unfinished" not in name)
    new = new["setup"] | new["result"]
    for key, values in (old["setup"] | old["result"]).items():
        if (
            key != "description"
            and not key.startswith("options")
            and (old["result"] or key != "weights")
        ):
            assert_allclose(new[key], values, rtol=1e-12, atol=1e-12)
    for key, column in old["history"].items():
        assert_array_equal(load_result(name).history[key], column[: read_dataset(name, "count")])


@pytest.mark.parametrize("name", format_1_runs.ITERATIVE_RUNS)
def test_an_unfinished_run_can_be_resumed(name, tmp_path):
    if name == "swing" and sys.version_info[:2] != (3, 11):
        pytest.skip("a function's fingerprint holds its bytecode")
    shutil.copy(DIRECTORY / f"{name}_unfinished.h5", tmp_path / "run.h5")
    steps = list(format_1_runs.ITERATIVE_RUNS[name](out=tmp_path / "run.h5", resume=True))
    assert steps[0].n_iterations == 2
    if hasattr(steps[-1], "cost"):
        assert steps[-1].cost == pytest.approx(load_result(name).cost, rel=1e-9)
    elif steps[-1].stderr is None:
        assert_allclose(steps[-1].weights, load_result(name).weights, rtol=1e-3, atol=1e-6)
    else:
        assert (abs(steps[-1].weights - load_result(name).weights) < load_result(name).stderr).all()


def test_unfinished_samples_can_be_resumed(tmp_path):
    shutil.copy(DIRECTORY / "samples_unfinished.h5", tmp_path / "run.h5")
    assert_array_equal(
        format_1_runs.sample_paths(out=tmp_path / "run.h5", resume=True).paths,
        format_1_runs.sample_paths().paths,
    )


@pytest.mark.parametrize("name", ["imitation", "cost_map"])
def test_fit_gives_the_stored_plan(name):
    assert_allclose(
        load_result(name).plan([0, 0.05], [1.05, 0]).path,
        read_dataset(f"{name}_plan", "result/path"),
        atol=1e-5,
    )


def copy_with_edited_setup(name, directory, edit_setup):
    shutil.copy(DIRECTORY / f"{name}.h5", directory / "run.h5")
    with h5py.File(directory / "run.h5", "r+") as file:
        description = json.loads(file["setup/description"][()])
        edit_setup(description["fields"])
        file["setup/description"][()] = json.dumps(description)
    return directory / "run.h5"


def test_run_with_a_missing_option_key_resumes(tmp_path):
    out = copy_with_edited_setup(
        "pi2_unfinished", tmp_path, lambda setup: setup["options"]["fields"].pop("anneal")
    )
    assert next(format_1_runs.ITERATIVE_RUNS["pi2"](out=out, resume=True)).n_iterations == 2


def test_unknown_key_is_rejected_unless_migrated(tmp_path, monkeypatch):
    def store_mass_in_grams(setup):
        plant = setup["problem"]["fields"]["plant"]["fields"]
        plant["grams"] = 3000 * plant.pop("mass")

    def migrate_to_kilograms(tag, values):
        return {"mass": values.pop("grams") / 1000} | values if tag == "PointMass" else values

    out = copy_with_edited_setup("multistart", tmp_path, store_mass_in_grams)
    with pytest.raises(ValueError, match="PointMass has the unknown key 'grams'"):
        fp.load(out)
    monkeypatch.setitem(schema.MIGRATIONS, schema.FORMAT_VERSION, migrate_to_kilograms)
    monkeypatch.setattr(codec, "FORMAT_VERSION", schema.FORMAT_VERSION + 1)
    assert fp.load(out).problem.plant.mass == 3
