"""A folder of TorchRL checkpoints that survives a kill at any moment, and notices damage."""

import io
import pickle
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torchrl.checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointRotation,
    StateDictCheckpointAdapter,
)

from tdmarl.errors import UsageError
from tdmarl.runs._disk import cause_of, flush, is_intact


class _Part:
    def __init__(self, state: Any = None) -> None:
        self.state = state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


class _Checkpoint(Checkpoint):
    """One file for each part, which TorchRL loads with `weights_only=True`."""

    def __init__(self, parts: Mapping[str, _Part]) -> None:
        super().__init__()
        for name, part in parts.items():
            self.register(name, part, adapter=StateDictCheckpointAdapter("torch"))

    def save(self, *args: Any, **kwargs: Any) -> Path:
        """It is on the disk before an older one is removed, in case the power fails."""
        path: Path = super().save(*args, **kwargs)
        for file in filter(Path.is_file, path.rglob("*")):
            flush(file)
        return path


class Checkpoints:
    def __init__(self, path: Path, keep: int) -> None:
        self.path, self._rotation = path, CheckpointRotation(path, keep_last=keep)

    def all(self) -> list[Path]:
        """Oldest first. Unlike TorchRL's list, this has the damaged ones too."""
        entries = self.path.iterdir() if self.path.is_dir() else ()  # glob would hide a refusal
        return sorted(path for path in entries if path.match("checkpoint-" + "[0-9]" * 12))

    def write(self, env_steps: int, states: Mapping[str, Any]) -> None:
        checkpoint = _Checkpoint({name: _Part(state) for name, state in states.items()})
        try:
            self._rotation.save(checkpoint, step=env_steps)
        except (OSError, RuntimeError) as error:  # torch raises the second for a full disk
            raise OSError(f"{self.path}: {cause_of(error)}") from error

    def read(self, path: Path, *names: str) -> dict[str, Any]:
        """The named parts, or all. Their tensors are mapped from the files, not read at once."""
        try:
            records = Checkpoint.manifest(path)["components"]
            parts = {name: _Part() for name in names or records}
            for name in parts:
                if not is_intact(path / records[name]["path"] / "state.pt"):
                    raise CheckpointError(f"a checksum of its {name} is wrong")
            _Checkpoint(parts).load(path, map_location="cpu", tensor_load_kwargs={"mmap": True})
        except Exception as error:  # damaged bytes raise all sorts
            raise self._damaged(path, error) from error
        return {name: part.state for name, part in parts.items()}

    def _damaged(self, path: Path, error: Exception) -> UsageError:
        cause = cause_of(error)
        if isinstance(error.__cause__, pickle.UnpicklingError):
            cause = "it holds more than tensors and plain values"
        earlier = [other for other in self.all() if other.name < path.name]
        way_out = "restore it from a copy"
        if earlier:
            way_out = f"to use the one before, give {earlier[-1]} in place of the run folder"
        return UsageError(f"{path} is damaged ({cause}); {way_out}")

    def keep_only(self, env_steps: Collection[int]) -> list[int]:
        """Remove the others. Returns the steps of those that are left."""
        for path in (*self.path.glob(".*checkpoint-*"), *self.all()):
            if path.name[0] == "." or steps_of(path) not in env_steps:
                shutil.rmtree(path)
        return list(map(steps_of, self.all()))

    def go_back_to(self, env_steps: int, shared: Path | None = None) -> None:
        """Clear away half-written checkpoints, and set those of later steps aside.

        Each takes a copy of the folder `shared`, whose files the run will go on to replace.
        """
        for leftover in self.path.glob(".*checkpoint-*"):
            shutil.rmtree(leftover)
        for path in self.all():
            if steps_of(path) > env_steps:
                if shared is not None and shared.exists():
                    shutil.copytree(shared, path / shared.name, dirs_exist_ok=True)
                taken = len(list(self.path.glob("set-aside-*")))
                path.rename(path.with_name(f"set-aside-{taken}-{path.name}"))


def check_saveable(state: Any, what: str) -> None:
    """Refuse what a checkpoint could write, and then wouldn't read."""
    try:
        torch.save(state, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UsageError(
            f"{what} can't be kept in a checkpoint; use tensors and plain Python values"
        ) from error


def steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
