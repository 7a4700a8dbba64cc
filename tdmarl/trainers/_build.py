"""From a config to the parts that it describes."""

import functools
from typing import Any

import torch
from torchrl.envs import EnvBase, Transform

from tdmarl._errors import check_choice
from tdmarl.comm_models import Actor, Critic
from tdmarl.envs._make import build, is_vectorised
from tdmarl.envs._options import Options, checked_device
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers._config import Config, GroupConfig
from tdmarl.trainers._stepper import Learner
from tdmarl.transforms import ClipReward, NormalizeReward, ShareReward


def build_env(config: Config, seed: int, at_most: int | None = None) -> EnvBase:
    """`at_most` lowers the number of envs, unless the source fixes it."""
    num_envs = config.num_envs or min(256 if is_vectorised(config.env) else 16, config.batch.size)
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
        options.critic_input != "team" and (options.algo == "mappo" or config.credit_after_exit)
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


def build_actor(env: EnvBase, group: str, options: GroupConfig) -> Actor:
    return Actor(env, group, **_network(options))


def build_learner(env: EnvBase, group: str, config: Config) -> Learner:
    options = config._for_group(group)
    critic = functools.partial(
        Critic, env, group, normalize=options.normalize_value, **_network(options)
    )
    loss = MAPPOLoss(
        build_actor(env, group, options),
        critic(inputs="local" if options.algo == "ippo" else options.critic_input),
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
