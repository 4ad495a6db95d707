import os
import subprocess
import sys
from pathlib import Path
from weakref import WeakValueDictionary

# The idle threads of one worker's BLAS would spin on the other workers' cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

import fastpirl as fp
from fastpirl.cli import main

ROOT = Path(__file__).parent.parent
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def limit_unrolled_kernels():
    """Each unrolled size compiles for seconds, so only the pendulum's is; the arithmetic is the same."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastpirl.solvers.ddp.MAX_UNROLLED_VARIABLES", 3)
        yield


@pytest.fixture(scope="session")
def examples():
    return ROOT / "data"


@pytest.fixture(scope="session")
def real_data():
    data_directory = Path(os.environ.get("FASTPIRL_DATA", ROOT.parent / "shared" / "data"))
    if not data_directory.is_dir():
        pytest.skip("the real recordings are not distributed; set FASTPIRL_DATA to their directory")
    return data_directory


@pytest.fixture(scope="session")
def scene():
    problem, weights = fp.paper_problem(seed=3)
    return problem, weights, fp.solve(problem, weights)


@pytest.fixture(params=["tracing", "numba"])
def front_end(request, monkeypatch):
    """Compiles users' functions by each front end in turn."""
    from fastpirl.compiler import front_ends, user_functions
    from fastpirl.compiler.tracing.symbols import UntraceableError

    def refuse_tracing(*_):
        raise UntraceableError("the test disables tracing")

    if request.param == "numba":
        monkeypatch.setattr(front_ends, "trace_function", refuse_tracing)
        monkeypatch.setattr(user_functions, "_callbacks", WeakValueDictionary())
    return request.param


@pytest.fixture
def command(capsys):
    """Runs the command line in this process; returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_error:
            status = exit_error.code
        return (status, *capsys.readouterr())

    return run_command


@pytest.fixture
def script(tmp_path):
    """Runs Python source in a new process; returns its stdout."""

    def run_script(source, **environment):
        (tmp_path / "script.py").write_text(source)
        process = subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_script
