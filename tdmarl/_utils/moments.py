"""Running statistics of the agents that are there."""

import torch
from torch import Tensor, nn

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
