"""Every public name has a full docstring, and its examples run."""

import doctest
import inspect
import re
import shutil
from functools import cached_property
from operator import attrgetter

import pytest

import fastpirl as fp

MODULES = ("mdp", "roads", "math", "compiled")
NAMES = [
    *(name for name in fp.__all__ if name not in (*MODULES, "__version__")),
    *(f"{module}.{name}" for module in MODULES for name in getattr(fp, module).__all__),
]
CLASSES = [name for name in NAMES if inspect.isclass(attrgetter(name)(fp))]
# These refer to `solve` and `learn` for their parameters.
NAMES_WITH_SHARED_PARAMETERS = ("solve_steps", "learn_steps")


def parse_sections(value):
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(value.__doc__ or ""), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_docstring_has_required_sections(name):
    sections = parse_sections(attrgetter(name)(fp))
    expected = {"Parameters", "Attributes"} if name in CLASSES else {"Returns", "Yields"}
    assert expected & sections.keys()
    assert sections.get("Examples", "").startswith(">>> import fastpirl as fp\n")


@pytest.mark.parametrize("name", [n for n in NAMES if n not in NAMES_WITH_SHARED_PARAMETERS])
def test_parameters_match_the_signature(name):
    value = attrgetter(name)(fp)
    sections = parse_sections(value)
    if name in CLASSES and "Parameters" not in sections:
        return
    lines = re.findall(r"^[*\w][^:\n]*", sections["Parameters"], re.M)
    assert set(re.findall(r"\w+", " ".join(lines))) == set(inspect.signature(value).parameters)


@pytest.mark.parametrize("name", CLASSES)
def test_members_have_docstrings(name):
    kinds = property | cached_property
    members = inspect.getmembers(
        attrgetter(name)(fp), lambda member: inspect.isroutine(member) or isinstance(member, kinds)
    )
    assert [n for n, member in members if n[0] != "_" and not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", NAMES)
def test_docstring_examples_pass(name, examples, tmp_path, monkeypatch):
    shutil.copytree(examples, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    text = attrgetter(name)(fp).__doc__
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    report = []
    outcome = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert outcome.attempted and not outcome.failed, "".join(report)
