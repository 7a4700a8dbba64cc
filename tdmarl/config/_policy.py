"""From a config to its policy: actors, their links, and whoever else plays."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from tdmarl._utils import construct, decoded, described, load_plugin
from tdmarl.comm_models import Actor, LinkConfig, SuperAgent, completed
from tdmarl.config._algorithm_options import DECLARED, algorithm_class
from tdmarl.config._config import Config
from tdmarl.config._group_config import CHANNELS, GroupConfig, is_run
from tdmarl.config._guests import as_seen_by, guest_lens
from tdmarl.config._part_defaults import defaults_of
from tdmarl.errors import UsageError, check_choice
from tdmarl.league import Lineup, RandomPolicy, ScriptedPolicy, Substitute


def build_policy(env: EnvBase, config: Config) -> SuperAgent:
    """With new weights, also for those that a run's `policy` plays."""
    options = {group: config.for_group(group) for group in env.group_map}
    fixed = [group for group, own in options.items() if is_run(own.policy)]
    actors = {
        group: _actor(env, config, group, options)
        for group, own in options.items()
        if own.policy is None or group in fixed
    }
    for group, actor in actors.items():
        given = options[group]
        credited = () if isinstance(given.comm_credit, str) else given.comm_credit
        for name in (*(given.hears or ()), *given.detach, *given.hears_as_one, *credited):
            check_choice("group", name, options)
        link = link_of(group, {g: x.slots for g, x in actors.items()}, options)
        given = dataclasses.replace(given, link=link)
        _link(env, actor, actors, given, () if group in fixed else fixed)
        actor.requires_grad_(not given.frozen and group not in fixed)
    substitutes = [
        Substitute(env, [group], _player(env, config, group, options))
        for group in options
        if group not in actors
    ]
    substitutes += _for_single_agents(env, config, actors, options)
    if not substitutes and not fixed:
        return SuperAgent(actors.values())
    return Lineup(env, actors.values(), substitutes, fixed)


def _for_single_agents(
    env: EnvBase, config: Config, actors: Mapping[str, Actor], options: Mapping[str, GroupConfig]
) -> list[Substitute]:
    """One hears another group through its teammate from the same run, if that plays there."""
    players = [
        (agents, own, _player(env, config, group, {**options, group: own}))
        for (group, _), agents in agents_with_policies(env.group_map, config).items()
        for own in [config.for_group(agents[0])]
    ]
    guests = [(own, player) for _, own, player in players if isinstance(player, Actor)]
    for own, guest in guests:
        # Copies, so that a guest isn't among the listeners that train an actor's messages.
        hosts = {group: copy.copy(actor) for group, actor in actors.items()}
        for host in hosts.values():
            host.listeners = {}
        team = {x.group: x for theirs, x in guests if theirs.policy == own.policy}
        heard = (hosts | team if own.saved_as else {}) | {guest.group: guest}
        _link(env, guest, heard, own, heard.keys() - {guest.group})
    return [Substitute(env, agents, player) for agents, _, player in players]


def agents_with_policies(
    group_map: Mapping[str, list[str]], config: Config
) -> dict[tuple[str, str], list[str]]:
    """The agents that `per_group` names, by their group and by what plays them."""
    group_of = {agent: group for group, agents in group_map.items() for agent in agents}
    found: dict[tuple[str, str], list[str]] = {}
    for name, own in config.per_group.items():
        if name not in group_map:
            check_choice("group or agent", name, [*group_map, *group_of])
            found.setdefault((group_of[name], repr(sorted(own.items()))), []).append(name)
    return found


def _actor(env: EnvBase, config: Config, group: str, options: Mapping[str, GroupConfig]) -> Actor:
    kind, given = algorithm_class(options[group].algo), algorithm_options(config, options[group])
    declared = {name: value for name, value in given.items() if name in kind.options()}
    lens, saved_as = None, options[group].saved_as
    if saved_as is not None and is_run(options[group].policy):
        env = as_seen_by(lens := guest_lens(env, group, saved_as), env, saved_as)
    with defaults_of(options[group].defaults_version).applied():
        actor = kind.actor_for(env, group, encoders=encoders(options), **declared)
    if not isinstance(actor, Actor):
        raise UsageError(f"{kind.__name__}.build_actor gave {described(actor)}; return an Actor")
    actor.lens = lens
    return actor


def _player(
    env: EnvBase, config: Config, group: str, options: Mapping[str, GroupConfig]
) -> nn.Module:
    if (name := options[group].policy) == "random":
        return RandomPolicy(env, group)
    if not is_run(name):
        script = load_plugin(str(name), "policy")
        return ScriptedPolicy(env, group, script() if isinstance(script, type) else script)
    return _actor(env, config, group, options)


def algorithm_options(config: Config, own: GroupConfig) -> dict[str, Any]:
    given = {name: getattr(own, name) for name in DECLARED} | {
        "unit": "agent_steps" if config.batch.unit == "agent_steps" else "env_steps",
        "credit_after_exit": config.credit_after_exit,
        "team": config.team,
        "plays_itself": bool(config.self_play.pool),
    }
    declared = algorithm_class(own.algo).options()  # first, as its file may define the types
    return {name: value for name, value in given.items() if name in declared} | decoded(
        own.algo_kwargs
    )


def encoders(options: Mapping[str, GroupConfig]) -> dict[str, Any]:
    return {
        group: functools.partial(
            construct,
            load_plugin(own.encoder, "encoder", nn.Module),
            "encoder_kwargs",
            decoded(own.encoder_kwargs),
        )
        for group, own in options.items()
        if own.encoder is not None
    }


def heard_by(group: str, slots: Mapping[str, int], options: GroupConfig) -> list[list[str]]:
    """The senders of each of a group's channels, in the order of its links."""
    heard = [g for g in (sorted(slots) if options.hears is None else options.hears) if g in slots]
    as_one = [g for g in options.hears_as_one if g in heard]
    each = [[g] for g in heard if g not in as_one] + [as_one] * bool(as_one)
    if (options.comm == "concat" or options.link.bits) and slots[group] == 1:
        each = [senders for senders in each if senders != [group]]
    return [] if options.comm == "none" else each


def link_of(group: str, slots: Mapping[str, int], options: Mapping[str, GroupConfig]) -> LinkConfig:
    """A group's link, with the bits of one packet. A saved policy has those already.

    A sender has a packet for each group that hears it, and these share its bits equally.
    """
    link = options[group].link
    if link.bits is None or options[group].policy:
        return link
    heard = {g: [x for own in heard_by(g, slots, options[g]) for x in own] for g in slots}
    packets = max((sum(x in own for own in heard.values()) for x in heard[group]), default=1)
    return dataclasses.replace(link, bits=bits_each(link.bits, packets))


def bits_each(bits: int, packets: int) -> int:
    if bits < packets:
        raise UsageError(
            f"link.bits is {bits}, and an agent sends a packet to each of {packets} groups; raise "
            "it, or use hears to let fewer groups listen"
        )
    return bits // packets


def _link(
    env: EnvBase, actor: Actor, actors: Mapping[str, Actor], options: GroupConfig, fixed: Any
) -> None:
    for senders in heard_by(actor.group, {g: x.slots for g, x in actors.items()}, options):
        actor.listen_to(
            [actors[group] for group in senders],
            _channel(env, actor.group, options),
            differentiable=[g for g in senders if g not in (*options.detach, *fixed)],
            credit=options.comm_credit,
            rounds=options.rounds,
            link=completed(options.link, options.comm_delay, options.message_loss),
        )


def _channel(env: EnvBase, group: str, options: GroupConfig) -> nn.Module:
    kind = CHANNELS.get(options.comm) or load_plugin(options.comm, "comm", nn.Module)
    given = decoded(dict(options.comm_kwargs))
    given = defaults_of(options.defaults_version).channel_arguments(kind, given, env, group)
    if options.message_size is not None:
        given["size"] = options.message_size
    if options.comm == "attention":
        given["heads"] = heads_of(options)
    return construct(kind, "comm_kwargs", given)


def heads_of(options: GroupConfig) -> int | None:
    """The number of attention heads in the group's channel, or `None` for another kind of channel.

    A message size that the user gives may be too small for four heads, so it gets two.
    """
    if options.comm not in ("attention", "graph"):
        return None
    is_sized = options.message_size is not None or "size" in options.comm_kwargs
    is_plain = options.comm == "attention" and not is_sized
    usual = defaults_of(options.defaults_version).attention_heads if is_plain else 2
    return options.comm_kwargs.get("heads", usual)
