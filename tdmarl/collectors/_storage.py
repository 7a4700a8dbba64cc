"""Where a collector keeps a batch."""

from collections.abc import Hashable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl._compile import flat
from tdmarl._utils import check_fits, foreach_copy_


class Storage:
    """`[envs, steps]` rows, shaped like the first one. It grows if a batch needs more."""

    def __init__(self, row: TensorDictBase, steps: int) -> None:
        self._keys = list(flat(row))
        self._allocate(row, steps)

    def _allocate(self, row: TensorDictBase, steps: int) -> None:
        what = f"a batch of {len(row) * steps:,} env steps"
        check_fits(row.bytes() * steps, row.device, what, "make batches smaller")
        self.data = row.unsqueeze(1).expand(len(row), steps).clone().refine_names(None, "time")
        self._by_time = [self.data.get(key).transpose(0, 1) for key in self._keys]
        self._columns = list(zip(*(x.unbind() for x in self._by_time), strict=True))

    def write(self, t: int, row: Mapping[tuple[str, ...], Tensor]) -> None:
        """`row` has the tensors by their full keys."""
        self._make_room(t + 1)
        foreach_copy_(self._columns[t], [row[key] for key in self._keys])

    def write_steps(self, t: int, rows: Mapping[tuple[str, ...], Tensor]) -> None:
        """From `t` on. The tensors are `[steps, envs, ...]`."""
        sources = [rows[key] for key in self._keys]
        self._make_room(end := t + len(sources[0]))
        is_whole = end - t == len(self._columns)
        foreach_copy_(self._by_time if is_whole else [x[t:end] for x in self._by_time], sources)

    def _make_room(self, steps: int) -> None:
        if steps > (before := len(self._columns)):
            old = self.data
            self._allocate(old[:, 0], max(steps, before + before // 2 + 1))
            self.data[:, :before].update_(old)

    def version(self, steps: int) -> Hashable | None:
        """Equal while its tensors stay where they are; `None` if it must grow to hold `steps`."""
        return len(self._columns) if steps <= len(self._columns) else None

    def note_writes(self) -> None:
        """After a CUDA graph's, which torch doesn't see."""
        torch.autograd.graph.increment_version(list(self._columns[0]))
