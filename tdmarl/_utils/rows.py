"""Rows as plain tensors by their full keys. Rows are a TensorDict, or a dict."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl._utils.private_torch import unchecked_tensordict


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


def nested(
    entries: Mapping[tuple[str, ...], Tensor], like: TensorDictBase, steps: int | None = None
) -> TensorDictBase:
    """Rows from tensors by their full keys. Their groups have the shapes of those in `like`.

    With `steps`, the tensors have a dimension of time after those of `like`.
    """
    tree: dict[str, Any] = {}
    for key, tensor in entries.items():
        node = tree
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = tensor
    root, dims, device = [*like.shape, *[steps] * (steps is not None)], like.ndim, like.device
    names = None if steps is None else [*[None] * dims, "time"]

    def build(node: dict[str, Any], model: Any, shape: list[Any]) -> TensorDictBase:
        for name, child in node.items():
            if type(child) is dict:
                own = like if name == "next" and model is like else model.get(name, None)
                is_known = isinstance(own, TensorDictBase)
                inner = [*root, *own.shape[dims:]] if is_known else shape
                node[name] = build(child, own if is_known else {}, inner)
        own_names = names and [*names, *[None] * (len(shape) - len(root))]
        return unchecked_tensordict(node, torch.Size(shape), device, own_names)

    return build(tree, like, root)
