"""The part of a pass that delayed links need.

A packet waits in its sender's queue, which is part of that agent's memory. A row that starts a
minibatch hears packets from rows that aren't in it. So each row keeps the inputs of the steps
before, from which those packets are made again, with gradients. `team` is the `Pass` that these
functions work for.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from tdmarl import keys
from tdmarl.comm_models._hearing import burst_name
from tdmarl.comm_models._link import End, Link, as_packets, bundles, merged
from tdmarl.comm_models._memory import Timeline
from tdmarl.comm_models._radio import Air
from tdmarl.masks import acting, blank

OWN_STATE, _BEFORE = ("actor",), "before"
_INPUTS = (
    *(keys.OBSERVATION, (keys.RAW, keys.OBSERVATION), keys.ALIVE, keys.MASK, keys.IS_INIT),
    *(keys.CAN_SPEAK, keys.CAN_HEAR, keys.SILENT),
)

Said = tuple[Tensor, Tensor]  # messages, and who sent one


class _Echo(NamedTuple):
    """A delayed link's messages from `age` steps before the rows."""

    link: Link
    sender: str
    age: int


class Queue:
    """The packets that a link's senders have sent in the latest steps, newest first.

    A packet's last entry is its delay, or 0 if nothing was sent. `echoes` are the same messages
    with gradients.
    """

    def __init__(self, link: Link, time: Timeline, like: Tensor, echoes: Sequence[Tensor]) -> None:
        self._link, self._time, self._keeps = link, time, time.keeps(link.sender)
        size = link.channel.packet_size + 1
        start = time.start(link.sender, _mail_name(link), link.longest_delay * size, like)
        self._packets = list(start.split(size, -1))
        for age, echo in enumerate(echoes):
            self._packets[age] = self._packets[age] + F.pad(echo - echo.detach(), (0, 1))
        self._history: list[list[Tensor]] = []

    def pop(self, newest: Said | None = None) -> Said:
        """Start a step. Of a sender's packets that arrive together, only the newest is heard."""
        keeps = self._keeps[len(self._history)]
        self._packets = [blank(packet, keeps) for packet in self._packets]
        due = torch.zeros_like(self._packets[0])
        for age in range(len(self._packets), max(self._link.shortest_delay, 1) - 1, -1):
            packet = self._packets[age - 1]
            due = packet.where(packet[..., -1:] == age, due)
        if newest is not None:
            due = as_packets(*newest).where(newest[1][..., None], due)
        return due[..., :-1], due[..., -1] > 0

    def push(self, said: Said, delay: Tensor | None) -> None:
        """End a step."""
        self._packets = [_stamped(self._link, said, delay), *self._packets[:-1]]
        self._history.append(self._packets)

    def finish(self) -> None:
        if self._time.keeps_states:
            states = [torch.cat(packets, -1) for packets in self._history]
            self._time.finish(self._link.sender, _mail_name(self._link), states)


def _mail_name(link: Link) -> tuple[str, ...]:
    """The name of its queue, among the senders' states."""
    return "mail", link.to_name


def _stamped(link: Link, said: Said, delay: Tensor | None) -> Tensor:
    return as_packets(said[0], said[1] * (link.longest_delay if delay is None else delay))


def replace_newest(link: Link, senders: TensorDictBase, said: Said, delay: Tensor | None) -> None:
    """Put other packets at the front of the queue that a step has ended with."""
    key, newest = (keys.NEXT_MEMORY, *_mail_name(link)), _stamped(link, said, delay).detach()
    senders.set(key, torch.cat([newest.float(), senders.get(key)[..., newest.shape[-1] :]], -1))


def arriving(queue: Queue, time: Timeline, said: Said, delay: Tensor | None) -> Said:
    """What arrives at each step, on a link whose messages don't feed the memory."""
    steps = []
    for messages, sent, own in zip(*map(time.split, (*said, delay)), strict=True):
        steps.append(queue.pop(None if own is None else (messages, sent & (own == 0))))
        queue.push((messages, sent), own)
    queue.finish()
    return time.join([x for x, _ in steps]), time.join([x for _, x in steps])


def step_together(
    team: Any, time: Timeline, links: list[Link], encoded: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The features of the groups on `links` after hearing and remembering, step by step."""

    def by_step(kind: Any, whole: Any) -> list[Any]:
        return [kind(*parts) for parts in zip(*map(time.split, whole), strict=True)]

    like, queues = next(iter(encoded.values())), team._queues
    memories = {g: team._actors[g].memory for g in encoded}
    memories = {g: memory for g, memory in memories.items() if memory is not None}
    keeps = {g: time.keeps(g) for g in memories}
    acts = {g: time.split(acting(team._data.get(g))) for g in memories}
    inputs = {g: time.split(x) for g, x in encoded.items()}
    states = {g: time.start(g, OWN_STATE, m.size, like) for g, m in memories.items()}
    speakers = {k: by_step(End, team._speakers(k)) for k in links}
    hearing = [
        (own, by_step(End, team._listeners(own)), by_step(Air, team._air(own)))
        for own in bundles(links)
    ]
    stored = {k: time.split(team._stored(k)) for k in links}
    overheard = {k: time.split(team._overheard(k)) for k in links}
    outputs: dict[str, list[Tensor]] = {g: [] for g in encoded}
    history = []
    for t in range(len(time.split(like))):
        for group in encoded:
            x = inputs[group][t]
            heard = [
                team._hear(own, x, ends[t], [queues[link].pop() for link in own], air[t])
                for own, ends, air in hearing
                if own[0].receiver == group
            ]
            x = team._actors[group].mix(-1, x, heard) if heard else x
            if group in memories:
                state = blank(states[group], keeps[group][t])
                x, states[group] = memories[group](x, state, acts[group][t])
            outputs[group].append(x)
        for link in links:
            features = outputs[link.sender][t] if stored[link][t] is None else stored[link][t]
            messages, sent = team._send(link, features, speakers[link][t])
            team._said[link] = merged(messages, sent, overheard[link][t])
            queues[link].push(team._said[link], speakers[link][t].delay)
        history.append(dict(states))
    for group in states:
        time.finish(group, OWN_STATE, [then[group] for then in history])
    for link in links:
        queues[link].finish()
    return {group: time.join(steps) for group, steps in outputs.items()}


def _behind(team: Any) -> tuple[list[Link], list[str]]:
    """The links and the groups on which a delayed message may depend."""
    last = max(link.round for link in team._links if link.longest_delay)
    links = [link for link in team._links if link.round <= last]
    return links, list(dict.fromkeys(g for link in links for g in (link.sender, link.receiver)))


def keep_inputs(team: Any, time: Timeline) -> None:
    """Pass all that this step's delayed messages were made of on to the next rows."""
    links, groups = _behind(team)
    for group in groups:
        agents = team._data.get(group)
        own = [link for link in links if link.sender == group]
        heard = [link for link in links if link.receiver == group]
        states = OWN_STATE, *map(_mail_name, own), *map(burst_name, heard)
        names = [*_INPUTS, *(key for link in links for key in link.entries)]
        names += [(keys.MEMORY, *name) for name in states]
        names += [x.key(what) for x in own for what in ("noise", "static", "delay", "features")]
        names += [(keys.COMM, "loss", link.from_name) for link in heard]
        newer = agents.select(*names, strict=False).apply(torch.clone)  # vmap refuses its own clone
        if keys.IS_INIT not in newer:
            newer.set(keys.IS_INIT, ~time.keeps(group)[0].unsqueeze(-1))
        for age in range(1, max(link.longest_delay for link in links) + 1):
            older = time.carried(group, name := (_BEFORE, str(age)))
            if older is None or set(older.keys(True, True)) != set(newer.keys(True, True)):
                older = newer.apply(torch.zeros_like)
            agents.set((keys.MEMORY, *name), older)
            agents.set((keys.NEXT_MEMORY, *name), newer)
            newer = older.copy()


def echoes(team: Any, time: Timeline) -> dict[Link, list[Tensor]]:
    """The messages under way at the first step, made again so that their senders can learn."""
    links, groups = _behind(team)
    found: dict[Link, list[Tensor]] = {}
    for age in range(1, max(link.longest_delay for link in links) + 1):
        inputs = {group: time.carried(group, (_BEFORE, str(age))) for group in groups}
        if team._writes or not torch.is_grad_enabled() or any(x is None for x in inputs.values()):
            break
        rows = time.first(team._data.select(*groups).empty())
        for group, entries in inputs.items():
            rows.set(group, time.first(entries))
        earlier = type(team)([], rows, writes=False)
        earlier._actors = {g: team._actors[g] for g in groups if g in team._actors}
        earlier._links, earlier._explore = links, team._explore
        earlier._run()
        for link in (link for link in links if link.longest_delay >= age):
            name, message = _Echo(link, link.sender, age), earlier._said[link][0]
            later = len(time.split(None)) - 1
            if link.by_sender:
                message = team._credited(name, earlier._messages[link][0])
                for _ in range(later):
                    team._credited(name, torch.zeros_like(message))
            found.setdefault(link, []).append(message)
            for choice in earlier._choices.get(link, ()):
                team._choices[name] = [choice, *[torch.zeros_like(choice)] * later]
    return found
