"""What the transforms that change an env's groups share."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, TensorSpec

from tdmarl import keys
from tdmarl._utils import random_actions
from tdmarl.errors import UsageError
from tdmarl.masks import groups_in
from tdmarl.transforms._base import GroupTransform
from tdmarl.transforms._specs import choices, like_data


class Reshape(GroupTransform):
    """Replaces groups by others. Subclasses say how for data, and the specs follow from that."""

    def __init__(self, groups: Any = None) -> None:
        super().__init__(groups)
        self._inputs: dict[str, Composite] = {}  # of the old groups: what the env reads
        self._legal: dict[str, Tensor] = {}  # action masks to add, for groups without one

    def _forward(self, data: TensorDictBase) -> TensorDictBase:
        """Change the groups of one level of `data`, in place."""
        raise NotImplementedError

    def _backward(self, data: TensorDictBase, group: str, key: Any, shape: torch.Size) -> Any:
        """An entry of an old group, whose shape from the slots on is `shape`; or `None`."""
        raise NotImplementedError

    def _rename(self, group_map: Mapping[str, list[str]]) -> dict[str, list[str]]:
        raise NotImplementedError

    def _needs_action_mask(self, actions: Composite) -> list[str]:
        """The old groups in which some actions must be ruled out."""
        raise NotImplementedError

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        try:
            env = self.container
        except ValueError:  # it is in a replay buffer
            return
        if env is not None:
            # A TransformedEnv would take both from its base env.
            env.group_map = self._rename(self.parent.group_map)
            env.rand_action = functools.partial(random_actions, env)

    def _call(self, data: TensorDictBase) -> TensorDictBase:
        for group, legal in self._legal.items():
            agents = data.get(group, None)
            if agents is not None and keys.OBSERVATION in agents:
                agents.set(keys.ACTION_MASK, legal.expand(*data.shape, *legal.shape))
        return self._forward(data)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        if not self._inputs:  # TorchRL works out specs on demand, and the steps depend on them
            _ = self.container.input_spec, self.container.output_spec
        return self._call(tensordict_reset)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        old = {}
        for group, spec in self._inputs.items():
            dims = spec.ndim - 1
            old[group] = agents = tensordict.empty(batch_size=(*tensordict.shape, spec.shape[-1]))
            for key, leaf in spec.items(True, True):
                if (value := self._backward(tensordict, group, key, leaf.shape[dims:])) is not None:
                    agents.set(key, value)
        for group, agents in old.items():
            tensordict.set(group, agents)
        return tensordict

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        input_spec = input_spec.clone()
        actions, states = input_spec["full_action_spec"], input_spec["full_state_spec"]
        parent = self.parent
        for group in self._groups_in(actions):
            # Transforms further in read the masks and their own state, besides the actions.
            inputs = actions[group].clone()
            for spec in (states, parent.full_observation_spec, parent.full_done_spec):
                for key, entry in spec[group].items() if group in groups_in(spec) else ():
                    if key not in (keys.OBSERVATION, keys.ACTION_MASK, keys.INFO):
                        inputs[key] = entry.clone()
            self._inputs[group] = inputs
        input_spec["full_action_spec"] = like_data(actions, self._forward)
        input_spec["full_state_spec"] = like_data(states, self._forward)
        return input_spec

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        observations, actions = output_spec["full_observation_spec"], self.parent.full_action_spec
        self._groups_in(observations)
        for group in self._needs_action_mask(actions):
            if keys.ACTION_MASK not in observations[group]:
                self._legal[group] = _all_actions(actions[group, keys.ACTION], actions.ndim, group)
        output_spec = output_spec.clone()
        for name in ("full_observation_spec", "full_reward_spec", "full_done_spec"):
            output_spec[name] = like_data(output_spec[name], self._call)
        return output_spec


def _all_actions(spec: TensorSpec, batch_dims: int, group: str) -> Tensor:
    """`[N, ...]`: a mask of every option of each choice, or of every element of a Box."""
    first = (0,) * batch_dims
    if (count := choices(spec)) is not None:
        return torch.arange(int(count.max()), device=count.device) < count[first].unsqueeze(-1)
    if isinstance(spec, Binary):
        return torch.ones(*spec.shape[batch_dims:], 2, dtype=torch.bool, device=spec.device)
    if isinstance(spec, Composite) or not spec.dtype.is_floating_point:
        raise UsageError(
            f"the actions of group {group!r} can't be padded; join only equal spaces, or use "
            "Discrete, MultiDiscrete, MultiBinary or float Box actions"
        )
    return torch.ones(spec.shape[batch_dims:], dtype=torch.bool, device=spec.device)
