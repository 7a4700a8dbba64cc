"""What the off-policy losses share."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.objectives import LossModule
from torchrl.objectives.utils import distance_loss

from tdmarl import keys
from tdmarl._utils import Moments, buffers_of, foreach_lerp_, is_tracing
from tdmarl.comm_models import Actor, kept_norms, watch_rivals
from tdmarl.errors import UsageError, check_choice, check_range
from tdmarl.losses._entries import read, with_usual_keys
from tdmarl.losses._gae import team_reward
from tdmarl.losses._n_step import n_step_targets
from tdmarl.losses._rewards import RewardScale
from tdmarl.losses._stock import group_of
from tdmarl.masks import (
    acting,
    blank,
    flag,
    groups_in,
    life_ends,
    living,
    masked_mean,
    took_part,
    would_act,
)

_CHECKED_CALLS = (2, 16, 128)


class Windows(NamedTuple):
    """Replayed rows, as a `TDLoss` gets them. `T` counts a window's steps, and `L` the trained.

    Attributes:
        all: `[*B, T]`.
        following: each row's `next`; its last dimension isn't named "time".
        rows: `[*B, L]`: the rows to train on.
        weight: `[*B, L, 1]`: their importance weights.
        mask: `[*B, L, N]`: the group's samples.

    Examples:
        >>> mask = torch.tensor([[True, False]])
        >>> windows = Windows(None, None, None, torch.tensor([[0.5]]), mask)
        >>> windows.mean(torch.tensor([[4.0, 9.0]]), mask)
        tensor(2.)
    """

    all: TensorDictBase
    following: TensorDictBase
    rows: TensorDictBase
    weight: Tensor
    mask: Tensor

    def mean(self, values: Tensor, mask: Tensor) -> Tensor:
        """The weighted mean of `values` where `mask` holds."""
        return masked_mean(blank(values, mask) * self.weight, mask)


class TDLoss(LossModule):
    """The base class of the off-policy losses. It has n-step targets and target networks.

    A subclass gets its target networks from `target_copies`, and writes `terms`. After each
    optimiser step, call `update_targets()`, or step TorchRL's `SoftUpdate` or `HardUpdate`.
    `set_keys` changes the entries that the loss reads and writes.

    Args:
        actor: the group's policy: one of tdmarl's actors, or a `TensorDictModule`.
        group: by default the actor's, or the first that it writes to.
        gamma: the discount per env step.
        n_steps: the steps of reward in a target, unless the window or the agent's episode ends.
        tau: how far `update_targets` moves the target networks.
        loss_function: `"l2"`, `"smooth_l1"` or `"l1"`.
        team_critic: turns on credit after exit, as in `MAPPOLoss`, and adds `loss_team`. It is a
            `Critic(..., team=True, normalize=False)`.
        team: the groups whose mean reward is the team's. All by default.
        td_lambda: below 1, a target is TD(λ)'s mix of the returns of up to `n_steps`.
        standardize_reward: the networks learn the values of rewards with a mean of 0 and a
            variance of 1, in a way that keeps the best policy. Call `update_normalization` on each
            collected batch.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import Actor, Critic
        >>> class ValueLoss(TDLoss):
        ...     def __init__(self, actor, critic):
        ...         super().__init__(actor, n_steps=3)
        ...         self.critic, self.delayed = critic, self.target_copies([critic])
        ...     def terms(self, windows):
        ...         def value(critic, rows):
        ...             return critic(rows.copy())[self.group, "state_value"].squeeze(-1)
        ...         later = value(self.delayed[0], windows.following)
        ...         target, mask = self.agent_targets(windows, later)
        ...         error = self.distance(value(self.critic, windows.rows), target)
        ...         return {"loss_value": windows.mean(error, mask)}, error * mask
        >>> env = make_env("tdmarl/goal_swap", num_envs=4)
        >>> loss = ValueLoss(Actor(env, "agents"), Critic(env, "agents", normalize=False))
        >>> list(loss(env.rollout(5)).keys())
        ['loss_value']
    """

    @dataclass
    class _AcceptedKeys:
        """Full keys, apart from `reward`, `done` and `terminated`, which are looked up under
        `"next"`. Stock networks write to `action_value` and `state_action_value`."""

        action: NestedKey = None
        reward: NestedKey = None
        done: NestedKey = None
        terminated: NestedKey = None
        priority: NestedKey = None
        priority_weight: NestedKey = None
        action_value: NestedKey = None
        state_action_value: NestedKey = None

    def __init__(
        self,
        actor: nn.Module,
        *,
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
        super().__init__()
        check_range("td_lambda", td_lambda, 0, 1)
        check_range("gamma", gamma, 0, 1)
        check_range("n_steps", n_steps, 1)
        check_range("tau", tau, 0, 1)
        check_choice("loss_function", loss_function, ("l2", "smooth_l1", "l1"))
        if getattr(team_critic, "value_norm", None) is not None:
            raise UsageError(
                "off-policy values aren't normalised; give the team critic normalize=False"
            )
        self.actor_network: Any = actor.train() if isinstance(actor, Actor) else actor
        self.group, self.team = group_of(actor, group), team
        self.gamma, self.n_steps, self.tau, self.loss_function = gamma, n_steps, tau, loss_function
        self.td_lambda = td_lambda
        self.reward_scale = RewardScale(self.group) if standardize_reward else None
        self.team_critic_network, self._tensor_keys = team_critic, self.default_keys()
        self.targets, self._updates, self._calls = nn.ModuleList(), 0, 0
        self._pairs: tuple[list[Tensor], list[Tensor]] = [], []
        # TorchRL's updaters look for a child of this name, and then read the two properties.
        self._modules["target_network_params"] = nn.Module()
        self._has_updater = self._moved_by_hand = False
        self._team_targets = self.target_copies([] if team_critic is None else [team_critic])

    def default_keys(self) -> _AcceptedKeys:
        names = keys.ACTION, keys.REWARD, keys.DONE, keys.TERMINATED
        return self._AcceptedKeys(
            **{name: (self.group, name) for name in (*names, "action_value", "state_action_value")},
            priority=(self.group, keys.TD_ERROR),
            priority_weight=keys.WEIGHT,
        )

    def update_normalization(self, batch: TensorDictBase) -> None:
        """Add an `[envs, time]` batch to the statistics of `standardize_reward`."""
        self.prepare_for(batch)
        self.add_rewards(batch)

    def prepare_for(self, batch: TensorDictBase) -> None:
        """The first part of `update_normalization`, which can't be traced."""
        watch_rivals([self.actor_network], batch)
        if (scale := self.reward_scale) is not None:
            scale.to(batch.device or flag(batch, keys.IDLE).device).horizon.make_room(batch)

    def add_rewards(self, batch: TensorDictBase) -> None:
        """The second part of `update_normalization`, which is a plain function of tensors."""
        if (scale := self.reward_scale) is not None:
            batch = with_usual_keys(batch, self.tensor_keys, self.group)
            scale.horizon.update(batch)
            scale.update(*self._rewards_learnt(batch), self.gamma)

    def _rewards_learnt(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the targets, where they end a return, and where they count."""
        following = batch.get(keys.NEXT)
        reward = following.get((self.group, keys.REWARD)).squeeze(-1)
        return reward, life_ends(following, self.group)[0], living(batch.get(self.group))

    def _scaled(self, reward: Tensor, terminated: Tensor) -> Tensor:
        return reward if self.reward_scale is None else self.reward_scale(reward, terminated)

    def mean_value(self, values: Tensor, mask: Tensor) -> Tensor:
        """For the metrics: of a network's values, in the units of the env's rewards."""
        mean = masked_mean(values.detach(), mask)
        return mean if self.reward_scale is None else self.reward_scale.value(mean)

    def target_copies(self, modules: Collection[nn.Module] | nn.ModuleList) -> list[Any]:
        """Target networks for `modules`. They share their originals' running statistics."""
        shared = {id(m): m for root in modules for m in root.modules() if isinstance(m, Moments)}
        buffers = [buffers_of(norm) for root in modules for norm in kept_norms(root)]
        copies: list[Any] = copy.deepcopy(list(modules), shared | {id(own): own for own in buffers})
        for original, target in zip(modules, copies, strict=True):
            if isinstance(original, Actor):
                target.is_target = original.is_learning
        self.targets.extend(part.requires_grad_(False) for part in copies)
        for parameters, parts in zip(self._pairs, (copies, modules), strict=True):
            parameters += nn.ModuleList(parts).parameters()
        return copies

    @property
    def network_params(self) -> TensorDictBase:
        """The parameters that have a target. An updater asks for them once, as it is built."""
        self._has_updater = True
        return TensorDict({str(i): p for i, p in enumerate(self._pairs[1])})

    @property
    def target_network_params(self) -> TensorDictBase:
        return TensorDict({str(i): p for i, p in enumerate(self._pairs[0])})

    @torch.no_grad()
    def update_targets(self, tau: float | None = None) -> None:
        """Call this after each optimiser step: it moves the target networks `tau` of the way."""
        self.count_updates(1)
        if (share := self.tau if tau is None else tau) and self._pairs[0]:
            foreach_lerp_(*self._pairs, share)

    @property
    def moves_targets_alike(self) -> bool:
        """Whether every update is like the others, so that `move_targets` can be in its graph."""
        return type(self).update_targets is TDLoss.update_targets

    @torch.no_grad()
    def move_targets(self, share: Tensor) -> None:
        for target, source in zip(*self._pairs, strict=True):
            target.lerp_(source, share)

    def count_updates(self, count: int) -> None:
        self._updates, self._moved_by_hand = self._updates + count, True

    def _note_call(self) -> None:
        """Count the updates under a stock updater, and notice if nothing moves the targets."""
        if self._moved_by_hand or not torch.is_grad_enabled() or is_tracing():
            return
        if torch.compiler.is_dynamo_compiling():  # each new count would need a new graph
            if self._has_updater and getattr(self, "policy_delay", 1) > 1:
                raise UsageError("under torch.compile, policy_delay needs update_targets()")
            return
        self._calls += 1
        self._updates += self._has_updater
        if self._calls in _CHECKED_CALLS and not self._has_updater and not self._updates:
            pairs = zip(*self._pairs, strict=True)
            if not all(torch.equal(target, source) for target, source in pairs):
                self._calls = max(_CHECKED_CALLS)
                warnings.warn(
                    f"the networks of {type(self).__name__} have changed, but their targets never "
                    "move; call update_targets() after each optimiser step, or step a SoftUpdate "
                    "or HardUpdate, in a Trainer by TargetNetUpdaterHook",
                    stacklevel=2,
                )

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._updates)

    def set_extra_state(self, state: Tensor) -> None:
        self._updates = int(state)

    def forward(self, tensordict: TensorDictBase, steps: int | None = None) -> TensorDictBase:
        """`tensordict` is single rows, or windows whose last dimension is named "time".

        It gets each sample's `(group, "td_error")`, for priorities. If only the first `steps` of
        each window have a weight, saying so saves time.
        """
        check_choice("group", self.group, groups_in(tensordict))
        names = self.tensor_keys
        data = with_usual_keys(tensordict, names, self.group)
        if names.action != (self.group, keys.ACTION):
            data = data.copy().set((self.group, keys.ACTION), read(data, names.action))
        windows = self._windows(data, steps)
        terms, error = self.terms(windows)
        if self.team_critic_network is not None:
            terms["loss_team"] = self._team_loss(windows)
        error = F.pad(error.detach(), (0, 0, 0, windows.all.shape[-1] - error.shape[-2]))
        tensordict.set(names.priority, error.reshape(*tensordict.get(self.group).shape, 1))
        self._note_call()
        return TensorDict(terms)

    def terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        """The loss's terms, and the absolute errors `[*B, L, N]`, 0 where there is no sample."""
        raise NotImplementedError

    def _windows(self, data: TensorDictBase, steps: int | None) -> Windows:
        if data.names[-1] != "time":
            data = data.unsqueeze(-1)
            data.names = [None] * (data.ndim - 1) + ["time"]
        following = data.get(keys.NEXT).copy()
        following.names = None
        # Messages and their noise are made anew.
        stale = [(g, key) for g in groups_in(data) for key in (keys.COMM, keys.NEXT_MEMORY)]
        data = data.exclude(*stale) if any(data.get(k, None) is not None for k in stale) else data
        for group in groups_in(following):
            ahead = following.get(group)
            if keys.ALIVE not in ahead and (there := took_part(data, following, group)) is not None:
                ahead.set(keys.ALIVE, there)  # a stock env has none
            ahead.update(_of_substitutes(data, group))
            if keys.MASK in ahead:  # values after a time limit are those of a team that goes on
                ahead.set(keys.MASK, would_act(following, group))
        rows = data.exclude(keys.NEXT)
        rows = rows if steps in (None, data.shape[-1]) else rows[..., :steps]
        weight = rows.get(self.tensor_keys.priority_weight, None)
        weight = (~flag(rows, keys.IDLE)).float() if weight is None else weight
        weight = weight.reshape(*rows.shape, 1)
        agents = rows.get(self.group)
        mask, acts = (weight > 0).expand(agents.shape), acting(agents)
        return Windows(data, following, rows, weight, mask if acts is None else mask & acts)

    def _n_step(
        self, windows: Windows, *columns: Tensor, bonus: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        reward, next_value, terminated, truncated, decides = columns
        real = ~flag(windows.all, keys.IDLE)[..., None]
        return n_step_targets(
            *(reward, next_value, terminated, truncated, decides, real),
            gamma=self.gamma,
            n_steps=self.n_steps,
            starts=windows.rows.shape[-1],
            td_lambda=self.td_lambda,
            bonus=bonus,
        )

    @torch.no_grad()
    def agent_targets(
        self,
        windows: Windows,
        next_value: Tensor,
        bonus: Tensor | None = None,
        cuts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each agent's n-step target, and the samples that have one: `[*B, L, N]` each.

        `next_value` (`[*B, T, N]`) is the value of each row of `windows.following`. `bonus` is a
        part of it that a longer return earns too, as it does SAC's entropy. No return goes on past
        a step where `cuts` holds.
        """
        following, agents = windows.following, windows.following.get(self.group)
        terminated, truncated = life_ends(following, self.group)
        reward, decides = agents.get(keys.REWARD).squeeze(-1), acting(agents)
        if self.team_critic_network is None:
            reward = self._scaled(reward, terminated)
        else:
            later = self.gamma * self._team_value(self._team_targets[0], following)
            leaves = terminated & ~flag(following, keys.TERMINATED)[..., None]
            reward = self._scaled(reward, terminated & ~leaves)
            reward = reward + blank(later.expand_as(reward), leaves)
        decides = torch.ones_like(terminated) if decides is None else decides
        truncated = truncated if cuts is None else truncated | cuts
        steps = reward, next_value, terminated, truncated, decides
        target, found = self._n_step(windows, *steps, bonus=bonus)
        mask = windows.mask & found
        return blank(target, mask), mask

    def _team_value(self, critic: Any, rows: TensorDictBase) -> Tensor:
        return critic(rows.copy()).get((self.group, keys.TEAM_VALUE))[..., 0, :]

    def _team_loss(self, windows: Windows) -> Tensor:
        following = windows.following
        done, terminated = (flag(following, k)[..., None] for k in (keys.DONE, keys.TERMINATED))
        with torch.no_grad():
            later = self._team_value(self._team_targets[0], following)
            reward = team_reward(windows.all, self.team or groups_in(following))
            reward = self._scaled(reward, terminated)
            target, _ = self._n_step(windows, reward, later, terminated, done, done | True)
        value = self._team_value(self.team_critic_network, windows.rows)
        return windows.mean(self.distance(value, target), windows.weight > 0)

    def distance(self, value: Tensor, target: Tensor) -> Tensor:
        """By `loss_function`, for each element."""
        return distance_loss(value, target, self.loss_function)


def _of_substitutes(windows: TensorDictBase, group: str) -> TensorDictBase:
    """For each following row: whom substitutes play, and what they sent, as the next row has it.

    Where that row isn't known, as after a time limit, the present one stands in.
    """
    now = windows.get(group).select(keys.SILENT, keys.OVERHEARD, strict=False)
    if now.is_empty():
        return now
    time = windows.ndim - 1
    is_known = ~flag(windows.get(keys.NEXT), keys.DONE) & ~flag(windows, keys.IDLE).roll(-1, time)
    is_known = F.pad(is_known[..., :-1], (0, 1))
    return now.apply(
        lambda x: x.roll(-1, time).where(is_known[(..., *[None] * (x.ndim - windows.ndim))], x),
        names=None,
    )
