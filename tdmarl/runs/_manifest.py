"""Describing an exported robot's inputs, outputs and packets, as JSON."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torchrl.data import Bounded, Categorical, MultiCategorical
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import JSON, innermost
from tdmarl.comm_models import Attention, Link, Robot
from tdmarl.comm_models import robot_names as names
from tdmarl.masks import groups_in
from tdmarl.runs._programs import dtype_name

_ENV_UNITS, _FLAG, _NONE = "the env's own, before any transform", "true or false", "none"
_KNOWN = {  # by the first part of a name: the unit, and the meaning
    keys.OBSERVATION: (_ENV_UNITS, "What the agent observes."),
    keys.POSITION: (_ENV_UNITS, "Where the agent is."),
    keys.ACTION_MASK: (_FLAG, "The actions that are legal."),
    keys.MASK: (_FLAG, "The agent acts at this step. Otherwise it only listens and speaks."),
    keys.CAN_SPEAK: (_FLAG, "The agent may speak. Send no packet if it may not."),
    keys.CAN_HEAR: (_FLAG, "The agent may listen."),
    names.SLOT: ("index", "The agent's place in the list of its group's agents, from 0."),
    names.STATE: (_NONE, "Zeros when the agent starts, and then the previous step's next_state."),
    keys.ACTION: (_ENV_UNITS, "What to do. Take it from the step's last call."),
    names.NEXT_STATE: (_NONE, "The next step's state. Take it from the step's last call."),
}
_OF_THE_ENV = _ENV_UNITS, "The env's entry of this name."
_CODE = (
    "Bits fill each byte from its highest, and a number's highest bit is first. Level k of n is "
    "c / (1 - |c|), where c = (2k + 1) / n - 1. A number without bits is not sent."
)


def rounds_of(links: Iterable[Link]) -> int:
    """How often robots exchange packets within a step."""
    return max((link.round + 1 for link in links if not link.shortest_delay), default=0)


def described_link(link: Link) -> JSON:
    """When its packets are sent, their layout, and the settings of training."""
    channel, quantizer = link.channel, link.quantizer
    content = channel.packet_size - channel.position_size
    has_key = isinstance(channel, Attention) and content == 2 * channel.size
    sizes = {"value": channel.size, "key": channel.size} if has_key else {"message": content}
    sizes |= {"position": channel.position_size} if channel.position_size else {}
    widths = list(quantizer.widths) if quantizer else [32] * channel.packet_size
    fields = [{"name": "speaks", "bits": [1]}] if quantizer and channel.is_gated else []
    for name, size in sizes.items():
        fields.append({"name": name, "bits": widths[:size]})
        widths = widths[size:]
    return {
        "round": max(link.round, 0) + 1,
        "delay": link.shortest_delay,
        "bits": quantizer.bits if quantizer else 32 * channel.packet_size,
        "code": _CODE if quantizer else "Each number is a float32.",
        "fields": fields,
        "zeros_are_silence": channel.is_gated,
        "trained_with": vars(link.settings),
    }


def described_group(
    env: EnvBase, robot: Robot, outputs: Mapping[str, Tensor], links: Mapping[Link, JSON]
) -> JSON:
    """`outputs` are those of one call, and `links` has what `described_link` gave."""
    group = robot.actor.group
    inputs = {name: _entry(name, x) for name, x in robot.example().items()}
    results = {name: _entry(name, x) for name, x in outputs.items()}
    for link in robot.incoming:
        unit, shape = _packet_unit(link), ["neighbours", inputs[names.packets(link)]["shape"][1]]
        meaning = "The packets of other agents that arrived, at most one from each, in any order."
        source = {"group": link.sender, "output": names.packet(link)}
        inputs[names.packets(link)] |= {"shape": shape, "unit": unit, "meaning": meaning}
        inputs[names.packets(link)]["from"] = source
        if link in robot.needs_senders:
            meaning = f"The slot of the sender of each of {names.packets(link)}."
            inputs[names.senders(link)] |= {"shape": shape[:1], "unit": "index", "meaning": meaning}
    for link in robot.outgoing:
        meaning = f"What to send to the agents of group {link.receiver}."
        target = {"group": link.receiver, "input": names.packets(link)}
        results[names.packet(link)] |= {"unit": _packet_unit(link), "meaning": meaning}
        results[names.packet(link)] |= {"to": target, "packet": links[link]}
    specs = innermost(env).full_action_spec
    for key, spec in specs[group].items(True, True) if group in groups_in(specs) else ():
        entry = results.get(key if isinstance(key, str) else ".".join(key), {})
        if entry.get("shape") == list(spec.shape[2:]):
            entry |= _limits(spec)
    return {"agents": list(map(str, env.group_map[group])), "inputs": inputs, "outputs": results}


def _entry(name: str, value: Tensor) -> JSON:
    unit, meaning = _KNOWN.get(name.partition(".")[0], _OF_THE_ENV)
    return {
        "dtype": dtype_name(value),
        "shape": list(value.shape),
        "unit": unit,
        "meaning": meaning,
    }


def _packet_unit(link: Link) -> str:
    return _NONE if link.quantizer is None else "bytes"


def _limits(spec: Any) -> JSON:
    """Of an action, over all slots. A bound that isn't finite is left out."""
    if isinstance(spec, MultiCategorical):
        return {"unit": "index", "choices": spec.nvec.expand(spec.shape)[0].amax(0).tolist()}
    if isinstance(spec, Categorical):
        return {"unit": "index", "choices": int(spec.space.n)}
    if not isinstance(spec, Bounded):
        return {}
    low, high = (bound.expand(spec.shape)[0] for bound in (spec.space.low, spec.space.high))
    bounds = {"low": low.amin(0), "high": high.amax(0)}
    return {name: x.tolist() for name, x in bounds.items() if x.isfinite().all()}
