"""MAPPO. Yu et al., 2022."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl._optimization import Program, stage, staged
from tdmarl.algorithms._on_policy import OnPolicyAlgorithm
from tdmarl.algorithms._option import option
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss

_USUAL_ENTROPY = 0.003
_LISTENER_ENTROPY = 0.1  # a team must go on trying actions until its messages mean something
_SELF_PLAY_ENTROPY = 0.3  # the best reply to a pool changes, and a settled policy can't follow it
_USUAL_LMBDA = 0.9
_LISTENER_LMBDA = 0.7  # all that exploration adds noise to a long return


class MAPPO(OnPolicyAlgorithm):
    """PPO with a central critic. Ratios, values and advantages are per agent.

    The arguments are those of `Algorithm`.
    """

    lmbda: float | None = option(
        None,
        "GAE's trace decay. By default it is 0.9, or 0.7 for a group that has discrete actions and "
        "hears messages.",
        0,
        1,
    )
    clip_epsilon: float = option(0.2, "PPO's limit on the probability ratio.", 0)
    clip_value: float | None = option(
        None, "The same limit on a value, in normalised units if values are normalised.", 0
    )
    entropy_coeff: float | None = option(
        None,
        "The weight of the entropy bonus. By default it is 0.003. With discrete actions, it is 0.3 "
        "in self-play, and otherwise 0.1 for a group that hears messages.",
        0,
    )
    entropy_schedule: Literal["constant", "linear"] | None = option(
        None,
        "Keep that weight, or let it decay to 0 over the run. By default only the default weight "
        "of a group that hears messages decays.",
    )
    initial_std: float = option(
        1.0, "The spread of continuous actions at the start, before tanh.", 0.02, 10, fixed=True
    )
    critic_coeff: float = option(1.0, "The weight of the critic's loss.", 0)
    critic_memory: Literal["none", "gru", "lstm"] = option(
        "none", "The critic's own recurrent state.", fixed=True
    )
    normalize_value: bool = option(
        True, "The critic learns standardised values (PopArt).", fixed=True
    )
    value_start: bool = option(
        True, "Start the critic at the level of the first batch's rewards, not at 0.", fixed=True
    )
    normalize_advantage: Literal["agent", "group", "batch", "none"] = option(
        "agent",
        "Standardise a minibatch's advantages for each agent slot or over the group; standardise "
        "them once for the batch, which keeps the weight of rare rewards; or do neither.",
    )
    target_kl: float | None = option(
        None, "Skip a batch's remaining epochs once an epoch's mean KL exceeds this.", 0
    )

    # This comes from the run's option `self_play`.
    plays_itself: bool = option(False, "Its opponents are earlier copies of it.", fixed=True)

    lean = True

    def choose_defaults(self) -> None:
        is_listener = self.actor.has_discrete_actions and bool(self.actor.links)
        weight, decays = _USUAL_ENTROPY, False
        if self.actor.has_discrete_actions and self.plays_itself:
            weight = _SELF_PLAY_ENTROPY
        elif is_listener:
            weight, decays = _LISTENER_ENTROPY, self.entropy_coeff is None
        if self.lmbda is None:
            self.lmbda = _LISTENER_LMBDA if is_listener else _USUAL_LMBDA
        self.entropy_coeff = weight if self.entropy_coeff is None else self.entropy_coeff
        self.entropy_schedule = self.entropy_schedule or ("linear" if decays else "constant")

    @property
    def actor_options(self) -> dict[str, Any]:
        return super().actor_options | {"initial_std": self.initial_std}

    def set_progress(self, progress: float) -> None:
        super().set_progress(progress)
        if isinstance(self.loss_module, MAPPOLoss):
            decays = self.entropy_schedule == "linear"
            self.loss_module.entropy_share = max(0.0, 1.0 - progress * decays)

    def build_critic(self) -> nn.Module:
        return Critic(
            self.env,
            self.group,
            inputs=self.critic_input if self.central else "local",
            actor=self.actor,
            memory=self.critic_memory,
            normalize=self.normalize_value,
            **self.network_options,
        )

    def build_loss(self) -> nn.Module:
        assert self.entropy_coeff is not None
        assert self.lmbda is not None
        return MAPPOLoss(
            self.actor,
            self.build_critic(),
            self.group,
            gamma=self.gamma,
            lmbda=self.lmbda,
            clip_epsilon=self.clip_epsilon,
            clip_value=self.clip_value,
            entropy_coeff=self.entropy_coeff,
            critic_coeff=self.critic_coeff,
            normalize_advantage=self.normalize_advantage,
            value_start=self.value_start,
            fixed_horizon=self.standardize_reward,
            **self.build_credit(normalize=self.normalize_value),
        )

    @staged
    def prepare(self, batch: TensorDictBase) -> Program[None]:
        yield from stage(self.compute_advantages, batch)

    @staged
    def compute_advantages(self, batch: TensorDictBase) -> Program[None]:
        """Write values, advantages and value targets into `batch`."""
        loss = self.loss_module
        if isinstance(loss, MAPPOLoss):
            loss.start_values(batch)
        if type(loss).compute_advantages is MAPPOLoss.compute_advantages and loss.has_fixed_shapes:
            loss.make_room(batch)
            yield from stage(self.annotate, loss.advantages, batch)
        else:  # it may do anything, which a graph can't
            with torch.no_grad():
                loss.compute_advantages(batch)

    @staged
    def train_on(self, batch: TensorDictBase) -> Program[None]:
        if all(each.target_kl is None for each in self.tied):
            return (yield from stage(super().train_on, batch))
        sampler = self.sampler(batch)
        for _ in range(self.epochs):
            steps = yield from stage(self.steps, sampler, self.minibatches(sampler, 1))
            if any(each.moved_too_far(steps) for each in self.tied):
                break

    def loss(self, minibatch: TensorDictBase) -> TensorDictBase:
        if len(self.tied) > 1 and all(isinstance(each.actor, Actor) for each in self.tied):
            return self.loss_module(minibatch, self.tied.distribution(self.group, minibatch))
        return self.loss_module(minibatch)

    def moved_too_far(self, steps: Sequence[Mapping[str, Mapping[str, Tensor]]]) -> bool:
        """Whether the mean KL of an epoch's steps is over `target_kl`."""
        kl = [step[self.group]["kl"] for step in steps if "kl" in step.get(self.group, ())]
        return bool(self.target_kl is not None and kl and torch.stack(kl).mean() > self.target_kl)
