"""Counting what is real in rows, and marking what isn't."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import _ranks as ranks
from tdmarl import keys
from tdmarl._utils import note, noted
from tdmarl.masks import acting, blank, flag, groups_in, present


class AgentCounts(NamedTuple):
    """By group, the agent steps in some rows: of agents that act, and of those that are there.

    Attributes:
        acting: by group, the agent steps at which an agent acts.
        present: and those at which one is there.

    Examples:
        >>> from tdmarl import make_env
        >>> AgentCounts.of(make_env("tdmarl/two_step").rollout(2), ["agents"]).acting
        {'agents': 4}
    """

    acting: dict[str, int]
    present: dict[str, int]

    @classmethod
    def of(cls, rows: TensorDictBase, groups: Sequence[str]) -> Self:
        """In at most one read of the device."""
        return cls.from_tally(_totals(rows, groups), groups)

    def over_ranks(self) -> "AgentCounts":
        """The sums over all ranks of a distributed run."""
        totals = ranks.totals([0, *self.acting.values(), *self.present.values()])
        return SummedCounts.from_tally(totals, list(self.acting))

    @classmethod
    def from_tally(cls, totals: Sequence[int], groups: Sequence[str]) -> Self:
        halves = totals[1 : 1 + len(groups)], totals[1 + len(groups) :]
        return cls(*(dict(zip(groups, half, strict=True)) for half in halves))


class SummedCounts(AgentCounts):
    """Those of all ranks already."""

    def over_ranks(self) -> AgentCounts:
        return self


def head_count(batch: TensorDictBase, group: str, mask: Tensor | None) -> Tensor:
    """`[*B]`: how many of the group's slots `mask` holds for."""
    if mask is None:
        return ~flag(batch, keys.IDLE) * batch.get(group).shape[-1]
    return mask.sum(-1)


def note_full(batch: TensorDictBase) -> None:
    """Record that all slots of `batch` act, so that nothing needs to read its masks."""
    for group in groups_in(batch):
        for key in (keys.ALIVE, keys.MASK):
            note(batch.get((group, key)), True)


def is_full(mask: Tensor | None) -> bool:
    """Whether `mask` is known to hold everywhere."""
    return mask is None or noted(mask) is True


def _full_row(rows: TensorDictBase, groups: Sequence[str]) -> list[int] | None:
    """What `tally` gives for each row, if that is known without a read."""
    teams = [rows.get(group) for group in groups]
    if keys.IDLE in rows or not all(is_full(of(x)) for x in teams for of in (acting, present)):
        return None
    return [1, *[agents.shape[-1] for agents in teams] * 2]


def count(batch: TensorDictBase, groups: Iterable[str]) -> tuple[int, dict[str, int]]:
    """Env steps, and valid agent steps by group, in at most one read of the device."""
    totals = _totals(batch, names := list(groups))
    return totals[0], AgentCounts.from_tally(totals, names).acting


def count_over_ranks(batch: TensorDictBase) -> tuple[int, dict[str, int]]:
    """`count` for all groups, summed over the ranks of a distributed run."""
    steps, by_group = count(batch, groups_in(batch))
    steps, *agent_steps = ranks.totals([steps, *by_group.values()])
    return steps, dict(zip(by_group, agent_steps, strict=True))


def _totals(rows: TensorDictBase, groups: Sequence[str]) -> list[int]:
    if (each := _full_row(rows, groups)) is not None:
        return [number * rows.numel() for number in each]
    return _table(rows, groups).reshape(-1, 1 + 2 * len(groups)).sum(0).tolist()


def tally(rows: TensorDictBase, groups: Sequence[str]) -> np.ndarray:
    """`[*B, 1 + 2 * groups]`: 1 for a transition; each group's acting agents; its present ones.

    It takes at most one read of the device, and may not be written to.
    """
    if (each := _full_row(rows, groups)) is not None:
        return np.broadcast_to(each, (*rows.shape, len(each)))
    return _table(rows, groups).cpu().numpy()


def _table(rows: TensorDictBase, groups: Sequence[str]) -> Tensor:
    columns = [head_count(rows, g, of(rows.get(g))) for of in (acting, present) for g in groups]
    return torch.stack([(~flag(rows, keys.IDLE)).long(), *columns], -1)


def with_gaps(masks: Iterable[tuple[str, Tensor | None]]) -> set[str]:
    """The names of the masks that don't hold everywhere, in at most one read of the device."""
    given = [(name, mask.all()) for name, mask in masks if mask is not None and not is_full(mask)]
    full = torch.stack([holds for _, holds in given]).tolist() if given else []
    return {name for (name, _), holds in zip(given, full, strict=True) if not holds}


def fixed_slots(rows: TensorDictBase) -> dict[str, Tensor]:
    """`[*B, N]` by group, if a `Lineup` has played."""
    return {g: x for g in groups_in(rows) if (x := rows.get(g).get(keys.FIXED, None)) is not None}


def unmask_fixed(rows: TensorDictBase) -> None:
    """Make the steps of fixed policies no training samples, in the rows' own memory."""
    for group, fixed in fixed_slots(rows).items():
        for data in (rows, rows.get(keys.NEXT)):
            data.get((group, keys.MASK)).logical_and_(~fixed)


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
