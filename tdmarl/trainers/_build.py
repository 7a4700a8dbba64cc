"""From a config to the env and the policy that it describes."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn
from torchrl.envs import EnvBase

from tdmarl._errors import UsageError, check_choice
from tdmarl.comm_models import (
    DIAL,
    Actor,
    Attention,
    CommNet,
    Concat,
    DeterministicActor,
    Graph,
    IC3Net,
    QActor,
    SuperAgent,
)
from tdmarl.envs._make import build, is_vectorised
from tdmarl.envs._options import Options, checked_device
from tdmarl.trainers._config import Config
from tdmarl.trainers._group_config import Q_LEARNING, GroupConfig

_CHANNELS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Concat, CommNet, IC3Net, Attention, Graph, DIAL)
}


def derived_seed(seed: int, purpose: object) -> int:
    """A hash, so that runs with neighbouring seeds share no env, nor a run with its evaluation."""
    words = [seed] if purpose == "training" else [seed, *str(purpose).encode()]
    return int(np.random.SeedSequence(words).generate_state(1)[0]) // 2


def env_count(config: Config) -> int:
    """How many envs step together, unless the source fixes that."""
    usual = 256 if is_vectorised(config.env) else 16
    return config.num_envs or min(usual, config.batch.size or usual)


def build_env(config: Config, seed: int, at_most: int | None = None) -> EnvBase:
    """`at_most` lowers the number of envs, unless the source fixes it, and leaves them eager."""
    num_envs = env_count(config)
    env_kwargs = dict(config.env_kwargs)
    options = Options(
        num_envs=min(num_envs, at_most or num_envs),
        exact=config.num_envs is not None and at_most is None,
        seed=seed,
        device=checked_device(config.device),
        max_agents=config.max_agents,
        groups=config.groups,
        compile=config.compile and at_most is None,
        info_keys=env_kwargs.pop("info_keys", ()),
        with_state=env_kwargs.pop("with_state", _needs_state(config)),
    )
    env = build(config.env, env_kwargs, options)
    for group in config.per_group:
        check_choice("group", group, list(env.group_map))
    return env


def _needs_state(config: Config) -> bool:
    return any(
        options.critic_input in ("auto", "state")
        and (options.algo not in ("ippo", "iql", "vdn") or config.credit_after_exit)
        for options in (config, *map(config._for_group, config.per_group))
    )


def build_policy(env: EnvBase, config: Config) -> SuperAgent:
    options = {group: config._for_group(group) for group in env.group_map}
    actors = {group: _actor(env, group, own) for group, own in options.items()}
    for group, own in options.items():
        _link(actors[group], actors, own)
        actors[group].requires_grad_(not own.frozen)
    return SuperAgent(actors.values())


def _actor(env: EnvBase, group: str, options: GroupConfig) -> Actor:
    model = network_options(options)
    model.update(agent_index=options.agent_index, memory=options.memory)
    if options.algo in Q_LEARNING:
        return QActor(env, group, dueling=options.dueling, **model)
    return (DeterministicActor if options.algo == "maddpg" else Actor)(env, group, **model)


def _link(actor: Actor, actors: Mapping[str, Actor], options: GroupConfig) -> None:
    for group in [*(options.hears or ()), *options.detach]:
        check_choice("group", group, actors)
    if options.comm == "none":
        return
    delay = options.comm == "dial" and options.memory != "none"
    for group in sorted(actors) if options.hears is None else options.hears:
        if not (options.comm == "concat" and group == actor.group and actor.slots == 1):
            actor.listen_to(
                actors[group],
                _channel(options),
                differentiable=group not in options.detach,
                rounds=options.rounds,
                delay=delay if options.comm_delay is None else options.comm_delay,
                message_loss=options.message_loss,
            )


def _channel(options: GroupConfig) -> nn.Module:
    kind, given = _CHANNELS[options.comm], dict(options.comm_kwargs)
    for name in given:
        check_choice(f"option of {options.comm}:", name, inspect.signature(kind).parameters)
    if kind is Graph and given.keys().isdisjoint(("radius", "neighbours", "adjacency")):
        given["neighbours"] = 3
    if options.message_size is not None:
        given["size"] = options.message_size
    try:
        return kind(**given)
    except TypeError as error:
        raise UsageError(f"comm_kwargs {given} don't fit {options.comm}; give numbers") from error


def network_options(options: GroupConfig) -> dict[str, Any]:
    return {
        "hidden": options.hidden,
        "activation": options.activation,
        "share_params": options.share_params,
        "normalize_observation": options.normalize_observation,
    }
