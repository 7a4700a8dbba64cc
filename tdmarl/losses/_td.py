"""What the off-policy losses share: n-step targets for each life, and target networks."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.objectives import LossModule
from torchrl.objectives.utils import distance_loss

from tdmarl import keys
from tdmarl._utils import Moments
from tdmarl.comm_models import Actor
from tdmarl.errors import UsageError, check_choice, check_range
from tdmarl.losses._gae import team_reward
from tdmarl.masks import acting, blank, flag, groups_in, life_ends, took_part, would_act


def n_step_targets(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    decides: Tensor,
    real: Tensor,
    *,
    gamma: float,
    n_steps: int,
    starts: int,
) -> tuple[Tensor, Tensor]:
    """Targets for the first `starts` steps of `[*B, T, N]` windows, and where there is one.

    A return goes on for `n_steps`, and then until the agent `decides` at the next step. It stops
    sooner at the end of the life, or at the last decision before the rows stop being `real`.
    """
    steps = reward.shape[-2]
    ends = terminated | truncated
    closes, worth = real & (ends | decides), blank(next_value, ~terminated)
    if steps == 1:
        return reward + gamma * worth, closes
    total = target = torch.zeros_like(reward[..., :starts, :])
    found, is_open = torch.zeros_like(total).bool(), torch.ones_like(total).bool()
    for k in range(steps):

        def ahead(values: Tensor, k: int = k) -> Tensor:
            return F.pad(values[..., k : k + starts, :], (0, 0, 0, max(0, k + starts - steps)))

        total = total + gamma**k * ahead(reward)
        here = is_open & ahead(closes)
        target = (total + gamma ** (k + 1) * ahead(worth)).where(here, target)
        found = found | here
        is_open = is_open & ahead(real & ~(ends | decides if k + 1 >= n_steps else ends))
    return target, found


class Windows(NamedTuple):
    all: TensorDictBase  # [*B, T]
    following: TensorDictBase  # each row's `next`; its last dimension isn't "time"
    rows: TensorDictBase  # [*B, L]: the rows to train on
    weight: Tensor  # [*B, L, 1]
    mask: Tensor  # [*B, L, N]: the group's samples

    def mean(self, values: Tensor, mask: Tensor) -> Tensor:
        return (blank(values, mask) * self.weight).sum() / mask.sum().clamp(min=1)


class TDLoss(LossModule):
    def __init__(
        self,
        actor: Actor,
        gamma: float,
        n_steps: int,
        tau: float,
        loss_function: str,
        team_critic: nn.Module | None,
        team: Sequence[str] | None,
    ) -> None:
        super().__init__()
        check_range("gamma", gamma, 0, 1)
        check_range("n_steps", n_steps, 1)
        check_range("tau", tau, 0, 1)
        check_choice("loss_function", loss_function, ("l2", "smooth_l1", "l1"))
        if getattr(team_critic, "value_norm", None) is not None:
            raise UsageError(
                "off-policy values aren't normalised; give the team critic normalize=False"
            )
        self.actor_network, self.group, self.team = actor, actor.group, team
        self.gamma, self.n_steps, self.tau, self.loss_function = gamma, n_steps, tau, loss_function
        self.team_critic_network = team_critic
        self.targets, self._updates = nn.ModuleList(), 0
        self._pairs: tuple[list[Tensor], list[Tensor]] = [], []
        self._team_targets = self._copies([] if team_critic is None else [team_critic])

    def _copies(self, modules: Sequence[nn.Module]) -> list[Any]:
        """Target networks. They share their originals' running statistics."""
        shared = {id(m): m for root in modules for m in root.modules() if isinstance(m, Moments)}
        copies = copy.deepcopy(list(modules), shared)
        self.targets.extend(part.requires_grad_(False) for part in copies)
        for parameters, parts in zip(self._pairs, (copies, modules), strict=True):
            parameters += nn.ModuleList(parts).parameters()
        return copies

    @torch.no_grad()
    def update_targets(self, tau: float | None = None) -> None:
        """Call this after each optimiser step: it moves the target networks `tau` of the way."""
        self._updates += 1
        if share := self.tau if tau is None else tau:
            torch._foreach_lerp_(*self._pairs, share)

    def _phase(self) -> bool:
        """All that the terms depend on, besides tensors. A compiled update has a graph for each."""
        return True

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
        windows = self._windows(tensordict, steps)
        terms, error = self._terms(windows)
        if self.team_critic_network is not None:
            terms["loss_team"] = self._team_loss(windows)
        error = F.pad(error.detach(), (0, 0, 0, windows.all.shape[-1] - error.shape[-2]))
        agents = tensordict.get(self.group)
        agents.set(keys.TD_ERROR, error.reshape(*agents.shape, 1))
        return TensorDict(terms)

    def _terms(self, windows: Windows) -> tuple[dict[str, Tensor], Tensor]:
        """The loss's terms, and the absolute errors `[*B, L, N]`, 0 where there is no sample."""
        raise NotImplementedError

    def _windows(self, data: TensorDictBase, steps: int | None) -> Windows:
        if data.names[-1] != "time":
            data = data.unsqueeze(-1)
            data.names = [None] * (data.ndim - 1) + ["time"]
        following = data.get(keys.NEXT).copy()
        following.names = None
        # Messages and their chance are made anew.
        stale = [(g, key) for g in groups_in(data) for key in (keys.COMM, keys.NEXT_MEMORY)]
        data = data.exclude(*stale) if any(data.get(k, None) is not None for k in stale) else data
        for group in groups_in(following):
            ahead = following.get(group)
            if keys.ALIVE not in ahead and (there := took_part(data, following, group)) is not None:
                ahead.set(keys.ALIVE, there)  # a stock env has none
            if keys.MASK in ahead:  # values after a time limit are those of a team that goes on
                ahead.set(keys.MASK, would_act(following, group))
        rows = data.exclude(keys.NEXT)
        rows = rows if steps in (None, data.shape[-1]) else rows[..., :steps]
        weight = rows.get(keys.WEIGHT, None)
        weight = (~flag(rows, keys.IDLE))[..., None].float() if weight is None else weight
        agents = rows.get(self.group)
        mask, acts = (weight > 0).expand(agents.shape), acting(agents)
        return Windows(data, following, rows, weight, mask if acts is None else mask & acts)

    def _n_step(self, windows: Windows, *columns: Tensor) -> tuple[Tensor, Tensor]:
        reward, next_value, terminated, truncated, decides = columns
        real = ~flag(windows.all, keys.IDLE)[..., None]
        steps = reward, next_value, terminated, truncated, decides, real
        starts = windows.rows.shape[-1]
        return n_step_targets(*steps, gamma=self.gamma, n_steps=self.n_steps, starts=starts)

    @torch.no_grad()
    def _agent_targets(self, windows: Windows, next_value: Tensor) -> tuple[Tensor, Tensor]:
        """Each agent's target, and the samples that have one."""
        following, agents = windows.following, windows.following.get(self.group)
        terminated, truncated = life_ends(following, self.group)
        reward, decides = agents.get(keys.REWARD).squeeze(-1), acting(agents)
        if self.team_critic_network is not None:
            later = self.gamma * self._team_value(self._team_targets[0], following)
            leaves = terminated & ~flag(following, keys.TERMINATED)[..., None]
            reward = reward + blank(later.expand_as(reward), leaves)
        decides = torch.ones_like(terminated) if decides is None else decides
        target, found = self._n_step(windows, reward, next_value, terminated, truncated, decides)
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
            target, _ = self._n_step(windows, reward, later, terminated, done, done | True)
        value = self._team_value(self.team_critic_network, windows.rows)
        return windows.mean(self._distance(value, target), windows.weight > 0)

    def _distance(self, value: Tensor, target: Tensor) -> Tensor:
        return distance_loss(value, target, self.loss_function)


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """`[*B, N]` from `[*B, N, A]`."""
    return values.gather(-1, action.long().unsqueeze(-1)).squeeze(-1)
