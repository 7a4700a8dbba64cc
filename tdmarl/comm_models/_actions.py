"""Actions as off-policy learning sees them: some choices, and some floats.

Each choice has a value for each of its options, and an action's value is the mean over its choices
(Tavakoli et al., "Action Branching Architectures", 2018). So the best action and the expected value
need no search. Floats are inputs of the critic (Delalleau et al., "Hybrid SAC", 2019).
"""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.comm_models._heads import DiscreteHead, NestedHead, RoundedHead
from tdmarl.errors import UsageError
from tdmarl.masks import blank

_SATURATED = 2.0  # tanh of this is 0.96, and its slope there is 0.07


class ActionParts:
    """The parts of a head's actions. Scores are `[*B, N, options]`, for all choices side by side.

    Attributes:
        options, floats: how many there are, over all parts.
    """

    def __init__(self, head: Any, group: str) -> None:
        self._head, self._is_nested = head, isinstance(head, NestedHead)
        self._parts: list[tuple[Any, Any]] = head.leaves() if self._is_nested else [((), head)]
        if any(isinstance(part, RoundedHead) for _, part in self._parts):
            raise UsageError(
                f"group {group!r} has whole-number actions with too many values for off-policy "
                "learning; use mappo or ippo"
            )
        self._choices = [(k, part) for k, part in self._parts if isinstance(part, DiscreteHead)]
        self._floats = [(k, part) for k, part in self._parts if not isinstance(part, DiscreteHead)]
        self.options = sum(part.width for _, part in self._choices)
        self.floats = sum(part.event.numel() for _, part in self._floats)

    def _entry(self, entries: Any, key: Any) -> Any:
        if not self._is_nested:
            return entries
        return entries.get(key, None) if isinstance(entries, TensorDictBase) else None

    def _split(self, scores: Tensor) -> Iterator[tuple[Any, Any, Tensor]]:
        """Each discrete part's key, head and `[*B, N, choices, options]`."""
        widths = [part.width for _, part in self._choices]
        pieces = scores.split(widths, -1) if len(widths) > 1 else [scores]
        for (key, part), piece in zip(self._choices, pieces, strict=True):
            yield key, part, piece.unflatten(-1, (part.event.numel(), -1))

    def float_inputs(self, action: Any) -> Tensor:
        """`[*B, N, floats]`."""
        entries = [(self._entry(action, key), len(part.event)) for key, part in self._floats]
        flat = [x.reshape(*x.shape[: x.ndim - dims], -1).float() for x, dims in entries]
        return torch.cat(flat, -1)

    def centred(self, scores: Tensor) -> Tensor:
        """Less each choice's mean."""
        parts = [(x - x.mean(-1, keepdim=True)).flatten(-2) for *_, x in self._split(scores)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def value(self, scores: Tensor, action: Any, mask: Tensor | None = None) -> Tensor:
        """`[*B, N]`: the mean score of the action's choices. Without any, the single score."""
        values = []
        for key, part, own in self._split(scores) if self.options else ():
            index = self._entry(action, key).long()
            index = index if part.start is None else index - part.start
            values.append(own.gather(-1, blank(index.reshape(*own.shape[:-1], 1), mask))[..., 0])
        return torch.cat(values or [scores], -1).mean(-1)

    def expected(self, scores: Tensor, dist: Any) -> Tensor:
        """The same, expected under the choices of a head's distribution."""
        dists = dist.parts if self._is_nested else [dist]
        logits = [each.logits for each in dists if hasattr(each, "logits")]
        pairs = zip(logits, self._split(scores) if self.options else (), strict=True)
        values = [(x.exp().reshape(own.shape) * own).sum(-1) for x, (*_, own) in pairs]
        return torch.cat(values or [scores], -1).mean(-1)

    def best(self, scores: Tensor, agents: TensorDictBase) -> Any:
        """For actions of choices alone: the best legal one, or the best of all if none is legal."""
        masks, picks = agents.get(keys.ACTION_MASK, None), []
        for key, part, own in self._split(scores):
            own = own.reshape(*agents.shape, *part.event, -1)
            own = own if part.exists is None else own.where(part.exists, -torch.inf)
            picks.append(best_option(own, self._entry(masks, key)))
        if self._is_nested:
            picks = [torch.cat([x.reshape(*agents.shape, -1) for x in picks], -1)]
        return self._head.action(picks[0])

    def least_entropy(self, agents: TensorDictBase, share: float) -> Tensor:
        """`[*B, N]`: `share` of a uniform choice's; and -1 for each float, if its range were 2."""
        masks, terms = agents.get(keys.ACTION_MASK, None), []
        for key, part in self._parts:
            legal = self._entry(masks, key)
            if isinstance(part, DiscreteHead):
                count = part.sizes if legal is None else legal.sum(-1).clamp(min=1)
                each = (share * count.log()).expand(*agents.shape, *part.event)
            else:
                each = part.half_range.where(part.half_range > 0, 1).log() - 1
                each = blank(each.expand(*agents.shape, *part.event), legal)
            terms.append(each.reshape(*agents.shape, -1))
        return torch.cat(terms, -1).sum(-1)

    def saturation(self, outputs: Tensor) -> Tensor:
        """`[*B, N]`: the squared distance by which `outputs` lie in the flat ends of tanh."""
        pieces = outputs.float().split([part.event.numel() for _, part in self._floats], -1)
        terms = []
        for (_, part), piece in zip(self._floats, pieces, strict=True):
            excess = (piece.reshape(*piece.shape[:-1], *part.event).abs() - _SATURATED).relu()
            terms.append(excess.square().where(part.half_range > 0, 0).reshape(piece.shape))
        return torch.cat(terms, -1).sum(-1)

    def from_floats(self, outputs: Tensor, agents: TensorDictBase, std: Any, clip: float) -> Any:
        """For actions of floats alone. The noise's `std` and `clip` are in halves of the range."""
        masks, action = agents.get(keys.ACTION_MASK, None), agents.empty()
        pieces = outputs.float().split([part.event.numel() for _, part in self._floats], -1)
        for (key, part), piece in zip(self._floats, pieces, strict=True):
            own = part.action(piece.reshape(*piece.shape[:-1], *part.event))
            if std is not None:
                noise = (std * torch.randn_like(own)).clamp(-clip, clip)
                own = own + noise * part.half_range.where(part.half_range > 0, 1)
            own = blank(own.clamp(part.low, part.high), self._entry(masks, key))
            action = action.set(key, own) if self._is_nested else own
        return action


def best_option(scores: Tensor, legal: Tensor | None) -> Tensor:
    """Along the last dimension: the best legal one, or the best of all if none is legal."""
    if legal is not None:
        scores = scores.where(legal | ~legal.any(-1, keepdim=True), -torch.inf)
    return scores.argmax(-1)
