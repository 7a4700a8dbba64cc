"""Making one batch of several."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._utils import env_ids, on_host
from tdmarl.data._counts import mark_idle
from tdmarl.masks import flag


def join(batches: Sequence[TensorDictBase]) -> TensorDictBase:
    """Batches of the same envs follow each other in time, and the others stand side by side."""
    if len(batches) == 1:
        return batches[0].copy()
    by_envs: dict[tuple[int, ...], list[TensorDictBase]] = {}
    for batch in (with_entries_of(batch, batches[-1]) for batch in batches):
        ids = env_ids(batch)
        by_envs.setdefault(() if ids is None else tuple(on_host(ids).tolist()), []).append(batch)
    parts = [torch.cat(same, -1) for same in by_envs.values()]
    if len({part.shape[1] for part in parts}) > 1:
        longest = max(part.shape[1] for part in parts)
        parts = [padded(cut_off(part), longest) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 0)


def with_entries_of(rows: TensorDictBase, like: TensorDictBase) -> TensorDictBase:
    """`rows`, or a copy with the entries of `like` that they lack, as an older format's rows do.

    A missing action mask allows everything, a missing raw entry is the usual one, and the rest
    are zeros.
    """
    if not (missing := set(like.keys(True, True)) - set(rows.keys(True, True))):
        return rows
    filled = rows.copy()
    for key in sorted(missing, key=str):
        path, example = (key,) if isinstance(key, str) else key, like.get(key)
        shape = *rows.shape, *example.shape[like.ndim :]
        usual = rows.get(tuple(name for name in path if name != keys.RAW), None)
        if usual is None or usual.shape != shape:
            usual = example.new_full(shape, keys.ACTION_MASK in path, device=rows.device)
        filled.set(key, usual.to(example.dtype))
    return filled


def padded(batch: TensorDictBase, steps: int) -> TensorDictBase:
    """`[envs, steps]`, with idle rows at the end."""
    time = torch.arange(steps, device=flag(batch, keys.IDLE).device)
    longer = batch[:, time.clamp(max=batch.shape[1] - 1)]
    mark_idle(longer, (time >= batch.shape[1]).expand(longer.shape))
    return longer


def cut_off(batch: TensorDictBase) -> TensorDictBase:
    """Truncate the episodes under way, so that their values are taken from their last rows."""
    following = batch.get(keys.NEXT)[:, -1]
    following.get(keys.TRUNCATED).logical_or_(~following.get(keys.DONE))
    following.get(keys.DONE).fill_(True)
    return batch
