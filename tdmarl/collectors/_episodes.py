"""Returns and lengths of episodes that span batches."""

from collections.abc import Iterable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._masks import blank, present


class EpisodeTracker:
    """Call it on consecutive `[envs, time]` batches to get the episodes that end in each.

    The result has one row per episode: its `env`, its `length` in env steps, its `return` (the
    rewards summed over all agents), and each group's share in `("group_return", group)`.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> env = make_env("vmas/simple_spread", num_envs=2, max_steps=5)
        >>> track = EpisodeTracker(env.group_map)
        >>> collector = Collector(env, frames_per_batch=6, total_frames=12)
        >>> [track(batch)["length"].tolist() for batch in collector]
        [[], [5, 5]]
    """

    def __init__(self, groups: Iterable[str]) -> None:
        self._groups = list(groups)
        self._open: Tensor | None = None  # [envs, 1, groups + 1]: returns, then length, so far

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        rewards = [
            blank(batch.get((keys.NEXT, group, keys.REWARD)), present(batch.get(group))).sum(
                (-2, -1)
            )
            for group in self._groups
        ]
        totals = torch.stack([*rewards, torch.ones_like(rewards[0])], -1).double().cumsum(1)
        if self._open is not None:
            totals += self._open
        done = batch.get((keys.NEXT, keys.DONE)).reshape(batch.shape)
        # An episode's sum is the running total less the total at the previous end.
        steps = torch.arange(1, done.shape[1] + 1, device=done.device)
        last_end = blank(steps.expand_as(done), done).cummax(1).values
        padded = torch.nn.functional.pad(totals, (0, 0, 1, 0))
        at_last_end = padded.gather(1, last_end.unsqueeze(-1).expand_as(totals))
        self._open = (totals - at_last_end)[:, -1:]
        totals[:, 1:] -= at_last_end[:, :-1]
        env, step = done.nonzero(as_tuple=True)
        *returns, length = totals[env, step].unbind(-1)
        return TensorDict(
            {
                "env": env,
                "length": length.long(),
                "return": sum(returns),
                "group_return": dict(zip(self._groups, returns, strict=True)),
            },
            batch_size=env.shape,
        )
