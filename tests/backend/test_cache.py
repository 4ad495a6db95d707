"""The compile cache, tested from new processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastpirl as fp

ROOT = Path(fp.__file__).parent.parent
# One small kernel, whose callee lies in another file.
CLEARANCE_SCRIPT = (
    "import fastpirl as fp; print(round(fp.Obstacles([[0, 0]], radii=1).clearance([[3, 4]]), 6))"
)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_upgrade_invalidates_cache_when_callee_changes(script, tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(
        ROOT / "fastpirl", source / "fastpirl", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    def install_and_run():
        options = [
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            "--upgrade",
            "--target",
        ]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, site, source], check=True)
        before = get_modification_times(site)
        environment = {
            "NUMBA_CACHE_DIR": "",
            "XDG_CACHE_HOME": str(tmp_path),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        output = script(CLEARANCE_SCRIPT, PYTHONPATH=str(site), **environment)
        assert get_modification_times(site) == before
        return float(output)

    assert install_and_run() == 4
    (callee,) = (p for p in source.rglob("*.py") if "def compute_signed_distance" in p.read_text())
    callee.write_text(
        callee.read_text().replace(
            "return sqrt(squared_distance)", "return 2 * sqrt(squared_distance)"
        )
    )
    assert install_and_run() == 9


def test_cache_is_per_processor_and_evicts_stale_directories(script, tmp_path):
    cache = tmp_path / "cache"
    script(CLEARANCE_SCRIPT, NUMBA_CACHE_DIR=str(cache))
    (host_directory,) = (cache / "fastpirl").iterdir()
    initial_times = get_modification_times(host_directory)
    assert float(script(CLEARANCE_SCRIPT, NUMBA_CACHE_DIR=str(cache))) == 4
    assert get_modification_times(host_directory) == initial_times != {}

    script(CLEARANCE_SCRIPT, NUMBA_CACHE_DIR=str(cache), NUMBA_CPU_NAME="generic")
    (generic_directory,) = set(host_directory.parent.iterdir()) - {host_directory}
    assert get_modification_times(host_directory) == initial_times
    assert generic_directory.name[:16] != host_directory.name[:16]

    shutil.rmtree(host_directory)
    for name in [
        *(f"{host_directory.name[:16]}-{k:016}" for k in range(6)),
        f"{0:016}-{0:016}",
        "notes",
    ]:
        (host_directory.parent / name).mkdir()
        os.utime(
            host_directory.parent / name, None if name[:16] == host_directory.name[:16] else (0, 0)
        )
    script(CLEARANCE_SCRIPT, NUMBA_CACHE_DIR=str(cache))
    remaining = {path.name for path in host_directory.parent.iterdir()}
    assert {name for name in remaining if name[:16] != host_directory.name[:16]} == {
        generic_directory.name,
        "notes",
    }
    assert len(remaining) == 5


def test_full_disk_or_truncated_entry_triggers_recompilation(script, tmp_path):
    pytest.importorskip("resource")
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))\n"
    cache = tmp_path / "cache"
    assert (
        float(
            script(
                limit_file_size + CLEARANCE_SCRIPT,
                NUMBA_CACHE_DIR=str(cache),
                PYTHONDONTWRITEBYTECODE="1",
            )
        )
        == 4
    )
    assert get_modification_times(cache) == {}
    script(CLEARANCE_SCRIPT, NUMBA_CACHE_DIR=str(cache))
    (entry,) = get_modification_times(cache)
    entry.write_bytes(entry.read_bytes()[:500])
    assert float(script(CLEARANCE_SCRIPT, NUMBA_CACHE_DIR=str(cache))) == 4


def test_kernels_run_without_writable_cache_directory(script):
    for cache_directory in (os.devnull, ""):
        assert (
            float(
                script(
                    CLEARANCE_SCRIPT,
                    HOME=os.devnull,
                    XDG_CACHE_HOME=os.devnull,
                    NUMBA_CACHE_DIR=cache_directory,
                )
            )
            == 4
        )


def test_disabled_jit_raises_import_error_naming_the_variable(script):
    source = (
        "import fastpirl as fp\ntry: fp.load('run.h5')\nexcept ImportError as error: print(error)"
    )
    assert "NUMBA_DISABLE_JIT" in script(source, NUMBA_DISABLE_JIT="1")
