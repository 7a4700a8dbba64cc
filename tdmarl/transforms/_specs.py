"""Transforming specs with the code that transforms data."""

import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    TensorSpec,
    Unbounded,
)

from tdmarl.errors import UsageError


def like_data(spec: Composite, change: Callable[[TensorDictBase], TensorDictBase]) -> Composite:
    """The spec of `change(data)`, found by passing the lowest and the highest data through it.

    `change` must be monotonic, and keep each entry's key within its group.
    """
    kinds = {_inner(key): leaf for key, leaf in spec.items(True, True)}

    def rebuild(low: TensorDictBase, high: TensorDictBase, path: tuple[str, ...]) -> Composite:
        result = Composite(shape=low.shape, device=spec.device)
        for name, entry in low.items():
            key = (*path, name)
            result[name] = (
                rebuild(entry, high.get(name), key)
                if isinstance(entry, TensorDictBase)
                else between(entry, high.get(name), kinds.get(_inner(key)))
            )
        return result

    return rebuild(change(extreme(spec, 0)), change(extreme(spec, 1)), ())


def flag_spec(*shape: int, device: torch.device | None) -> TensorSpec:
    return Categorical(2, torch.Size(shape), device=device, dtype=torch.bool)


def choices(spec: TensorSpec) -> Tensor | None:
    """How many values each element of an index spec can take; `None` for other specs."""
    if isinstance(spec, MultiCategorical):
        return spec.nvec.expand(spec.shape)
    if isinstance(spec, Categorical) and not isinstance(spec, Binary):
        return torch.full(spec.shape, int(spec.space.n), device=spec.device)
    return None


def _inner(key: str | tuple[str, ...]) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key[1:] or key


def extreme(spec: TensorSpec, end: int) -> Any:
    """The lowest (`end` 0) or highest (1) data that `spec` allows."""
    if isinstance(spec, Composite):
        entries = {name: extreme(entry, end) for name, entry in spec.items()}
        return TensorDict(entries, spec.shape, spec.device)
    if isinstance(spec, Bounded):
        return (spec.space.low, spec.space.high)[end].expand(spec.shape)
    if isinstance(spec, Binary):
        return spec.zero().fill_(end)
    if (count := choices(spec)) is not None:
        return (end * (count - 1)).to(spec.dtype)
    if isinstance(spec, Unbounded):
        return spec.zero().fill_(_limits(spec.dtype)[end])
    raise UsageError(
        f"a {type(spec).__name__} spec can't be transformed; use indices (categorical_actions=True "
        "in TorchRL's envs), and groups of agents with equal spaces"
    )


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def between(low: Tensor, high: Tensor, kind: TensorSpec | None) -> TensorSpec:
    """The spec from `low` to `high`, of the same sort as `kind` if that holds indices."""
    like = {"shape": low.shape, "dtype": low.dtype, "device": low.device}
    if isinstance(kind, Binary):
        return Binary(**like)
    if low.dtype == torch.bool:
        return Categorical(2, **like)
    if isinstance(kind, MultiCategorical):
        return MultiCategorical(high + 1, **like, remove_singleton=False)
    if isinstance(kind, Categorical):
        return Categorical(int(high.max()) + 1, **like)
    lowest, highest = _limits(low.dtype)
    if ((low == lowest) & (high == highest) | (low == 0) & (high == 0)).all():
        return Unbounded(**like)
    return Bounded(low.clone(), high.clone(), **like)
