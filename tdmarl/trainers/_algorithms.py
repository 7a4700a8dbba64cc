"""From a config to the losses, learners and stepper of its algorithm."""

from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl.envs import EnvBase

from tdmarl.comm_models import VDN, Critic, QCritic, QMix, SuperAgent
from tdmarl.config import ON_POLICY, Q_LEARNING, Config, network_options
from tdmarl.data import Replay
from tdmarl.losses import DDPGLoss, MAPPOLoss, QLoss, SACLoss
from tdmarl.trainers._learner import Learner
from tdmarl.trainers._off_policy import ReplayLearner, ReplayStepper
from tdmarl.trainers._on_policy import PPOStepper
from tdmarl.trainers._stepper import Stepper


def build_stepper(
    env: EnvBase, policy: SuperAgent, config: Config, scratch: Path | None
) -> Stepper:
    """`scratch` is the folder for a memory-mapped replay."""
    speed = _pick(config, "compile", "precision")
    if config.algo in ON_POLICY:
        return PPOStepper([_on_policy(env, policy, g, config) for g in policy.actors], **speed)
    options = config.replay
    replay = Replay(
        replay_capacity(config),
        alpha=options.alpha,
        beta=options.beta,
        device="cpu" if options.storage == "cpu" else None,
        directory=scratch if options.storage == "memmap" else None,
    )
    learners = [_off_policy(env, policy, group, config) for group in policy.actors]
    return ReplayStepper(learners, replay, warmup=options.warmup, **speed)


def replay_capacity(config: Config) -> int:
    """Batches of episodes hold idle rows too, so they may fill more than the run's env steps."""
    size = config.replay.size
    return size if config.batch.unit == "episodes" else min(size, config.frames)


def acting_policy(policy: SuperAgent, stepper: Stepper) -> TensorDictModuleBase:
    """What the collector runs: critics with memory must see each step too."""
    critics = [m for m in stepper.losses.modules() if isinstance(m, Critic) and m.recurrent]
    return TensorDictSequential(policy, *critics) if critics else policy


def _pick(options: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def _loss_options(env: EnvBase, group: str, config: Config, normalize: bool) -> dict[str, Any]:
    options, team_critic = config._for_group(group), None
    if config.credit_after_exit and options.algo not in ("vdn", "qmix"):
        inputs = "auto" if options.critic_input == "local" else options.critic_input
        network = network_options(options)
        team_critic = Critic(env, group, inputs=inputs, normalize=normalize, team=True, **network)
    team = None if config.team == "all" else [group]
    return {"gamma": options.gamma, "team_critic": team_critic, "team": team}


def _learner_options(loss: torch.nn.Module, options: Any, config: Config) -> dict[str, Any]:
    trained = [p for p in loss.parameters() if p.requires_grad] or loss.parameters()
    return {
        "optimizer": torch.optim.Adam(trained, options.lr, eps=1e-5, fused=True),
        "unit": "agent_steps" if config.batch.unit == "agent_steps" else "env_steps",
        **_pick(options, "minibatch", "sequence_length", "max_grad_norm", "lr_schedule"),
    }


def _on_policy(env: EnvBase, policy: SuperAgent, group: str, config: Config) -> Learner:
    options = config._for_group(group)
    critic = Critic(
        env,
        group,
        inputs="local" if options.algo == "ippo" else options.critic_input,
        memory=options.critic_memory,
        normalize=options.normalize_value,
        **network_options(options),
    )
    loss = MAPPOLoss(
        policy.actors[group],
        critic,
        group,
        **_pick(options, "lmbda", "clip_epsilon", "clip_value", "normalize_advantage"),
        **_pick(options, "entropy_coeff", "critic_coeff"),
        **_loss_options(env, group, config, options.normalize_value),
    )
    own = _pick(options, "epochs", "remainder", "target_kl")
    return Learner(loss, **own, **_learner_options(loss, options, config))


def _off_policy(env: EnvBase, policy: SuperAgent, group: str, config: Config) -> ReplayLearner:
    options = config._for_group(group)
    actor: Any = policy.actors[group]
    common = _pick(options, "n_steps", "tau") | _loss_options(env, group, config, normalize=False)
    loss: Any
    if options.algo in Q_LEARNING:
        mixer: Any = VDN() if options.algo == "vdn" else None
        if options.algo == "qmix":
            normalize = options.normalize_observation
            mixer = QMix(env, group, inputs=options.critic_input, normalize_observation=normalize)
        loss = QLoss(actor, mixer, double=options.double, **common)
    else:
        is_sac = options.algo == "masac"
        critics = [
            QCritic(env, group, inputs=options.critic_input, **network_options(options))
            for _ in range(options.critics or 1 + is_sac)
        ]
        own = ("alpha", "target_entropy") if is_sac else ("policy_delay", "smoothing")
        common |= _pick(options, *own) | {"others": list(policy.actors.values())}
        loss = (SACLoss if is_sac else DDPGLoss)(actor, critics, **common)
    return ReplayLearner(
        loss,
        exploration=(options.exploration_start, options.exploration_end),
        **_pick(options, "replay_ratio", "updates_per_batch", "burn_in", "target_every"),
        **_pick(options, "exploration_share"),
        **_learner_options(loss, options, config),
    )
