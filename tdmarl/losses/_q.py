"""Q-learning for each agent, or for a group through a mixer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdmarl import keys
from tdmarl.comm_models import Actor, QActor, best, with_senders
from tdmarl.errors import UsageError
from tdmarl.losses._gae import team_reward
from tdmarl.losses._stock import as_actor, mixed, policy_outputs
from tdmarl.losses._td import TDLoss, Windows, chosen
from tdmarl.masks import acting, blank, flag, groups_in, life_ends, masked_mean, present


class QLoss(TDLoss):
    """IQL: DQN on each agent's own reward. With a mixer, VDN or QMIX on the team's.

    Call it on samples of a `Replay`, or on any rows, and `update_targets()` after each optimiser
    step. It returns `loss_qvalue` and the metric `qvalue`. Messages are made anew, so gradients
    reach their senders; link the actors before building the loss.

    Args:
        actor: the group's `QActor`, or a stock module that writes `(group, "action_value")`.
        mixer: `VDN()` or `QMix(env, group)`; or a stock mixer, or a `TensorDictModule` that reads
            `(group, "chosen_action_value")`. It mixes the agents that act.
        double: the actor picks the next action, and the target network values it.
        group, gamma, n_steps, tau, loss_function, team_critic, team: as for `TDLoss`. A mixer
            needs no team critic.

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
        actor: nn.Module,
        mixer: nn.Module | None = None,
        *,
        double: bool = True,
        group: str | None = None,
        gamma: float = 0.99,
        n_steps: int = 1,
        tau: float = 0.01,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
    ) -> None:
        if isinstance(actor, Actor) and not isinstance(actor, QActor):
            raise UsageError("Q-learning needs action values; give the loss a QActor")
        if mixer is not None and team_critic is not None:
            raise UsageError("a mixer already credits agents after their exit; drop team_critic")
        super().__init__(
            actor,
            group=group,
            gamma=gamma,
            n_steps=n_steps,
            tau=tau,
            loss_function=loss_function,
            team_critic=team_critic,
            team=team,
        )
        self.mixer_network, self.double_q = mixer, double
        self._target_actors = self.target_copies(with_senders([actor]))[:1]
        self._target_mixers = self.target_copies([] if mixer is None else [mixer])

    def terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        group = self.group
        actor = as_actor(self.actor_network, self.tensor_keys, group)
        action = blank(windows.rows.get((group, keys.ACTION)), windows.mask)
        value = chosen(actor.values(policy_outputs([actor], windows.rows)[group]), action)
        if self.mixer_network is None:
            target, mask = self.agent_targets(windows, self._next_values(windows))
        else:
            value = mixed(self.mixer_network, group, blank(value, windows.mask), windows.rows)
            target, mask = self._team_targets_of(windows)
        terms = {
            "loss_qvalue": windows.mean(self.distance(value, target), mask),
            "qvalue": masked_mean(value.detach(), mask),
        }
        return terms, blank((value - target).abs().expand_as(windows.mask), windows.mask & mask)

    @torch.no_grad()
    def _next_values(self, windows: Windows) -> Tensor:
        def values(module: nn.Module) -> Tensor:
            actor = as_actor(module, self.tensor_keys, self.group)
            return actor.values(policy_outputs([actor], windows.all, windows.following)[self.group])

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
        counted = stays if acts is None else stays & acts
        values = blank(self._next_values(windows), counted)
        later = mixed(self._target_mixers[0], self.group, values, following)
        reward = team_reward(windows.all, self.team or groups_in(following))
        over, decides = ~stays.any(-1, keepdim=True), counted.any(-1, keepdim=True)
        target, found = self._n_step(windows, reward, later, over, done, decides)
        mask = found & windows.mask.any(-1, keepdim=True)
        return blank(target, mask), mask
