"""What is carried from one batch to the next, for each env.

`("collector", "env_ids")` says which env each sequence of a batch continues. An env whose episodes
were broken off gets a new id. Without the entry, each batch continues the one before it.
"""

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl._utils.reads import noted

ENV_IDS = ("collector", "env_ids")


def env_ids(batch: TensorDictBase) -> Tensor | None:
    ids = batch.get(ENV_IDS, None)
    return None if ids is None else ids[:, 0]


def on_host(ids: Tensor) -> np.ndarray:
    """Those of a collector's whole batch are known without a read."""
    known = noted(ids)
    is_whole = known is not None and (len(ids), ids.stride(0)) == (len(known), 1)
    return known if is_whole else ids.cpu().numpy()


def recall(table: Tensor, ids: Tensor | None) -> Tensor:
    """The rows of `table` for `ids`; zeros for new ones."""
    if ids is None:
        return table
    padded = torch.cat([table, torch.zeros_like(table[:1])]).to(ids.device)
    return padded[ids.clamp(max=len(table))]


def remember(table: Tensor | None, ids: Tensor | None, values: Tensor) -> Tensor:
    """A new table, with `values` for `ids`."""
    if ids is None:
        return values
    table = values[:0] if table is None else table.to(values.device)
    more = values.new_zeros(max(0, int(on_host(ids).max()) + 1 - len(table)), *values.shape[1:])
    return torch.cat([table, more]).index_copy_(0, ids, values)
