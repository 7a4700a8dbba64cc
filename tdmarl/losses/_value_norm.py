"""Updating the running statistics of a critic's targets."""

import torch
from torch import Tensor
from torchrl.modules import PopArtValueNorm, ValueNorm

from tdmarl import _pooling as pooling
from tdmarl.masks import blank


def add_targets(norm: ValueNorm, targets: Tensor, mask: Tensor | None) -> None:
    """Add the targets where `mask` holds, and those of all other processes."""
    if not isinstance(norm, PopArtValueNorm) and pooling.parts().count == 1:
        if (chosen := targets if mask is None else targets[mask]).numel():
            norm.update(chosen.reshape(-1, 1))
        return
    # It gets two numbers with the mean and the variance of the targets.
    own = targets.double()
    powers = torch.ones_like(own), own, own.square()
    count, total, squares = pooling.pooled(torch.stack([blank(x, mask).sum() for x in powers]))
    mean = total / count.clamp(min=1)
    spread = (squares / count.clamp(min=1) - mean**2).clamp(min=0).sqrt()
    before = [(x, x.clone()) for x in (*norm.buffers(), *getattr(norm, "rescaled", ()))]
    norm.update(torch.stack([mean - spread, mean + spread]).to(targets.dtype)[:, None])
    for tensor, old in before:  # a batch without a target changes nothing
        tensor.copy_(tensor.where(count > 0, old))
