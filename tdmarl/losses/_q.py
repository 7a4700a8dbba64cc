"""Q-learning for each agent, or for a group through a mixer."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from tdmarl import keys
from tdmarl._utils import is_off
from tdmarl.comm_models import Actor, QActor, with_senders
from tdmarl.errors import UsageError, check_range
from tdmarl.losses._gae import team_reward
from tdmarl.losses._stock import as_actor, mixed, policy_outputs
from tdmarl.losses._td import TDLoss, Windows
from tdmarl.masks import acting, blank, flag, groups_in, life_ends, masked_mean, present


class _Ahead(NamedTuple):
    """What follows each step, as `[*B, T, N]`. `strays` is only there with `cut_traces`.

    Attributes:
        values: those of the best actions.
        strays: where the action that came next is too much worse than the best.
        taken: the values of the actions that came next, if a mixer needs them for the tolerance.
    """

    values: Tensor
    strays: Tensor | None = None
    taken: Tensor | None = None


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
        cut_traces: a return of several steps ends before an action that the actor wouldn't take
            now, as in Watkins's Q(λ). Under a mixer, that is any agent's.
        trace_tolerance: with `cut_traces`, how much less than the best an action may be worth
            without ending the return, in the units that the networks learn. Under a mixer, the
            team's value must stay within it too.
        group, gamma, n_steps, tau, loss_function, team_critic, team, td_lambda,
            standardize_reward: as for `TDLoss`. `n_steps` is 4 by default, and 1 with a mixer. A
            mixer needs no team critic.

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
        cut_traces: bool = True,
        trace_tolerance: float = 0.0,
        group: str | None = None,
        gamma: float = 0.99,
        n_steps: int | None = None,
        tau: float = 0.02,
        loss_function: str = "l2",
        team_critic: nn.Module | None = None,
        team: Sequence[str] | None = None,
        td_lambda: float = 0.8,
        standardize_reward: bool = True,
    ) -> None:
        if isinstance(actor, Actor) and not isinstance(actor, QActor):
            raise UsageError("Q-learning needs action values; give the loss a QActor")
        if mixer is not None and team_critic is not None:
            raise UsageError("a mixer already credits agents after their exit; drop team_critic")
        super().__init__(
            actor,
            group=group,
            gamma=gamma,
            n_steps=(4 if mixer is None else 1) if n_steps is None else n_steps,
            tau=tau,
            loss_function=loss_function,
            team_critic=team_critic,
            team=team,
            td_lambda=td_lambda,
            standardize_reward=standardize_reward,
        )
        self.mixer_network, self.double_q, self.cut_traces = mixer, double, cut_traces
        check_range("trace_tolerance", trace_tolerance, 0)
        self.trace_tolerance = trace_tolerance
        self._target_actors = self.target_copies(with_senders([actor]))[:1]
        self._target_mixers = self.target_copies([] if mixer is None else [mixer])

    def terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        value = self._value(windows.rows, windows.mask)
        target, mask = self._targets(windows)
        terms = {
            "loss_qvalue": windows.mean(self.distance(value, target), mask),
            "qvalue": self.mean_value(value, mask),
        }
        return terms, blank((value - target).abs().expand_as(windows.mask), windows.mask & mask)

    def _value(self, rows: TensorDictBase, mask: Tensor | None) -> Tensor:
        """Of the actions taken: `[*B, N]`, or with a mixer `[*B, 1]`."""
        group = self.group
        actor = as_actor(self.actor_network, self.tensor_keys, group)
        scores = actor.values(policy_outputs([actor], rows)[group])
        value = actor.parts.value(scores, rows.get((group, keys.ACTION)), mask)
        if self.mixer_network is None:
            return value
        return mixed(self.mixer_network, group, blank(value, mask), rows)

    @torch.no_grad()
    def _next_values(self, windows: Windows) -> _Ahead:

        def values(actor: Any) -> Tensor:
            return actor.values(policy_outputs([actor], windows.all, windows.following)[self.group])

        online, target = (
            as_actor(module, self.tensor_keys, self.group)
            for module in (self.actor_network, self._target_actors[0])
        )
        worth, parts, agents = values(target), online.parts, windows.following.get(self.group)
        scores = values(online) if self.double_q else worth
        best = parts.best(scores, agents)
        if not self.cut_traces or windows.all.shape[-1] == 1:
            return _Ahead(parts.value(worth, best))
        taken = windows.all.get(self.group)
        taken = taken.select(keys.ACTION, keys.MASK, keys.ALIVE, strict=False)
        taken = taken.apply(lambda x: x.roll(-1, windows.all.ndim - 1))
        action, acts = taken.get(keys.ACTION), acting(taken)
        least = parts.value(scores, best) - self.trace_tolerance
        strays = blank(parts.value(scores, action, acts) < least, acting(agents))
        if self.mixer_network is None or is_off(self.trace_tolerance):
            return _Ahead(parts.value(worth, best), strays)
        return _Ahead(parts.value(worth, best), strays, parts.value(worth, action, acts))

    def _staying(self, following: TensorDictBase) -> Tensor:
        stays, there = ~life_ends(following, self.group)[0], present(following.get(self.group))
        return stays if there is None else stays & there

    def _rewards_learnt(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        reward, terminated, there = super()._rewards_learnt(batch)
        if self.mixer_network is None:
            return reward, terminated, there
        over = ~self._staying(batch.get(keys.NEXT)).any(-1, keepdim=True)
        return team_reward(batch, self.team or groups_in(batch)), over, there.any(-1, keepdim=True)

    @torch.no_grad()
    def _targets(self, windows: Windows) -> tuple[Tensor, Tensor]:
        """A group's return ends with the episode, or when none of its agents is left."""
        values, strays, taken = self._next_values(windows)
        if self.mixer_network is None:
            return self.agent_targets(windows, values, cuts=strays)
        following = windows.following
        done = flag(following, keys.DONE)[..., None]
        stays, acts = self._staying(following), acting(following.get(self.group))
        counted = stays if acts is None else stays & acts
        later = mixed(self._target_mixers[0], self.group, blank(values, counted), following)
        done = done if strays is None else done | (strays & counted).any(-1, keepdim=True)
        if taken is not None:
            # A mixer can make much of a small difference between an agent's own values.
            instead = mixed(self._target_mixers[0], self.group, blank(taken, counted), following)
            done = done | (instead < later - self.trace_tolerance)
        over, decides = ~stays.any(-1, keepdim=True), counted.any(-1, keepdim=True)
        reward = self._scaled(team_reward(windows.all, self.team or groups_in(following)), over)
        target, found = self._n_step(windows, reward, later, over, done, decides)
        mask = found & windows.mask.any(-1, keepdim=True)
        return blank(target, mask), mask


class QLambdaLoss(QLoss):
    """Q(λ) on fresh batches, without target networks, as in PQN.

    Call `update_rewards` and `compute_targets` once on each collected batch, and then the loss on
    minibatches of its rows. It returns `loss_qvalue` and the metric `qvalue`.

    Args:
        actor, mixer, **options: as for `QLoss`. A return runs on to the end of the batch.

    Examples:
        >>> from tdmarl import make_env
        >>> env = make_env("tdmarl/goal_swap", num_envs=4)
        >>> loss = QLambdaLoss(QActor(env, "agents"), td_lambda=0.6)
        >>> sorted(loss(loss.compute_targets(env.rollout(3)).reshape(-1)).keys())
        ['loss_qvalue', 'qvalue']
    """

    def __init__(self, actor: nn.Module, mixer: nn.Module | None = None, **options: Any) -> None:
        usual: dict[str, Any] = {"cut_traces": False, "td_lambda": 0.65}
        super().__init__(actor, mixer, double=False, **usual | options)
        self.n_steps = sys.maxsize

    def target_copies(self, modules: Any) -> list[Any]:
        return list(modules)

    def update_rewards(self, batch: TensorDictBase) -> None:
        """Add a batch to the statistics of `standardize_reward`."""
        super().update_normalization(batch)

    def update_normalization(self, batch: TensorDictBase) -> None:
        """Nothing: the rewards' statistics are needed before the targets."""

    @torch.no_grad()
    def compute_targets(self, batch: TensorDictBase) -> TensorDictBase:
        """Write `(group, "value_target")` into an `[envs, time]` batch; NaN where there is none."""
        target, mask = self._targets(self._windows(batch.copy(), None))
        target = target.where(mask, torch.nan).expand(batch.get(self.group).shape)
        return batch.set((self.group, keys.VALUE_TARGET), target.unsqueeze(-1))

    def forward(self, tensordict: TensorDictBase, steps: int | None = None) -> TensorDictBase:
        agents = tensordict.get(self.group)
        value = self._value(tensordict, acting(agents))
        target = agents.get(keys.VALUE_TARGET)[..., : value.shape[-1], 0]
        mask = ~target.isnan() & ~flag(tensordict, keys.IDLE)[..., None]
        error = self.distance(blank(value, mask), blank(target, mask))
        return TensorDict(loss_qvalue=masked_mean(error, mask), qvalue=self.mean_value(value, mask))
