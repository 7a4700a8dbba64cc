"""A pass over only the agents that are present, for rows in which most slots are empty.

The agents of all rows form one list, and messages go along the edges between agents of one row.
The list's length varies, so only an eager pass on the CPU does this. It gives the same results as
a pass over all slots.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._utils import is_tracing, reads_are_free
from tdmarl.comm_models._channel import Channel, Inbox
from tdmarl.comm_models._edges import DENSE_UP_TO
from tdmarl.comm_models._features import Features
from tdmarl.comm_models._hearing import hear_from_lists
from tdmarl.comm_models._link import Link
from tdmarl.comm_models._radio import squared_distance
from tdmarl.comm_models._traffic import Traffic
from tdmarl.masks import present

_FEWEST_SLOTS = 12  # in a smaller group, making the list takes as long as it saves
_FULLEST = 0.6  # the same holds if a larger share of the slots is taken
_MOST_PAIRS = 3  # for each slot. With more, one matrix product serves a whole team faster.
_OF_OTHER_POLICIES = keys.SILENT, keys.OVERHEARD


class Packing:
    """Takes the agents that are present out of `[*B, N, ...]`, and puts results back."""

    def __init__(self, there: Tensor) -> None:
        self._there, self._index = there, there.flatten().nonzero()[:, 0]

    @classmethod
    def of(cls, agents: TensorDictBase) -> "Packing | None":
        """For a group's entries, or `None` if packing isn't possible or wouldn't save time."""
        if is_tracing() or torch.compiler.is_compiling():
            return None
        there = present(agents)
        if there is None or there.shape[-1] < _FEWEST_SLOTS or not reads_are_free(there.device):
            return None
        return cls(there) if 0 < int(there.sum()) <= _FULLEST * there.numel() else None

    def pack(self, agents: TensorDictBase, names: set[str]) -> TensorDictBase:
        """`[agents]`, with those of the entries `names` that exist."""
        chosen, dims = agents.select(*names, strict=False), self._there.ndim
        return chosen.apply(
            lambda x: x.flatten(0, dims - 1).index_select(0, self._index),
            batch_size=self._index.shape,
            names=None,
        )

    def unpack(self, values: Tensor) -> Tensor:
        """`[*B, N, ...]`, with zeros in the empty slots."""
        slots = values.new_zeros(self._there.numel(), *values.shape[1:])
        return slots.index_copy(0, self._index, values).unflatten(0, self._there.shape)

    @property
    def has_few_pairs(self) -> bool:
        return int(self._there.sum(-1).square().sum()) <= _MOST_PAIRS * self._there.numel()

    def pairs(self) -> tuple[Tensor, Tensor]:
        """The listener and the sender of all pairs of agents in one row, sorted by listener."""
        counts = self._there.sum(-1).flatten()
        row = self._index // self._there.shape[-1]
        first, size = (counts.cumsum(0) - counts)[row], counts[row]
        target = torch.repeat_interleave(size)
        offset = (first - (size.cumsum(0) - size)).index_select(0, target)
        return target, torch.arange(len(target), device=target.device) + offset


def can_pack(actor: Any, agents: TensorDictBase, packing: Packing) -> bool:
    """Whether that is faster, and the outputs depend on no slot, no other step and no draw."""
    return (
        _is_built_in(actor)
        and not (actor.agent_index or actor.net.slots or actor.memory or actor.record)
        and not (actor.is_central or actor.runs_eagerly)
        and isinstance(actor.features, Features)
        and not any(key in agents for key in _OF_OTHER_POLICIES)
        and all(map(_is_plain, actor.links))
        and (not actor.links or agents.shape[-1] <= DENSE_UP_TO)  # `pairs` is quadratic in these
        and (all(map(_hears_few, actor.links)) or packing.has_few_pairs)
    )


def _hears_few(link: Link) -> bool:
    return link.range is not None or type(link.channel).neighbourhood is not Channel.neighbourhood


def _is_built_in(part: object) -> bool:
    """A user's subclass may rely on the dimension of the slots, which a list doesn't have."""
    return type(part).__module__.startswith("tdmarl.")


def _is_plain(link: Link) -> bool:
    channel = link.channel
    return (
        link.sender == link.receiver
        and link.differentiable
        and link.messages != "shuffle"
        and _is_built_in(channel)
        and channel.takes_lists
        and not (link.longest_delay or link.loss or link.noise or link.by_sender)
        and not (channel.noise_size or channel.is_gated)
    )


def packed_outputs(
    actor: Any, agents: TensorDictBase, packing: Packing, traffic: Traffic | None = None
) -> Tensor:
    """`[*B, N, outputs]`: the last layer's outputs. Messages are counted in `traffic`, if given."""
    names = {keys.OBSERVATION, keys.RAW, keys.CAN_SPEAK, keys.CAN_HEAR, *actor.entries}
    listed = packing.pack(agents, names)
    hidden = actor.net.hidden(features := actor.observe(listed))
    pairs = packing.pairs() if actor.links else None
    for link in actor.links:
        assert pairs is not None
        speakers, listeners = link.plain_speakers(listed), link.listeners(listed)
        messages, sent = link.send(hidden, speakers)
        inbox = Inbox(messages, sent, None)
        target, source = _in_range(link, listed, pairs, listeners.mask, speakers.mask)
        is_own = target == source
        arrives = ~is_own & (link.messages == "on")
        if traffic is not None:
            in_range, arrived = (
                packing.unpack(torch.bincount(target[x], minlength=len(hidden)))
                for x in (~is_own, arrives)
            )
            bits = packing.unpack(inbox.sent * link.packet_bits)
            traffic.add(actor.group, bits=bits, in_range=in_range, arrived=arrived)
        is_heard = arrives | is_own if link.channel.self_edge else arrives
        reach = link.channel.neighbourhood(listeners.place, inbox)
        if reach is not None and reach.radius is not None:
            is_heard = is_heard & _within(reach.here, reach.there, target, source, reach.radius)
        edges = target[is_heard], source[is_heard]
        heard = hear_from_lists(link, hidden, listeners, inbox.messages, *edges)
        hidden = actor.mix(link.round, hidden, [heard])
    return packing.unpack(actor.outputs(features, hidden, listed))


def _in_range(
    link: Link,
    listed: TensorDictBase,
    pairs: tuple[Tensor, Tensor],
    hears: Tensor | None,
    speaks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    target, source = pairs
    tests = [x[end] for x, end in ((hears, target), (speaks, source)) if x is not None]
    if link.range is not None:
        position = link.position(listed, link.sender)
        tests.append(_within(position, position, target, source, link.range))
    if not tests:
        return pairs
    kept = torch.stack(tests).all(0)
    return target[kept], source[kept]


def _within(here: Tensor, there: Tensor, target: Tensor, source: Tensor, radius: float) -> Tensor:
    ends = here.detach().index_select(0, target), there.detach().index_select(0, source)
    return squared_distance(*ends) <= radius**2
