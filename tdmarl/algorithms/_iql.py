"""Independent Q-learning: DQN for each agent, on its own reward."""

from torch import nn

from tdmarl.algorithms._off_policy import ExploringAlgorithm
from tdmarl.algorithms._option import option
from tdmarl.comm_models import Actor, QActor
from tdmarl.losses import QLoss


class IQL(ExploringAlgorithm):
    """Double, duelling DQN with n-step targets. The arguments are those of `OffPolicyAlgorithm`."""

    n_steps = 3
    double: bool = option(
        True, "The network picks the next action, and its target values it.", fixed=True
    )
    dueling: bool = option(
        True, "Learn the state's value apart from the actions' advantages.", fixed=True
    )

    central = False
    lean = True

    def build_actor(self) -> Actor:
        return QActor(self.env, self.group, dueling=self.dueling, **self.actor_options)

    def build_loss(self) -> nn.Module:
        return QLoss(self.actor, double=self.double, **self.loss_options)
