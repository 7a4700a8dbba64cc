"""Q-learning for each agent, or for a group through a mixer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdmarl import keys
from tdmarl.comm_models import QActor, best, next_outputs, outputs, with_senders
from tdmarl.errors import UsageError
from tdmarl.losses._gae import team_reward
from tdmarl.losses._td import TDLoss, Windows, chosen
from tdmarl.masks import acting, blank, flag, groups_in, life_ends, masked_mean, present


class QLoss(TDLoss):
    """IQL: DQN on each agent's own reward. With a mixer, VDN or QMIX on the team's.

    Call it on samples of a `Replay`, or on any rows, and `update_targets()` after each optimiser
    step. It returns `loss_qvalue` and the figure `qvalue`. Messages are made anew, so gradients
    reach their senders; link the actors before building the loss.

    Args:
        actor: the group's `QActor`.
        mixer: `VDN()` or `QMix(env, group)`. It mixes the agents that act.
        double: the actor picks the next action, and the target network values it.
        gamma: the discount per env step.
        n_steps: the steps of reward in a target, as far as the windows and the life reach.
        tau: how far `update_targets` moves the target networks.
        loss_function: `"l2"`, `"smooth_l1"` or `"l1"`.
        team_critic: turns on credit after exit, as in `MAPPOLoss`, and adds `loss_team`. It is a
            `Critic(..., team=True, normalize=False)`. A mixer needs none.
        team: the groups whose mean reward is the team's. All by default.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import QMix
        >>> env = make_env("tdmarl/two_step", num_envs=4)
        >>> loss = QLoss(QActor(env, "agents"), QMix(env, "agents"))
        >>> sorted(loss(env.rollout(2)).keys())
        ['loss_qvalue', 'qvalue']
    """

    def __init__(
        self,
        actor: QActor,
        mixer: nn.Module | None = None,
        *,
        double: bool = True,
        gamma: float = 0.99,
        n_steps: int = 1,
        tau: float = 0.01,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(actor, QActor):
            raise UsageError("Q-learning needs action values; give the loss a QActor")
        if mixer is not None and team_critic is not None:
            raise UsageError("a mixer already credits agents after their exit; drop team_critic")
        super().__init__(actor, gamma, n_steps, tau, loss_function, team_critic, team)
        self.mixer_network, self.double_q = mixer, double
        self._target_actors = self._copies(with_senders([actor]))[:1]
        self._target_mixers = self._copies([] if mixer is None else [mixer])

    def _terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        actor, group = self.actor_network, self.group
        action = blank(windows.rows.get((group, keys.ACTION)), windows.mask)
        value = chosen(actor.values(outputs([actor], windows.rows)[group]), action)
        if self.mixer_network is None:
            target, mask = self._agent_targets(windows, self._next_values(windows))
        else:
            value = self.mixer_network(blank(value, windows.mask), windows.rows)
            target, mask = self._team_targets_of(windows)
        terms = {
            "loss_qvalue": windows.mean(self._distance(value, target), mask),
            "qvalue": masked_mean(value.detach(), mask),
        }
        return terms, blank((value - target).abs().expand_as(windows.mask), windows.mask & mask)

    @torch.no_grad()
    def _next_values(self, windows: Windows) -> Tensor:
        def values(actor: QActor) -> Tensor:
            return actor.values(next_outputs([actor], windows.all, windows.following)[self.group])

        worth = values(self._target_actors[0])
        scores = values(self.actor_network) if self.double_q else worth
        return chosen(worth, best(scores, windows.following.get(self.group)))

    @torch.no_grad()
    def _team_targets_of(self, windows: Windows) -> tuple[Tensor, Tensor]:
        """The group's return ends with the episode, or when none of its agents is left."""
        following, agents = windows.following, windows.following.get(self.group)
        done = flag(following, keys.DONE)[..., None]
        stays, there, acts = ~life_ends(following, self.group)[0], present(agents), acting(agents)
        stays = stays if there is None else stays & there
        mixed = stays if acts is None else stays & acts
        later = self._target_mixers[0](blank(self._next_values(windows), mixed), following)
        reward = team_reward(windows.all, self.team or groups_in(following))
        over, decides = ~stays.any(-1, keepdim=True), mixed.any(-1, keepdim=True)
        target, found = self._n_step(windows, reward, later, over, done, decides)
        mask = found & windows.mask.any(-1, keepdim=True)
        return blank(target, mask), mask
