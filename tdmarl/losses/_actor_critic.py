"""SAC and DDPG with central critics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl import keys
from tdmarl._utils import is_off
from tdmarl.comm_models import Actor, DeterministicActor, with_memory, with_senders
from tdmarl.errors import UsageError, check_range
from tdmarl.losses._cloning import cloning_loss
from tdmarl.losses._stock import as_actor, as_critic, group_of, policy_outputs
from tdmarl.losses._td import TDLoss, Windows
from tdmarl.masks import blank, masked_mean

_ENTROPY_SHARE = 0.2
_Seen = tuple[Any, Tensor]  # a critic, and what it makes of some rows' observations


class _ActorCriticLoss(TDLoss):
    def _adopt(self, critics: Sequence[nn.Module] | nn.Module, others: Sequence[nn.Module]) -> None:
        is_one = isinstance(critics, nn.Module) and not isinstance(critics, nn.ModuleList)
        self.critic_networks: Any = nn.ModuleList([critics] if is_one else critics)  # type: ignore[arg-type, list-item]
        own = [as_critic(critic, self.group, self.tensor_keys) for critic in self.critic_networks]
        if not own or any(critic.group != self.group for critic in own):
            raise UsageError(f"the loss needs critics of group {self.group!r}; give one or two")
        for number, critic in enumerate(own):
            critic.name = f"critic_{number}"
        given = {group_of(actor, None): actor for actor in others}
        seen = sorted({group for critic in own for group in critic.groups_in_view} - {self.group})
        if missing := [group for group in seen if group not in given]:
            raise UsageError(
                f"the critic sees the actions of {missing}; give their actors as others"
            )
        self._policies = [self.actor_network, *(given[group] for group in seen)]
        self._actors = self._as_actors(self._policies)
        self._target_critics = self.target_copies(self.critic_networks)
        self._critic_parameters = [p for p in self.critic_networks.parameters() if p.requires_grad]

    def _as_actors(self, modules: Sequence[nn.Module]) -> list[Any]:
        own, *others = modules
        names = self.tensor_keys
        return [as_actor(own, names, self.group), *(as_actor(other, names) for other in others)]

    def _observing(
        self,
        modules: Sequence[nn.Module],
        rows: TensorDictBase,
        before: TensorDictBase | None = None,
    ) -> list[_Seen]:
        """With `before`, `rows` are the `next` of those windows."""
        critics = [as_critic(module, self.group, self.tensor_keys) for module in modules]
        rows = rows if before is None else with_memory(critics, before, rows)
        return [(critic, critic.observe(rows)) for critic in critics]

    def _with_actions(
        self,
        rows: TensorDictBase,
        action: Any,
        others: Sequence[Any],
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
        with torch.no_grad():  # a local critic's context is `observed` itself, with its gradient
            contexts = [critic.context(rows, observed).detach() for critic, observed in critics]

        def least(action: Tensor) -> Tensor:
            values = [critic(x, action) for (critic, _), x in zip(critics, contexts, strict=True)]
            return values[0] if len(values) == 1 else torch.stack(values).amin(0)

        if torch.compiler.is_dynamo_compiling():
            # It can't trace a change of requires_grad. The weights' gradients cancel here instead.
            fixed = least(action.detach())
            return least(action) - fixed + fixed.detach()
        try:
            for parameter in self._critic_parameters:
                parameter.requires_grad = False
            return least(action)
        finally:
            for parameter in self._critic_parameters:
                parameter.requires_grad = True

    def _critic_terms(
        self, critics: Sequence[_Seen], windows: Windows, *ahead: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`ahead` are the arguments of `agent_targets`."""
        target, mask = self.agent_targets(windows, *ahead)
        action, parts = windows.rows.get((self.group, keys.ACTION)), self._actors[0].parts
        is_nested = isinstance(action, TensorDictBase)
        action = action.apply(lambda x: blank(x, mask)) if is_nested else blank(action, mask)
        scores = (critic(critic.context(windows.rows, x), action) for critic, x in critics)
        values = torch.stack([parts.value(each, action, mask) for each in scores])
        terms = {
            "loss_qvalue": windows.mean(
                self.distance(values, target.expand_as(values)).sum(0), mask
            ),
            "qvalue": self.mean_value(values.mean(0), mask),
        }
        return terms, blank((values - target).abs().mean(0), mask)


class SACLoss(_ActorCriticLoss):
    """The loss of multi-agent soft actor-critic (MASAC), for discrete or continuous actions.

    With attention critics, this is MAAC. Each agent maximises its own value.

    Use it like `QLoss`. It returns the terms `loss_actor`, `loss_qvalue` and `loss_alpha`, which
    you add up, and the metrics `qvalue`, `alpha` and `entropy`.

    Args:
        actor: the group's `Actor`, or a TorchRL module that has `get_dist`.
        critics: the Q-networks, usually two. The lowest of their values is used. Each is a
            `QCritic`, or a TorchRL module that writes `(group, "state_action_value")`. For discrete
            actions, it writes `(group, "action_value")` instead.
        others: the actors of the other groups whose actions the critics see.
        alpha: the initial weight of the entropy (the temperature). It is learned from there.
        target_entropy: the entropy that each agent should keep. For discrete actions, the default
            is a fifth of the entropy of a uniform choice among the legal actions. For continuous
            actions, it is -1 for each dimension, with the dimension's range scaled to [-1, 1].
        anchor_weight: the weight of `loss_anchor`.
        group, gamma, n_steps, tau, loss_function, team_critic, team, td_lambda, standardize_reward:
            see `TDLoss`.

    Attributes:
        is_anchored: set this to get the term `loss_anchor`, the `cloning_loss` of the replayed
            actions. It keeps a trained `Actor` from following untrained critics too far.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import QCritic
        >>> env = make_env("vmas/balance", num_envs=4)
        >>> loss = SACLoss(Actor(env, "agents"), [QCritic(env, "agents") for _ in range(2)])
        >>> [key for key in sorted(loss(env.rollout(2)).keys()) if key.startswith("loss_")]
        ['loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: Sequence[nn.Module] | nn.Module,
        *,
        others: Sequence[nn.Module] = (),
        alpha: float = 0.1,
        target_entropy: float | None = None,
        anchor_weight: float = 2.0,
        group: str | None = None,
        gamma: float = 0.99,
        n_steps: int = 1,
        tau: float = 0.05,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
        td_lambda: float = 1.0,
        standardize_reward: bool = True,
    ) -> None:
        is_partial = hasattr(actor, "exploration") or getattr(actor, "voice", None) is not None
        if is_partial or not hasattr(actor, "get_dist"):
            raise UsageError("SAC needs a policy that samples all of its action; give it an Actor")
        check_range("alpha", alpha, 1e-12)
        check_range("anchor_weight", anchor_weight, 0)
        super().__init__(
            actor,
            group=group,
            gamma=gamma,
            n_steps=n_steps,
            tau=tau,
            loss_function=loss_function,
            team_critic=team_critic,
            team=team,
            td_lambda=td_lambda,
            standardize_reward=standardize_reward,
        )
        self._adopt(critics, others)
        self.target_entropy, self.anchor_weight = target_entropy, anchor_weight
        self.is_anchored = False
        self.log_alpha = nn.Parameter(self._critic_parameters[0].new_tensor(math.log(alpha)))

    def _soft_value(
        self, critics: Sequence[_Seen], rows: TensorDictBase, by_group: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor, Any]:
        """Each agent's expected action value, its entropy, and its distribution."""
        actor = self._actors[0]
        dist: Any = actor.distribution(by_group[self.group], rows.get(self.group))
        is_discrete = hasattr(dist, "logits")
        sample = dist.sample() if is_discrete else dist.rsample()
        action = actor.head.action(sample)
        rows = self._with_actions(rows, action, self._actors[1:], by_group, explore=True)
        value = actor.parts.expected(self._least(critics, rows, action), dist)
        is_exact = is_discrete or hasattr(dist, "parts")
        return value, dist.entropy() if is_exact else -dist.log_prob(sample), dist

    def terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        alpha, rows, mask = self.log_alpha.detach().exp(), windows.rows, windows.mask
        with torch.no_grad():
            ahead = policy_outputs(self._actors, windows.all, windows.following)
            targets = self._observing(self._target_critics, windows.following, windows.all)
            value, entropy, _ = self._soft_value(targets, windows.following, ahead)
        critics = self._observing(self.critic_networks, rows)
        terms, error = self._critic_terms(
            critics, windows, value + alpha * entropy, alpha * entropy
        )
        value, entropy, dist = self._soft_value(critics, rows, policy_outputs(self._actors, rows))
        excess = entropy.detach() - self._wanted_entropy(rows.get(self.group), dist)
        if self.is_anchored and not is_off(self.anchor_weight):
            anchor = cloning_loss(self.actor_network, rows, mask=mask, dist=dist)
            terms["loss_anchor"] = self.anchor_weight * anchor
        return terms | {
            "loss_actor": -windows.mean(value + alpha * entropy, mask),
            "loss_alpha": self.log_alpha * windows.mean(excess, mask),
            "alpha": alpha,
            "entropy": masked_mean(entropy.detach(), mask),
        }, error

    def _wanted_entropy(self, agents: TensorDictBase, dist: Any) -> Tensor | float:
        if self.target_entropy is not None:
            return self.target_entropy
        if isinstance(actor := self._actors[0], Actor):
            return actor.parts.least_entropy(agents, _ENTROPY_SHARE)
        if not hasattr(dist, "logits"):  # a stock actor's range isn't known
            return -agents.get(keys.ACTION).shape[agents.ndim :].numel()
        legal = agents.get(keys.ACTION_MASK, torch.ones_like(dist.logits))
        return _ENTROPY_SHARE * legal.sum(-1).clamp(min=1).log()


class DDPGLoss(_ActorCriticLoss):
    """The loss of MADDPG. With two critics, `policy_delay` and `smoothing`, this is MATD3.

    Each agent maximises its own value, while the other agents follow their policies.

    Use it like `QLoss`. It returns the terms `loss_actor` and `loss_qvalue`, which you add up, and
    the metric `qvalue`.

    Args:
        actor: the group's `DeterministicActor`, or a TorchRL module that writes the action.
        critics: one or more Q-networks, as in `SACLoss`. Targets use the lowest of their values,
            and the actor is trained on the first critic.
        others: the actors of the other groups whose actions the critics see.
        policy_delay: the number of critic updates for each actor update. The other updates have no
            `loss_actor`, and don't move the target networks.
        smoothing: the standard deviation of the noise that is added to all deterministic next
            actions (target policy smoothing). A value of 1 is half of the action's range. For a
            TorchRL actor, it is in the action's own units. The noise is clipped at 2.5 standard
            deviations.
        saturation_cost: the weight of a penalty on a `DeterministicActor`'s outputs beyond ±2,
            before tanh. It is part of `loss_actor`. Without it, an early critic can push an action
            to its bound, where no gradient can bring it back.
        group, gamma, n_steps, tau, loss_function, team_critic, team, td_lambda, standardize_reward:
            see `TDLoss`.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import QCritic
        >>> env = make_env("vmas/balance", num_envs=4)
        >>> loss = DDPGLoss(DeterministicActor(env, "agents"), [QCritic(env, "agents")])
        >>> sorted(loss(env.rollout(2)).keys())
        ['loss_actor', 'loss_qvalue', 'qvalue']
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: Sequence[nn.Module] | nn.Module,
        *,
        others: Sequence[nn.Module] = (),
        policy_delay: int = 1,
        smoothing: float = 0.0,
        saturation_cost: float = 1.0,
        group: str | None = None,
        gamma: float = 0.99,
        n_steps: int = 3,
        tau: float = 0.05,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
        td_lambda: float = 1.0,
        standardize_reward: bool = True,
    ) -> None:
        if isinstance(actor, Actor) and not isinstance(actor, DeterministicActor):
            raise UsageError("DDPG needs a deterministic policy; give it a DeterministicActor")
        check_range("policy_delay", policy_delay, 1)
        check_range("smoothing", smoothing, 0)
        check_range("saturation_cost", saturation_cost, 0)
        super().__init__(
            actor,
            group=group,
            gamma=gamma,
            n_steps=n_steps,
            tau=tau,
            loss_function=loss_function,
            team_critic=team_critic,
            team=team,
            td_lambda=td_lambda,
            standardize_reward=standardize_reward,
        )
        self._adopt(critics, others)
        self.policy_delay, self.smoothing = policy_delay, smoothing
        self.saturation_cost = saturation_cost
        copies = self.target_copies(with_senders(self._policies))
        self._target_actors = self._as_actors(copies[: len(self._actors)])

    def terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        group, rows, following = self.group, windows.rows, windows.following
        with torch.no_grad():
            actor, *others = self._target_actors
            ahead = policy_outputs(self._target_actors, windows.all, following)
            noise = None if is_off(self.smoothing) else self.smoothing, 2.5 * self.smoothing
            action = actor.action(ahead[group], following.get(group), *noise)
            following = self._with_actions(following, action, others, ahead, explore=False)
            for other in () if noise[0] is None else filter(_takes_noise, others):
                agents = following.get(other.group)
                agents.set(keys.ACTION, other.action(ahead[other.group], agents, *noise))
            targets = self._observing(self._target_critics, following, windows.all)
            next_value = self._least(targets, following, action).squeeze(-1)
        critics = self._observing(self.critic_networks, rows)
        terms, error = self._critic_terms(critics, windows, next_value)
        if self.trains_actor:
            now = policy_outputs(self._actors, rows)
            action = self._actors[0].action(now[group], rows.get(group))
            rows = self._with_actions(rows, action, self._actors[1:], now, explore=False)
            value = self._least(critics[:1], rows, action).squeeze(-1)
            if isinstance(actor := self._actors[0], Actor):
                value = value - self.saturation_cost * actor.parts.saturation(now[group])
            terms["loss_actor"] = -windows.mean(value, windows.mask)
        return terms, error

    def update_targets(self, tau: float | None = None) -> None:
        super().update_targets(0.0 if tau is None and not self.trains_actor else tau)

    @property
    def moves_targets_alike(self) -> bool:
        return type(self).update_targets is DDPGLoss.update_targets and self.policy_delay == 1

    @property
    def trains_actor(self) -> bool:
        """Whether the next update includes `loss_actor`."""
        return self.policy_delay == 1 or self._updates % self.policy_delay == 0


def _takes_noise(actor: Any) -> bool:
    if isinstance(actor, Actor):
        return isinstance(actor, DeterministicActor)
    return not hasattr(actor.module, "get_dist")
