"""One forward pass for a team: all encode, remember and exchange, and then all decode."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.comm_models._attention import Attention
from tdmarl.comm_models._channel import Inbox
from tdmarl.comm_models._link import End, Link, bundles, inbox_of
from tdmarl.comm_models._memory import Timeline
from tdmarl.masks import acting, blank

_OWN_STATE = ("actor",)


class Pass:
    """Runs `actors`, and those that they must hear, on `data`.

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
        self._data, self._writes, self._explore = data, writes, explore
        self._wanted, self._traces = list(actors), traces
        self._actors = {actor.group: actor for actor in self._wanted}
        self._links: list[Link] = []
        self._probing, self.probes = probes, dict[Link, list[Tensor]]()
        self._messages, self._choices = dict[Link, list[Tensor]](), dict[Link, list[Tensor]]()
        waiting = list(self._wanted)
        for actor in waiting:
            for link in actor.links:
                self._links.append(link)
                if link.sender not in self._actors and self._stored(link) is None:
                    self._actors[link.sender] = actor.senders[link.sender]
                    waiting.append(actor.senders[link.sender])

    def outputs(self) -> dict[str, Tensor]:
        """The last layer's outputs, by group."""
        features, hidden = self._run()
        return {
            g: actor.outputs(features[g], hidden.get(g), self._data.get(g))
            for actor in self._wanted
            for g in [actor.group]
        }

    def hidden(self) -> dict[str, Tensor]:
        """The last layer's inputs, by group."""
        features, hidden = self._run()
        return {
            g: hidden[g] if g in hidden else actor.net.hidden(features[g])
            for actor in self._wanted
            for g in [actor.group]
        }

    def messages(self) -> list[tuple[Link, Tensor]]:
        """After a pass: `[*B, M, size]` for the links that learn from their senders' reward."""
        return [(link, self.joined(steps)) for link, steps in self._messages.items()]

    def choices(self) -> list[tuple[Link, Tensor]]:
        """Likewise `[*B, M]`, the log-probabilities of the channels' own random choices."""
        return [(link, self.joined(steps)[..., 0]) for link, steps in self._choices.items()]

    def joined(self, steps: Sequence[Tensor]) -> Tensor:
        is_whole = steps[0].ndim == self._data.ndim + 2
        return steps[0] if is_whole else torch.stack(list(steps), self._data.ndim - 1)

    def _run(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The encoded observations; and the hidden features of groups with a link or memory."""
        features = {g: actor.observe(self._data.get(g)) for g, actor in self._actors.items()}
        busy = {g for link in self._links for g in (link.sender, link.receiver)}
        hidden = {
            group: actor.net.hidden(features[group])
            for group, actor in self._actors.items()
            if group in busy or actor.memory is not None
        }
        if hidden:
            self._remember(hidden)
        for number in range(max((link.round for link in self._links), default=-1) + 1):
            heard: dict[str, list[Tensor]] = {}
            for links in bundles(link for link in self._links if link.round == number):
                heard.setdefault(links[0].receiver, []).append(self._exchange(links, hidden))
            hidden |= {g: self._actors[g].mix(number, hidden[g], h) for g, h in heard.items()}
        return features, hidden

    def _stored(self, link: Link) -> Tensor | None:
        """A detached sender's features as they were, whatever it has learned since."""
        if self._writes or link.differentiable:
            return None
        return self._data.get(link.sender).get(link.key("features"), None)

    def _ends(self, link: Link) -> tuple[End, End]:
        senders = self._data.get(link.sender)
        speakers = link.speakers(senders, draw=self._writes, explore=self._explore)
        return speakers, link.listeners(self._data.get(link.receiver))

    def _exchange(self, links: list[Link], hidden: dict[str, Tensor]) -> Tensor:
        parts = []
        for link in links:
            speakers, listeners = self._ends(link)
            features = hidden[link.sender] if (stored := self._stored(link)) is None else stored
            parts.append(self._send(link, features, speakers))
        return self._hear(links, hidden[links[0].receiver], listeners, parts)

    def _send(self, link: Link, features: Tensor, end: End) -> tuple[Tensor, Tensor]:
        messages, sent = link.send(features, end)
        self._record_sending(link, features, messages)
        if link.channel.sender_chooses and not self._writes:
            self._choices.setdefault(link, []).append(link.log_prob(features, end)[..., None])
        if not link.by_sender:
            return messages, sent
        self._messages.setdefault(link, []).append(messages)
        if not self._probing:
            return messages.detach(), sent
        self.probes.setdefault(link, []).append(torch.zeros_like(messages).requires_grad_())
        return messages + self.probes[link][-1], sent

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
                hidden[group] = time.recur(memory, group, _OWN_STATE, hidden[group])
        if late:
            hidden |= self._step_together(time, late, {g: hidden[g] for g in entwined})

    def _step_together(
        self, time: Timeline, links: list[Link], encoded: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        like = next(iter(encoded.values()))
        memories = {g: m for g in encoded if (m := self._actors[g].memory) is not None}
        keeps = {g: time.keeps(g) for g in {*memories, *(link.sender for link in links)}}
        acts = {g: time.split(acting(self._data.get(g))) for g in memories}
        inputs = {g: time.split(x) for g, x in encoded.items()}
        states = {g: time.start(g, _OWN_STATE, m.size, like) for g, m in memories.items()}
        # A message under way, with a last entry that is 1 if there is one.
        mail = {
            k: time.start(k.sender, ("mail", k.to_name), k.channel.packet_size + 1, like)
            for k in links
        }
        ends = {k: [list(map(End, *map(time.split, end))) for end in self._ends(k)] for k in links}
        stored = {k: time.split(self._stored(k)) for k in links}
        outputs: dict[str, list[Tensor]] = {g: [] for g in encoded}
        history = []
        for t in range(len(time.split(like))):
            for group in encoded:
                x, heard = inputs[group][t], []
                for own in bundles(link for link in links if link.receiver == group):
                    arrived = [blank(mail[link], keeps[link.sender][t]) for link in own]
                    parts = [(each[..., :-1], each[..., -1] > 0) for each in arrived]
                    heard.append(self._hear(own, x, ends[own[0]][1][t], parts))
                x = self._actors[group].mix(-1, x, heard) if heard else x
                if group in memories:
                    state = blank(states[group], keeps[group][t])
                    x, states[group] = memories[group](x, state, acts[group][t])
                outputs[group].append(x)
            for link in links:
                features = outputs[link.sender][t] if stored[link][t] is None else stored[link][t]
                messages, sent = self._send(link, features, ends[link][0][t])
                mail[link] = torch.cat([messages, sent.unsqueeze(-1)], -1)
            history.append((dict(states), dict(mail)))
        for group in states:
            time.finish(group, _OWN_STATE, [then[group] for then, _ in history])
        for link in mail:
            time.finish(link.sender, ("mail", link.to_name), [then[link] for _, then in history])
        return {group: time.join(steps) for group, steps in outputs.items()}

    def _records(self, features: Tensor) -> bool:
        return self._writes and features.shape[:-2] == self._data.shape

    def _record_sending(self, link: Link, features: Tensor, messages: Tensor) -> None:
        if not self._records(features):
            return
        senders = self._data.get(link.sender)
        if not link.differentiable:
            senders.set(link.key("features"), features.detach().float())
        if self._actors[link.receiver].record:
            senders.set((keys.MESSAGE, link.to_name), messages[..., : link.channel.size].detach())

    def _record_hearing(self, link: Link, features: Tensor, end: End, inbox: Inbox) -> None:
        wanted = self._actors[link.receiver].record and self._records(features)
        if wanted and isinstance(link.channel, Attention):
            weights = blank(link.channel.weights(features, end.place, inbox), end.mask)
            self._data.get(link.receiver).set((keys.ATTENTION, link.from_name), weights.detach())
