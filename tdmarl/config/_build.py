"""From a config to the env and the policy that it describes."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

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
from tdmarl.config._config import Config
from tdmarl.config._group_config import Q_LEARNING, GroupConfig
from tdmarl.envs import Options, build, checked_device, is_vectorised, portable
from tdmarl.errors import UsageError, check_choice

_CHANNELS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Concat, CommNet, IC3Net, Attention, Graph, DIAL)
}


def env_count(config: Config) -> int:
    """How many envs step together, unless the source fixes that."""
    usual = 256 if is_vectorised(config.env) else 16
    return config.num_envs or max(min(usual, config.batch.size or usual), config.workers)


def build_env(
    config: Config, seed: int, at_most: int | None = None, source: Any = None, exact: bool = True
) -> EnvBase:
    """`at_most` lowers the number of envs, unless the source fixes it, and leaves them eager."""
    num_envs = env_count(config)
    env_kwargs = dict(config.env_kwargs)
    options = Options(
        num_envs=min(num_envs, at_most or num_envs),
        exact=exact and config.num_envs is not None and at_most is None,
        seed=seed,
        device=checked_device(config.device),
        max_agents=config.max_agents,
        groups=config.groups,
        compile=config.compile and at_most is None,
        info_keys=env_kwargs.pop("info_keys", ()),
        with_state=env_kwargs.pop("with_state", _needs_state(config)),
    )
    env = build(source or config.env, env_kwargs, options)
    for group in config.per_group:
        check_choice("group", group, list(env.group_map))
    return env


def worker_env(config: Config) -> Callable[..., EnvBase]:
    """A function that builds one worker's share of the envs."""
    source = portable(config.env)

    def create(num_envs: int, seed: int) -> EnvBase:
        # Without num_envs, a source that fixes its batch size keeps it in every worker.
        own = dataclasses.replace(config, num_envs=num_envs, device="cpu")
        return build_env(own, seed, source=source, exact=config.num_envs is not None)

    return create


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
