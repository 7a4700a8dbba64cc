"""Actions that respect action masks."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils.envs import attribute_of
from tdmarl.masks import acting, blank, groups_in


def random_actions(env: EnvBase, tensordict: TensorDictBase | None = None) -> TensorDictBase:
    """TorchRL's `rand_action`, but uniform over the legal actions where a row names them."""
    tensordict = EnvBase.rand_action(env, tensordict)
    for group in groups_in(tensordict):
        if attribute_of(env, "gives_masks", True) or forbids_some(tensordict.get(group)):
            make_legal(tensordict.get(group))
    return tensordict


def make_legal(agents: TensorDictBase) -> None:
    """Draw the parts of a group's action that have a mask anew."""
    for key, legal in choice_masks(agents).items():
        scores = legal + torch.rand(legal.shape, device=legal.device)
        agents.set(key, scores.argmax(-1).to(agents.get(key).dtype))


def choice_masks(agents: TensorDictBase) -> dict[tuple[str, ...], Tensor]:
    """By the key of each part of the action that holds indices, its mask, if it has one."""
    found = {}
    for key, legal in agents.select(keys.ACTION_MASK, strict=False).items(True, True):
        own = (keys.ACTION, *(() if isinstance(key, str) else key[1:]))
        if isinstance(action := agents.get(own, None), Tensor) and legal.ndim == action.ndim + 1:
            found[own] = legal
    return found


def forbids_some(agents: TensorDictBase) -> bool:
    """Whether an action mask forbids something to an agent that acts."""
    masks, acts = agents.select(keys.ACTION_MASK, strict=False).values(True, True), acting(agents)
    return any(bool(blank(~mask, acts).any()) for mask in masks)
