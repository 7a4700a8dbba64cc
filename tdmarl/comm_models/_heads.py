"""From a network's outputs to a distribution over one agent's action.

Every distribution has the batch shape `[*B, N]`: one log-probability and one entropy per agent.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional as F
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from tdmarl import keys
from tdmarl._errors import UsageError
from tdmarl.comm_models._features import per_sample

_LOG_2 = math.log(2)
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_MIN_SCALE = 0.01
_UNIT_SCALE = math.log(math.expm1(1 - _MIN_SCALE))  # an output of 0 gives a scale of 1


class Choices(Distribution):
    """Independent categorical choices, from logits `[*batch, *event, options]`.

    Unlike torch's `Categorical`, it never reads a tensor back to check it.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, logits: Tensor, event: torch.Size) -> None:
        super().__init__(logits.shape[: -1 - len(event)], event, validate_args=False)
        self.logits = logits.log_softmax(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.rand(*sample_shape, *self.logits.shape, device=self.logits.device)
        gumbel = noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_().neg_().log_().neg_()
        return (self.logits.detach() + gumbel).argmax(-1)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        chosen = self.logits.gather(-1, value.long().unsqueeze(-1))
        return _sum_event(chosen.squeeze(-1), self.event_shape)

    def entropy(self) -> Tensor:
        return -_sum_event((self.logits.exp() * self.logits).sum(-1), self.event_shape)


class SquashedNormal(Distribution):
    """A Gaussian whose samples are squashed into bounds where `half_range` isn't 0.

    Samples are the values *before* squashing, and `log_prob` takes those: an action at its bound
    can't be mapped back. The density is that of the squashed action.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, half_range: Tensor, event: torch.Size) -> None:
        super().__init__(loc.shape[: loc.ndim - len(event)], event, validate_args=False)
        self.loc, self.scale = loc, scale
        self._squashed = half_range > 0
        self._log_half_range = half_range.where(self._squashed, 1).log()
        self._log_norm = scale.log() + _LOG_SQRT_2PI

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_()
        return torch.addcmul(self.loc, self.scale, noise)

    @property
    def mode(self) -> Tensor:
        return self.loc

    def log_prob(self, value: Tensor) -> Tensor:
        gaussian = -0.5 * ((value - self.loc) / self.scale).square() - self._log_norm
        slope = 2 * (_LOG_2 - value - F.softplus(-2 * value)) + self._log_half_range
        return _sum_event(gaussian - slope.where(self._squashed, 0), self.event_shape)

    def entropy(self) -> Tensor:
        """An estimate from one sample, as there is no closed form."""
        return -self.log_prob(self.rsample())


def _sum_event(values: Tensor, event: torch.Size) -> Tensor:
    return values.flatten(-len(event)).sum(-1) if event else values


class DiscreteHead(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary actions."""

    sample_key = keys.ACTION
    exists: Tensor | None

    def __init__(self, sizes: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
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
        return sample.to(self._dtype)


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
        bounded = (high - low).isfinite()
        buffers = {
            "low": low,
            "high": high,
            "centre": ((high + low) / 2).where(bounded, 0),
            "half_range": ((high - low) / 2).where(bounded, 0),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, outputs: Tensor, legal: Tensor | None) -> Distribution:
        shape = (*outputs.shape[:-1], *self.event)
        # Contiguous, since elementwise kernels are many times slower on short strided rows.
        loc, spread = (half.reshape(shape).contiguous() for half in outputs.chunk(2, -1))
        scale = F.softplus(spread + _UNIT_SCALE) + _MIN_SCALE
        return SquashedNormal(loc, scale, self.half_range, self.event)

    def action(self, sample: Tensor) -> Tensor:
        squashed = torch.addcmul(self.centre, self.half_range, sample.tanh())
        return squashed.where(self.half_range > 0, sample).clamp(self.low, self.high)


def make_head(spec: TensorSpec, batch_dims: int, group: str) -> DiscreteHead | ContinuousHead:
    """The head for an action spec whose first `batch_dims` dimensions are envs and slots."""
    event = spec.shape[batch_dims:]
    if isinstance(spec, MultiCategorical):
        return DiscreteHead(per_sample(spec.nvec, spec, batch_dims, torch.amax), spec.dtype)
    if isinstance(spec, Categorical):
        options = 2 if isinstance(spec, Binary) else int(spec.space.n)
        return DiscreteHead(torch.full(event, options), spec.dtype)
    if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
        if isinstance(spec, Unbounded):
            return ContinuousHead(torch.tensor(-math.inf), torch.tensor(math.inf), event)
        bounds = []
        for bound, reduce in ((spec.space.low, torch.amin), (spec.space.high, torch.amax)):
            by_slot = per_sample(bound, spec, batch_dims - 1, reduce)
            # Without the slot dimension where possible, so that any team size fits.
            bounds.append(by_slot[0] if (by_slot == by_slot[0]).all() else by_slot)
        return ContinuousHead(bounds[0], bounds[1], event)
    raise UsageError(
        f"group {group!r} has {type(spec).__name__} actions of {spec.dtype}, which aren't "
        "supported; use indices (categorical_actions=True in TorchRL's envs) or floats"
    )
