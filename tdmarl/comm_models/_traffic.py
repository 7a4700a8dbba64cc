"""Counting the bits that agents send, and the messages that reach them."""

from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.masks import blank, flag, groups_in, present

_KEY = keys.COMM, "traffic"
_COLUMNS = "bits", "in_range", "arrived"


class Traffic:
    """One step's counts for each agent, over all its links."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[str, Tensor]] = {}

    def add(self, group: str, **counts: Tensor) -> None:
        own = self._counts.setdefault(group, {})
        own |= {name: own[name] + x if name in own else x for name, x in counts.items()}

    def write(self, row: TensorDictBase) -> None:
        for group, own in self._counts.items():
            zeros = torch.zeros_like(next(iter(own.values())))
            row.get(group).set(_KEY, torch.stack([own.get(x, zeros) for x in _COLUMNS], -1).float())


def traffic_sums(rows: TensorDictBase) -> dict[str, Tensor]:
    """For each group on a link: its agents' steps, and their counts, summed over `rows`."""
    sums = {}
    for group in groups_in(rows):
        if (counts := (agents := rows.get(group)).get(_KEY, None)) is not None:
            there = ~flag(rows, keys.IDLE)[..., None] & ~flag(agents, keys.SILENT)
            there = there if (alive := present(agents)) is None else there & alive
            totals = blank(counts, there).flatten(0, -2).sum(0, dtype=torch.float64)
            sums[group] = torch.cat([there.sum()[None], totals])
    return sums


def traffic_metrics(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """`GROUP/bits_sent` and `GROUP/delivered`. Each is left out where nothing was counted."""
    metrics: dict[str, float] = {}
    for group, (steps, bits, in_range, arrived) in sums.items():
        metrics |= {f"{group}/bits_sent": bits / steps} if steps else {}
        metrics |= {f"{group}/delivered": arrived / in_range} if in_range else {}
    return metrics
