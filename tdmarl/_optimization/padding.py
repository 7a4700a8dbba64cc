"""Giving rows the fixed shapes that a graph needs."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.data import mark_idle, take
from tdmarl.masks import blank

_SPARE = 1.2


class PaddedSize:
    """The size that something is padded to. It only grows."""

    def __init__(self) -> None:
        self.size = 0

    def fit(self, size: int, *, varies: bool) -> None:
        """A size that varies gets room to spare, on a coarse grid that many runs can share."""
        if size > self.size and (varies or self.size):
            unit = 1 << max(0, (wanted := math.ceil(size * _SPARE)).bit_length() - 3)
            self.size = -(-wanted // unit) * unit
        elif size > self.size:
            self.size = size


def longer(rows: TensorDictBase, size: int) -> TensorDictBase:
    """`size` rows, in which the last one is repeated."""
    if len(rows) == size:
        return rows
    return take(rows, torch.arange(size, device=rows.device).clamp(max=len(rows) - 1))


def idle_unless(real: Tensor, rows: TensorDictBase) -> TensorDictBase:
    """Mark the padding, so that no loss counts it. `real` is `[len(rows)]`."""
    mark_idle(rows, ~real.view(-1, *[1] * (rows.ndim - 1)).expand(rows.shape))
    if keys.WEIGHT in rows:
        rows.set(keys.WEIGHT, blank(rows.get(keys.WEIGHT), real))
    return rows
