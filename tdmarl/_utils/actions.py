"""Actions that respect action masks."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl.masks import groups_in


def random_actions(env: EnvBase, tensordict: TensorDictBase | None = None) -> TensorDictBase:
    """TorchRL's `rand_action`, but uniform over the legal actions where a row names them."""
    tensordict = EnvBase.rand_action(env, tensordict)
    for group in groups_in(tensordict):
        agents = tensordict.get(group)
        if (legal := choice_mask(agents)) is not None:
            scores = legal + torch.rand(legal.shape, device=legal.device)
            agents.set(keys.ACTION, scores.argmax(-1).to(agents.get(keys.ACTION).dtype))
    return tensordict


def choice_mask(agents: TensorDictBase) -> Tensor | None:
    """The action mask, if the group has one and its actions are indices into it."""
    legal, action = agents.get(keys.ACTION_MASK, None), agents.get(keys.ACTION, None)
    if legal is None or not isinstance(action, Tensor) or legal.ndim != action.ndim + 1:
        return None
    return legal
