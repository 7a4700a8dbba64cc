"""What envs that run on the host share: actions out as NumPy, rows in as tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._utils import random_actions
from tdmarl.envs._base import TeamEnv

# Each array under its full key, a tuple that starts with the group's name unless it is a root key.
Arrays = dict[tuple[str, ...], np.ndarray]

Actions = dict[str, dict[Any, np.ndarray]]

ROOT_FLAGS = (keys.DONE, keys.TERMINATED, keys.TRUNCATED)


class HostEnv(TeamEnv):
    """Each step's arrays are new, so the tensors that share their memory are never overwritten."""

    _latest: Arrays
    _reset_options: Mapping[str, Any] | None = None

    def _use_reset_options(self, options: Mapping[str, Any]) -> None:
        self._reset_options = options

    def _take_reset_options(self) -> Mapping[str, Any] | None:
        options, self._reset_options = self._reset_options, None
        return options

    def _ended(self, tensordict: TensorDictBase) -> np.ndarray:
        return self._latest[keys.DONE,][:, 0].copy()

    def _read_actions(self, tensordict: TensorDictBase) -> Actions:
        """For each group and leaf, `[envs, slots, ...]` values as the env expects them."""
        on_host = tensordict
        if self.device.type != "cpu":  # one transfer for all groups, so one wait for the device
            on_host = tensordict.select(*((g, keys.ACTION) for g in self.layouts)).to("cpu")
        return {
            name: {
                leaf.path: leaf.for_env(on_host[(name, keys.ACTION, *leaf.key)].numpy(force=True))
                for leaf in group.action
            }
            for name, group in self.layouts.items()
        }

    def _stepping(self, tensordict: TensorDictBase) -> np.ndarray:
        chosen = tensordict.get("_step", None)
        return np.ones(self.batch_size, bool) if chosen is None else chosen.cpu().numpy().ravel()

    def _merged(self, arrays: Arrays, changed: np.ndarray) -> Arrays:
        """The rows of all envs: from `arrays` where `changed` holds, and else as they were."""
        if not changed.all():
            for key, array in arrays.items():
                if key[1:] != (keys.REWARD,):
                    array[~changed] = self._latest[key][~changed]
        self._latest = arrays
        return arrays

    def _rows_of(self, arrays: Arrays) -> TensorDictBase:
        device = self.device
        return self.nest(
            {key: torch.from_numpy(x).to(device, non_blocking=True) for key, x in arrays.items()}
        )


class LegalRandomActions:
    """Only for envs with action masks: TorchRL's action transforms refuse this override."""

    def rand_action(self: Any, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return random_actions(self, tensordict)
