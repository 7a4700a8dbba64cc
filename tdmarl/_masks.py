"""Reading the masks, and maths that leaves empty slots out.

A mask of `None` means that it holds everywhere, and costs nothing.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys


def present(group: TensorDictBase) -> Tensor | None:
    """`[*B, N]`: an agent is in the slot. Stock TorchRL envs have at most `mask` to say so."""
    alive = group.get(keys.ALIVE, None)
    return group.get(keys.MASK, None) if alive is None else alive


def acting(group: TensorDictBase) -> Tensor | None:
    """`[*B, N]`: the agent in the slot acts, so this is a training sample."""
    mask = group.get(keys.MASK, None)
    return group.get(keys.ALIVE, None) if mask is None else mask


def blank(values: Tensor, mask: Tensor | None) -> Tensor:
    """`values` where `mask` holds and zeros elsewhere. `mask` covers the leading dimensions."""
    if mask is None:
        return values
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    return torch.where(mask, values, values.new_zeros(()))


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Mean of `values` where `mask`, of the same shape, holds; 0 if it holds nowhere."""
    if mask is None:
        return values.mean()
    return blank(values, mask).sum() / mask.sum().clamp(min=1)
