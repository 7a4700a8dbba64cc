"""MAPPO. Yu et al., 2022."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl.algorithms._algorithm import Algorithm
from tdmarl.algorithms._option import option
from tdmarl.comm_models import Actor, Critic
from tdmarl.data import Minibatch, MinibatchSampler, lean_rows
from tdmarl.losses import MAPPOLoss


class MAPPO(Algorithm):
    """PPO with a central critic. Ratios, values and advantages are per agent.

    The arguments are those of `Algorithm`.

    Attributes:
        dropped_steps: valid agent steps that epochs have skipped as their remainder.
    """

    epochs: int = option(8, "Passes over each batch. Off-policy, the same as replay_ratio.", 1)
    minibatch: int = option(
        512, "The size of an update, in batch.unit; in env steps if that is episodes.", 1
    )
    remainder: Literal["spread", "keep", "drop", "refuse"] = option(
        "spread", "What becomes of the steps that don't fill a minibatch."
    )
    lmbda: float = option(0.9, "GAE's trace decay.", 0, 1)
    clip_epsilon: float = option(0.2, "PPO's limit on the probability ratio.", 0)
    clip_value: float | None = option(
        None, "The same limit on a value, in normalised units if values are normalised.", 0
    )
    entropy_coeff: float = option(0.003, "The weight of the entropy bonus.", 0)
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
    normalize_advantage: Literal["agent", "group", "none"] = option(
        "agent", "Standardise advantages for each agent slot, over the group, or not."
    )
    target_kl: float | None = option(
        None, "Skip a batch's remaining epochs once an epoch's mean KL exceeds this.", 0
    )

    lean = True
    shared_options = ("epochs", "minibatch", "unit", "remainder")
    counters = (*Algorithm.counters, "dropped_steps")
    dropped_steps = 0

    def build_critic(self) -> nn.Module:
        return Critic(
            self.env,
            self.group,
            inputs=self.critic_input if self.central else "local",
            memory=self.critic_memory,
            normalize=self.normalize_value,
            **self.network_options,
        )

    def build_loss(self) -> nn.Module:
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
            **self.build_credit(normalize=self.normalize_value),
        )

    def update(self, batch: TensorDictBase) -> Mapping[str, Any]:
        self.clear_metrics()
        for each in self.tied:
            each.compute_advantages(batch)
        if all(each.lean for each in self.tied):
            batch = lean_rows(batch, keep_masks=self.is_compiled)
        sampler = MinibatchSampler(batch, self.tied.groups, self.tied.sequence_length)

        if all(each.target_kl is None for each in self.tied):
            self.steps(sampler, self.minibatches(sampler, self.epochs))
        else:
            for _ in range(self.epochs):
                steps = self.steps(sampler, self.minibatches(sampler, 1))
                if any(each.moved_too_far(steps) for each in self.tied):
                    break

        self.update_normalization(sampler.items)
        return self.metrics()

    def minibatches(self, sampler: MinibatchSampler, epochs: int) -> Iterator[Minibatch]:
        """Those of some epochs. It counts the steps that they leave out."""
        for _ in range(epochs):
            minibatches = sampler.epoch(self.minibatch, self.unit, self.remainder)
            largest = max((len(each.indices) for each in minibatches), default=0)
            self.expect_minibatches(largest, varies=self.unit == "agent_steps")
            for each in self.tied:
                used = sum(minibatch.agents.acting[each.group] for minibatch in minibatches)
                each.dropped_steps += sampler.agents.acting[each.group] - used
            yield from minibatches

    def compute_advantages(self, batch: TensorDictBase) -> None:
        """Write values, advantages and value targets into `batch`."""
        loss = self.loss_module
        if isinstance(loss, MAPPOLoss):
            loss.start_values(batch)
        if type(loss).compute_advantages is MAPPOLoss.compute_advantages:
            self.annotate(loss.estimate_advantages, batch)
            loss.update_value_norms(batch)
        else:  # it may change the loss too, which a compiled graph can't
            with torch.no_grad():
                loss.compute_advantages(batch)

    def loss(self, minibatch: TensorDictBase) -> TensorDictBase:
        if len(self.tied) > 1 and all(isinstance(each.actor, Actor) for each in self.tied):
            return self.loss_module(minibatch, self.tied.distribution(self.group, minibatch))
        return self.loss_module(minibatch)

    def moved_too_far(self, steps: Sequence[Mapping[str, Mapping[str, Tensor]]]) -> bool:
        """Whether the mean KL of an epoch's steps is over `target_kl`."""
        kl = [step[self.group]["kl"] for step in steps if "kl" in step.get(self.group, ())]
        return bool(self.target_kl is not None and kl and torch.stack(kl).mean() > self.target_kl)
