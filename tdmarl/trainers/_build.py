"""From a config to the parts that it describes."""

from typing import Any

import torch
from torchrl.envs import EnvBase

from tdmarl._errors import check_choice
from tdmarl.comm_models import Actor, Critic
from tdmarl.envs import make_env
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers._config import Config, GroupConfig
from tdmarl.trainers._stepper import Learner


def build_env(config: Config, num_envs: int, seed: int) -> EnvBase:
    env = make_env(
        config.env, num_envs, seed, config.device, groups=config.groups, **config.env_kwargs
    )
    for group in config.per_group:
        check_choice("group", group, list(env.group_map))
    return env


def build_actor(env: EnvBase, group: str, options: GroupConfig) -> Actor:
    return Actor(env, group, **_network(options))


def build_learner(env: EnvBase, group: str, options: GroupConfig) -> Learner:
    critic = Critic(
        env,
        group,
        inputs="local" if options.algo == "ippo" else options.critic_input,
        normalize=options.normalize_value,
        **_network(options),
    )
    loss = MAPPOLoss(
        build_actor(env, group, options),
        critic,
        group,
        gamma=options.gamma,
        lmbda=options.lmbda,
        clip_epsilon=options.clip_epsilon,
        clip_value=options.clip_value,
        entropy_coeff=options.entropy_coeff,
        critic_coeff=options.critic_coeff,
        normalize_advantage=options.normalize_advantage,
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
    }
