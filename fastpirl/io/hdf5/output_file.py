"""Selection of the file that a run writes: a new file, a resumed file, or a temporary replacement."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...core.arrays import Array
from ..files import (
    PathLike,
    acquire_write_lock,
    get_hidden_sibling_path,
    replace_file,
    validate_output_path,
)
from . import container
from .codec import encode_value, find_differences


class OutputFile:
    """A run's output. It is written to `working_path`, which becomes `path` when the run finishes."""

    def __init__(
        self, out: PathLike, setup: Mapping[str, Any], resume: bool, overwrite: bool
    ) -> None:
        if resume and overwrite:
            raise ValueError("resume and overwrite exclude each other")
        # Resolved now, since the working directory may change between iterations.
        self.path = self.working_path = validate_output_path(out, resume or overwrite).resolve()
        self.setup = setup
        self._resume = resume
        self._overwrite = overwrite

    def _find_setup_differences(self, path: Path) -> list[str]:
        arrays: dict[str, Array] = {}
        description = json.loads(json.dumps(encode_value(self.setup, arrays)))
        with container.open_stored_file(path) as file:
            return list(find_differences(*file.read_setup(), description, arrays))

    def has_stored_run(self) -> bool:
        """Whether a file that `acquire_lock` could resume has the same setup as this run."""
        paths = get_hidden_sibling_path(self.path, "new"), self.path
        return any(path.exists() and not self._find_setup_differences(path) for path in paths)

    @contextmanager
    def acquire_lock(self) -> Iterator[bool]:
        """Lock the file, and yield whether `working_path` holds this run and can be resumed."""
        with acquire_write_lock(self.path):
            replacement_path = get_hidden_sibling_path(self.path, "new")
            path_exists = validate_output_path(self.path, self._resume or self._overwrite).exists()
            if (
                self._resume
                and replacement_path.exists()
                and not self._find_setup_differences(replacement_path)
            ):
                self.working_path = replacement_path
            elif self._resume and path_exists:
                if differences := self._find_setup_differences(self.path):
                    raise ValueError(
                        f"{self.path} holds another run, so it cannot be resumed: "
                        f"{'; '.join(differences[:4])}"
                    )
            else:
                replacement_path.unlink(missing_ok=True)
                self.working_path = replacement_path if path_exists else self.path
            yield self._resume and self.working_path.exists()

    def create_file(
        self,
        kind: str,
        groups: Mapping[str, Any],
        data: Mapping[str, Array],
        preallocated: container.PreallocatedDatasets,
    ) -> None:
        groups = {"setup": self.setup, **groups}
        container.create_file(
            self.working_path, kind, groups, data, preallocated, permissions_source=self.path
        )

    def finalize_file(self) -> None:
        if self.working_path != self.path:
            replace_file(self.working_path, self.path)
            self.working_path = self.path
