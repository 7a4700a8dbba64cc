"""Observations of any layout as flat float vectors."""

import math
from collections.abc import Callable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, TensorSpec
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._errors import check_choice
from tdmarl._masks import blank


class Features(nn.Module):
    """Flattens and joins the entries under `key`: indices one-hot, bytes scaled to [0, 1].

    Args:
        spec: the spec of the TensorDict that holds `key`.
        key: a tensor or a nested TensorDict.
    """

    def __init__(self, spec: Composite, key: str) -> None:
        super().__init__()
        paths = Composite({key: spec[key]}).keys(include_nested=True, leaves_only=True)
        self.paths: list[NestedKey] = sorted(paths, key=str)
        self._sizes = [_categories(spec[path], spec.ndim) for path in self.paths]
        self.width = sum(
            sum(sizes) if sizes else math.prod(spec[path].shape[spec.ndim :])
            for path, sizes in zip(self.paths, self._sizes, strict=True)
        )

    def forward(self, data: TensorDictBase, batch: torch.Size, present: Tensor | None) -> Tensor:
        """`[*batch, width]`, with zeros where `present` (`[*batch]`) doesn't hold."""
        parts = []
        for path, sizes in zip(self.paths, self._sizes, strict=True):
            value = data.get(path)
            value = value.reshape(*batch, math.prod(value.shape[len(batch) :]))
            if sizes:
                # Compared, not scattered: `one_hot` reads its input back to check the range.
                columns = zip(value.split(1, -1), sizes, strict=True)
                parts += [(c == torch.arange(n, device=c.device)).float() for c, n in columns]
            else:
                parts.append(value / 255 if value.dtype == torch.uint8 else value.float())
        return blank(parts[0] if len(parts) == 1 else torch.cat(parts, -1), present)


def _categories(spec: TensorSpec, batch_dims: int) -> list[int]:
    """How many values each index of one sample can take; empty if it doesn't hold indices."""
    if isinstance(spec, MultiCategorical):
        return per_sample(spec.nvec, spec, batch_dims, torch.amax).flatten().tolist()
    if isinstance(spec, Categorical) and not isinstance(spec, Binary) and spec.dtype != torch.bool:
        return [int(spec.space.n)] * math.prod(spec.shape[batch_dims:])
    return []


def per_sample(
    values: Tensor, spec: TensorSpec, batch_dims: int, reduce: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """A property of `spec`, such as its bounds, without the batch dimensions."""
    return reduce(values.expand(spec.shape).reshape(-1, *spec.shape[batch_dims:]), 0)


def group_spec(env: EnvBase, group: str) -> Composite:
    """The observation spec of a group, with shape `[*env.batch_size, slots]`."""
    check_choice("group", group, group_names(env))
    return env.observation_spec[group]


def group_names(env: EnvBase) -> list[str]:
    """In the order of their names, which is the same for every copy of an env."""
    return sorted(
        name
        for name, spec in env.observation_spec.items()
        if isinstance(spec, Composite) and keys.OBSERVATION in spec.keys()  # noqa: SIM118
    )
