"""Commands in a new process, with a warm and with an empty compile cache."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from support import EXAMPLES, compare_with

import fastpirl as fp

TOWN = "--links data/town/links.csv --nodes data/town/nodes.csv --trips data/town/trips.csv"
OPTIONS = {
    "--help": "",
    "demo": "",
    "learn": "data/reaches.csv --obstacles data/obstacles.csv --out c.h5 --overwrite",
    "plan": "c.h5 --start 0 0 --goal 1 0 --out p.csv --overwrite",
    "plan --rate": "500 c.h5 --start 0 0 --goal 1 0 --max-speed 0.7 --out p.csv --overwrite",
    "show": "c.h5",
    "routes learn": f"{TOWN} --out r.h5 --overwrite",
    "routes evaluate": "r.h5 data/town/test.csv",
    "routes predict": "r.h5 --from 3 --to 250",
    "routes compare": f"{TOWN} --test data/town/test.csv",
    "study": "data/small_study.toml --out study --resume",
}
PRODUCERS = {"c.h5": "learn", "r.h5": "routes learn"}
QUICK_COMMANDS = ("--help", "learn", "plan")
FIRST_SOLVE_SCRIPT = """
import fastpirl as fp
from cart_pole import CART_POLE_WEIGHTS, build_cart_pole_problem
fp.solve(build_cart_pole_problem(), CART_POLE_WEIGHTS, method="pi2", n_samples=64, max_iter=1)
"""


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    shutil.copytree(EXAMPLES, directory / "data")
    return directory


def run_python(directory, *args, **environment):
    """Run Python in `directory`, on the same fastpirl as this process."""
    search_path = os.pathsep.join([str(Path(fp.__file__).parents[1]), str(Path(__file__).parent)])
    env = os.environ | {"PYTHONPATH": search_path} | environment
    subprocess.run([sys.executable, *args], cwd=directory, env=env, check=True, capture_output=True)


def run_command(directory, command, **environment):
    args = shlex.split(f"{command} {OPTIONS[command]}")
    run_python(directory, "-m", "fastpirl", *args, **environment)


@pytest.mark.table
@compare_with()
def test_import(measure, working_directory):
    job = partial(run_python, working_directory, "-c", "import fastpirl")
    measure(job, "import fastpirl", "new process", trace_memory=False)


@pytest.mark.table
@compare_with()
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[] if name in QUICK_COMMANDS else pytest.mark.large)
        for name in OPTIONS
    ],
)
def test_command(measure, working_directory, command):
    for file_name, producer in PRODUCERS.items():
        if file_name in OPTIONS[command] and not (working_directory / file_name).exists():
            run_command(working_directory, producer)
    size = "new process, cases finished" if command == "study" else "new process"
    job = partial(run_command, working_directory, command)
    measure(job, f"fastpirl {command}", size, rounds=3, trace_memory=False)


@pytest.mark.table
@pytest.mark.large
@compare_with()
@pytest.mark.parametrize("command", ["demo", "learn"])
def test_empty_cache(measure, working_directory, command):
    def run_uncached():
        with TemporaryDirectory() as cache_directory:
            run_command(working_directory, command, NUMBA_CACHE_DIR=cache_directory)

    measure(
        run_uncached,
        f"fastpirl {command}",
        "empty cache",
        rounds=1,
        warmup=False,
        trace_memory=False,
    )


@compare_with()
def test_first_solve(measure, working_directory):
    job = partial(run_python, working_directory, "-c", FIRST_SOLVE_SCRIPT)
    measure(job, "first solve, cart-pole functions", "new process", rounds=3, trace_memory=False)
