"""A central critic's view of a team of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdmarl.comm_models._attention import attend
from tdmarl.comm_models._mlp import ACTIVATIONS
from tdmarl.masks import blank

_HEADS = 4


class Pool(nn.Module):
    """Embeds every agent, and gives each of one group its own embedding beside the team's.

    The team's is each group's mean and head count, and with `attention`, what the agent attends to
    among all agents of all groups.

    Args:
        inputs: the width of each group's features.
        own: the index of the group to give outputs for; `None` gives one, for the team.
    """

    def __init__(
        self, inputs: Sequence[int], own: int | None, width: int, activation: str, attention: bool
    ) -> None:
        super().__init__()
        self.own, self.activation = own, activation
        self.embed = nn.ModuleList(nn.Linear(size, width) for size in inputs)
        self.width = len(inputs) * (width + 1) + (own is not None) * width
        self.ask = None
        if attention and own is not None:
            size = -(-width // _HEADS) * _HEADS
            self.ask, self.tell = nn.Linear(width, size), nn.Linear(width, 2 * size)
            self.width += size

    def forward(self, features: Sequence[Tensor], masks: Sequence[Tensor | None]) -> Tensor:
        there = [
            x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
            for x, mask in zip(features, masks, strict=True)
        ]
        agents = [
            blank(ACTIVATIONS[self.activation](layer(x)), mask)
            for layer, x, mask in zip(self.embed, features, masks, strict=True)
        ]
        counts = [mask.sum(-1, keepdim=True) for mask in there]
        means = [x.sum(-2) / count.clamp(min=1) for x, count in zip(agents, counts, strict=True)]
        team = torch.cat([*means, *(count.log1p() for count in counts)], -1).unsqueeze(-2)
        if self.own is None:
            return team
        own = agents[self.own]
        parts = [own, team.expand(*own.shape[:-1], -1)]
        if self.ask is not None:
            allowed = torch.cat(there, -1).unsqueeze(-2).expand(*own.shape[:-1], -1)
            key, value = self.tell(torch.cat(agents, -2)).chunk(2, -1)
            parts.append(attend(self.ask(own), key, value, allowed, _HEADS))
        return torch.cat(parts, -1)
