"""The tables of docs/architecture.md agree with the code."""

import re
import tomllib
from pathlib import Path

import fastpirl as fp

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = Path(fp.__file__).parent


def get_section(title):
    return PAGE.split(f"## {title}")[1].split("##")[0]


def test_each_equation_has_a_documented_function_in_the_listed_file():
    rows = re.findall(r"\| (`.*`) \| `(.*)` \|", get_section("The papers in the code"))
    assert len(rows) >= 7
    for functions, file in rows:
        for name in re.findall(r"`(\w+)`", functions):
            assert re.search(rf'def {name}\([^"]*?:\n +"""', (PACKAGE / file).read_text()), name


def test_layer_table_matches_the_import_contract():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = settings["tool"]["importlinter"]["contracts"]
    layers = next(contract["layers"] for contract in contracts if contract["type"] == "layers")
    cells = re.findall(r"^\| (`.*?`) \|", get_section("Layers"), re.MULTILINE)
    assert [re.findall(r"[\w.]+", cell) for cell in cells] == [
        re.findall(r"[\w.]+", layer) for layer in layers
    ]


def test_listed_source_files_exist():
    paths = re.findall(r"`([\w/]+\.pyi?)`", PAGE)
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists()] == []
