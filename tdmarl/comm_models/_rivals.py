"""Finding groups whose rewards are opposed, so that neither trains the other's messages."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from tdmarl import _pooling as pooling
from tdmarl import keys
from tdmarl.masks import blank, took_part

_OPPOSED, _DEVIATIONS, _ENOUGH_SAMPLES, _WINDOW = -0.3, 3, 2000, 32


class Rivalry:
    """The evidence from all batches so far on how two groups' rewards move together.

    There are two kinds. One is the steps at which both get an unusual reward, as at a catch. The
    other is their sums over some steps, for rewards that come at different times.
    """

    def __init__(self) -> None:
        # For each kind: the number of samples, and the sums of `a * a`, `b * b` and `a * b`.
        self.sums = [[0.0] * 4, [0.0] * 4]
        self._latest: list[list[float]] | None = None

    @property
    def is_settled(self) -> bool:
        return min(count for count, *_ in self.sums) >= _ENOUGH_SAMPLES

    def add(self, first: Tensor, second: Tensor) -> None:
        """The groups' mean rewards, `[..., time]`. The same batch twice in a row counts once."""
        pair = torch.stack([first, second]).double().reshape(2, -1, first.shape[-1])
        steps = pair.flatten(1) - pair.flatten(1).sort(1).values[:, pair[0].numel() // 2, None]
        length = min(_WINDOW, pair.shape[-1])
        windows = F.pad(pair, (0, -(pair.shape[-1] % length))).reshape(2, -1, length).sum(-1)
        windows = windows - windows.mean(1, keepdim=True)
        is_unusual = (steps != 0).all(0)
        # Where most windows have no reward, the few others are all the evidence that there is.
        differ = (windows != windows.sort(1).values[:, windows.shape[1] // 2, None]).any(0)
        sums = torch.stack([_sums(steps * is_unusual, is_unusual), _sums(windows, differ)])
        if (latest := pooling.pooled(sums).tolist()) != self._latest:
            self.sums = (torch.tensor(self.sums).double() + torch.tensor(latest).double()).tolist()
        self._latest = latest

    def are_opposed(self) -> bool:
        by_step, by_window = self.sums
        count, first, second, both = by_step
        is_zero_sum = count > 0 and first + second + 2 * both < 1e-6 * first
        if _is_clear(by_window, -1):
            return True
        return is_zero_sum or (_is_clear(by_step, -1) and not _is_clear(by_window, 1))


def _sums(pair: Tensor, counted: Tensor) -> Tensor:
    return torch.stack([counted.sum().double(), *pair.square().sum(1), pair.prod(0).sum()])


def _is_clear(sums: list[float], sign: int) -> bool:
    """Whether the correlation has this sign, is strong, and is too large to be chance."""
    count, first, second, both = sums
    correlation = sign * both / math.sqrt(first * second) if first * second > 0 else 0
    return correlation > -_OPPOSED and correlation * math.sqrt(count) > _DEVIATIONS


def watch_rivals(actors: Iterable[Any], batch: TensorDictBase) -> None:
    """Before training on `batch`: detach the actors' links from senders that are their rivals."""
    for actor in actors:
        for link in getattr(actor, "links", ()):
            if link.may_be_rivals and not (link.are_rivals or link.rivalry.is_settled):
                link.rivalry.add(*(_mean_reward(batch, g) for g in (link.sender, link.receiver)))
                link.are_rivals = link.rivalry.are_opposed()


def _mean_reward(batch: TensorDictBase, group: str) -> Tensor:
    following = batch.get(keys.NEXT)
    reward = following.get((group, keys.REWARD)).reshape(batch.get(group).shape)
    if (there := took_part(batch, following, group)) is None:
        return reward.mean(-1)
    return blank(reward, there).sum(-1) / there.sum(-1).clamp(min=1)
