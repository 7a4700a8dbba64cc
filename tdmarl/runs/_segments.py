"""The rows of a run's replay, in files that its checkpoints share."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from tdmarl.errors import UsageError
from tdmarl.runs._disk import cause_of, flush, is_intact


class Segments:
    """A file is whole before any checkpoint names it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, files: Mapping[str, Any]) -> None:
        for name, rows in files.items():
            self.path.mkdir(exist_ok=True)
            try:
                torch.save(rows, draft := self.path / f".{name}")
            except RuntimeError as error:  # as torch raises for a full disk
                raise OSError(f"{self.path}: {cause_of(error)}") from error
            flush(draft)
            draft.replace(self.path / name)

    def read(self, name: str) -> Any:
        """Its tensors are mapped from the file, not read at once."""
        file = self.path / Path(name).name
        try:
            if not is_intact(file):
                raise ValueError("a checksum is wrong")
            return torch.load(file, "cpu", weights_only=True, mmap=True)
        except Exception as error:  # damaged bytes raise all sorts
            raise UsageError(
                f"{file} is damaged ({cause_of(error)}); restore it from a copy, or start a new "
                "run from these weights with --init_from"
            ) from error

    def keep_only(self, names: Collection[str]) -> None:
        for file in self.path.glob("*.pt"):
            if file.name not in names:
                file.unlink()
