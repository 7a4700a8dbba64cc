"""SAC and DDPG with central critics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl import keys
from tdmarl.comm_models import (
    Actor,
    ContinuousHead,
    DeterministicActor,
    QCritic,
    next_outputs,
    outputs,
    with_senders,
)
from tdmarl.errors import UsageError, check_range
from tdmarl.losses._td import TDLoss, Windows, chosen
from tdmarl.masks import blank, masked_mean

_Seen = tuple[QCritic, Tensor]  # a critic, and what it makes of some rows' observations


def _observing(critics: Sequence[QCritic], rows: TensorDictBase) -> list[_Seen]:
    return [(critic, critic.observe(rows)) for critic in critics]


class _ActorCriticLoss(TDLoss):
    def _adopt(self, critics: Sequence[QCritic], others: Sequence[Actor]) -> None:
        if not critics or any(critic.group != self.group for critic in critics):
            raise UsageError(f"the loss needs critics of group {self.group!r}; give one or two")
        given = {actor.group: actor for actor in (*others, self.actor_network)}
        seen = sorted({group for critic in critics for group in critic.view.slots} - {self.group})
        if missing := [group for group in seen if group not in given]:
            raise UsageError(
                f"the critic sees the actions of {missing}; give their actors as others"
            )
        self._actors = [self.actor_network, *(given[group] for group in seen)]
        self.critic_networks: Any = nn.ModuleList(critics)
        self._target_critics = self._copies(critics)
        self._critic_parameters = [p for p in self.critic_networks.parameters() if p.requires_grad]

    def _with_actions(
        self,
        rows: TensorDictBase,
        action: Tensor,
        others: Sequence[Actor],
        by_group: Mapping[str, Tensor],
        explore: bool,
    ) -> TensorDictBase:
        rows = rows.copy()
        rows.get(self.group).set(keys.ACTION, action.detach())
        for actor in others:
            actor.choose(by_group[actor.group].detach(), rows.get(actor.group), explore)
        return rows

    def _least(self, critics: Sequence[_Seen], rows: TensorDictBase, action: Tensor) -> Tensor:
        """The lowest of the critics' values. Gradients reach `action`, and nothing else."""
        with torch.no_grad():
            contexts = [critic.context(rows, observed) for critic, observed in critics]
        try:
            for parameter in self._critic_parameters:
                parameter.requires_grad = False
            values = [critic(x, action) for (critic, _), x in zip(critics, contexts, strict=True)]
        finally:
            for parameter in self._critic_parameters:
                parameter.requires_grad = True
        return values[0] if len(values) == 1 else torch.stack(values).amin(0)

    def _critic_terms(
        self, critics: Sequence[_Seen], windows: Windows, next_value: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        target, mask = self._agent_targets(windows, next_value)
        action = blank(windows.rows.get((self.group, keys.ACTION)), mask)
        values = torch.stack([c(c.context(windows.rows, x), action) for c, x in critics])
        if isinstance(self.actor_network.head, ContinuousHead):
            values = values.squeeze(-1)
        else:
            values = chosen(values, action.expand(values.shape[:-1]))
        terms = {
            "loss_qvalue": windows.mean(
                self._distance(values, target.expand_as(values)).sum(0), mask
            ),
            "qvalue": masked_mean(values.detach().mean(0), mask),
        }
        return terms, blank((values - target).abs().mean(0), mask)


class SACLoss(_ActorCriticLoss):
    """MASAC, for discrete or continuous actions. With attention critics, this is MAAC.

    It is used like `QLoss`, and returns `loss_actor`, `loss_qvalue` and `loss_alpha`, to be summed,
    and the figures `qvalue`, `alpha` and `entropy`. Each agent maximises its own value.

    Args:
        actor: the group's `Actor`.
        critics: usually two; their lowest value counts.
        others: the actors of the other groups that the critics see.
        alpha: the first weight of the entropy, which is then learned.
        target_entropy: for each agent. By default, a fifth of that of a uniform choice among the
            legal actions; or -1 for each continuous number, if its range were -1 to 1.
        gamma, n_steps, tau, loss_function, team_critic, team: as for `QLoss`.

    Examples:
        >>> from tdmarl import make_env
        >>> env = make_env("vmas/balance", num_envs=4)
        >>> loss = SACLoss(Actor(env, "agents"), [QCritic(env, "agents") for _ in range(2)])
        >>> [key for key in sorted(loss(env.rollout(2)).keys()) if key.startswith("loss_")]
        ['loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    def __init__(
        self,
        actor: Actor,
        critics: Sequence[QCritic],
        *,
        others: Sequence[Actor] = (),
        alpha: float = 0.1,
        target_entropy: float | None = None,
        gamma: float = 0.99,
        n_steps: int = 1,
        tau: float = 0.01,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
    ) -> None:
        if hasattr(actor, "exploration") or actor.voice is not None:
            raise UsageError("SAC needs a policy that samples all of its action; give it an Actor")
        check_range("alpha", alpha, 1e-12)
        super().__init__(actor, gamma, n_steps, tau, loss_function, team_critic, team)
        self._adopt(critics, others)
        self.target_entropy = target_entropy
        self.log_alpha = nn.Parameter(self._critic_parameters[0].new_tensor(math.log(alpha)))

    def _soft_value(
        self, critics: Sequence[_Seen], rows: TensorDictBase, by_group: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each agent's expected action value under the present policies, and its entropy."""
        actor = self.actor_network
        dist: Any = actor.distribution(by_group[self.group], rows.get(self.group))
        sample = dist.rsample() if dist.has_rsample else dist.sample()
        action = actor.head.action(sample)
        rows = self._with_actions(rows, action, self._actors[1:], by_group, explore=True)
        values = self._least(critics, rows, action)
        if dist.has_rsample:
            return values.squeeze(-1), -dist.log_prob(sample)
        return (dist.logits.exp() * values).sum(-1), dist.entropy()

    def _terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        alpha, rows, mask = self.log_alpha.detach().exp(), windows.rows, windows.mask
        with torch.no_grad():
            ahead = next_outputs(self._actors, windows.all, windows.following)
            targets = _observing(self._target_critics, windows.following)
            value, entropy = self._soft_value(targets, windows.following, ahead)
        critics = _observing(self.critic_networks, rows)
        terms, error = self._critic_terms(critics, windows, value + alpha * entropy)
        value, entropy = self._soft_value(critics, rows, outputs(self._actors, rows))
        excess = entropy.detach() - self._wanted_entropy(rows.get(self.group))
        return terms | {
            "loss_actor": -windows.mean(value + alpha * entropy, mask),
            "loss_alpha": self.log_alpha * windows.mean(excess, mask),
            "alpha": alpha,
            "entropy": masked_mean(entropy.detach(), mask),
        }, error

    def _wanted_entropy(self, agents: TensorDictBase) -> Tensor | float:
        head, legal = self.actor_network.head, agents.get(keys.ACTION_MASK, None)
        if self.target_entropy is not None:
            return self.target_entropy
        if isinstance(head, ContinuousHead):
            each = head.half_range.where(head.half_range > 0, 1).log() - 1
            each = blank(each.expand(*agents.shape, *head.event), legal)
            return each.reshape(*agents.shape, -1).sum(-1)
        return 0.2 * (math.log(head.width) if legal is None else legal.sum(-1).clamp(min=1).log())


class DDPGLoss(_ActorCriticLoss):
    """MADDPG. With two critics, `policy_delay` and `smoothing`, this is MATD3.

    It is used like `QLoss`, and returns `loss_actor` and `loss_qvalue`, to be summed, and the
    figure `qvalue`. Each agent maximises its own value, while the others follow their policies.

    Args:
        actor: the group's `DeterministicActor`.
        critics: one or more. Targets take their lowest value, and the actor follows the first.
        others: the actors of the other groups that the critics see.
        policy_delay: `loss_actor` is only there at one in so many updates.
        smoothing: the standard deviation of the noise on the group's next actions, in halves of
            their range. It is clipped at 2.5 times that.
        gamma, n_steps, tau, loss_function, team_critic, team: as for `QLoss`.

    Examples:
        >>> from tdmarl import make_env
        >>> env = make_env("vmas/balance", num_envs=4)
        >>> loss = DDPGLoss(DeterministicActor(env, "agents"), [QCritic(env, "agents")])
        >>> sorted(loss(env.rollout(2)).keys())
        ['loss_actor', 'loss_qvalue', 'qvalue']
    """

    def __init__(
        self,
        actor: DeterministicActor,
        critics: Sequence[QCritic],
        *,
        others: Sequence[Actor] = (),
        policy_delay: int = 1,
        smoothing: float = 0.0,
        gamma: float = 0.99,
        n_steps: int = 1,
        tau: float = 0.01,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(actor, DeterministicActor):
            raise UsageError("DDPG needs a policy without chance; give it a DeterministicActor")
        check_range("policy_delay", policy_delay, 1)
        check_range("smoothing", smoothing, 0)
        super().__init__(actor, gamma, n_steps, tau, loss_function, team_critic, team)
        self._adopt(critics, others)
        self.policy_delay, self.smoothing = policy_delay, smoothing
        self._target_actors = self._copies(with_senders(self._actors))[: len(self._actors)]

    def _terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        group, rows, following = self.group, windows.rows, windows.following
        with torch.no_grad():
            actor, *others = self._target_actors
            ahead = next_outputs(self._target_actors, windows.all, following)
            noise = self.smoothing or None, 2.5 * self.smoothing
            action = actor.action(ahead[group], following.get(group), *noise)
            following = self._with_actions(following, action, others, ahead, explore=False)
            targets = _observing(self._target_critics, following)
            next_value = self._least(targets, following, action).squeeze(-1)
        critics = _observing(self.critic_networks, rows)
        terms, error = self._critic_terms(critics, windows, next_value)
        if self._phase():
            now = outputs(self._actors, rows)
            action = self.actor_network.action(now[group], rows.get(group))
            rows = self._with_actions(rows, action, self._actors[1:], now, explore=False)
            value = self._least(critics[:1], rows, action).squeeze(-1)
            terms["loss_actor"] = -windows.mean(value, windows.mask)
        return terms, error

    def _phase(self) -> bool:
        return self._updates % self.policy_delay == 0
