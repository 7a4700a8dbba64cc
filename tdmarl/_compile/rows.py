"""Rows as plain tensors by their full keys. Rows are a TensorDict, or a dict."""

from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor


def leaves(rows: Any) -> tuple[list[tuple[str, ...]], list[Tensor]]:
    names, tensors, waiting = [], [], [(tuple[str, ...](), rows)]
    for prefix, entries in waiting:
        for key, value in entries.items():
            if isinstance(value, Tensor):
                names.append((*prefix, key))
                tensors.append(value)
            else:
                waiting.append(((*prefix, key), value))
    return names, tensors


def flat(rows: Any) -> dict[Any, Tensor]:
    """The tensors by their full keys."""
    return dict(zip(*leaves(rows), strict=True))


def written(
    module: Callable[[TensorDictBase], TensorDictBase], rows: TensorDictBase
) -> dict[Any, Tensor]:
    """The entries that `module` sets in a copy of `rows`."""
    before = flat(rows)
    after = sorted(flat(module(rows.copy())).items())  # so that equal traces have equal code
    return {name: tensor for name, tensor in after if tensor is not before.get(name)}


def put(rows: TensorDictBase, entries: Mapping[tuple[str, ...], Tensor]) -> None:
    for name, tensor in entries.items():
        rows.set(name, tensor)
