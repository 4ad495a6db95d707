"""Samples that are drawn once and read many times, in bounded memory."""

import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

MAX_CACHED_ELEMENTS = 2**24
MAX_DISK_FRACTION = 1 / 8
Item = TypeVar("Item")


def cache_items(
    generate_items: Callable[[], Iterable[Item]], n_elements: int
) -> Callable[[], Iterable[Item]]:
    """A cached version of `generate_items`, whose items are stored in memory or in a temporary file.

    If `n_elements` floats fit in neither, they are regenerated on each call, with the same result.
    """
    if n_elements <= MAX_CACHED_ELEMENTS:
        return cache(lambda: list(generate_items()))
    if 8 * n_elements > MAX_DISK_FRACTION * shutil.disk_usage(tempfile.gettempdir()).free:
        return generate_items
    return _DiskCache(generate_items())


class _DiskCache:
    """Items in an unnamed temporary file, which is private and is removed even if the process is killed."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.offsets = []
        weakref.finalize(self, self.file.close)
        for item in items:
            self.offsets.append(self.file.tell())
            pickle.dump(item, self.file, pickle.HIGHEST_PROTOCOL)

    def __call__(self) -> Iterator[Any]:
        for offset in self.offsets:
            self.file.seek(offset)
            yield pickle.load(self.file)
