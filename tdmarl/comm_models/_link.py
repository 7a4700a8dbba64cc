"""One round of messages from one group to another, or to itself."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl import keys
from tdmarl._utils import described
from tdmarl.comm_models._channel import Channel, Inbox
from tdmarl.comm_models._rivals import Rivalry
from tdmarl.errors import UsageError, check_range
from tdmarl.masks import blank, flag, present


class End(NamedTuple):
    """What one end of a link needs, besides features. Each is `[*B, slots, ...]` or `None`."""

    mask: Tensor | None  # who speaks, or who hears
    place: Tensor | None
    noise: Tensor | None = None


class Link(nn.Module):
    """A built channel, and the layer that maps what is heard to the receiver's width.

    Attributes:
        round: from 0; or -1 if messages arrive a step later, before the receiver's memory.
        joins: its senders are heard as one group with those of the link before it. The first of
            such links does the hearing for all.
        by_sender: the messages learn from the senders' reward, and not from the listeners' loss.
        may_be_rivals: `watch_rivals` is to find out whether the two groups' rewards are opposed.
        are_rivals: they are, so the listeners' loss doesn't reach the senders.
    """

    def __init__(
        self,
        channel: Channel,
        sender: str,
        receiver: str,
        widths: tuple[int, int],
        *,
        round: int,
        differentiable: bool,
        loss: float,
        joins: bool = False,
        may_be_rivals: bool = False,
    ) -> None:
        super().__init__()
        check_range("message_loss", loss, 0, 1)
        self.channel, self.sender, self.receiver = channel, sender, receiver
        self.round, self.differentiable, self.loss = round, differentiable, loss
        self.joins, self.by_sender = joins, differentiable and channel.credit == "sender"
        self.may_be_rivals = may_be_rivals and differentiable and sender != receiver
        self.are_rivals, self.rivalry, self.sender_width = False, Rivalry(), widths[0]
        self.merge = nn.Linear(channel.width, widths[1], bias=False)
        self._suffix = f"_round_{round + 1}" if round > 0 else ""
        self.to_name, self.from_name = receiver + self._suffix, sender + self._suffix

    @property
    def trains_sender(self) -> bool:
        return self.differentiable and not self.are_rivals

    @property
    def protocol(self) -> tuple[Any, ...]:
        """Equal for the links of different policies whose messages fit each other."""
        kind = type(getattr(self.channel, "module", self.channel)).__name__
        return self.sender, self.receiver, self.round, kind, self.channel.packet_size

    def key(self, what: str) -> tuple[str, ...]:
        """Where the senders keep what training must repeat."""
        return keys.COMM, what, self.to_name

    def speakers(self, agents: TensorDictBase, *, draw: bool, explore: bool) -> End:
        """With `draw`, the noise is drawn anew and stored. Otherwise it is as stored, if it is."""
        mask, noise = _allowed(agents, keys.CAN_SPEAK), None
        if (silent := agents.get(keys.SILENT, None)) is not None:
            mask = ~silent if mask is None else mask & ~silent
        if count := self.channel.noise_size + (self.loss > 0):
            noise = None if draw else agents.get(self.key("noise"), None)
            if noise is None:
                device = next(iter(agents.values(True, True))).device
                noise = torch.rand(*agents.shape, count, device=device)
            if draw:
                agents.set(self.key("noise"), noise)
            if self.loss:
                arrives = noise[..., -1] >= self.loss
                mask = arrives if mask is None else mask & arrives
            noise = blank(noise[..., : self.channel.noise_size], mask)
        return End(mask, self._place(agents, mask), noise if explore else None)

    def listeners(self, agents: TensorDictBase) -> End:
        mask = _allowed(agents, keys.CAN_HEAR)
        return End(mask, self._place(agents, mask))

    def _place(self, agents: TensorDictBase, mask: Tensor | None) -> Tensor | None:
        place = self.channel.place(agents)
        return None if place is None else blank(place, mask)

    def send(self, features: Tensor, end: End) -> tuple[Tensor, Tensor]:
        """The messages, and who sent one."""
        features = self._spoken(features, end)
        messages = self.channel.send(features, end.place, end.noise)
        messages = blank(self._checked(messages, "send", features, "packet_size"), end.mask)
        everyone = features.new_ones(features.shape[:-1], dtype=torch.bool)
        return messages, everyone if end.mask is None else end.mask

    def _spoken(self, features: Tensor, end: End) -> Tensor:
        return blank(features if self.trains_sender else features.detach(), end.mask)

    def log_prob(self, features: Tensor, end: End) -> Tensor:
        """`[*B, M]`: of the channel's random choice."""
        assert end.noise is not None
        return blank(self.channel.log_prob(self._spoken(features, end), end.noise), end.mask)

    def hear(self, features: Tensor, end: End, inbox: Inbox) -> Tensor:
        heard = self.channel.receive(features, end.place, inbox)
        return self.merge(blank(self._checked(heard, "receive", features, "width"), end.mask))

    def _checked(self, result: Any, method: str, features: Tensor, size: str) -> Tensor:
        wanted = (*features.shape[:-1], getattr(self.channel, size))
        if not isinstance(result, Tensor) or result.shape != wanted:
            raise UsageError(
                f"{type(self.channel).__name__}.{method} gave {described(result)}, not "
                f"{list(wanted)}; give a vector for each agent, and set {size} to its length"
            )
        return result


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


def mail_name(link: Link) -> tuple[str, ...]:
    """The name of its packets under way, among the senders' states."""
    return "mail", link.to_name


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
