"""Minibatches of whole rows."""

from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tdmarl._errors import check_range


def minibatches(batch: TensorDictBase, size: int, epochs: int = 1) -> Iterator[TensorDictBase]:
    """Shuffled minibatches of `size` env steps, each step with all its agents.

    Every epoch visits every row once. Rows that are left over are spread over the minibatches,
    and a batch smaller than `size` is one minibatch.

    Examples:
        >>> batch = TensorDict(x=torch.zeros(2, 5), batch_size=[2, 5])
        >>> [len(minibatch) for minibatch in minibatches(batch, 3)]
        [4, 3, 3]
    """
    check_range("minibatch size", size, 1)
    check_range("epochs", epochs, 1)
    rows = batch.reshape(-1)
    return (take(rows, index) for _ in range(epochs) for index in shuffled(rows, size))


def shuffled(rows: TensorDictBase, size: int) -> tuple[Tensor, ...]:
    """The row indices of each minibatch of one epoch."""
    order = torch.randperm(len(rows), device=rows.device)
    return order.tensor_split(max(1, len(rows) // size))


def take(rows: TensorDictBase, index: Tensor) -> TensorDictBase:
    """`rows[index]`, by the kernel that copies whole rows, which is several times faster."""
    entries = {
        key: take(entry, index) if type(entry) is TensorDict else _select(entry, index)
        for key, entry in rows.items()
    }
    return TensorDict(entries, [len(index), *rows.shape[1:]], rows.device)


def _select(entry: Tensor | TensorDictBase, index: Tensor) -> Tensor | TensorDictBase:
    return entry.index_select(0, index) if isinstance(entry, Tensor) else entry[index]
