"""Every Python block and every `fastpirl` command in the manual runs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fastpirl ")]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p, "python")], ids=get_page_id
)
def test_python_examples_run(page, checkout, script):
    assert script("\n".join([*extract_code_blocks(page, "python"), "print('the end')"])).endswith(
        "the end\n"
    )


@pytest.mark.parametrize("page", [p for p in PAGES if extract_commands(p)], ids=get_page_id)
def test_commands_succeed(page, checkout, command):
    for arguments in extract_commands(page):
        status, _, errors = command(*arguments)
        assert status == 0, errors


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
