"""Counting what is real in rows, and marking what isn't."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.masks import acting, blank, flag, groups_in, present


class AgentCounts(NamedTuple):
    """By group, the agent steps in some rows: of agents that act, and of those that are there."""

    acting: dict[str, int]
    present: dict[str, int]

    @classmethod
    def of(cls, rows: TensorDictBase, groups: Sequence[str]) -> Self:
        """In one read of the device."""
        return cls.from_tally(
            tally(rows, groups).reshape(-1, 1 + 2 * len(groups)).sum(0).tolist(), groups
        )

    @classmethod
    def from_tally(cls, totals: Sequence[int], groups: Sequence[str]) -> Self:
        halves = totals[1 : 1 + len(groups)], totals[1 + len(groups) :]
        return cls(*(dict(zip(groups, half, strict=True)) for half in halves))


def env_steps(batch: TensorDictBase) -> int:
    """The rows of `batch` that are transitions."""
    return batch.numel() - (int(batch.get(keys.IDLE).sum()) if keys.IDLE in batch else 0)


def head_count(batch: TensorDictBase, group: str, mask: Tensor | None) -> Tensor:
    """`[*B]`: how many of the group's slots `mask` holds for."""
    if mask is None:
        return ~flag(batch, keys.IDLE) * batch.get(group).shape[-1]
    return mask.sum(-1)


def count(batch: TensorDictBase, groups: Iterable[str]) -> tuple[int, dict[str, int]]:
    """Env steps, and valid agent steps by group, in at most one read of the device."""
    if not (names := list(groups)):
        return env_steps(batch), {}
    per_group = (head_count(batch, name, acting(batch.get(name))).sum() for name in names)
    steps, *counts = torch.stack([(~flag(batch, keys.IDLE)).sum(), *per_group]).tolist()
    return steps, dict(zip(names, counts, strict=True))


def tally(rows: TensorDictBase, groups: Sequence[str]) -> Tensor:
    """`[*B, 1 + 2 * groups]`: 1 for a transition; each group's acting agents; its present ones."""
    columns = [head_count(rows, g, of(rows.get(g))) for of in (acting, present) for g in groups]
    return torch.stack([(~flag(rows, keys.IDLE)).long(), *columns], -1)


def with_gaps(masks: Iterable[tuple[str, Tensor | None]]) -> set[str]:
    """The names of the masks that don't hold everywhere, in at most one read of the device."""
    given = [(name, mask.all()) for name, mask in masks if mask is not None]
    full = torch.stack([holds for _, holds in given]).tolist() if given else []
    return {name for (name, _), holds in zip(given, full, strict=True) if not holds}


def mark_idle(rows: TensorDictBase, idle: Tensor) -> None:
    """Make rows no transitions where `idle` (`[*B]`) holds: nobody is there, and nothing ends."""
    rows.set(keys.IDLE, (flag(rows, keys.IDLE) | idle).unsqueeze(-1))
    for data in (rows, rows.get(keys.NEXT)) if keys.NEXT in rows else (rows,):
        groups = [data.get(group) for group in groups_in(data)]
        for agents in groups:
            if acting(agents) is None:
                agents.set(keys.MASK, idle.new_ones(agents.shape))
            agents.setdefault(keys.ALIVE, present(agents))
        cleared = keys.ALIVE, keys.MASK, keys.REWARD, keys.ENV_REWARD
        for part in (data, *groups):
            for key in (*cleared, keys.DONE, keys.TERMINATED, keys.TRUNCATED):
                if key in part:
                    part.set(key, blank(part.get(key), ~idle))
