"""The part of a pass that delayed links need: their messages reach the next step's memory.

A row that starts a minibatch hears messages from a row that isn't in it. So each row keeps the
inputs of the step before, from which those messages are made again, with gradients. `team` is the
`Pass` that these functions work for.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tdmarl import keys
from tdmarl.comm_models._link import End, Link, as_packets, bundles, mail_name, merged
from tdmarl.comm_models._memory import Timeline
from tdmarl.masks import acting, blank

OWN_STATE, BEFORE = ("actor",), ("before",)
_INPUTS = (
    *(keys.OBSERVATION, (keys.RAW, keys.OBSERVATION), keys.ALIVE, keys.MASK, keys.IS_INIT),
    *(keys.CAN_SPEAK, keys.CAN_HEAR, keys.SILENT),
)


class _Echo(NamedTuple):
    """A delayed link's messages from the step before the rows."""

    link: Link
    sender: str


def step_together(
    team: Any, time: Timeline, links: list[Link], encoded: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The features of the groups on `links` after hearing and remembering, step by step."""
    like = next(iter(encoded.values()))
    memories = {g: team._actors[g].memory for g in encoded}
    memories = {g: memory for g, memory in memories.items() if memory is not None}
    keeps = {g: time.keeps(g) for g in {*memories, *(link.sender for link in links)}}
    acts = {g: time.split(acting(team._data.get(g))) for g in memories}
    inputs = {g: time.split(x) for g, x in encoded.items()}
    states = {g: time.start(g, OWN_STATE, m.size, like) for g, m in memories.items()}
    mail = {k: time.start(k.sender, mail_name(k), k.channel.packet_size + 1, like) for k in links}
    for link, echo in _echoes(team, time, links, list(encoded)).items():
        mail[link] = mail[link] + F.pad(echo - echo.detach(), (0, 1))
    ends = {
        k: [
            [End(*parts) for parts in zip(*map(time.split, end), strict=True)]
            for end in (team._speakers(k), k.listeners(team._data.get(k.receiver)))
        ]
        for k in links
    }
    stored = {k: time.split(team._stored(k)) for k in links}
    overheard = {k: time.split(team._overheard(k)) for k in links}
    outputs: dict[str, list[Tensor]] = {g: [] for g in encoded}
    history = []
    for t in range(len(time.split(like))):
        for group in encoded:
            x, heard = inputs[group][t], []
            for own in bundles([link for link in links if link.receiver == group]):
                arrived = [blank(mail[link], keeps[link.sender][t]) for link in own]
                parts = [(each[..., :-1], each[..., -1] > 0) for each in arrived]
                heard.append(team._hear(own, x, ends[own[0]][1][t], parts))
            x = team._actors[group].mix(-1, x, heard) if heard else x
            if group in memories:
                state = blank(states[group], keeps[group][t])
                x, states[group] = memories[group](x, state, acts[group][t])
            outputs[group].append(x)
        for link in links:
            features = outputs[link.sender][t] if stored[link][t] is None else stored[link][t]
            messages, sent = team._send(link, features, ends[link][0][t])
            team._said[link] = merged(messages, sent, overheard[link][t])
            mail[link] = as_packets(*team._said[link])
        history.append((dict(states), dict(mail)))
    for group in states:
        time.finish(group, OWN_STATE, [then[group] for then, _ in history])
    for link in mail:
        time.finish(link.sender, mail_name(link), [then[link] for _, then in history])
    if time.is_one_new_step and any(team._learns(link) for link in links):
        for group in encoded:
            _keep_inputs(team, time, group, links)
    return {group: time.join(steps) for group, steps in outputs.items()}


def _keep_inputs(team: Any, time: Timeline, group: str, links: list[Link]) -> None:
    """Pass all that a group's delayed messages were made of on to the next row."""
    agents = team._data.get(group)
    own = [link for link in links if link.sender == group]
    names = [*_INPUTS, *(key for link in links for key in link.channel.entries)]
    names += [(keys.MEMORY, *name) for name in (OWN_STATE, *map(mail_name, own))]
    names += [link.key(what) for link in own for what in ("noise", "features")]
    inputs = agents.select(*names, strict=False).apply(torch.clone)  # vmap refuses its own clone
    if keys.IS_INIT not in inputs:
        inputs.set(keys.IS_INIT, ~time.keeps(group)[0].unsqueeze(-1))
    before = time.carried(group, BEFORE)
    agents.set((keys.MEMORY, *BEFORE), inputs.apply(torch.zeros_like) if before is None else before)
    agents.set((keys.NEXT_MEMORY, *BEFORE), inputs)


def _echoes(team: Any, time: Timeline, links: list[Link], groups: list[str]) -> dict[Link, Tensor]:
    """The messages that the first step hears, made again so that their senders can learn."""
    involved = list(dict.fromkeys([*groups, *(link.sender for link in links)]))
    inputs = {group: time.carried(group, BEFORE) for group in involved}
    if team._writes or not torch.is_grad_enabled() or any(x is None for x in inputs.values()):
        return {}
    rows = time.first(team._data.select(*involved).empty())
    for group, entries in inputs.items():
        rows.set(group, time.first(entries))
    earlier = type(team)([], rows, writes=False)
    earlier._links, earlier._actors = links, {g: team._actors[g] for g in groups}
    earlier._explore = team._explore
    earlier.start()
    echoes = {}
    for link in links:
        if link.by_sender:
            name, (message,) = _Echo(link, link.sender), earlier._messages[link]
            echoes[link] = team._credited(name, message)
            for _ in time.split(None)[1:]:
                team._credited(name, torch.zeros_like(message))
        else:
            echoes[link] = earlier._said[link][0]
        for choice in earlier._choices.get(link, ()):
            later = [torch.zeros_like(choice) for _ in time.split(None)[1:]]
            team._choices[_Echo(link, link.sender)] = [choice, *later]
    return echoes
