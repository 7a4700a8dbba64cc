"""Reading the masks, and maths that leaves empty slots out.

A mask of `None` means that it holds everywhere, and costs nothing.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from tdmarl import _pooling as pooling
from tdmarl import keys

__all__ = ["acting", "blank", "flag", "groups_in", "life_ends", "living", "masked_mean", "present"]


def groups_in(data: Any) -> list[str]:
    """The groups of a TensorDict or a spec: its nested entries with a dimension of slots.

    Args:
        data: rows, or the spec of some.

    Examples:
        >>> from tdmarl import make_env
        >>> groups_in(make_env("tdmarl/traffic_junction").reset())
        ['car']
    """
    return [
        name
        for name, entry in data.items()
        if isinstance(entry, TensorDictBase | Composite) and entry.ndim > data.ndim
    ]


def flag(data: TensorDictBase, key: str) -> Tensor:
    """A flag with the shape of `data`; false if `data` has none.

    Args:
        data: rows, or a group's entries.
        key: the flag's name.

    Examples:
        >>> from tensordict import TensorDict
        >>> flag(TensorDict(done=[[True], [False]], batch_size=[2]), "done").tolist()
        [True, False]
    """
    value = data.get(key, None)
    if value is None:
        device = data.device or next(iter(data.values(True, True))).device
        return torch.zeros(data.shape, dtype=torch.bool, device=device)
    return value.reshape(data.shape)


def present(group: TensorDictBase) -> Tensor | None:
    """`[*B, N]`: an agent is in the slot. Stock TorchRL envs say so with `mask` and `done`.

    Args:
        group: a group's entries, `[*B, N]`.

    Examples:
        >>> from tensordict import TensorDict
        >>> agents = TensorDict({"alive": [True, True, False], "mask": [True, False, False]}, [3])
        >>> present(agents).tolist()
        [True, True, False]
    """
    if (alive := group.get(keys.ALIVE, None)) is not None:
        return alive
    mask = group.get(keys.MASK, None)
    if mask is not None and keys.DONE in group:
        return mask | ~flag(group, keys.DONE)
    return mask


def living(group: TensorDictBase) -> Tensor:
    """`[*B, N]`: an agent is in the slot, and not just for its last observation.

    Args:
        group: a group's entries, `[*B, N]`.

    Examples:
        >>> from tensordict import TensorDict
        >>> agents = TensorDict({"alive": [True, True], "terminated": [False, True]}, [2])
        >>> living(agents).tolist()
        [True, False]
    """
    goes_on = ~(flag(group, keys.TERMINATED) | flag(group, keys.TRUNCATED))
    there = present(group)
    return goes_on if there is None else there & goes_on


def took_part(row: TensorDictBase, following: TensorDictBase, group: str) -> Tensor | None:
    """`[*B, N]`: the slots that a step is about: agents that stay, leave or have just arrived."""
    before, after = row.get(group, None), following.get(group)
    there = present(after)
    if before is None or before.shape != after.shape or present(before) is None:
        return there
    return living(before) if there is None else living(before) | there


def env_rewards(row: TensorDictBase, following: TensorDictBase, group: str) -> Tensor:
    """`[*B, N, 1]`: the env's own rewards for a step, whatever transforms have made of them."""
    agents = following.get(group)
    reward = agents.get(keys.ENV_REWARD if keys.ENV_REWARD in agents else keys.REWARD)
    return blank(reward, took_part(row, following, group))


def acting(group: TensorDictBase) -> Tensor | None:
    """`[*B, N]`: the agent in the slot acts, so this is a training sample.

    Args:
        group: a group's entries, `[*B, N]`.

    Examples:
        >>> from tensordict import TensorDict
        >>> agents = TensorDict({"alive": [True, True, False], "mask": [True, False, False]}, [3])
        >>> acting(agents).tolist()
        [True, False, False]
    """
    mask = group.get(keys.MASK, None)
    return group.get(keys.ALIVE, None) if mask is None else mask


def would_act(following: TensorDictBase, group: str) -> Tensor | None:
    """`[*B, N]`: the agent acts at the next step, or might if the episode weren't cut off."""
    agents = following.get(group)
    if (acts := acting(agents)) is None:
        return None
    cut_off = flag(following, keys.DONE)[..., None] & ~flag(agents, keys.TERMINATED)
    return acts | blank(cut_off, present(agents))


def life_ends(following: TensorDictBase, group: str) -> tuple[Tensor, Tensor]:
    """`terminated` and `truncated`, `[*B, N]`: an agent's own flags, or else the episode's.

    Args:
        following: the `"next"` of some rows, `[*B]`.
        group: the group's name.

    Examples:
        >>> from tdmarl import make_env
        >>> rows = make_env("tdmarl/two_step").rollout(2)
        >>> terminated, truncated = life_ends(rows["next"], "agents")
        >>> terminated.tolist()
        [[[False, False], [True, True]]]
    """
    agents = following.get(group)
    own_terminated, own_truncated = flag(agents, keys.TERMINATED), flag(agents, keys.TRUNCATED)
    terminated = own_terminated | (flag(following, keys.TERMINATED)[..., None] & ~own_truncated)
    return terminated, (own_truncated | flag(following, keys.DONE)[..., None]) & ~terminated


def blank(values: Tensor, mask: Tensor | None) -> Tensor:
    """`values` where `mask` holds and zeros elsewhere. `mask` covers the leading dimensions.

    Examples:
        >>> blank(torch.tensor([1.0, torch.nan]), torch.tensor([True, False]))
        tensor([1., 0.])
    """
    if mask is None:
        return values
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    return torch.where(mask, values, values.new_zeros(()))


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Mean of `values` where `mask`, of the same shape, holds; 0 if it holds nowhere.

    In the loss of a run with several ranks, this is scaled so that its mean over the ranks, and
    so its gradient, is that of all their values together.

    Examples:
        >>> masked_mean(torch.tensor([1.0, 2.0, torch.nan]), torch.tensor([True, True, False]))
        tensor(1.5000)
    """
    if pooling.is_averaged():
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        return blank(values, mask).sum() / pooling.mean_count(mask)
    if mask is None:
        return values.mean()
    return blank(values, mask).sum() / mask.sum().clamp(min=1)
