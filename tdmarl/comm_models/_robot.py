"""One agent's policy as a function of plain tensors, which can be exported."""

from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from tdmarl import keys
from tdmarl.comm_models import _robot_names as names
from tdmarl.comm_models._actor import Actor
from tdmarl.comm_models._channel import Inbox
from tdmarl.comm_models._link import Link, as_packets, bundles, inbox_of
from tdmarl.comm_models._local import check_decentralized, copies_needed
from tdmarl.masks import acting, blank

_STARTED, _MEMORY, _TRANSFORMS = "started", "memory", "transforms"

Tensors = dict[str, Tensor]


def by_name(entries: TensorDictBase) -> Tensors:
    """Nested keys are joined by dots."""
    return {k if isinstance(k, str) else ".".join(k): x for k, x in entries.items(True, True)}


class Robot(nn.Module):
    """From an observation, a state and the packets that arrived, to an action, packets and a state.

    It computes the whole step at each call. The packet of a round depends only on the packets of
    earlier rounds. So a robot calls it once for each round, to get that round's packet, and once
    more for its action and its next state.

    Args:
        actor: its group's.
        links: those of the whole team.
        seen: an example of one agent's raw entries.
        explore: it samples its actions.

    Attributes:
        incoming: the links that it hears.
        outgoing: those that it speaks on.
        needs_senders: the incoming links whose channel must know each packet's slot.
        needs_slot: it must know its own.
    """

    def __init__(
        self, actor: Actor, links: Sequence[Link], seen: TensorDictBase, *, explore: bool = False
    ) -> None:
        super().__init__()
        check_decentralized(actor)
        self.actor, self._seen, self._explore = actor, seen, explore
        self.incoming: list[Link] = list(actor.links)
        self.outgoing = [link for link in links if link.sender == actor.group]
        self._owned = nn.ModuleList(self.outgoing)
        self.needs_senders = [link for link in self.incoming if not link.channel.takes_lists]
        has_order = any(link in self.outgoing for link in self.needs_senders)
        self._copies = actor.slots if has_order else copies_needed(actor)
        self.needs_slot = self._copies > 1
        self._shapes: dict[str, torch.Size] = {}
        self._shapes = {name: x.shape for name, x in self._step(self.example(), {})[1].items()}

    def example(self, neighbours: int = 3) -> Tensors:
        """Inputs for the first step of an agent's episode."""
        inputs = {name: x.contiguous().clone() for name, x in by_name(self._seen).items()}
        inputs |= {names.SLOT: torch.tensor(0)} if self.needs_slot else {}
        inputs[names.STATE] = torch.zeros(sum(shape.numel() for shape in self._shapes.values()))
        for link in self.incoming:
            packet = _packed(link, torch.zeros(link.channel.packet_size))
            inputs[names.packets(link)] = packet.repeat(neighbours, 1)
            if link in self.needs_senders:
                inputs[names.senders(link)] = torch.arange(neighbours)
        return inputs

    def forward(self, inputs: Tensors) -> Tensors:
        parts = inputs[names.STATE].split([shape.numel() for shape in self._shapes.values()])
        pairs = zip(self._shapes.items(), parts, strict=True)
        outputs, state = self._step(inputs, {name: x.view(shape) for (name, shape), x in pairs})
        return outputs | {
            names.NEXT_STATE: torch.cat([state[name].flatten() for name in self._shapes])
        }

    def _step(self, inputs: Mapping[str, Tensor], before: Tensors) -> tuple[Tensors, Tensors]:
        """Layers that differ by slot get a copy of this agent in each, and its own is picked."""
        actor, slot = self.actor, inputs.get(names.SLOT, torch.tensor(0))

        def own(x: Tensor) -> Tensor:
            return x.index_select(0, slot[None])[0] if self.needs_slot else x[0]

        agents, sight = self._agents(inputs, before.get(_STARTED, torch.zeros(1)) > 0), None
        if actor.lens is not None and actor.lens.applies_to(agents):
            sight = actor.lens.see_alone(agents, before.get(_TRANSFORMS), actor.entries)
            agents = sight.agents[0]
        outputs, state, echoes = dict[str, Tensor](), {_STARTED: torch.ones(1)}, dict(before)

        def speak(round: int, hidden: Tensor) -> None:
            for link in (link for link in self.outgoing if link.round == round):
                messages, sent = link.send(hidden, link.plain_speakers(agents))
                agents.set((keys.MESSAGE, link.to_name), messages[:, : link.channel.size])
                outputs[names.packet(link)] = _packed(link, own(messages))
                if _hears_itself(link):  # its own packet doesn't travel, but is just as late
                    packet, name = own(as_packets(messages, sent))[None], names.packet(link)
                    if steps := link.shortest_delay:
                        queue = before.get(name, packet.new_zeros(steps, packet.shape[-1]))
                        state[name] = torch.cat([packet, queue])[:steps]
                    else:
                        echoes[name] = packet

        def listen(round: int, hidden: Tensor) -> Tensor:
            heard = [
                self._hear(bundle, hidden, agents, inputs, echoes, slot)
                for bundle in bundles(link for link in self.incoming if link.round == round)
            ]
            return actor.mix(round, hidden, heard) if heard else hidden

        hidden = listen(-1, actor.net.hidden(actor.observe(agents)))
        if actor.memory is not None:
            memory = before.get(_MEMORY, torch.zeros(actor.memory.size)).repeat(self._copies, 1)
            hidden, memory = actor.memory(hidden, memory, acting(agents))
            state[_MEMORY] = own(memory)
        speak(-1, hidden)
        for round in range(1 + max((x.round for x in self.incoming + self.outgoing), default=-1)):
            speak(round, hidden)
            hidden = listen(round, hidden)
        actor.choose(actor.net.output(hidden), agents, self._explore)
        if sight is not None and actor.lens is not None:
            chosen = agents.unsqueeze(0)
            past = actor.lens.act(sight._replace(agents=chosen), taken := chosen.empty())
            agents, state = taken[0], state | ({} if past is None else {_TRANSFORMS: past})
        action = {name: own(x) for name, x in by_name(agents.select(keys.ACTION)).items()}
        return action | outputs, state

    def _agents(self, inputs: Mapping[str, Tensor], has_started: Tensor) -> TensorDictBase:
        yes = torch.tensor(True)
        entries = {keys.ALIVE: yes, keys.MASK: yes, keys.IS_INIT: ~has_started}
        pairs = zip(self._seen.keys(True, True), by_name(self._seen), strict=True)
        entries |= {key: inputs[name] for key, name in pairs}
        copies = {key: x.expand(self._copies, *x.shape).clone() for key, x in entries.items()}
        return TensorDict(copies, [self._copies])

    def _hear(
        self,
        bundle: list[Link],
        hidden: Tensor,
        agents: TensorDictBase,
        inputs: Mapping[str, Tensor],
        echoes: Tensors,
        slot: Tensor,
    ) -> Tensor:
        first, parts = bundle[0], []
        for link in bundle:
            # Row 0 is for its own packet, so no tensor is empty if nothing has arrived.
            packets = inputs[names.packets(link)]
            packets = torch.cat([packets.new_zeros(1, packets.shape[-1]), packets])
            messages = packets if link.quantizer is None else link.quantizer.unpacked(packets)
            sent = torch.arange(packets.shape[0]) > 0
            messages = blank(messages, sent)
            if link in self.outgoing and (echo := echoes.get(names.packet(link))) is not None:
                messages = messages.where(sent[:, None], echo[-1, :-1])
                sent = sent | (echo[-1, -1] > 0)
            if link in self.needs_senders:
                senders = torch.cat([slot[None], inputs[names.senders(link)]])
                slots = torch.arange(self.actor.senders[link.sender].slots)
                places = ((slots[:, None] == senders) & sent).float()
                messages, sent = places @ messages, places.sum(-1) > 0
            parts.append((messages, sent))
        end = first.listeners(agents)
        if first in self.needs_senders:
            return first.hear(hidden, end, inbox_of(bundle, parts))
        messages, sent = (torch.cat(each) for each in zip(*parts, strict=True))
        allowed = sent.expand(self._copies, -1)
        heard = first.channel.receive_from(hidden, end.place, Inbox(messages, sent, None), allowed)
        return first.merged(heard, hidden, end)


def _hears_itself(link: Link) -> bool:
    return link.sender == link.receiver and (link.channel.self_edge or not link.channel.takes_masks)


def _packed(link: Link, message: Tensor) -> Tensor:
    return message if link.quantizer is None else link.quantizer.packed(message)
