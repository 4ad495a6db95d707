import json
import os
import subprocess
import sys

import numpy as np
import pytest

import fastpirl as fp


def test_demo_recovers_the_weights_and_writes_a_plot(command, tmp_path):
    status, *_ = command(
        "demo", "--seed", 2, "--out", tmp_path / "run.h5", "--plot", tmp_path / "f.png"
    )
    assert status == 0
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    summary = json.loads(command("show", tmp_path / "run.h5", "--json")[1])
    assert summary["weights"] == pytest.approx(fp.paper_problem(2)[1], rel=0.1)


@pytest.mark.parametrize("width", [2, 3, 7])
def test_learn_plan_and_show_escape_column_names(command, tmp_path, width):
    names = ["=1+1", r"$\bad$", *(f"q{i}" for i in range(2, width))]
    rng = np.random.default_rng(0)
    phase = np.linspace(0, 1, 30)[:, None]
    paths = [phase + np.sin(np.pi * phase) * rng.normal(0.3, 0.05, width) for _ in range(4)]
    rows = np.vstack([np.hstack([0 * phase + i, phase, path]) for i, path in enumerate(paths)])
    np.savetxt(tmp_path / "d.csv", rows, delimiter=",", header=",".join(["demo", "t", *names]))
    cost = tmp_path / "cost.h5"
    out = tmp_path / "path.csv"
    command("learn", tmp_path / "d.csv", "--out", cost)
    assert (
        command("plan", cost, "--start", *["-1e-3"] * width, "--goal", *[1] * width, "--out", out)[
            0
        ]
        == 0
    )
    assert out.read_text().startswith("t,'=1+1,$\\bad$")
    assert command("show", cost, "--plot", tmp_path / "f.png")[0] == 0
    assert (tmp_path / "f.png").stat().st_size > 10_000


def test_errors_are_one_line_and_write_no_files(command, examples, tmp_path):
    cost = tmp_path / "cost.h5"
    out = tmp_path / "path.csv"
    command(
        "learn", examples / "reaches.csv", "--obstacles", examples / "obstacles.csv", "--out", cost
    )
    original_bytes = cost.read_bytes()
    for arguments, cause in [
        (["learn", tmp_path / "missing.csv", "--out", out], "no such file"),
        (["learn", examples / "reaches.csv", "--out", cost], "--overwrite"),
        (
            ["learn", examples / "reaches.csv", "--method", "best", "--out", out],
            "method must be one of",
        ),
        (["learn", examples / "reaches.csv"], "--out"),
        (["plan", cost, "--start", 0, "--goal", 1, 0, "--out", out], "start must have shape (2,)"),
        (["plan", cost, "--start", 0.45, 0, "--goal", 1, 0, "--out", out], "start lies inside"),
        (
            ["plan", cost, "--start", 0, 0, "--goal", 1, 0, "--out", cost, "--overwrite"],
            "also uses",
        ),
        (["show", examples / "reaches.csv"], "not an HDF5 file"),
        (["demo", "--plot", tmp_path / "nowhere" / "f.png"], "does not exist"),
    ]:
        status, _, errors = command(*arguments)
        assert status != 0
        assert errors.count("\n") == 1
        assert cause in errors
    assert list(tmp_path.iterdir()) == [cost]
    assert cost.read_bytes() == original_bytes


def test_output_escapes_control_and_unencodable_characters(examples, tmp_path):
    town = examples / "town"
    links = (town / "links.csv").read_text().replace("primary", "\x1b[2Jstraße-é")
    (tmp_path / "links.csv").write_text(links, encoding="utf-8")
    tables = ["--links", "links.csv", "--nodes", town / "nodes.csv", "--trips", town / "trips.csv"]
    output = subprocess.check_output(
        [sys.executable, "-m", "fastpirl", "routes", "learn", *tables, "--out", "model.h5"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert rb"km \x1b[2jstrasse-\xe9" in output


def test_gz_output_is_compressed_and_study_output_must_be_a_directory(examples, command, tmp_path):
    cost = tmp_path / "cost.h5"
    path = tmp_path / "path.csv.gz"
    command("learn", examples / "reaches.csv", "--out", cost)
    command("plan", cost, "--start", 0, 0, "--goal", 1, 0, "--out", path)
    assert fp.read_demos(path)[0].positions[-1] == pytest.approx([1, 0])
    status, _, message = command("study", examples / "small_study.toml", "--out", cost)
    assert (status, "is a file, but a study needs a" in message) == (1, True)
