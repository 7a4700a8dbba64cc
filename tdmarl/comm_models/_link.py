"""One round of messages from one group to another, or to itself."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl import keys
from tdmarl._utils import described
from tdmarl.comm_models._bits import MOST_BITS, Quantizer
from tdmarl.comm_models._channel import Channel, Inbox
from tdmarl.comm_models._features import vector_in
from tdmarl.comm_models._radio import LinkConfig, Radio
from tdmarl.comm_models._rivals import Rivalry
from tdmarl.errors import UsageError
from tdmarl.masks import blank, flag, present

Position = tuple[str, int] | None  # the entry of a group that holds it, and its first index


class End(NamedTuple):
    """What one end of a link needs, besides features. Each is `[*B, slots, ...]` or `None`."""

    mask: Tensor | None  # who speaks, or who hears
    place: Tensor | None
    noise: Tensor | None = None  # the channel's own draws
    static: Tensor | None = None  # the noise that the link adds to a packet
    delay: Tensor | None = None  # in steps, if it varies


class Link(Radio):
    """A built channel on its radio, and the layer that maps what is heard to the receiver's width.

    Attributes:
        round: from 0; or -1 if messages arrive at a later step, before the receiver's memory.
        joins: its senders are heard as one group with those of the link before it. The first of
            such links does the hearing for all.
        by_sender: the messages learn from the senders' reward, and not from the listeners' loss.
        may_be_rivals: `watch_rivals` is to find out whether the two groups' rewards are opposed.
        are_rivals: they are, so the listeners' loss doesn't reach the senders.
    """

    quantizer: Quantizer | None

    def __init__(
        self,
        channel: Channel,
        sender: str,
        receiver: str,
        widths: tuple[int, int],
        positions: tuple[Position, Position],
        *,
        round: int,
        differentiable: bool,
        settings: LinkConfig,
        joins: bool = False,
        may_be_rivals: bool = False,
    ) -> None:
        super().__init__()
        self.channel, self.sender, self.receiver = channel, sender, receiver
        self.round, self.differentiable = round, differentiable
        self.joins, self.by_sender = joins, differentiable and channel.credit == "sender"
        self.may_be_rivals = may_be_rivals and differentiable and sender != receiver
        self.are_rivals, self.rivalry, self.sender_width = False, Rivalry(), widths[0]
        self.merge = nn.Linear(channel.width, widths[1], bias=False)
        self._suffix = f"_round_{round + 1}" if round > 0 else ""
        self.to_name, self.from_name = receiver + self._suffix, sender + self._suffix
        self._positions = dict(zip((sender, receiver), positions, strict=True))
        self.tune(settings)

    def tune(self, settings: LinkConfig) -> None:
        """Take other settings. The weights fit any."""
        if self.round < 0 and not settings.delays[0]:
            raise UsageError(
                f"group {self.receiver!r} was trained with a delay, so it hears messages before it "
                "speaks; keep link.delay at 1 or more"
            )
        if settings.range is not None and None in self._positions.values():
            raise UsageError(
                "link.range needs positions, and the env doesn't say where they are; give the "
                "index at which they start in an observation, as reading.position"
            )
        super().tune(settings)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "bits":
            self.quantizer = None if value is None else self._quantizer(value)

    def _quantizer(self, bits: int) -> Quantizer:
        channel = self.channel
        widths = channel.share_bits(bits := bits - channel.is_gated)
        fits = sum(widths) <= bits and all(0 <= width <= MOST_BITS for width in widths)
        if len(widths) != channel.packet_size or not fits or (bits and not any(widths)):
            raise UsageError(
                f"{type(channel).__name__}.share_bits gave {widths} for {bits} bits; give 0 to "
                f"{MOST_BITS} for each of the packet's {channel.packet_size} numbers, and between "
                f"1 and {bits} in all"
            )
        return Quantizer(widths, is_gated=channel.is_gated).to(self.merge.weight.device)

    @property
    def packet_bits(self) -> int:
        if self.quantizer is None:
            return self.channel.packet_size * self.channel.number_bits
        return self.quantizer.bits

    @property
    def trains_sender(self) -> bool:
        return self.differentiable and not self.are_rivals

    @property
    def protocol(self) -> tuple[Any, ...]:
        """Equal for the links of different policies whose messages fit each other."""
        kind = type(getattr(self.channel, "module", self.channel)).__name__
        return self.sender, self.receiver, self.round, kind, self.channel.packet_size

    @property
    def entries(self) -> list[tuple[str, ...]]:
        """The keys within a group that the channel and the range read."""
        own = [x[:1] for x in self._positions.values() if x and self.range is not None]
        return [*self.channel.entries, *own]

    @property
    def needs_raw(self) -> bool:
        return self.range is not None and (keys.OBSERVATION,) in self.entries

    def position(self, agents: TensorDictBase, group: str) -> Tensor:
        """`[*B, slots, axes]` in the env's units. In an observation, a position has two axes."""
        name, start = self._positions[group] or ("", 0)
        if name == keys.POSITION:
            return vector_in(agents, (name,), 1, "link.range").detach().float()
        return (
            vector_in(agents, (name,), start + 2, "link.range")
            .detach()
            .narrow(-1, start, 2)
            .float()
        )

    def key(self, what: str) -> tuple[str, ...]:
        """Where the senders keep what training must repeat."""
        return keys.COMM, what, self.to_name

    def speakers(self, agents: TensorDictBase, *, draw: bool, explore: bool) -> End:
        """With `draw`, random numbers are drawn anew and stored. Otherwise stored ones are used."""
        mask, place, *_ = self.plain_speakers(agents)
        noise = static = delay = None
        if count := self.channel.noise_size:
            noise = blank(drawn(agents, self.key("noise"), count, anew=draw), mask)
        if self.noise:
            size = self.channel.packet_size
            static = self.noise * drawn(agents, self.key("static"), size, anew=draw, normal=True)
        if self.shortest_delay < self.longest_delay:
            delay = self.delay_for(drawn(agents, self.key("delay"), 1, anew=draw)[..., 0])
        return End(mask, place, noise if explore else None, static, delay)

    def plain_speakers(self, agents: TensorDictBase) -> End:
        """Without any random number, as on a robot."""
        mask = _allowed(agents, keys.CAN_SPEAK)
        if (silent := agents.get(keys.SILENT, None)) is not None:
            mask = ~silent if mask is None else mask & ~silent
        return End(mask, self._place(agents, mask))

    def listeners(self, agents: TensorDictBase) -> End:
        mask = _allowed(agents, keys.CAN_HEAR)
        return End(mask, self._place(agents, mask))

    def _place(self, agents: TensorDictBase, mask: Tensor | None) -> Tensor | None:
        place = self.channel.place(agents)
        return None if place is None else blank(place, mask)

    def send(self, features: Tensor, end: End) -> tuple[Tensor, Tensor]:
        """The messages, and who sent one. The message of an agent that stays silent is zeros."""
        features = self._spoken(features, end)
        messages = self.channel.send(features, end.place, end.noise)
        messages = self.checked(messages, "send", features, "packet_size")
        if self.quantizer is not None:
            messages = self.quantizer(messages)
        if self.channel.is_gated:
            gate = self.channel.speaks(features, end.noise)
            messages = messages * (gate.detach() if self.channel.sender_chooses else gate)
        everyone = features.new_ones(features.shape[:-1], dtype=torch.bool)
        return blank(messages, end.mask), everyone if end.mask is None else end.mask

    def on_air(self, messages: Tensor, sent: Tensor) -> Tensor:
        """`[*B, M]`: who hasn't stayed silent."""
        return (messages != 0).any(-1) if self.channel.is_gated else sent

    def _spoken(self, features: Tensor, end: End) -> Tensor:
        return blank(features if self.trains_sender else features.detach(), end.mask)

    def gate(self, features: Tensor, end: End) -> Tensor:
        """`[*B, M, 1]`: a gated channel's `speaks`."""
        return blank(self.channel.speaks(self._spoken(features, end), end.noise), end.mask)

    def log_prob(self, features: Tensor, end: End) -> Tensor:
        """`[*B, M]`: of the channel's random choice."""
        assert end.noise is not None
        return blank(self.channel.log_prob(self._spoken(features, end), end.noise), end.mask)

    def hear(self, features: Tensor, end: End, inbox: Inbox) -> Tensor:
        """For listeners that all have the same `inbox`."""
        return self.merged(self.channel.receive(features, end.place, inbox), features, end)

    def merged(self, heard: Tensor, features: Tensor, end: End) -> Tensor:
        """What the channel has made of the messages, in the listeners' width."""
        return self.merge(blank(self.checked(heard, "receive", features, "width"), end.mask))

    def checked(self, result: Any, method: str, features: Tensor, size: str) -> Tensor:
        wanted = (*features.shape[:-1], getattr(self.channel, size))
        if not isinstance(result, Tensor) or result.shape != wanted:
            raise UsageError(
                f"{type(self.channel).__name__}.{method} gave {described(result)}, not "
                f"{list(wanted)}; give a vector for each agent, and set {size} to its length"
            )
        return result


def drawn(
    agents: TensorDictBase, key: tuple[str, ...], count: int, *, anew: bool, normal: bool = False
) -> Tensor:
    """`[*B, slots, count]` random numbers. New ones are stored, for training to repeat."""
    numbers = None if anew else agents.get(key, None)
    if numbers is None:
        device = next(iter(agents.values(True, True))).device
        numbers = (torch.randn if normal else torch.rand)(*agents.shape, count, device=device)
    if anew:
        agents.set(key, numbers)
    return numbers


def bundles(links: Iterable[Link]) -> list[list[Link]]:
    """The sets of links that are heard together. Most have one."""
    found: list[list[Link]] = []
    for link in links:
        found += [[*found.pop(), link]] if link.joins else [[link]]
    return found


def inbox_of(bundle: Sequence[Link], parts: Sequence[tuple[Tensor, Tensor]]) -> Inbox:
    """For a whole group of receivers, from what each link's `send` gave."""
    start, own = 0, None
    for link, (_, sent) in zip(bundle, parts, strict=True):
        if link.sender == link.receiver:
            own = torch.arange(start, start + sent.shape[-1], device=sent.device)
        start += sent.shape[-1]
    if len(parts) == 1:
        return Inbox(*parts[0], own)
    return Inbox(torch.cat([x for x, _ in parts], -2), torch.cat([x for _, x in parts], -1), own)


def _allowed(agents: TensorDictBase, key: str) -> Tensor | None:
    there = present(agents)
    if key not in agents:
        return there
    return flag(agents, key) if there is None else there & flag(agents, key)


def as_packets(messages: Tensor, sent: Tensor) -> Tensor:
    return torch.cat([messages, sent.unsqueeze(-1)], -1)


def merged(messages: Tensor, sent: Tensor, packets: Tensor | None) -> tuple[Tensor, Tensor]:
    """With the `packets` of other policies in the slots that sent nothing."""
    if packets is None:
        return messages, sent
    is_foreign = (packets[..., -1] > 0) & ~sent
    return packets[..., :-1].to(messages.dtype).where(
        is_foreign[..., None], messages
    ), sent | is_foreign
