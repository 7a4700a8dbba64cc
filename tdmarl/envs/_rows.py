"""From what a batched simulator shows to a row, with the flags of each agent's life."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tdmarl import keys
from tdmarl.envs._base import Entries
from tdmarl.masks import blank

# A simulator's view has the entries of a row that hold data, with rewards as `[B, N]` and the
# episode's two end flags as `[B]`. Each group has `LIVING`, and may have `TURN`: both `[B, N]`.
LIVING, TURN = "living", "turn"


def life_flags(
    before: Tensor, now: Tensor, terminated: Tensor, truncated: Tensor
) -> dict[str, Tensor]:
    """A group's flags, from who is living before and after a step, and how each episode ends."""
    ended = (before & ~now) | (now & terminated[:, None])
    return {
        keys.ALIVE: before | now,
        keys.MASK: now & ~(terminated | truncated)[:, None],
        keys.IS_INIT: (now & ~before)[..., None],
        keys.TERMINATED: ended[..., None],
        keys.TRUNCATED: (now & ~ended & truncated[:, None])[..., None],
    }


def row_of(view: Entries, groups: Iterable[str], previous: Entries | None) -> Entries:
    """The row that follows `previous`; or without that, the first row of an episode."""
    terminated, truncated = view[keys.TERMINATED,], view[keys.TRUNCATED,]
    row: Entries = {key: x for key, x in view.items() if key[0] == keys.STATE}
    row[keys.TERMINATED,], row[keys.TRUNCATED,] = terminated[:, None], truncated[:, None]
    row[keys.DONE,] = (terminated | truncated)[:, None]
    for group in groups:
        now = view[group, LIVING]
        before = torch.zeros_like(now) if previous is None else _living(previous, group)
        flags = life_flags(before, now, terminated, truncated)
        if (group, TURN) in view:
            flags[keys.MASK] = flags[keys.MASK] & view[group, TURN]
        for key, x in view.items():
            if key[0] == group and key[1] not in (LIVING, TURN):
                row[key] = blank(x[..., None] if key[1] == keys.REWARD else x, flags[keys.ALIVE])
        row |= {(group, name): x for name, x in flags.items()}
    return row


def _living(row: Entries, group: str) -> Tensor:
    has_left = row[group, keys.TERMINATED] | row[group, keys.TRUNCATED]
    return row[group, keys.ALIVE] & ~has_left[..., 0]


def with_new_episodes(row: Entries, first: Entries, fresh: Tensor) -> Entries:
    """The entries of `first` in the `fresh` envs, and those of `row` in the others."""
    return {
        key: new.where(fresh.view(-1, *[1] * (new.ndim - 1)), row[key])
        for key, new in first.items()
    }
