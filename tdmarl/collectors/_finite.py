"""Finding the NaN or inf that an env has put in a batch."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._utils import flat
from tdmarl.errors import ContractError
from tdmarl.masks import blank, groups_in, present, took_part

_FROM_ENV = {keys.OBSERVATION, keys.REWARD, keys.STATE}


def all_finite(batch: TensorDictBase | Mapping[tuple[str, ...], Tensor]) -> Tensor:
    """True if all from the env is finite. Empty slots or an overflow may make it false."""
    entries = flat(batch) if isinstance(batch, TensorDictBase) else batch
    sums = [value.sum().float() for key, value in entries.items() if _is_from_env(key, value)]
    zero = next(iter(entries.values())).new_zeros((), dtype=torch.float32)
    return torch.stack(sums or [zero]).isfinite().all()


def _is_from_env(key: tuple[str, ...], value: Tensor) -> bool:
    return value.is_floating_point() and not _FROM_ENV.isdisjoint(key)


def check_finite(
    batch: TensorDictBase, group_map: Mapping[str, Sequence[str]], steps_before: int = 0
) -> None:
    """Raise for the first non-finite observation, reward or state in `[envs, time]` rows.

    Empty slots may hold anything. `steps_before` counts the env steps of earlier batches.
    """
    if all_finite(batch):
        return
    faults = []
    for order, (key, value, there) in enumerate(_entries(batch)):
        for place in blank(~value.isfinite(), there).transpose(0, 1).nonzero()[:1].tolist():
            faults.append((place[0], order, key, place, value.transpose(0, 1)[tuple(place)].item()))
    if not faults:
        return
    time, _, key, place, number = min(faults)
    group = next((part for part in key[:2] if part in groups_in(batch)), None)
    owner = ""
    if group is not None:
        owner = (
            f" of agent {group_map[group][place[2]]!r}"
            if group in group_map
            else f" of slot {place[2]}"
        )
    raise ContractError(
        f"{key}{owner} is {number} at step {steps_before // batch.shape[0] + time} of env "
        f"{place[1]}, counted from the start; make it finite"
    )


def _entries(batch: TensorDictBase) -> Iterator[tuple[tuple[str, ...], Tensor, Tensor | None]]:
    """The float entries that come from the env, in the order in which it gives them."""
    following = batch.get(keys.NEXT)
    for prefix, data in (((), batch), ((keys.NEXT,), following)):
        wanted: dict[tuple[str, ...], Tensor | None] = {}
        for group in groups_in(data):
            there = took_part(batch, following, group) if prefix else present(data.get(group))
            wanted |= {(group, keys.OBSERVATION): there, (group, keys.REWARD): there}
        for key, there in (wanted | {(keys.STATE,): None}).items():
            for path, value in data.select(key, strict=False).items(True, True):
                if value.is_floating_point():
                    yield (*prefix, *((path,) if isinstance(path, str) else path)), value, there
