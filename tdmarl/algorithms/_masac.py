"""Soft actor-critic with central critics. Haarnoja et al., 2018; Iqbal and Sha (MAAC), 2019."""

from typing import Any, Literal

from torch import nn

from tdmarl.algorithms._off_policy import OffPolicyAlgorithm
from tdmarl.algorithms._option import option
from tdmarl.comm_models import QCritic
from tdmarl.losses import SACLoss


class MASAC(OffPolicyAlgorithm):
    """Multi-agent soft actor-critic, with central critics, for discrete or continuous actions.

    It takes the arguments of `OffPolicyAlgorithm`.
    """

    critics: int = option(
        2, "The number of critics. The lowest of their values is used.", 1, fixed=True
    )
    alpha: float = option(
        0.1, "The initial weight of the entropy. It is learned from there.", 1e-12, fixed=True
    )
    target_entropy: float | None = option(None, "The entropy that each agent should keep.")
    anchor_weight: float = option(
        2.0,
        "If the run in init_from has no critic that fits, the weight of a loss that keeps the "
        "policy near the actions in the replay buffer.",
        0,
    )
    critic_memory: Literal["none", "gru", "lstm"] = option(
        "none", "The critic's own recurrent state.", fixed=True
    )

    lean = True

    def set_progress(self, progress: float) -> None:
        super().set_progress(progress)
        # A new critic knows little about the actions that a trained policy avoids.
        if self.has_new_critic and isinstance(self.loss_module, SACLoss):
            self.loss_module.is_anchored = True

    def build_critic(self) -> nn.Module:
        inputs = self.critic_input if self.central else "local"
        options: dict[str, Any] = {"memory": self.critic_memory, "fixed": self.policy.fixed_groups}
        return QCritic(self.env, self.group, inputs=inputs, **options | self.network_options)

    def build_loss(self) -> nn.Module:
        options = self.loss_options
        critics = [self.build_critic() for _ in range(self.critics)]
        return SACLoss(
            self.actor,
            critics,
            others=list(self.policy.actors.values()),
            alpha=self.alpha,
            target_entropy=self.target_entropy,
            anchor_weight=self.anchor_weight,
            **options,
        )
