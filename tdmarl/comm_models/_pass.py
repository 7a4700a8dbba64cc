"""One forward pass for a team: all encode, remember and exchange, and then all decode."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.comm_models import _delayed as delayed
from tdmarl.comm_models import _hearing as hearing
from tdmarl.comm_models._attention import Attention
from tdmarl.comm_models._link import End, Link, as_packets, bundles, inbox_of, merged
from tdmarl.comm_models._memory import Timeline
from tdmarl.comm_models._modes import is_executing
from tdmarl.comm_models._packed import Packing, can_pack, packed_outputs
from tdmarl.comm_models._radio import Air
from tdmarl.comm_models._traffic import Traffic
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
        self._ends: dict[Link, End] = {}
        self._gates: dict[Link, list[Tensor]] = {}
        self._traffic = Traffic()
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
        self._time = Timeline(self._data, writes=writes, traces=traces)

    def agents(self, group: str) -> TensorDictBase:
        """A group's entries as its actor sees them."""
        return self._data.get(group)

    def outputs(self) -> dict[str, Tensor]:
        """The last layer's outputs, by group."""
        if packings := self._packings():
            traffic = self._traffic if self._writes else None
            return {
                g: packed_outputs(self._actors[g], self._data.get(g), packing, traffic)
                for g, packing in packings.items()
            }
        self._run()
        if self._traces:
            self._views.write_back(self._actors)
        return {
            g: actor.outputs(self._features[g], self._hidden.get(g), self._data.get(g))
            for actor in self._wanted
            for g in [actor.group]
        }

    def _packings(self) -> dict[str, Packing]:
        """For all groups, if the pass hasn't begun and can leave out their empty slots."""
        found = {}
        for group, actor in () if self._features or self._traces else self._actors.items():
            packing = Packing.of(agents := self._data.get(group))
            if packing is None or not can_pack(actor, agents, packing):
                return {}
            found[group] = packing
        return found

    def hidden(self) -> dict[str, Tensor]:
        """The last layer's inputs, by group."""
        self._run()
        return {
            g: self._hidden[g] if g in self._hidden else actor.net.hidden(self._features[g])
            for actor in self._wanted
            for g in [actor.group]
        }

    def act(self, explore: bool) -> None:
        """Write the actions into the rows, and what the next steps and the metrics need."""
        for group, outputs in self.outputs().items():
            self._actors[group].choose(outputs, self._data.get(group), explore)
        if self._time.is_one_new_step:
            self._traffic.write(self._data)
            if any(link.longest_delay and self._learns(link) for link in self._links):
                delayed.keep_inputs(self, self._time)
        self._views.write_back(self._actors)

    def messages(self) -> list[tuple[Link, Tensor]]:
        """After a pass: `[*B, M, size]` for the links that learn from their senders' reward."""
        return [(link, self.joined(steps)) for link, steps in self._messages.items()]

    def choices(self) -> list[tuple[Link, Tensor]]:
        """Likewise `[*B, M]`, the log-probabilities of the channels' own random choices."""
        return [(link, self.joined(steps)[..., 0]) for link, steps in self._choices.items()]

    def gates(self) -> list[tuple[Link, Tensor]]:
        """Likewise `[*B, M]`: who spoke on the gated links that have a cost."""
        return [(link, self.joined(steps)[..., 0]) for link, steps in self._gates.items()]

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
        if late := [link for link in self._links if link.longest_delay]:
            echoes, like = delayed.echoes(self, self._time), next(iter(self._hidden.values()))
            self._queues = {x: delayed.Queue(x, self._time, like, echoes.get(x, ())) for x in late}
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
                delayed.replace_newest(link, senders, said, self._speakers(link).delay)

    def listen(self, round: int) -> None:
        heard: dict[str, list[Tensor]] = {}
        for links in bundles([link for link in self._links if link.round == round >= 0]):
            group, parts = links[0].receiver, [self._arriving(link) for link in links]
            end, air = self._listeners(links), self._air(links)
            own = self._hear(links, self._hidden[group], end, parts, air)
            heard.setdefault(group, []).append(own)
        for group, each in heard.items():
            self._hidden[group] = self._actors[group].mix(round, self._hidden[group], each)

    def _arriving(self, link: Link) -> tuple[Tensor, Tensor]:
        if not link.longest_delay:
            return self._said[link]
        delay = self._speakers(link).delay
        return delayed.arriving(self._queues[link], self._time, self._said[link], delay)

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
        if link not in self._ends:
            explore = link.channel.noise_size > 0 and self._learns(link)
            senders = self._data.get(link.sender)
            self._ends[link] = link.speakers(senders, draw=self._writes, explore=explore)
        return self._ends[link]

    def _listeners(self, links: list[Link]) -> End:
        return links[0].listeners(self._data.get(links[0].receiver))

    def _air(self, links: list[Link]) -> Air:
        return hearing.air_of(links, self._data, self._time, draw=self._writes)

    def _send(self, link: Link, features: Tensor, end: End) -> tuple[Tensor, Tensor]:
        messages, sent = link.send(features, end)
        self._record_sending(link, features, messages, sent)
        if link.channel.sender_chooses and not self._writes and end.noise is not None:
            self._choices.setdefault(link, []).append(link.log_prob(features, end)[..., None])
        if link.cost and link.channel.is_gated and not self._writes:
            self._gates.setdefault(link, []).append(link.gate(features, end))
        if end.static is not None:
            messages = messages + blank(end.static, link.on_air(messages, sent))
        return (self._credited(link, messages) if link.by_sender else messages), sent

    def _credited(self, name: Any, messages: Tensor) -> Tensor:
        self._messages.setdefault(name, []).append(messages)
        if not self._probing:
            return messages.detach()
        self.probes.setdefault(name, []).append(torch.zeros_like(messages).requires_grad_())
        return messages + self.probes[name][-1]

    def _hear(
        self, links: list[Link], features: Tensor, end: End, parts: list[delayed.Said], air: Air
    ) -> Tensor:
        link, inbox = links[0], inbox_of(links, parts)
        heard = hearing.hear(link, features, end, inbox, air)
        if self._records(features):
            self._traffic.add(link.receiver, in_range=heard.in_range, arrived=heard.arrived)
            if self._actors[link.receiver].record:
                self._record_hearing(links, parts, features, end, air)
        return heard.features

    def _remember(self, hidden: dict[str, Tensor]) -> None:
        """Replace `hidden` by what memory and the messages of earlier steps make of it."""
        time, late = self._time, [link for link in self._links if link.round < 0]
        entwined = [g for g in hidden if any(g in (k.sender, k.receiver) for k in late)]
        for group in hidden:
            if (memory := self._actors[group].memory) is not None and group not in entwined:
                hidden[group] = time.recur(memory, group, delayed.OWN_STATE, hidden[group])
        if late:
            hidden |= delayed.step_together(self, time, late, {g: hidden[g] for g in entwined})

    def _records(self, features: Tensor) -> bool:
        return self._writes and features.shape[:-2] == self._data.shape

    def _record_sending(self, link: Link, features: Tensor, messages: Tensor, sent: Tensor) -> None:
        if not self._records(features):
            return
        senders = self._data.get(link.sender)
        if link.sender != link.receiver or sent.shape[-1] > 1:  # else it has nobody to talk to
            self._traffic.add(link.sender, bits=link.on_air(messages, sent) * link.packet_bits)
        if not link.differentiable or link.may_be_rivals:
            senders.set(link.key("features"), features.detach().float())
        if self._actors[link.receiver].record:
            senders.set((keys.MESSAGE, link.to_name), messages[..., : link.channel.size].detach())

    def _record_hearing(
        self, links: list[Link], parts: list[delayed.Said], features: Tensor, end: End, air: Air
    ) -> None:
        link, inbox = links[0], inbox_of(links, parts)
        listeners, (_, arrived) = (
            self._data.get(link.receiver),
            hearing.arrivals(link, features, inbox, air),
        )
        by_link = blank(arrived, end.mask).split([sent.shape[-1] for _, sent in parts], -1)
        for each, own in zip(links, by_link, strict=True):
            listeners.set((keys.ARRIVED, each.from_name), own)
        if isinstance(link.channel, Attention):
            allowed = hearing.allowed(link, inbox, arrived)
            weights = blank(link.channel.weights(features, end.place, inbox, allowed), end.mask)
            listeners.set((keys.ATTENTION, link.from_name), weights.detach())
