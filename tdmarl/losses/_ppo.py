"""The maths of PPO. Tensors are `[*B, N]`, and a mask of `None` holds everywhere."""

import torch
from torch import Tensor
from torchrl.objectives.utils import distance_loss

from tdmarl import _pooling as pooling
from tdmarl.masks import blank

_MOST_LOG_RATIO = 20.0  # far past any clipping, and far from an overflow
_MOST_IMPORTANCE = 4.0


def limited(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO)


def standardize(advantage: Tensor, mask: Tensor | None, *, per_slot: bool) -> Tensor:
    """Zero mean and unit variance over the samples of the group, or of each slot.

    A slot with a single sample has no spread of its own, and takes the group's statistics.
    """
    flat = advantage.reshape(-1, advantage.shape[-1])
    if pooling.is_averaged():
        mask = torch.ones_like(advantage, dtype=torch.bool) if mask is None else mask
        return _standardize_over_ranks(advantage, mask, per_slot)
    if mask is None:
        return _standardize(flat, None, per_slot and len(flat) > 1).view_as(advantage)
    mask = mask.reshape(flat.shape)
    result = _standardize(flat, mask, per_slot=False)
    if per_slot:
        result = _standardize(flat, mask, per_slot=True).where(mask.sum(0) > 1, result)
    return result.view_as(advantage)


def _standardize(values: Tensor, mask: Tensor | None, per_slot: bool) -> Tensor:
    dims = (0,) if per_slot else (0, 1)
    count = (torch.ones_like(values) if mask is None else mask).sum(dims)
    centred = blank(values - blank(values, mask).sum(dims) / count.clamp(min=1), mask)
    variance = centred.square().sum(dims) / (count - 1).clamp(min=1)
    return centred / variance.sqrt().clamp(min=1e-6)


def _standardize_over_ranks(values: Tensor, mask: Tensor, per_slot: bool) -> Tensor:
    own = blank(values, mask).double()
    powers = torch.stack([mask, own, own.square()]).reshape(3, -1, own.shape[-1])
    sums = pooling.pooled(powers.sum(1))
    pooling.mean_count(mask, sums[0].sum())
    count, total, squares = sums.where((sums[0] > 1) & per_slot, sums.sum(1, keepdim=True))
    mean = total / count.clamp(min=1)
    variance = (squares - mean * total).clamp(min=0) / (count - 1).clamp(min=1)
    return blank((own - mean) / variance.sqrt().clamp(min=1e-6), mask).to(values.dtype)


def reweighted(advantage: Tensor, ratio: Tensor, mask: Tensor | None, centre: str) -> Tensor:
    """V-trace's advantages, as if the actions had been drawn from the present policy.

    A baseline leaves the gradient alone only under the whole ratio, and if it is taken off before
    the weighting. Otherwise it pushes the policy on the way that it has moved since the batch. So
    this lifts V-trace's cap of 1, and centres them for each `"agent"` slot, over the `"group"`, or
    for `"none"`. That leaves `standardize` no mean to take off.
    """
    ratio = blank(ratio.clamp(max=_MOST_IMPORTANCE), mask)
    advantage = advantage * ratio.clamp(min=1)
    if centre == "none":
        return advantage
    dims = tuple(range(advantage.ndim - (centre == "agent")))
    return advantage - ratio * advantage.sum(dims) / ratio.sum(dims).clamp(min=1e-6)


def clipped_gain(ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    """PPO's surrogate, to be maximised."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)


def value_error(
    value: Tensor, target: Tensor, old_value: Tensor | None, clip: float | None, distance: str
) -> Tensor:
    """The distance to the target. With `clip`, moving further from `old_value` gains nothing."""
    error = distance_loss(target, value, distance)
    if clip is None or old_value is None:
        return error
    clipped = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(error, distance_loss(target, clipped, distance))
