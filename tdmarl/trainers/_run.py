"""The run folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torchrl.checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointRotation,
    StateDictCheckpointAdapter,
)

import tdmarl
from tdmarl._errors import UsageError, check_choice
from tdmarl.trainers._config import Config
from tdmarl.trainers._parser import dump_config, read_config

FORMAT_VERSION = 1


class ByGroup:
    """Modules by group name, saved as one. A `ModuleDict` would refuse some names."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules

    def state_dict(self) -> dict[str, Any]:
        return {group: module.state_dict() for group, module in self._modules.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for group, module in self._modules.items():
            check_choice("group", group, list(state_dict))
            saved = state_dict[group]
            for name, weight in module.state_dict().items():
                if name in saved and saved[name].shape != weight.shape:
                    raise UsageError(
                        f"the saved policy doesn't fit group {group!r} of this env ({name} is "
                        f"{list(saved[name].shape)}, not {list(weight.shape)}); keep the "
                        "spaces as they were in training, and the team's size too with a concat "
                        "channel, agent_index or separate parameters"
                    )
            module.load_state_dict(saved)


class RunFolder:
    """`run.json` (versions), `config.yaml`, `metrics.jsonl`, `checkpoints/` and `logs/`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self.logs = self.path / "logs"
        self.scratch = self.path / "scratch"  # only there while the run goes on
        self._stamp = self.path / "run.json"
        self._config = self.path / "config.yaml"
        self._checkpoints = CheckpointRotation(self.path / "checkpoints", keep_last=2)

    def check_free(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise self._taken()

    def _taken(self) -> UsageError:
        return UsageError(
            f"{str(self.path)!r} already exists, and a run never overwrites anything; "
            "choose a new folder"
        )

    def create(self, config: Config) -> None:
        text = dump_config(config)
        self.check_free()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Of two runs that start at once, only one can create this file.
            with self._stamp.open("x", encoding="utf-8") as file:
                json.dump({"format_version": FORMAT_VERSION, "tdmarl": tdmarl.__version__}, file)
        except FileExistsError as error:
            raise self._taken() from error
        except OSError as error:
            raise UsageError(f"can't create the run ({error}); choose another folder") from error
        self._config.write_text(text, encoding="utf-8")

    def read_config(self) -> Config:
        try:
            version = int(json.loads(self._stamp.read_bytes())["format_version"])
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UsageError(
                f"{str(self.path)!r} has no run.json; give a folder that tdmarl train wrote"
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self._stamp} is damaged; restore it from a copy") from error
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{str(self.path)!r} has format version {version}, and this tdmarl reads up to "
                f"{FORMAT_VERSION}; upgrade tdmarl"
            )
        return read_config(self._config)

    def save(self, env_steps: int, **components: Any) -> None:
        self._checkpoints.save(_checkpoint(components), step=env_steps)

    def load(self, **components: Any) -> None:
        latest = self._checkpoints.latest()
        if latest is None:
            raise UsageError(
                f"{str(self.path)!r} has no checkpoint; let the run finish an iteration"
            )
        try:
            _checkpoint(components).load(latest, map_location="cpu")
        except CheckpointError as error:
            if isinstance(error.__cause__, UsageError):
                raise error.__cause__ from None
            raise UsageError(
                f"{latest} is damaged ({str(error).splitlines()[0]}); move it away to use the "
                "checkpoint before it"
            ) from error


def _checkpoint(components: Mapping[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint()
    for name, component in components.items():
        # One file each, which TorchRL loads with `weights_only=True`.
        checkpoint.register(name, component, adapter=StateDictCheckpointAdapter("torch"))
    return checkpoint
