"""From a config to the parts that it describes."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase, Transform

from tdmarl._errors import UsageError, check_choice
from tdmarl.comm_models import (
    DIAL,
    Actor,
    Attention,
    CommNet,
    Concat,
    Critic,
    Graph,
    IC3Net,
    SuperAgent,
)
from tdmarl.envs._make import build, is_vectorised
from tdmarl.envs._options import Options, checked_device
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers._config import Config, GroupConfig
from tdmarl.trainers._learner import Learner
from tdmarl.trainers._on_policy import PPOStepper
from tdmarl.trainers._stepper import Stepper
from tdmarl.transforms import ClipReward, NormalizeReward, ShareReward

_CHANNELS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Concat, CommNet, IC3Net, Attention, Graph, DIAL)
}


def env_count(config: Config) -> int:
    """How many envs step together, unless the source fixes that."""
    usual = 256 if is_vectorised(config.env) else 16
    return config.num_envs or min(usual, config.batch.size or usual)


def build_env(config: Config, seed: int, at_most: int | None = None) -> EnvBase:
    """`at_most` lowers the number of envs, unless the source fixes it."""
    num_envs = env_count(config)
    env_kwargs = dict(config.env_kwargs)
    options = Options(
        num_envs=min(num_envs, at_most or num_envs),
        exact=config.num_envs is not None and at_most is None,
        seed=seed,
        device=checked_device(config.device),
        max_agents=config.max_agents,
        groups=config.groups,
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
        and (options.algo == "mappo" or config.credit_after_exit)
        for options in (config, *map(config._for_group, config.per_group))
    )


def build_reward_transforms(env: EnvBase, config: Config) -> list[Transform]:
    """For collected batches, in order."""
    transforms: list[Transform] = []
    if config.shared_reward != "none":
        transforms.append(ShareReward(config.shared_reward, across_groups=config.team == "all"))
    if config.clip_reward is not None:
        transforms.append(ClipReward(-config.clip_reward, config.clip_reward))
    if config.normalize_reward:
        teams = [None] if config.team == "all" else list(env.group_map)
        transforms += [NormalizeReward(team, gamma=config.gamma) for team in teams]
    return transforms


def build_policy(env: EnvBase, config: Config) -> SuperAgent:
    options = {group: config._for_group(group) for group in env.group_map}
    actors = {
        group: Actor(env, group, agent_index=own.agent_index, memory=own.memory, **_network(own))
        for group, own in options.items()
    }
    for group, own in options.items():
        _link(actors[group], actors, own)
        actors[group].requires_grad_(not own.frozen)
    return SuperAgent(actors.values())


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


def build_stepper(env: EnvBase, policy: SuperAgent, config: Config) -> PPOStepper:
    return PPOStepper([_learner(env, actor, config) for actor in policy.actors.values()])


def acting_policy(policy: SuperAgent, stepper: Stepper) -> TensorDictModuleBase:
    """What the collector runs: critics with memory must see each step too."""
    critics = [learner.loss.critic_network for learner in stepper.learners.values()]
    critics = [critic for critic in critics if critic.recurrent]
    return TensorDictSequential(policy, *critics) if critics else policy


def _learner(env: EnvBase, actor: Actor, config: Config) -> Learner:
    group, options = actor.group, config._for_group(actor.group)
    critic = functools.partial(
        Critic, env, group, normalize=options.normalize_value, **_network(options)
    )
    inputs = "local" if options.algo == "ippo" else options.critic_input
    loss = MAPPOLoss(
        actor,
        critic(inputs=inputs, memory=options.critic_memory),
        group,
        gamma=options.gamma,
        lmbda=options.lmbda,
        clip_epsilon=options.clip_epsilon,
        clip_value=options.clip_value,
        entropy_coeff=options.entropy_coeff,
        critic_coeff=options.critic_coeff,
        normalize_advantage=options.normalize_advantage,
        team_critic=critic(inputs=options.critic_input, team=True)
        if config.credit_after_exit
        else None,
        team=None if config.team == "all" else [group],
    )
    return Learner(
        loss,
        torch.optim.Adam(loss.parameters(), options.lr, eps=1e-5, fused=True),
        epochs=options.epochs,
        minibatch=options.minibatch,
        unit="agent_steps" if config.batch.unit == "agent_steps" else "env_steps",
        remainder=options.remainder,
        sequence_length=options.sequence_length,
        max_grad_norm=options.max_grad_norm,
        target_kl=options.target_kl,
        lr_schedule=options.lr_schedule,
    )


def _network(options: GroupConfig) -> dict[str, Any]:
    return {
        "hidden": options.hidden,
        "activation": options.activation,
        "share_params": options.share_params,
        "normalize_observation": options.normalize_observation,
    }
