"""Speedups and growth from pytest-benchmark's records, for the summary and docs/benchmarks.md."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf


@dataclass
class Group:
    """One job: fastpirl's record, and its speedups by the label of the other implementation."""

    info: dict
    seconds: float
    notes: dict[str, float]
    peer_speedups: dict[str, float] = field(default_factory=dict)
    variant_speedups: dict[str, float] = field(default_factory=dict)  # fastpirl with other options
    growth: tuple[float, ...] = ()  # time and memory per unit of work, over the previous size's

    @property
    def speedups(self) -> dict[str, float]:
        return self.peer_speedups | self.variant_speedups


def summarize_groups(records: list[dict]) -> list[Group]:
    """The groups in which fastpirl ran, in order. A speedup is a ratio of minimum times."""
    timings = defaultdict(list)
    for record in records:
        info = record["extra_info"]
        timings[info["operation"], info["size"]].append((info, record["stats"]["min"]))
    groups = []
    previous_by_operation = {}
    for (operation, _), members in timings.items():
        ours = [member for member in members if member[0]["implementation"] == "fastpirl"]
        if not ours:
            continue
        group = Group(*ours[0], notes=dict(ours[0][0].get("notes", {})))
        for info, seconds in members:
            if info is not group.info:
                is_variant = info["implementation"].startswith("fastpirl")
                speedups = group.variant_speedups if is_variant else group.peer_speedups
                label = info["label"]
                group.notes |= {f"{label}: {k}": v for k, v in info.get("notes", {}).items()}
                speedups[label] = min(speedups.get(label, inf), seconds / group.seconds)
        if group.info["work"]:
            if previous := previous_by_operation.get(operation):
                work_ratio = group.info["work"] / previous.info["work"]
                group.growth = (
                    group.seconds / previous.seconds / work_ratio,
                    group.info["peak_mib"] / previous.info["peak_mib"] / work_ratio,
                )
            previous_by_operation[operation] = group
        groups.append(group)
    return groups


def format_speedups(speedups: dict[str, float], decimals: int = 1) -> str:
    return ", ".join(
        f"{ratio:,.{decimals if ratio < 99.95 else 0}f}× {label}"
        for label, ratio in speedups.items()
    )


def format_summary(group: Group) -> str:
    """One line: the time, the speedup over the fastest peer, and the other results."""
    fastest_peer = dict(sorted(group.peer_speedups.items(), key=lambda item: item[1])[:1])
    parts = [f"{group.seconds:.3g} s", format_speedups(fastest_peer | group.variant_speedups, 2)]
    if "peak_mib" in group.info:
        parts.append(f"{group.info['peak_mib']:.1f} MiB")
    parts += [f"{name} {value:.4g}" for name, value in group.notes.items()]
    title = f"{group.info['operation']}: {group.info['size']}"
    return f"{title:56} {'; '.join(filter(None, parts))}"
