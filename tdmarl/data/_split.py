"""Splitting items of unequal weight into minibatches of equal weight. This runs on the host."""

import itertools
import math

import numpy as np
import torch

from tdmarl import _ranks as ranks
from tdmarl.errors import UsageError

REMAINDERS = ("spread", "keep", "drop", "refuse")


def even_sizes(total: int, size: int) -> list[int]:
    """The divisors of `total` that are nearest to `size`, from below and above."""
    small = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
    sizes = {*small, *(total // n for n in small)}
    below, above = [n for n in sizes if n <= size], [n for n in sizes if n >= size]
    return sorted({*sorted(below)[-1:], *sorted(above)[:1]})


def minibatch_count(total: int, size: int, remainder: str, unit: str) -> int:
    full, over = divmod(total, size)
    if remainder == "refuse" and over:
        even = " or ".join(f"{n:,}" for n in even_sizes(total, size))
        raise UsageError(
            f"{total:,} {unit.replace('_', ' ')} make {full} minibatches of {size:,} and leave "
            f"{over:,}, and remainder is {remainder!r}; use a minibatch of {even}, or spread them"
        )
    return max(1, full + (remainder == "keep" and over > 0))


def partition(weights: np.ndarray, size: int, remainder: str, unit: str) -> list[np.ndarray]:
    """One epoch: the shuffled indices of `weights`, in parts that weigh about `size` each.

    Less than one part's worth is never dropped. With several ranks, all get as many parts, some of
    which may be empty, and `size` is their weight together.
    """
    order = torch.randperm(len(weights), device="cpu").numpy()
    total, items = ranks.totals([own := int(weights.sum()), int((weights > 0).sum())])
    parts = min(minibatch_count(total, size, remainder, unit), max(1, items))
    if remainder in ("keep", "drop") and total > size and total % size:
        # Cut off before balancing, which would choose the remainder by weight.
        cut = np.searchsorted(
            weights[order].cumsum(), own * (total - total % size) // total, side="right"
        )
        cut, keep = cut or np.intp(1), remainder == "keep"
        return _balance(order[:cut], weights, max(1, parts - keep)) + [order[cut:]] * keep
    return _balance(order, weights, parts)


def _balance(items: np.ndarray, weights: np.ndarray, parts: int) -> list[np.ndarray]:
    """Heaviest first, each item goes to the lightest part: the parts differ by at most one item."""
    weights = weights[items]
    if (weights == weights[:1]).all():
        size, longer = divmod(len(items), parts)
        bounds = [size * i + min(i, longer) for i in range(parts + 1)]
        return [items[start:end] for start, end in itertools.pairwise(bounds)]
    loads, owner = np.zeros(parts, int), np.zeros(len(items), int)
    for weight in np.unique(weights)[::-1]:
        (alike,) = np.nonzero(weights == weight)
        if weight == 0:
            owner[alike] = np.arange(len(alike)) % parts
            continue
        # All of one weight at once: of the loads that the parts would go through, the lowest.
        most = min(len(alike), len(alike) // parts + np.ptp(loads) // weight + 2)
        ladder = loads + weight * np.arange(most)[:, None]
        owner[alike] = np.argsort(ladder, axis=None, kind="stable")[: len(alike)] % parts
        loads += weight * np.bincount(owner[alike], minlength=parts)
    ends = np.bincount(owner, minlength=parts).cumsum()[:-1]
    return np.split(items[np.argsort(owner, kind="stable")], ends)
