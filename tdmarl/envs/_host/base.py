"""What envs that run on the host share: actions out as NumPy, rows in as tensors."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._utils import random_actions, spec_without
from tdmarl.envs._base import TeamEnv
from tdmarl.envs._host.masks import forbids
from tdmarl.errors import UsageError

# Each array under its full key, a tuple that starts with the group's name unless it is a root key.
Arrays = dict[tuple[str, ...], np.ndarray]

Actions = dict[str, dict[Any, np.ndarray]]

ROOT_FLAGS = (keys.DONE, keys.TERMINATED, keys.TRUNCATED)


class HostEnv(TeamEnv):
    """Each step's arrays are new, so the tensors that share their memory are never overwritten.

    Attributes:
        gives_masks: the env had shown an action mask by its start. If not, its choices have masks
            all the same, which allow everything until it gives one.
    """

    gives_masks = False
    _latest: Arrays
    _reset_options: Mapping[str, Any] | None = None
    _drops_masks = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        own: Any = vars(self)
        own["rand_action"] = functools.partial(random_actions, self)

    def drop_masks(self) -> None:
        """Leave the masks out of the rows. It is then an error if the env gives one."""
        masks = [(group, keys.ACTION_MASK) for group in self.layouts]
        self.full_observation_spec = spec_without(self.full_observation_spec, *masks)
        self._drops_masks = True

    def _without_masks(self, arrays: Arrays) -> Arrays:
        masks = {key: x for key, x in arrays.items() if key[1:2] == (keys.ACTION_MASK,)}
        for (group, _, *path), legal in masks.items():
            if forbids(self.layouts[group], tuple(path), legal[arrays[group, keys.MASK]]):
                raise UsageError(
                    f"group {group!r} has an action mask, and a transform changes its actions; set "
                    "reading.action_mask to true, and let the transform change the mask too"
                )
        return {key: x for key, x in arrays.items() if key not in masks}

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
        device, arrays = self.device, self._without_masks(arrays) if self._drops_masks else arrays
        return self.nest(
            {key: torch.from_numpy(x).to(device, non_blocking=True) for key, x in arrays.items()}
        )
