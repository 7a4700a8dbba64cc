"""Returns and lengths of episodes that span batches."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._utils import env_ids, pack, recall, remember
from tdmarl.masks import blank, env_rewards, flag, groups_in, present


class EpisodeTracker:
    """Call it on consecutive `[envs, time]` batches to get the episodes that end in each.

    The result has one row per episode, in the order of their ends: its `env`, its `length` in env
    steps, its `return` (the env's own rewards, summed over all agents), each group's share in
    `("group_return", group)`, and its `success` if the env reports one. `groups` are all by
    default. For each of `info_metrics`, `("info", name)` is the mean of that info over the agents
    that have it at the last step, and 0 if none has.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> env = make_env("vmas/simple_spread", num_envs=2, max_steps=5)
        >>> track = EpisodeTracker(env.group_map)
        >>> collector = Collector(env, frames_per_batch=6, total_frames=12)
        >>> [track(batch)["length"].tolist() for batch in collector]
        [[], [5, 5]]
    """

    def __init__(self, groups: Iterable[str] = (), info_metrics: Iterable[str] = ()) -> None:
        self.info_metrics, self._checked = list(info_metrics), False
        self._groups = list(groups)
        self._open: Tensor | None = None  # [envs, 1, groups + 1]: returns, then length, so far

    def state_dict(self) -> dict[str, Any]:
        """The sums of the episodes under way."""
        return {"groups": self._groups, "open": pack(self._open)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._groups, self._open = state_dict["groups"], state_dict["open"]

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        following = batch.get(keys.NEXT)
        self._groups = self._groups or groups_in(batch)
        rewards = [env_rewards(batch, following, group).sum((-2, -1)) for group in self._groups]
        totals = torch.stack([*rewards, ~flag(batch, keys.IDLE)], -1).double().cumsum(1)
        ids = env_ids(batch)
        if self._open is not None:
            totals += recall(self._open.to(totals.device), ids)
        done = flag(following, keys.DONE)
        # An episode's sum is the running total less the total at the previous end.
        steps = torch.arange(1, done.shape[1] + 1, device=done.device)
        last_end = blank(steps.expand_as(done), done).cummax(1).values
        padded = torch.nn.functional.pad(totals, (0, 0, 1, 0))
        at_last_end = padded.gather(1, last_end.unsqueeze(-1).expand_as(totals))
        self._open = remember(self._open, ids, (totals - at_last_end)[:, -1:])
        totals[:, 1:] -= at_last_end[:, :-1]
        step, env = done.T.nonzero(as_tuple=True)
        *returns, length = totals[env, step].unbind(-1)
        episodes = TensorDict(
            {
                "env": env,
                "length": length.long(),
                "return": sum(returns),
                "group_return": dict(zip(self._groups, returns, strict=True)),
            },
            batch_size=env.shape,
        )
        if keys.SUCCESS in following:
            episodes.set(keys.SUCCESS, flag(following, keys.SUCCESS)[env, step])
        if self.info_metrics:
            self._add_infos(episodes, following[env, step])
        return episodes

    def _add_infos(self, episodes: TensorDictBase, last: TensorDictBase) -> None:
        for name in self.info_metrics:
            columns = []
            for agents in map(last.get, self._groups):
                if (values := agents.get((keys.INFO, *name.split(".")), None)) is not None:
                    values, there = values.reshape(agents.shape).double(), present(agents)
                    columns.append(values if there is None else values.where(there, torch.nan))
            means = torch.cat(columns, -1).nanmean(-1)
            if not self._checked and len(means) and means.isnan().all():
                warnings.warn(
                    f"no episode so far has ended with the info {name!r}, which counts as 0; "
                    "check its name in info_metrics",
                    stacklevel=1,
                )
            episodes.set((keys.INFO, name), blank(means, ~means.isnan()))
        self._checked |= len(last) > 0
