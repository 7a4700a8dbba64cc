"""MADDPG. Lowe et al., 2017."""

from typing import Any, Literal

from torch import nn

from tdmarl.algorithms._off_policy import ExploringAlgorithm
from tdmarl.algorithms._option import option
from tdmarl.comm_models import Actor, DeterministicActor, QCritic
from tdmarl.losses import DDPGLoss


class MADDPG(ExploringAlgorithm):
    """Multi-agent DDPG, an off-policy algorithm with central critics for continuous actions.

    With two critics, `policy_delay` and `smoothing`, this is MATD3. It takes the arguments of
    `OffPolicyAlgorithm`.
    """

    n_steps = 3
    critics: int = option(
        1, "The number of critics. The lowest of their values is used.", 1, fixed=True
    )
    policy_delay: int = option(1, "Critic updates for each update of the policy.", 1)
    smoothing: float = option(
        0.0, "The noise on the targets' next actions. 1 is half of an action's range.", 0
    )
    saturation_cost: float = option(
        1.0, "The weight of a penalty that keeps actions out of the flat ends of tanh.", 0
    )
    critic_memory: Literal["none", "gru", "lstm"] = option(
        "none", "The critic's own recurrent state.", fixed=True
    )

    lean = True

    def build_actor(self) -> Actor:
        return DeterministicActor(self.env, self.group, **self.actor_options)

    def build_critic(self) -> nn.Module:
        inputs = self.critic_input if self.central else "local"
        options: dict[str, Any] = {"memory": self.critic_memory, "fixed": self.policy.fixed_groups}
        return QCritic(self.env, self.group, inputs=inputs, **options | self.network_options)

    def build_loss(self) -> nn.Module:
        options = self.loss_options
        critics = [self.build_critic() for _ in range(self.critics)]
        return DDPGLoss(
            self.actor,
            critics,
            others=list(self.policy.actors.values()),
            policy_delay=self.policy_delay,
            smoothing=self.smoothing,
            saturation_cost=self.saturation_cost,
            **options,
        )
