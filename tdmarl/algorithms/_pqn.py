"""PQN with VDN. Gallici et al., "Simplifying Deep Temporal Difference Learning", 2025."""

from tensordict import TensorDictBase
from torch import nn

from tdmarl._optimization import Program, stage, staged
from tdmarl.algorithms._exploring import Exploring
from tdmarl.algorithms._on_policy import OnPolicyAlgorithm
from tdmarl.algorithms._option import option
from tdmarl.comm_models import VDN, Actor, QActor
from tdmarl.losses import QLambdaLoss


class PQN(Exploring, OnPolicyAlgorithm):
    """Q(λ) on the team's reward, with no replay and no target network: layer norm steadies it.

    The team's value is the sum of the agents'. It departs from the paper in using Adam for RAdam,
    a duelling head, and `normalize_observation` for batch norm on the inputs.
    """

    activation = "relu"
    layer_norm = True
    minibatch = 256
    td_lambda: float = option(0.65, "The decay of TD(λ), over n_steps, or in pqn a batch.", 0, 1)

    batch_size = 2048
    central = False
    lean = True

    def build_actor(self) -> Actor:
        return QActor(
            self.env, self.group, exploration=self.exploration_start, **self.actor_options
        )

    def build_loss(self) -> nn.Module:
        return QLambdaLoss(
            self.actor,
            VDN(),
            gamma=self.gamma,
            td_lambda=self.td_lambda,
            team=self.team_groups,
            standardize_reward=self.standardize_reward,
        )

    @staged
    def prepare(self, batch: TensorDictBase) -> Program[None]:
        self.loss_module.update_rewards(batch)
        yield from stage(self.annotate, self.loss_module.compute_targets, batch)
