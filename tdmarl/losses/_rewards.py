"""Learning that doesn't depend on the rewards' scale or offset, and keeps the best policy.

To subtract a constant from each reward would change which policy is best wherever agents can end
their lives sooner or later. To subtract one from each *value* doesn't. But if all lives terminate
after the same number of steps, the first is harmless, and needed: a network that isn't told the
time can't tell how many constants are still to come, and their sum drowns the signal.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl import _ranks as ranks
from tdmarl import keys
from tdmarl._utils import env_ids, pack, recall, remember
from tdmarl.masks import blank, flag, life_ends, living


class Horizon(nn.Module):
    """Follows the lengths of a group's lives, over consecutive `[envs, time]` batches."""

    shortest: Tensor  # of those that have terminated
    longest: Tensor  # that any is known to reach
    first_reward: Tensor

    def __init__(self, group: str) -> None:
        super().__init__()
        self.group, self._ages = group, None  # [envs, 1, slots]
        self.register_buffer("shortest", torch.tensor(torch.iinfo(torch.long).max))
        self.register_buffer("longest", torch.tensor(0))
        self.register_buffer("first_reward", torch.tensor(0.0))

    def is_fixed(self) -> Tensor:
        return self.shortest == self.longest

    def terminal_value(self, gamma: Any) -> Tensor:
        """With a fixed horizon, the worth of going on for good at the first batch's mean reward."""
        rest = torch.ones_like(self.first_reward) - gamma
        return blank(self.first_reward / rest, self.is_fixed() & (rest > 0))

    @torch.no_grad()
    def update(self, batch: TensorDictBase) -> None:
        agents, following, ids = batch.get(self.group), batch.get(keys.NEXT), env_ids(batch)
        there, terminated = living(agents), life_ends(following, self.group)[0]
        time = torch.arange(batch.shape[-1], device=terminated.device)[:, None]
        before: Any = 0
        if self._ages is not None and (ids is not None or len(self._ages) == len(batch)):
            before = recall(self._ages.to(time.device), ids)
        ages = time + 1 - torch.where(flag(agents, keys.IS_INIT), time, -before).cummax(-2).values
        self._ages = remember(self._ages, ids, ages[..., -1:, :])  # type: ignore[assignment]
        reward = following.get((self.group, keys.REWARD)).reshape(agents.shape)
        total, count = ranks.summed(torch.stack([blank(reward, there).sum(), there.sum()]))
        self.first_reward += blank(total / count.clamp(min=1), self.longest == 0)
        self.shortest.clamp_(max=-ranks.highest(-ages.where(terminated & there, self.shortest)))
        self.longest.clamp_(min=ranks.highest(blank(ages + ~terminated, there)))

    def get_extra_state(self) -> dict[str, Any]:
        return {"ages": pack(self._ages)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._ages = state["ages"]


class RewardScale(nn.Module):
    """Rewards with a mean of 0 and a variance of 1, by all that `update` has been given.

    If values are `level + scale * q`, then `q` is the value of these rewards.
    """

    sums: Tensor  # of 1, the reward, its square, terminated, and that times the reward
    per_step: Tensor
    per_end: Tensor
    scale: Tensor

    def __init__(self, group: str) -> None:
        super().__init__()
        self.horizon = Horizon(group)
        self.register_buffer("sums", torch.zeros(5, dtype=torch.float64))
        for name, start in {"per_step": 0.0, "per_end": 0.0, "scale": 1.0}.items():
            self.register_buffer(name, torch.tensor(start))

    @torch.no_grad()
    def update(self, reward: Tensor, terminated: Tensor, mask: Tensor, gamma: float) -> None:
        """Update `horizon` first."""
        reward, ends = reward.double(), terminated.double()
        terms = torch.ones_like(reward), reward, reward.square(), ends, ends * reward
        self.sums += ranks.summed(
            blank(torch.stack(terms, -1), mask).reshape(-1, len(terms)).sum(0)
        )
        mean, square, share, at_ends = (self.sums[1:] / self.sums[0].clamp(min=1)).unbind()
        level = mean / (1 - gamma * (1 - share)).clamp(min=1e-12)
        per_end = blank(gamma * level, ~self.horizon.is_fixed())
        spread = share * (1 - share)
        variance = square - mean**2 - 2 * per_end * (at_ends - mean * share) + per_end**2 * spread
        self.per_step.copy_(mean - per_end * share)
        self.per_end.copy_(per_end)
        # Rewards that are all the same, but for rounding, have no scale.
        self.scale.copy_(variance.sqrt().where(variance > 1e-12 * square, 1))

    def forward(self, reward: Tensor, terminated: Tensor) -> Tensor:
        return (reward - self.per_step - self.per_end * terminated) / self.scale

    def value(self, q: Tensor) -> Tensor:
        """In the rewards' units. Under a fixed horizon, as if one mean reward were to come."""
        return self.per_step + self.per_end + self.scale * q
