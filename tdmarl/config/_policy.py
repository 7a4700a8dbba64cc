"""From a config to its policy: actors, their links, and whoever else plays."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from tdmarl._utils import construct, described, load_plugin
from tdmarl.comm_models import Actor, Graph, SuperAgent
from tdmarl.config._algorithm_options import DECLARED, algorithm_class
from tdmarl.config._config import Config
from tdmarl.config._group_config import CHANNELS, GroupConfig, is_run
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
        _link(actor, actors, given, () if group in fixed else fixed)
        actor.requires_grad_(not given.frozen and group not in fixed)
    substitutes = [
        Substitute(env, [group], _player(env, config, group, options))
        for group in options
        if group not in actors
    ]
    for (group, _), agents in agents_with_policies(env.group_map, config).items():
        own = options | {group: config.for_group(agents[0])}
        substitutes.append(Substitute(env, agents, _player(env, config, group, own)))
    if not substitutes and not fixed:
        return SuperAgent(actors.values())
    return Lineup(env, actors.values(), substitutes, fixed)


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
    actor = kind.actor_for(env, group, encoders=encoders(options), **declared)
    if not isinstance(actor, Actor):
        raise UsageError(f"{kind.__name__}.build_actor gave {described(actor)}; return an Actor")
    return actor


def _player(
    env: EnvBase, config: Config, group: str, options: Mapping[str, GroupConfig]
) -> nn.Module:
    if (name := options[group].policy) == "random":
        return RandomPolicy(env, group)
    if not is_run(name):
        script = load_plugin(str(name), "policy")
        return ScriptedPolicy(env, group, script() if isinstance(script, type) else script)
    _link(actor := _actor(env, config, group, options), {group: actor}, options[group], ())
    return actor


def algorithm_options(config: Config, own: GroupConfig) -> dict[str, Any]:
    given = {name: getattr(own, name) for name in DECLARED} | {
        "unit": "agent_steps" if config.batch.unit == "agent_steps" else "env_steps",
        "credit_after_exit": config.credit_after_exit,
        "team": config.team,
    }
    declared = algorithm_class(own.algo).options()
    return {name: value for name, value in given.items() if name in declared} | own.algo_kwargs


def encoders(options: Mapping[str, GroupConfig]) -> dict[str, Any]:
    return {
        group: functools.partial(
            construct,
            load_plugin(own.encoder, "encoder", nn.Module),
            "encoder_kwargs",
            own.encoder_kwargs,
        )
        for group, own in options.items()
        if own.encoder is not None
    }


def heard_by(group: str, slots: Mapping[str, int], options: GroupConfig) -> list[list[str]]:
    """The senders of each of a group's channels, in the order of its links."""
    heard = [g for g in (sorted(slots) if options.hears is None else options.hears) if g in slots]
    as_one = [g for g in options.hears_as_one if g in heard]
    each = [[g] for g in heard if g not in as_one] + [as_one] * bool(as_one)
    if options.comm == "concat" and slots[group] == 1:
        each = [senders for senders in each if senders != [group]]
    return [] if options.comm == "none" else each


def _link(actor: Actor, actors: Mapping[str, Actor], options: GroupConfig, fixed: Any) -> None:
    delay = options.comm == "dial" and actor.memory is not None
    for senders in heard_by(actor.group, {g: x.slots for g, x in actors.items()}, options):
        actor.listen_to(
            [actors[group] for group in senders],
            _channel(options),
            differentiable=[g for g in senders if g not in (*options.detach, *fixed)],
            credit=options.comm_credit,
            rounds=options.rounds,
            delay=delay if options.comm_delay is None else options.comm_delay,
            message_loss=options.message_loss,
        )


def _channel(options: GroupConfig) -> nn.Module:
    kind = CHANNELS.get(options.comm) or load_plugin(options.comm, "comm", nn.Module)
    given = dict(options.comm_kwargs)
    if kind is Graph and given.keys().isdisjoint(("radius", "neighbours", "adjacency")):
        given["neighbours"] = 3
    if options.message_size is not None:
        given["size"] = options.message_size
    return construct(kind, "comm_kwargs", given)
