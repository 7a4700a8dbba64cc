"""Channels that broadcast: what a sender says, and what a receiver makes of all that it hears.

`M` counts the senders' slots and `N` the receivers'.
"""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl.errors import UsageError, check_range
from tdmarl.masks import blank


class Inbox(NamedTuple):
    messages: Tensor  # [*B, M, size], zeros where nothing was sent
    sent: Tensor  # [*B, M]
    own: Tensor | None  # [N]: each receiver's slot among the senders, if they are one group


class Channel(nn.Module):
    """The base of the built-in channels. Its layers are made when an actor takes it on."""

    noise_size = 0  # how many uniform draws a message needs
    packet_size: int  # of all that one agent sends
    width: int  # of what one agent hears

    def __init__(self, size: int) -> None:
        super().__init__()
        check_range("message size", size, 1)
        self.size = size

    def build(self, senders: int, sender_width: int, receiver_width: int, same_group: bool) -> None:
        self.packet_size = self.width = self.size
        self.speak = nn.Linear(sender_width, self.size)

    def place(self, agents: TensorDictBase) -> Tensor | None:
        """`[*B, N, ...]`: what the channel needs to know of each agent, besides its features."""
        return None

    def send(self, features: Tensor, place: Tensor | None, noise: Tensor | None) -> Tensor:
        """`[*B, M, packet_size]`. `noise` is `None` at execution."""
        return self.speak(features)

    def receive(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        """`[*B, N, width]`: by default, the mean of the others' messages."""
        total = inbox.messages.sum(-2, keepdim=True)
        count = inbox.sent.sum(-1, keepdim=True)
        if inbox.own is not None:
            total = total - inbox.messages.index_select(-2, inbox.own)
            count = count - inbox.sent.index_select(-1, inbox.own).long()
        return (total / count.clamp(min=1).unsqueeze(-1)).expand(*features.shape[:-1], -1)


class CommNet(Channel):
    """Each agent hears the mean of the others' messages, at a cost linear in the team's size.

    Sukhbaatar et al., "Learning Multiagent Communication with Backpropagation", 2016.
    """

    def __init__(self, size: int = 64) -> None:
        super().__init__(size)


class Concat(Channel):
    """Each agent hears all messages side by side, so the team's size is fixed.

    Within a group, the order starts at the slot after the receiver's own, and wraps round.
    """

    def __init__(self, size: int = 16) -> None:
        super().__init__(size)

    def build(self, senders: int, sender_width: int, receiver_width: int, same_group: bool) -> None:
        super().build(senders, sender_width, receiver_width, same_group)
        self.senders, self.width = senders, (senders - same_group) * self.size

    def receive(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        if inbox.sent.shape[-1] != self.senders:
            raise UsageError(
                f"a concat channel for {self.senders} slots got {inbox.sent.shape[-1]}; keep the "
                "team's size, or use another channel"
            )
        if inbox.own is None:
            return inbox.messages.flatten(-2).unsqueeze(-2).expand(*features.shape[:-1], -1)
        order = inbox.own[:, None] + torch.arange(1, self.senders, device=features.device)
        heard = inbox.messages.index_select(-2, order.flatten() % self.senders)
        return heard.view(*features.shape[:-1], self.width)


class IC3Net(CommNet):
    """CommNet with a learned gate on speaking: a silent agent's message is zeros.

    The gate is drawn in training, and learns by a straight-through gradient. At execution an agent
    speaks if that is the likelier choice. Singh et al., "Learning when to Communicate at Scale in
    Multiagent Cooperative and Competitive Tasks", 2019.
    """

    noise_size = 1

    def build(self, senders: int, sender_width: int, receiver_width: int, same_group: bool) -> None:
        super().build(senders, sender_width, receiver_width, same_group)
        self.gate = nn.Linear(sender_width, 1)
        nn.init.constant_(self.gate.bias, 2.0)  # a silent team would never learn to listen

    def send(self, features: Tensor, place: Tensor | None, noise: Tensor | None) -> Tensor:
        chance = self.gate(features).sigmoid()
        speaks = chance > (0.5 if noise is None else noise)
        return self.speak(features) * (speaks + (chance - chance.detach()))


class DIAL(Channel):
    """Messages of `size` bits, -1 or 1, which are smooth and noisy in training.

    An agent hears the mean of the others'. `noise` is the standard deviation added before the
    sigmoid: it drives messages to the extremes. Foerster et al., "Learning to Communicate with Deep
    Multi-Agent Reinforcement Learning", 2016.
    """

    def __init__(self, size: int = 1, noise: float = 2.0) -> None:
        super().__init__(size)
        check_range("noise", noise, 0)
        self.noise, self.noise_size = noise, size

    def send(self, features: Tensor, place: Tensor | None, noise: Tensor | None) -> Tensor:
        logits = self.speak(features)
        if noise is None:
            return (logits > 0) * 2.0 - 1
        gaussian = torch.special.ndtri(noise.clamp(1e-6, 1 - 1e-6))
        return 2 * (logits + self.noise * gaussian).sigmoid() - 1


class OwnChannel(Channel):
    """A user's `module(features, mask)`. An agent sends its features as they are."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(1)
        self.module = module

    def build(self, senders: int, sender_width: int, receiver_width: int, same_group: bool) -> None:
        if not same_group:
            raise UsageError("a channel of your own works within a group; use a built-in one here")
        with torch.no_grad():
            trial = torch.zeros(1, senders, sender_width), torch.ones(1, senders, dtype=torch.bool)
            heard = self.module.cpu()(*trial)
        if heard.shape[:-1] != (1, senders):
            raise UsageError(
                f"the channel gave the shape {list(heard.shape)} for features of "
                f"{list(trial[0].shape)}; return [rows, slots, any width]"
            )
        self.size = self.packet_size = sender_width
        self.width = heard.shape[-1]

    def send(self, features: Tensor, place: Tensor | None, noise: Tensor | None) -> Tensor:
        return features

    def receive(self, features: Tensor, place: Tensor | None, inbox: Inbox) -> Tensor:
        assert inbox.own is not None
        sent = inbox.sent.reshape(-1, inbox.sent.shape[-1])
        heard = self.module(inbox.messages.reshape(*sent.shape, -1), sent)
        heard = blank(heard, sent.any(-1)).index_select(-2, inbox.own)
        return heard.reshape(*features.shape[:-1], -1)
