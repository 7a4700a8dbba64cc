"""n-step targets for each agent's own life."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tdmarl.masks import blank


def n_step_targets(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    decides: Tensor,
    real: Tensor,
    *,
    gamma: float,
    n_steps: int,
    starts: int,
) -> tuple[Tensor, Tensor]:
    """Targets for the first `starts` steps of `[*B, T, N]` windows, and where there is one.

    A return goes on for `n_steps`, and then until the agent `decides` at the next step. It stops
    sooner at the end of the life, or at the last decision before the rows stop being `real`.
    """
    steps = reward.shape[-2]
    ends = terminated | truncated
    closes, worth = real & (ends | decides), blank(next_value, ~terminated)
    if steps == 1:
        return reward + gamma * worth, closes
    total = target = torch.zeros_like(reward[..., :starts, :])
    found, is_open = torch.zeros_like(total).bool(), torch.ones_like(total).bool()
    for k in range(steps):

        def ahead(values: Tensor, k: int = k) -> Tensor:
            return F.pad(values[..., k : k + starts, :], (0, 0, 0, max(0, k + starts - steps)))

        total = total + gamma**k * ahead(reward)
        here = is_open & ahead(closes)
        target = (total + gamma ** (k + 1) * ahead(worth)).where(here, target)
        found = found | here
        is_open = is_open & ahead(real & ~(ends | decides if k + 1 >= n_steps else ends))
    return target, found
