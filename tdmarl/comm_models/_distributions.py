"""Distributions over one agent's action.

Each has the batch shape `[*B, N]`: one log-probability and one entropy per agent.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional as F

from tdmarl.masks import blank

_LOG_2 = math.log(2)
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class OfSamples(Distribution):
    """A distribution of samples, which may differ from the actions that are made of them.

    Attributes:
        stored: some rows' actions, their samples, and who acts. `log_prob` then takes those actions
            too, as stock losses give it.
    """

    stored: tuple[Any, Tensor, Tensor | None] | None = None

    def _sample_for(self, value: Any) -> Tensor:
        if self.stored is None:
            return value
        action, sample, acts = self.stored
        if value is action or not isinstance(value, Tensor):
            return sample
        if not (isinstance(action, Tensor) and action.is_floating_point()):
            return value
        return (
            sample.where(blank(value == action, acts), value)
            if value.ndim == action.ndim
            else value
        )


class Choices(OfSamples):
    """Independent categorical choices, from logits `[*batch, *event, options]`.

    Unlike torch's `Categorical`, it never reads a tensor back to check it.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, logits: Tensor, event: torch.Size) -> None:
        super().__init__(logits.shape[: -1 - len(event)], event, validate_args=False)
        # Options first: CPU kernels are several times slower along a short last dimension.
        self._log_probs = logits.movedim(-1, 0).contiguous().log_softmax(0)
        self.logits = self._log_probs.movedim(0, -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        noise = torch.rand(*sample_shape, *self.logits.shape, device=self.logits.device)
        gumbel = noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_().neg_().log_().neg_()
        return (self.logits.detach() + gumbel).argmax(-1)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        chosen = self._log_probs.gather(0, self._sample_for(value).long().unsqueeze(0))
        return _sum_event(chosen.squeeze(0), self.event_shape)

    def entropy(self) -> Tensor:
        return -_sum_event((self._log_probs.exp() * self._log_probs).sum(0), self.event_shape)


class SquashedNormal(OfSamples):
    """A Gaussian whose samples are squashed into bounds where `half_range` isn't 0.

    Samples are the values *before* squashing, and `log_prob` takes those: an action at its bound
    can't be mapped back. The density is that of the squashed action. Elements that aren't `used`
    are padding: they are 0, and have no part in it.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        half_range: Tensor,
        event: torch.Size,
        used: Tensor | None = None,
    ) -> None:
        super().__init__(loc.shape[: loc.ndim - len(event)], event, validate_args=False)
        self.loc, self.scale, self._used = loc, scale, used
        self._squashed = half_range > 0
        self._log_half_range = half_range.where(self._squashed, 1).log()
        self._log_norm = scale.log() + _LOG_SQRT_2PI

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_()
        return blank(torch.addcmul(self.loc, self.scale, noise), self._used)

    @property
    def mode(self) -> Tensor:
        return blank(self.loc, self._used)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._density(self._sample_for(value))

    def _density(self, value: Tensor) -> Tensor:
        gaussian = -0.5 * ((value - self.loc) / self.scale).square() - self._log_norm
        slope = 2 * (_LOG_2 - value - F.softplus(-2 * value)) + self._log_half_range
        density = blank(gaussian - slope.where(self._squashed, 0), self._used)
        return _sum_event(density, self.event_shape)

    def entropy(self) -> Tensor:
        """An estimate from one sample, as there is no closed form."""
        return -self._density(self.rsample())


class Joint(OfSamples):
    """Independent parts. A sample is theirs, flattened and joined as floats."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Sequence[Distribution]) -> None:
        self.parts, self._sizes = parts, [part.event_shape.numel() for part in parts]
        super().__init__(parts[0].batch_shape, torch.Size([sum(self._sizes)]), validate_args=False)

    def _join(self, values: Sequence[Tensor]) -> Tensor:
        pairs = zip(values, self._sizes, strict=True)
        return torch.cat([x.reshape(*self.batch_shape, size).float() for x, size in pairs], -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._join([part.sample(sample_shape) for part in self.parts])

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """With gradients for its floats."""
        return self._join([(x.rsample if x.has_rsample else x.sample)() for x in self.parts])

    @property
    def mode(self) -> Tensor:
        return self._join([part.mode for part in self.parts])

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, self._sample_for(value).split(self._sizes, -1), strict=True)
        terms = [p.log_prob(x.reshape(self.batch_shape + p.event_shape)) for p, x in pairs]
        return torch.stack(terms).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


def _sum_event(values: Tensor, event: torch.Size) -> Tensor:
    return values.flatten(-len(event)).sum(-1) if event else values
