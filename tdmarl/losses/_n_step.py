"""n-step and TD(λ) targets for each agent's own life."""

from typing import Any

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
    td_lambda: float = 1.0,
    bonus: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Targets for the first `starts` steps of `[*B, T, N]` windows, and where there is one.

    A return goes on for `n_steps`, and then until the agent `decides` at the next step. It stops
    sooner at the end of the life, or at the last decision before the rows stop being `real`.

    With `G_j` the return up to the `j`-th such decision, the target is `G_1 + λ (G_2 - G_1) +
    λ² (G_3 - G_2) + ...`. `bonus` is a part of `next_value` that a return also earns if it goes on.
    """
    steps = reward.shape[-2]
    ends = terminated | truncated
    closes, worth = real & (ends | decides), blank(next_value, ~terminated)
    if steps == 1:
        return reward + gamma * worth, closes
    total = target = latest = torch.zeros_like(reward[..., :starts, :])
    found, is_open = torch.zeros_like(total).bool(), torch.ones_like(total).bool()
    weight: Any = torch.ones_like(total)
    for k in range(steps):

        def ahead(values: Tensor, k: int = k) -> Tensor:
            return F.pad(values[..., k : k + starts, :], (0, 0, 0, max(0, k + starts - steps)))

        total = total + gamma**k * ahead(reward)
        here = is_open & ahead(closes)
        before, latest = latest, (total + gamma ** (k + 1) * ahead(worth)).where(here, latest)
        target, weight = (
            target + weight * (latest - before),
            weight.where(~here, weight * td_lambda),
        )
        if bonus is not None:
            total = total + gamma ** (k + 1) * blank(ahead(bonus), here)
        found = found | here
        is_open = is_open & ahead(real & ~(ends | decides if k + 1 >= n_steps else ends))
    return target, found
