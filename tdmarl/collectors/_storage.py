"""Where a collector keeps a batch."""

import torch
from tensordict import NestedKey, TensorDictBase

from tdmarl._utils import check_fits


class Storage:
    """`[envs, steps]` rows, shaped like the first one. It grows if a batch needs more."""

    def __init__(self, row: TensorDictBase, steps: int) -> None:
        self._keys: list[NestedKey] = list(row.keys(include_nested=True, leaves_only=True))
        self._allocate(row, steps)

    def _allocate(self, row: TensorDictBase, steps: int) -> None:
        what = f"a batch of {len(row) * steps:,} env steps"
        check_fits(row.bytes() * steps, row.device, what, "make batches smaller")
        self.data = row.unsqueeze(1).expand(len(row), steps).clone().refine_names(None, "time")
        self._columns = list(
            zip(*(self.data.get(key).unbind(1) for key in self._keys), strict=True)
        )

    def write(self, t: int, row: TensorDictBase) -> None:
        if t == len(self._columns):
            old = self.data
            self._allocate(row.select(*self._keys), t + t // 2 + 1)
            self.data[:, :t].update_(old)
        torch._foreach_copy_(self._columns[t], [row[key] for key in self._keys])
