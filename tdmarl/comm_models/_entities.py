"""An encoder for padded lists of entities, and for graphs of them."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite

from tdmarl import keys
from tdmarl.masks import blank

_WIDTH = 64


class Entities(nn.Module):
    """One network for every entity, one round of messages along any edges, then pooling.

    The result is the mean and the maximum over the entities, and the log of their number. So it
    depends on neither their order nor the padding.

    Args:
        spec: of the entries that the env makes of a `Sequence` or a `Graph`.
        features: builds the module that flattens one entity or edge, from a spec and a key.
    """

    def __init__(self, spec: Composite, features: Callable[[Composite, str], Any]) -> None:
        super().__init__()

        def of_each(key: str, mask: str) -> Any:
            return features(Composite(_leaves(spec, key), shape=spec[mask].shape), key)

        self.entity = of_each(keys.ENTITIES, keys.ENTITY_MASK)
        self.embed = _layers(self.entity.width)
        self.edge = of_each(keys.EDGES, keys.EDGE_MASK) if keys.EDGES in spec else None
        inputs = 2 * _WIDTH + (0 if self.edge is None else self.edge.width)
        self.message = _layers(inputs) if keys.EDGE_LINKS in spec else None
        self.width = (2 * _WIDTH + 1) * spec[keys.ENTITY_MASK].shape[spec.ndim : -1].numel()

    def forward(self, data: TensorDictBase) -> Tensor:
        """`[*data.shape, width]`."""
        there = data.get(keys.ENTITY_MASK).bool()
        hidden = self.embed(self.entity(_each(data, keys.ENTITIES, there), there))
        if self.message is not None:
            hidden = hidden + self._heard(hidden, data)
        hidden, count = blank(hidden, there), there.sum(-1, keepdim=True)
        # No feature is negative, so the padding's zeros never exceed an entity's.
        pooled = hidden.sum(-2) / count.clamp(min=1), hidden.amax(-2), count.log1p()
        return torch.cat(pooled, -1).flatten(data.ndim)

    def _heard(self, hidden: Tensor, data: TensorDictBase) -> Tensor:
        assert self.message is not None
        there = data.get(keys.EDGE_MASK).bool()
        links = blank(data.get(keys.EDGE_LINKS), there).long()
        source, target = (end.expand(*there.shape, _WIDTH) for end in links.split(1, -1))
        parts = [hidden.gather(-2, source), hidden.gather(-2, target)]
        if self.edge is not None:
            parts.append(self.edge(_each(data, keys.EDGES, there), there))
        messages = blank(self.message(torch.cat(parts, -1)), there)
        return torch.zeros_like(hidden).scatter_add(-2, target, messages)


def _layers(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU())


def _leaves(nested: Any, key: str) -> dict[Any, Any]:
    return {path: x for path, x in nested.items(True, True) if key in (path, path[0])}


def _each(data: TensorDictBase, key: str, there: Tensor) -> TensorDictBase:
    """With the list as one more batch dimension."""
    return TensorDict(_leaves(data, key), there.shape)
