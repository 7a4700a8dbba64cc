"""Channels in which each receiver chooses whom it hears."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from tdmarl import keys
from tdmarl.comm_models._channel import Channel, Inbox
from tdmarl.errors import UsageError, check_choice, check_range
from tdmarl.masks import blank

_DENSE_UP_TO = 32  # senders; listing the edges of larger teams pays for its wait for the device


def attend(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, heads: int) -> Tensor:
    """`[*B, N, size]` from `[*B, M, size]`, where `allowed` is `[*B, N, M]`; zeros for nobody."""
    anyone = allowed.any(-1)
    mask = (allowed | ~anyone[..., None]).reshape(-1, 1, *allowed.shape[-2:])
    q, k, v = (_by_head(x.reshape(-1, *x.shape[-2:]), heads) for x in (query, key, value))
    heard = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return blank(heard.transpose(-2, -3).reshape(*anyone.shape, -1), anyone)


def _by_head(x: Tensor, heads: int) -> Tensor:
    # Contiguous, since CUDA's kernels refuse a slice of a packet whose length isn't aligned.
    return x.contiguous().unflatten(-1, (heads, -1)).transpose(-2, -3)


class Attention(Channel):
    """Multi-head attention over the others: a message is a signature and a value, of `size` each.

    Das et al., "TarMAC: Targeted Multi-Agent Communication", 2019. There an agent also hears
    itself, as here with `self_edge`. Without, its own features reach it by a residual path.

    Args:
        size: the numbers in a signature, and in a value.
        heads: how many share them.
        self_edge: an agent hears itself too.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import Actor
        >>> env = make_env("tdmarl/goal_swap", num_envs=4)
        >>> actor = Actor(env, "agents", channel=Attention(8), record=True)
        >>> actor(env.reset())["agents", "message", "agents"].shape
        torch.Size([4, 3, 8])
    """

    any_size = True

    def __init__(self, size: int = 32, heads: int = 2, *, self_edge: bool = False) -> None:
        super().__init__(size)
        check_range("heads", heads, 1)
        if size % heads:
            raise UsageError(f"{heads} heads can't share a message size of {size}; use a multiple")
        self.heads, self.self_edge = heads, self_edge

    def build(self, senders: int, sender_width: int, receiver_width: int, same_group: bool) -> None:
        self.packet_size, self.width = 2 * self.size, self.size
        self.speak = nn.Linear(sender_width, 2 * self.size)
        self.ask = nn.Linear(receiver_width, self.size)

    def _allowed(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        allowed = inbox.sent.unsqueeze(-2).expand(*features.shape[:-1], -1)
        if inbox.own is None or self.self_edge:
            return allowed
        senders = torch.arange(allowed.shape[-1], device=allowed.device)
        return allowed & (inbox.own[:, None] != senders)

    def _parts(self, features: Tensor, inbox: Inbox) -> tuple[Tensor, Tensor, Tensor]:
        value, key = inbox.messages[..., : 2 * self.size].chunk(2, -1)
        return self.ask(features), key, value

    def receive(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        allowed = self._allowed(features, place, inbox)
        return attend(*self._parts(features, inbox), allowed, self.heads)

    def weights(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        """`[*B, N, heads, M]`: how much each receiver hears of each sender."""
        query, key = (_by_head(x, self.heads) for x in self._parts(features, inbox)[:2])
        scores = (query @ key.mT).transpose(-2, -3) / key.shape[-1] ** 0.5
        allowed = self._allowed(features, place, inbox).unsqueeze(-2)
        return scores.where(allowed, -1e9).softmax(-1).where(allowed, 0)


class Graph(Attention):
    """Each agent hears its neighbours only. Several rounds reach neighbours of neighbours.

    Jiang et al., "Graph Convolutional Reinforcement Learning" (DGN), 2020. It departs from that in
    having no temporal regulariser on the attention weights, and by default no self-edge.

    Args:
        size: of a message.
        heads: of attention.
        aggregate: `"attention"`, or `"mean"` for a graph convolution.
        radius: hear the agents within this distance.
        neighbours: hear the nearest so many, and any that tie with the last of them. Without
            `radius` and `adjacency`, it is 3.
        position: the entry of a group that holds positions; `"a.b"` is nested. The observation is
            read as the env gave it, before any transform.
        dimensions: how many of its numbers are the position.
        start: the index of the first of those. By default the env or its `Reading` says where the
            positions are; and in an entry that you name, they start at 0.
        adjacency: instead of positions, the entry that says whom each agent hears, `[*B, N, M]`.
        self_edge: an agent may hear itself. It then counts among its `neighbours`.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import Actor
        >>> env = make_env("tdmarl/goal_swap", num_envs=4)
        >>> actor = Actor(env, "agents", channel=Graph(8, radius=2), record=True)
        >>> actor(env.reset())["agents", "message", "agents"].shape
        torch.Size([4, 3, 8])
    """

    def __init__(
        self,
        size: int = 32,
        heads: int = 2,
        *,
        aggregate: str = "attention",
        radius: float | None = None,
        neighbours: int | None = None,
        position: str = keys.OBSERVATION,
        dimensions: int = 2,
        start: int | None = None,
        adjacency: str | None = None,
        self_edge: bool = False,
    ) -> None:
        super().__init__(size, 1 if aggregate == "mean" else heads, self_edge=self_edge)
        check_choice("aggregate", aggregate, ("attention", "mean"))
        check_range("radius", radius, 0)
        check_range("neighbours", neighbours, 1)
        check_range("dimensions", dimensions, 1)
        check_range("start", start, 0)
        if radius is None and neighbours is None:
            neighbours = 3 if adjacency is None else None
        elif adjacency is not None:
            raise UsageError("a graph channel takes radius or neighbours, or else adjacency")
        self.aggregate, self.radius, self.neighbours = aggregate, radius, neighbours
        self.entry, self.dimensions = adjacency or position, 0 if adjacency else dimensions
        self.entries, self.any_size = [tuple(self.entry.split("."))], not adjacency
        self.start, self.follows_env = start or 0, start is None and self.entry == keys.OBSERVATION

    @property
    def needs_raw(self) -> bool:
        return self.entries[0][0] == keys.OBSERVATION

    def locate(self, position: tuple[str, int] | None) -> None:
        """Take the entry and the index of the env's positions, unless the user has given them."""
        if not (self.follows_env and self.dimensions):
            return
        if position is None:
            raise UsageError(
                "the graph channel needs positions, and the env doesn't say where they are; give "
                "the index at which they start in an observation, as reading.position or as the "
                "channel's start"
            )
        (self.entry, self.start), self.entries = position, [position[:1]]

    def build(self, senders: int, sender_width: int, receiver_width: int, same_group: bool) -> None:
        build = Channel.build if self.aggregate == "mean" else Attention.build
        build(self, senders, sender_width, receiver_width, same_group)
        self.packet_size += self.dimensions

    def _holds_places(self, entry: object, agents: TensorDictBase) -> bool:
        is_vector = isinstance(entry, Tensor) and entry.ndim == agents.ndim + 1
        return is_vector and entry.shape[-1] >= self.start + self.dimensions  # type: ignore[attr-defined]

    def place(self, agents: TensorDictBase) -> Tensor:
        entry = agents.get((keys.RAW, *self.entries[0]), None)
        if not self._holds_places(entry, agents):  # there is no transform, or one adds the entry
            entry = agents.get(self.entries[0], None)
        if not self._holds_places(entry, agents):
            names = [".".join(k) if isinstance(k, tuple) else k for k in agents.keys(True, True)]
            raise UsageError(
                f"the graph channel needs a vector for each agent in {self.entry!r}, with a "
                f"position from entry {self.start} on; name another of {names}"
            )
        return entry.narrow(-1, self.start, self.dimensions).float() if self.dimensions else entry

    def send(self, features: Tensor, place: Tensor | None, noise: Tensor | None) -> Tensor:
        assert place is not None
        message = self.speak(features)
        return torch.cat([message, place], -1) if self.dimensions else message

    @torch.no_grad()
    def _allowed(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        assert place is not None
        allowed = super()._allowed(features, place, inbox)
        if not self.dimensions:
            if place.shape != allowed.shape:
                raise UsageError(
                    f"{self.entry!r} has {place.shape[-1]} entries for {allowed.shape[-1]} "
                    "senders; give one for each slot"
                )
            return allowed & place.bool()
        # One axis at a time: exact, so that ties are ties, and without an [N, M, axes] tensor.
        theirs = inbox.messages[..., -self.dimensions :].movedim(-1, 0).contiguous()
        square = torch.zeros_like(allowed, dtype=torch.float32).masked_fill_(~allowed, torch.inf)
        for mine, others in zip(place.unbind(-1), theirs, strict=True):
            gap = mine[..., None] - others[..., None, :]
            square.addcmul_(gap, gap)
        if self.radius is not None:
            allowed = allowed & (square <= self.radius**2)
        if self.neighbours is not None:
            # Padded, so that a team of any size has that many.
            nearest = F.pad(square, (0, self.neighbours), value=torch.inf)
            nearest = nearest.topk(self.neighbours, largest=False, sorted=False).values
            allowed = allowed & (square <= nearest.amax(-1, keepdim=True))
        return allowed

    def receive(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        allowed = self._allowed(features, place, inbox)
        if not self.needs_fixed_shapes() and allowed.shape[-1] > _DENSE_UP_TO:
            return self._along_edges(features, inbox, allowed)
        if self.aggregate == "mean":
            return _shares(allowed) @ inbox.messages[..., : self.size]
        return attend(*self._parts(features, inbox), allowed, self.heads)

    def _along_edges(self, features: Tensor, inbox: Inbox, allowed: Tensor) -> Tensor:
        receivers, senders = allowed.shape[-2:]
        target, slot = allowed.reshape(-1, senders).nonzero(as_tuple=True)
        source = target // receivers * senders + slot

        def at(x: Tensor, index: Tensor) -> Tensor:  # [edges, heads, size of a head]
            return x.flatten(0, -2).index_select(0, index).unflatten(-1, (self.heads, -1))

        # In fp32: under autocast, a GPU's sums are, and the scatters need one dtype.
        value = at(inbox.messages[..., : self.size], source).float()
        zeros = value.new_zeros(allowed.shape[:-1].numel(), self.heads, 1)
        if self.aggregate == "mean":
            weight = value.new_ones(len(value), 1, 1)
        else:
            query, key, _ = self._parts(features, inbox)
            score = (at(query, target) * at(key, source)).sum(-1, True).float()
            score = score / value.shape[-1] ** 0.5
            index = target.view(-1, 1, 1).expand_as(score)
            top = zeros.scatter_reduce(0, index, score.detach(), "amax", include_self=False)
            weight = (score - top.index_select(0, target)).exp()
        total = zeros.expand(-1, -1, value.shape[-1]).index_add(0, target, weight * value)
        heard = total / zeros.index_add(0, target, weight).clamp(min=1e-6)
        return heard.view(*allowed.shape[:-1], self.size)

    def weights(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        if self.aggregate == "mean":
            return _shares(self._allowed(features, place, inbox)).unsqueeze(-2)
        return super().weights(features, place, inbox)


def _shares(allowed: Tensor) -> Tensor:
    return allowed / allowed.sum(-1, keepdim=True).clamp(min=1)
