"""From a network's outputs to a distribution, and from its samples to actions."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional as F
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    TensorSpec,
    Unbounded,
)

from tdmarl import keys
from tdmarl.comm_models._distributions import Choices, Joint, SquashedNormal
from tdmarl.comm_models._features import per_sample
from tdmarl.errors import UsageError

_MIN_SCALE = 0.01
_UNIT_SCALE = math.log(math.expm1(1 - _MIN_SCALE))  # an output of 0 gives a scale of 1
_MAX_OPTIONS = 1024
_NO_BOUND = 1e18  # a range this wide, such as up to float32's maximum, stands for an open one


class DiscreteHead(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary actions, and whole numbers from `start` on."""

    differs_by_slot = False
    exists: Tensor | None
    start: Tensor | None
    sizes: Tensor

    def __init__(self, sizes: Tensor, dtype: torch.dtype, start: Tensor | None = None) -> None:
        super().__init__()
        self.sample_key = keys.ACTION if start is None else keys.RAW_ACTION
        self.register_buffer("start", start, persistent=False)
        self.register_buffer("sizes", sizes.float(), persistent=False)
        self.event, self._options, self._dtype = sizes.shape, int(sizes.max()), dtype
        self.width = sizes.numel() * self._options
        exists = torch.arange(self._options, device=sizes.device) < sizes.unsqueeze(-1)
        self.register_buffer("exists", None if exists.all() else exists, persistent=False)

    def forward(self, outputs: Tensor, legal: Tensor | None) -> Distribution:
        logits = outputs.reshape(*outputs.shape[:-1], *self.event, self._options)
        for allowed in (self.exists, legal):
            if allowed is not None:
                # Finite, so that an empty slot, which allows nothing, gives no NaN.
                logits = logits.where(allowed, -1e9)
        return Choices(logits, self.event)

    def action(self, sample: Tensor) -> Tensor:
        return (sample if self.start is None else sample + self.start).to(self._dtype)


class ContinuousHead(nn.Module):
    """For Box actions: squashed where both bounds are finite, and clipped to a single bound."""

    sample_key = keys.RAW_ACTION
    low: Tensor
    high: Tensor
    centre: Tensor
    half_range: Tensor

    def __init__(self, low: Tensor, high: Tensor, event: torch.Size) -> None:
        super().__init__()
        self.event, self.width = event, 2 * event.numel()
        low, high = low.float(), high.float()
        self.differs_by_slot = max(low.ndim, high.ndim) > len(event)
        bounded = high - low < _NO_BOUND
        buffers = {
            "low": low,
            "high": high,
            "centre": ((high + low) / 2).where(bounded, 0),
            "half_range": ((high - low) / 2).where(bounded, 0),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.clone(), persistent=False)

    def forward(self, outputs: Tensor, legal: Tensor | None) -> Distribution:
        shape = (*outputs.shape[:-1], *self.event)
        # Contiguous, since elementwise kernels are many times slower on short strided rows.
        loc, spread = (half.reshape(shape).contiguous() for half in outputs.chunk(2, -1))
        scale = F.softplus(spread + _UNIT_SCALE) + _MIN_SCALE
        return SquashedNormal(loc, scale, self.half_range, self.event, legal)

    def action(self, sample: Tensor) -> Tensor:
        # An env may fail on the NaN that its own NaN observation causes, and hide that cause.
        sample = sample.nan_to_num()
        squashed = torch.addcmul(self.centre, self.half_range, sample.tanh())
        return squashed.where(self.half_range > 0, sample).clamp(self.low, self.high)


class RoundedHead(ContinuousHead):
    """For whole numbers with too many values to be choices. A dtype's limit is no bound."""

    least: Tensor
    most: Tensor

    def __init__(self, low: Tensor, high: Tensor, event: torch.Size) -> None:
        limit = min(torch.iinfo(low.dtype).max, _NO_BOUND) if low.dtype.itemsize > 2 else _NO_BOUND
        ends = low.double() - 0.5, high.double() + 0.5
        below, above = (x.where(x.abs() < limit, x * math.inf) for x in ends)
        super().__init__(below, above, event)
        self.register_buffer("least", low.clone(), persistent=False)
        self.register_buffer("most", high.clone(), persistent=False)

    def action(self, sample: Tensor) -> Tensor:
        whole = super().action(sample).round().long()
        return whole.clamp(self.least.long(), self.most.long()).to(self.least.dtype)


class NestedHead(nn.Module):
    """For Dict and Tuple actions."""

    sample_key = keys.RAW_ACTION

    def __init__(self, spec: Composite, batch_dims: int, group: str) -> None:
        super().__init__()
        self._paths = sorted(spec.keys(True, True), key=str)
        self._heads: list[Any] = [make_head(spec[path], batch_dims, group) for path in self._paths]
        self.parts = nn.ModuleList(self._heads)
        self.width = sum(head.width for head in self._heads)
        self.differs_by_slot = any(head.differs_by_slot for head in self._heads)

    def leaves(self) -> list[tuple[Any, Any]]:
        """Each part's key and head."""
        return list(zip(self._paths, self._heads, strict=True))

    def forward(self, outputs: Tensor, legal: Any) -> Distribution:
        pieces = outputs.split([head.width for head in self._heads], -1)
        is_nested = isinstance(legal, TensorDictBase)
        masks = [legal.get(path, None) if is_nested else None for path in self._paths]
        parts = zip(self._heads, pieces, masks, strict=True)
        return Joint([head(piece, mask) for head, piece, mask in parts])

    def action(self, sample: Tensor) -> TensorDictBase:
        action = TensorDict(batch_size=sample.shape[:-1], device=sample.device)
        pieces = sample.split([head.event.numel() for head in self._heads], -1)
        for path, head, piece in zip(self._paths, self._heads, pieces, strict=True):
            action.set(path, head.action(piece.reshape(action.shape + head.event)))
        return action


Head = DiscreteHead | ContinuousHead | NestedHead


def initial_outputs(head: Head, std: float) -> Tensor:
    """`[width]`: the outputs for even choices, and for centred Gaussians of this deviation."""
    if isinstance(head, NestedHead):
        return torch.cat([initial_outputs(part, std) for _, part in head.leaves()])
    outputs = torch.zeros(head.width)
    if isinstance(head, ContinuousHead):
        outputs[head.width // 2 :] = math.log(math.expm1(std - _MIN_SCALE)) - _UNIT_SCALE
    return outputs


def make_head(spec: TensorSpec, batch_dims: int, group: str) -> Head:
    """The head for an action spec whose first `batch_dims` dimensions are envs and slots."""
    event = spec.shape[batch_dims:]
    if isinstance(spec, Composite):
        return NestedHead(spec, batch_dims, group)
    if isinstance(spec, Bounded) and not spec.dtype.is_floating_point:
        start = per_sample(spec.space.low, spec, batch_dims, torch.amin).long()
        sizes = per_sample(spec.space.high, spec, batch_dims, torch.amax).double() - start + 1
        if sizes.max() <= _MAX_OPTIONS:
            return DiscreteHead(sizes.long(), spec.dtype, start)
    if isinstance(spec, MultiCategorical):
        return DiscreteHead(per_sample(spec.nvec, spec, batch_dims, torch.amax), spec.dtype)
    if isinstance(spec, Categorical):
        options = 2 if isinstance(spec, Binary) else int(spec.space.n)
        return DiscreteHead(torch.full(event, options), spec.dtype)
    if isinstance(spec, Bounded | Unbounded):
        is_float = spec.dtype.is_floating_point
        if isinstance(spec, Unbounded) and is_float:
            return ContinuousHead(torch.tensor(-math.inf), torch.tensor(math.inf), event)
        bounds = []
        for bound, reduce in ((spec.space.low, torch.amin), (spec.space.high, torch.amax)):
            by_slot = per_sample(bound, spec, batch_dims - 1, reduce)
            # Without the slot dimension where possible, so that any team size fits.
            bounds.append(by_slot[0] if (by_slot == by_slot[0]).all() else by_slot)
        return (ContinuousHead if is_float else RoundedHead)(bounds[0], bounds[1], event)
    raise UsageError(
        f"group {group!r} has {type(spec).__name__} actions of {spec.dtype}, which aren't "
        "supported; use indices (categorical_actions=True in TorchRL's envs), or a Box"
    )
