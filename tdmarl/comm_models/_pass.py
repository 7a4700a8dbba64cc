"""One forward pass for a team: all encode, remember and exchange, and then all decode."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.comm_models._attention import Attention
from tdmarl.comm_models._channel import Inbox
from tdmarl.comm_models._delayed import OWN_STATE, step_together
from tdmarl.comm_models._link import End, Link, as_packets, bundles, inbox_of, mail_name, merged
from tdmarl.comm_models._memory import Timeline
from tdmarl.comm_models._modes import is_executing
from tdmarl.comm_models._views import Views
from tdmarl.masks import blank


class Pass:
    """Runs `actors`, and those that they must hear, on `data`.

    Policies that share a group hear each other if their passes go in step: `start`, and for each
    round `speak`, `overhear` and `listen`. A packet is a message with a last entry that is 1 if it
    was sent.

    Args:
        writes: this is the rows' own step, which draws noise and stores all that a repetition
            needs: that noise, the states, and the features that go over detached links.
        explore: channels behave as in training, rather than at execution.
        traces: write the states that each step of a sequence ends with.
        probes: let gradients through the messages that learn from their senders' reward too, and
            add a tensor of zeros to each, for the gradient to be taken at.

    Attributes:
        probes: those tensors by link: one, or on a delayed link one for each step.
    """

    def __init__(
        self,
        actors: Iterable[Any],
        data: TensorDictBase,
        *,
        writes: bool,
        explore: bool = True,
        traces: bool = False,
        probes: bool = False,
    ) -> None:
        self._data, self._writes = data, writes
        self._explore = explore and not is_executing()
        self._wanted, self._traces = list(actors), traces
        self._actors = {actor.group: actor for actor in self._wanted}
        self._links: list[Link] = []
        self._probing = probes
        self.probes: dict[Any, list[Tensor]] = {}
        self._messages: dict[Any, list[Tensor]] = {}
        self._choices: dict[Any, list[Tensor]] = {}
        self._said: dict[Link, tuple[Tensor, Tensor]] = {}
        self._features: dict[str, Tensor] = {}
        waiting = list(self._wanted)
        for actor in waiting:
            for link in actor.links:
                sender = self._actors.get(link.sender, actor.senders[link.sender])
                if sender.hidden_width != link.sender_width:  # it is a substitute of another make
                    continue
                self._links.append(link)
                if link.sender not in self._actors and self._stored(link) is None:
                    self._actors[link.sender] = sender
                    waiting.append(sender)
        self._views = Views(waiting, data, writes=writes)
        self._data = self._views.rows

    def agents(self, group: str) -> TensorDictBase:
        """A group's entries as its actor sees them."""
        return self._data.get(group)

    def outputs(self) -> dict[str, Tensor]:
        """The last layer's outputs, by group."""
        self._run()
        if self._traces:
            self._views.write_back(self._actors)
        return {
            g: actor.outputs(self._features[g], self._hidden.get(g), self._data.get(g))
            for actor in self._wanted
            for g in [actor.group]
        }

    def hidden(self) -> dict[str, Tensor]:
        """The last layer's inputs, by group."""
        self._run()
        return {
            g: self._hidden[g] if g in self._hidden else actor.net.hidden(self._features[g])
            for actor in self._wanted
            for g in [actor.group]
        }

    def act(self, explore: bool) -> None:
        """Write the actions into the rows."""
        for group, outputs in self.outputs().items():
            self._actors[group].choose(outputs, self._data.get(group), explore)
        self._views.write_back(self._actors)

    def messages(self) -> list[tuple[Link, Tensor]]:
        """After a pass: `[*B, M, size]` for the links that learn from their senders' reward."""
        return [(link, self.joined(steps)) for link, steps in self._messages.items()]

    def choices(self) -> list[tuple[Link, Tensor]]:
        """Likewise `[*B, M]`, the log-probabilities of the channels' own random choices."""
        return [(link, self.joined(steps)[..., 0]) for link, steps in self._choices.items()]

    def joined(self, steps: Sequence[Tensor]) -> Tensor:
        is_whole = steps[0].ndim == self._data.ndim + 2
        return steps[0] if is_whole else torch.stack(list(steps), self._data.ndim - 1)

    @property
    def rounds(self) -> int:
        return max([0, *(link.round + 1 for link in self._links)])

    def _run(self) -> None:
        if not self._features:
            self.start()
            for number in range(self.rounds):
                self._speak(number)
                self.listen(number)

    def start(self) -> None:
        """Encode and remember, which includes all of the delayed round, -1."""
        self._features = {g: actor.observe(self._data.get(g)) for g, actor in self._actors.items()}
        busy = {g for link in self._links for g in (link.sender, link.receiver)}
        self._hidden = {
            group: actor.net.hidden(self._features[group])
            for group, actor in self._actors.items()
            if group in busy or actor.memory is not None
        }
        if self._hidden:
            self._remember(self._hidden)

    def speak(self, round: int) -> dict[Link, Tensor]:
        """The packets of a round."""
        self._speak(round)
        return {link: as_packets(*said) for link, said in self._said.items() if link.round == round}

    def _speak(self, round: int) -> None:
        for link in (link for link in self._links if link.round == round >= 0):
            stored = self._stored(link)
            features = self._hidden[link.sender] if stored is None else stored
            said = self._send(link, features, self._speakers(link))
            self._said[link] = merged(*said, self._overheard(link))

    def overhear(self, packets: Mapping[Link, Tensor]) -> None:
        """Add what other policies have sent for the silent slots, and store it for training."""
        for link, foreign in packets.items():
            senders = self._data.get(link.sender)
            senders.set((keys.OVERHEARD, link.to_name), foreign.detach().float())
            self._said[link] = said = merged(*self._said[link], foreign)
            if link.round < 0:
                senders.set(
                    (keys.NEXT_MEMORY, *mail_name(link)), as_packets(*said).detach().float()
                )

    def listen(self, round: int) -> None:
        heard: dict[str, list[Tensor]] = {}
        for links in bundles([link for link in self._links if link.round == round >= 0]):
            group, parts = links[0].receiver, [self._said[link] for link in links]
            end = links[0].listeners(self._data.get(group))
            heard.setdefault(group, []).append(self._hear(links, self._hidden[group], end, parts))
        for group, each in heard.items():
            self._hidden[group] = self._actors[group].mix(round, self._hidden[group], each)

    def _stored(self, link: Link) -> Tensor | None:
        """A detached sender's features as they were, whatever it has learned since."""
        if self._writes or link.trains_sender:
            return None
        return self._data.get(link.sender).get(link.key("features"), None)

    def _overheard(self, link: Link) -> Tensor | None:
        senders = self._data.get(link.sender)
        return None if self._writes else senders.get((keys.OVERHEARD, link.to_name), None)

    def _learns(self, link: Link) -> bool:
        """Whether the link is being trained. If not, its channel behaves as at execution."""
        receiver = self._actors[link.receiver]
        sender = self._actors.get(link.sender, receiver.senders[link.sender])
        is_open = receiver.is_learning or (link.differentiable and sender.is_learning)
        return self._explore and link.training and is_open

    def _speakers(self, link: Link) -> End:
        explore = link.channel.noise_size > 0 and self._learns(link)
        return link.speakers(self._data.get(link.sender), draw=self._writes, explore=explore)

    def _send(self, link: Link, features: Tensor, end: End) -> tuple[Tensor, Tensor]:
        messages, sent = link.send(features, end)
        self._record_sending(link, features, messages)
        if link.channel.sender_chooses and not self._writes and end.noise is not None:
            self._choices.setdefault(link, []).append(link.log_prob(features, end)[..., None])
        return (self._credited(link, messages) if link.by_sender else messages), sent

    def _credited(self, name: Any, messages: Tensor) -> Tensor:
        self._messages.setdefault(name, []).append(messages)
        if not self._probing:
            return messages.detach()
        self.probes.setdefault(name, []).append(torch.zeros_like(messages).requires_grad_())
        return messages + self.probes[name][-1]

    def _hear(
        self, links: list[Link], features: Tensor, end: End, parts: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        inbox = inbox_of(links, parts)
        self._record_hearing(links[0], features, end, inbox)
        return links[0].hear(features, end, inbox)

    def _remember(self, hidden: dict[str, Tensor]) -> None:
        """Replace `hidden` by what memory and last step's messages make of it."""
        time = Timeline(self._data, writes=self._writes, traces=self._traces)
        late = [link for link in self._links if link.round < 0]
        entwined = [g for g in hidden if any(g in (k.sender, k.receiver) for k in late)]
        for group in hidden:
            if (memory := self._actors[group].memory) is not None and group not in entwined:
                hidden[group] = time.recur(memory, group, OWN_STATE, hidden[group])
        if late:
            hidden |= step_together(self, time, late, {g: hidden[g] for g in entwined})

    def _records(self, features: Tensor) -> bool:
        return self._writes and features.shape[:-2] == self._data.shape

    def _record_sending(self, link: Link, features: Tensor, messages: Tensor) -> None:
        if not self._records(features):
            return
        senders = self._data.get(link.sender)
        if not link.differentiable or link.may_be_rivals:
            senders.set(link.key("features"), features.detach().float())
        if self._actors[link.receiver].record:
            senders.set((keys.MESSAGE, link.to_name), messages[..., : link.channel.size].detach())

    def _record_hearing(self, link: Link, features: Tensor, end: End, inbox: Inbox) -> None:
        wanted = self._actors[link.receiver].record and self._records(features)
        if wanted and isinstance(link.channel, Attention):
            weights = blank(link.channel.weights(features, end.place, inbox), end.mask)
            self._data.get(link.receiver).set((keys.ATTENTION, link.from_name), weights.detach())
