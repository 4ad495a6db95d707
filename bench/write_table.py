"""Write docs/benchmarks.md and docs/benchmarks.png from a run of the benchmarks.

pytest bench -m table --benchmark-json=benchmarks.json
python bench/write_table.py benchmarks.json
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from report import Group, format_speedups, summarize_groups

HEADER = """# Benchmarks

Written by `python bench/write_table.py`. [The method](performance.md#method).

![Speed against the fastest baseline](benchmarks.png)

| operation | size | seconds | MiB | growth | speed against |
|---|---|---|---|---|---|
"""


def format_row(group: Group) -> str:
    cells = [
        group.info["operation"],
        group.info["size"],
        f"{group.seconds:.3g}",
        f"{group.info['peak_mib']:.1f}" if "peak_mib" in group.info else "",
        " / ".join(f"{ratio:.2f}" for ratio in group.growth),
        format_speedups(group.speedups),
    ]
    return f"| {' | '.join(cells)} |\n"


def plot_speedups(groups: list[Group]) -> Figure:
    compared = [group for group in groups if group.speedups]
    operations = [group.info["operation"] for group in compared]
    figure = Figure(figsize=(8, 0.27 * len(set(operations)) + 1), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="times the fastest baseline; a dot for each size"
    )
    axes.scatter([min(group.speedups.values()) for group in compared], operations, alpha=0.7)
    for ratio in (1, 2, 10):
        axes.axvline(ratio, color="0.6", linewidth=1, linestyle="-" if ratio == 1 else ":")
    axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file from pytest-benchmark")
    parser.add_argument("--output-directory", type=Path, default=Path(__file__).parents[1] / "docs")
    args = parser.parse_args()
    records = json.loads(args.results.read_text())["benchmarks"]
    groups = summarize_groups([record for record in records if record["extra_info"]["in_table"]])
    table = HEADER + "".join(map(format_row, groups))
    (args.output_directory / "benchmarks.md").write_text(table, encoding="utf-8")
    plot_speedups(groups).savefig(args.output_directory / "benchmarks.png", dpi=100)
