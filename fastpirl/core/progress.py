"""Optional progress bars."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def track_progress(
    items: Iterable[Item], enabled: bool, label: str, total: int | None = None
) -> Iterable[Item]:
    if not enabled:
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, leave=False)
