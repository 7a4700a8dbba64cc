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

from tdmarl import _pooling as pooling
from tdmarl import keys
from tdmarl._utils import env_ids, is_tracing, on_host, pack
from tdmarl.masks import blank, flag, life_ends, living


class Horizon(nn.Module):
    """Follows the lengths of a group's lives, over consecutive `[envs, time]` batches."""

    shortest: Tensor  # of those that have terminated
    longest: Tensor  # that any is known to reach
    first_reward: Tensor

    def __init__(self, group: str) -> None:
        super().__init__()
        self.group = group
        self._ages: Tensor | None = None  # [env ids, 1, slots]
        self.register_buffer("shortest", torch.tensor(torch.iinfo(torch.long).max))
        self.register_buffer("longest", torch.tensor(0))
        self.register_buffer("first_reward", torch.tensor(0.0))

    def is_fixed(self) -> Tensor:
        return self.shortest == self.longest

    def terminal_value(self, gamma: Any) -> Tensor:
        """With a fixed horizon, the worth of going on for good at the first batch's mean reward."""
        rest = torch.ones_like(self.first_reward) - gamma
        return blank(self.first_reward / rest, self.is_fixed() & (rest > 0))

    def make_room(self, batch: TensorDictBase) -> None:
        """Get ready for the envs of `batch`. After this, `update` changes no tensor's shape."""
        agents, ids = batch.get(self.group), env_ids(batch)
        device = batch.device or flag(batch, keys.IDLE).device
        if self.longest.device != device:
            self.to(device)
        envs = len(batch) if ids is None else int(on_host(ids).max()) + 1
        known = 0 if self._ages is None else len(self._ages)
        if self._ages is not None and (known == envs or (known > envs and ids is not None)):
            self._ages = self._ages.to(device)
            return
        shape = (envs, 1) if ids is not None else (*batch.shape[:-1], 1)
        ages = torch.zeros(*shape, agents.shape[-1], dtype=torch.long, device=device)
        if self._ages is not None and ids is not None:
            ages[:known] = self._ages
        self._ages = ages

    @torch.no_grad()
    def update(self, batch: TensorDictBase) -> None:
        if not is_tracing():
            self.make_room(batch)
        assert self._ages is not None
        agents, following, ids = batch.get(self.group), batch.get(keys.NEXT), env_ids(batch)
        there, terminated = living(agents), life_ends(following, self.group)[0]
        time = (~flag(batch, keys.IDLE)).cumsum(-1)[..., None]
        before = self._ages if ids is None else self._ages[ids]
        ages = time - torch.where(flag(agents, keys.IS_INIT), time - 1, -before).cummax(-2).values
        last = ages[..., -1:, :]
        self._ages = last if ids is None else self._ages.index_copy(0, ids, last)
        reward = following.get((self.group, keys.REWARD)).reshape(agents.shape)
        total, count = pooling.pooled(torch.stack([blank(reward, there).sum(), there.sum()]))
        self.first_reward += blank(total / count.clamp(min=1), self.longest == 0)
        shortest = ages.where(terminated & there, self.shortest).amin()
        ends = pooling.of_each(torch.stack([shortest, blank(ages + ~terminated, there).amax()]))
        self.shortest.clamp_(max=ends[:, 0].amin())
        self.longest.clamp_(min=ends[:, 1].amax())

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
        discount = torch.ones_like(self.scale) * gamma  # in fp32, as a trace gets it
        terms = torch.ones_like(reward), reward, reward.square(), ends, ends * reward
        self.sums += pooling.pooled(
            blank(torch.stack(terms, -1), mask).reshape(-1, len(terms)).sum(0)
        )
        mean, square, share, at_ends = (self.sums[1:] / self.sums[0].clamp(min=1)).unbind()
        level = mean / (1 - discount * (1 - share)).clamp(min=1e-12)
        per_end = blank(discount * level, ~self.horizon.is_fixed())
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
