"""Starting a critic at the level of the returns.

A new critic gives about 0. Under steady costs its TD errors are then all negative, and GAE sums
many of them far from the end of a batch or an episode, and few close to it. So the critic learns
that late-looking states are better, and the policy chases those in place of the reward.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tdmarl import _pooling as pooling
from tdmarl.masks import blank, masked_mean

_TOLERANCE = 0.01


def missing_level(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    mask: Tensor | None,
    gamma: float,
) -> float:
    """The constant that, added to all values, makes the mean TD error 0 where `mask` holds.

    That is `mean(TD error) / mean(1 - gamma * (1 - terminated))`; or 0 if no constant does.

    Examples:
        >>> zero, no = torch.zeros(3), torch.zeros(3, dtype=torch.bool)
        >>> round(missing_level(zero - 2, zero, zero, no, None, gamma=0.9))
        -20
    """
    with pooling.averaged():
        error = masked_mean(reward + gamma * blank(next_value, ~terminated) - value, mask)
        leak = masked_mean(1 - gamma * (~terminated).double(), mask)
    level = float(pooling.pooled(error) / pooling.pooled(leak))
    return level if math.isfinite(level) else 0.0


def shift_values(critic: nn.Module, values: Callable[[], Tensor], amount: float) -> float:
    """Add `amount` to all that `critic` gives, through the bias of its output layer.

    That bias is found by trial, as the one that moves all `values()` alike. So this works for any
    module, normalised or not. One that has no such bias is left as it is, and the result is then
    `amount`, for the caller to add. A frozen one is taken to be right.
    """
    biases = [
        p for name, p in critic.named_parameters() if name.endswith("bias") and p.requires_grad
    ]
    with torch.enable_grad():
        before = values()
        if not (amount and biases and before.requires_grad):
            return amount if before.requires_grad else 0.0
        slopes = torch.autograd.grad(before.mean(), biases, materialize_grads=True)
    with torch.no_grad():
        for bias, slope in zip(reversed(biases), reversed(slopes), strict=True):
            old = bias.clone()
            bias.add_(amount * slope / slope.square().sum())
            if ((values() - before - amount).abs() <= _TOLERANCE * abs(amount)).all():
                amount = 0.0
                break
            bias.copy_(old)
        for bias in biases:  # each process has tried rows of its own, and the first one decides
            bias.copy_(pooling.of_each(bias)[0])
    return float(pooling.of_each(torch.tensor(amount, dtype=torch.float64))[0])
