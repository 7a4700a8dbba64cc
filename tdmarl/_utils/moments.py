"""Running statistics of the agents that are there."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdmarl import _pooling as pooling
from tdmarl.masks import blank


class Moments(nn.Module):
    """The mean and variance of all samples of one `shape` so far; 0 and 1 before the first."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @torch.no_grad()
    def update(self, values: Tensor, mask: Tensor | None) -> None:
        """Add `values` (`[*batch, *shape]`) where `mask` (`[*batch]`) holds."""
        values = values.reshape(-1, *self.mean.shape)
        mask = values.new_ones(len(values), dtype=torch.bool) if mask is None else mask.reshape(-1)
        added = mask.sum()
        mean = blank(values, mask).sum(0) / added.clamp(min=1)
        variance = blank(values - mean, mask).square().sum(0) / added.clamp(min=1)
        self.merge(added, mean, variance)

    def merge(self, added: Tensor, mean: Tensor, variance: Tensor) -> None:
        """Add samples that have these moments."""
        self.count += added
        share, shift = added / self.count.clamp(min=1), mean - self.mean
        self.mean += share * shift
        self.variance.mul_(1 - share).add_(share * variance + share * (1 - share) * shift.square())

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def standardize(self, values: Tensor, clip: float = 10.0) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-clip, clip)


class Standardizer(nn.ModuleDict):
    """`Moments` for each of some entries. The models and the transforms both normalise with this.

    Entries are `[*batch, *shape]` tensors by key. One that isn't known yet is added.
    """

    def __init__(self) -> None:
        super().__init__()
        self.by_key: dict[Any, Moments] = {}

    def track(self, key: Any, shape: Sequence[int], name: str | None = None) -> None:
        """`name` is the entry's in the `state_dict`."""
        self[name or str(len(self))] = self.by_key[key] = Moments(tuple(shape))

    def of(self, key: Any, values: Tensor, batch_dims: int) -> Moments:
        if key not in self.by_key:
            self.track(key, values.shape[batch_dims:])
        moments = self.by_key[key]
        return moments if moments.mean.device == values.device else moments.to(values.device)

    def learn(self, entries: Mapping[Any, Tensor], batch_dims: int, mask: Tensor | None) -> None:
        for key, values in entries.items():
            self.of(key, values, batch_dims).update(values.float(), mask)

    def merge(self, other: "Standardizer") -> None:
        for key, new in other.by_key.items():
            self.of(key, new.mean, 0).merge(new.count, new.mean, new.variance)

    def merge_pooled(self, news: "Standardizer") -> None:
        """Add what each process of a run has learnt. All have learnt the same entries."""
        for key, new in sorted(news.by_key.items(), key=lambda item: str(item[0])):
            moments = map(pooling.of_each, (new.count, new.mean, new.variance))
            for count, mean, variance in zip(*moments, strict=True):
                self.of(key, mean, 0).merge(count, mean, variance)

    def forward(
        self, entries: Mapping[Any, Tensor], batch_dims: int, clip: float = 10.0
    ) -> dict[Any, Tensor]:
        return {k: self.of(k, x, batch_dims).standardize(x, clip) for k, x in entries.items()}
