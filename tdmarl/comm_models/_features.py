"""Observations of any layout as flat float vectors."""

import math
from collections.abc import Callable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, TensorSpec
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import Moments
from tdmarl.comm_models._cnn import CNN, is_image
from tdmarl.errors import check_choice
from tdmarl.masks import blank


class Features(nn.Module):
    """Joins the entries under `key`: indices one-hot, bytes scaled to [0, 1], images by a CNN.

    Args:
        spec: the spec of the TensorDict that holds `key`.
        key: a tensor or a nested TensorDict.
        normalize: standardise the other floats, by the data given to `update`.
    """

    def __init__(self, spec: Composite, key: str, *, normalize: bool = False) -> None:
        super().__init__()
        paths = Composite({key: spec[key]}).keys(include_nested=True, leaves_only=True)
        self.paths: list[NestedKey] = sorted(paths, key=str)
        self._sizes = [_categories(spec[path], spec.ndim) for path in self.paths]
        self.images, self.moments, self.width = nn.ModuleDict(), nn.ModuleDict(), 0
        for i, (path, sizes) in enumerate(zip(self.paths, self._sizes, strict=True)):
            shape, dtype = spec[path].shape[spec.ndim :], spec[path].dtype
            if not sizes and is_image(shape, dtype):
                self.images[str(i)] = cnn = CNN(shape)
                self.width += cnn.width
                continue
            self.width += sum(sizes) or shape.numel()
            if normalize and not sizes and dtype not in (torch.uint8, torch.bool):
                self.moments[str(i)] = Moments(tuple(shape))

    def forward(self, data: TensorDictBase, present: Tensor | None) -> Tensor:
        """`[*data.shape, width]`, with zeros where `present` doesn't hold."""
        parts = []
        for i, (path, sizes) in enumerate(zip(self.paths, self._sizes, strict=True)):
            value = data.get(path)
            if not sizes:
                value = value / 255 if value.dtype == torch.uint8 else value.float()
            if str(i) in self.images:
                value = self.images[str(i)](blank(value, present))
            elif str(i) in self.moments:
                value = self.moments[str(i)].standardize(value)  # type: ignore[operator]
            value = value.reshape(*data.shape, math.prod(value.shape[data.ndim :]))
            if sizes:
                # Compared, not scattered: `one_hot` reads its input back to check the range.
                columns = zip(value.split(1, -1), sizes, strict=True)
                parts += [(c == torch.arange(n, device=c.device)).float() for c, n in columns]
            else:
                parts.append(value)
        return blank(parts[0] if len(parts) == 1 else torch.cat(parts, -1), present)

    def update(self, data: TensorDictBase, present: Tensor | None) -> None:
        for i, moments in self.moments.items():
            moments.update(data.get(self.paths[int(i)]).float(), present)  # type: ignore[operator]


class OwnEncoder(nn.Module):
    """A user's module in the place of `Features`. It gets all slots' observations at once."""

    def __init__(self, spec: Composite, module: nn.Module) -> None:
        super().__init__()
        self.module = module.to(spec.device)
        with torch.no_grad():
            self.width = self(spec.zero(), None).shape[-1]

    def forward(self, data: TensorDictBase, present: Tensor | None) -> Tensor:
        seen = data.select(keys.OBSERVATION).apply(lambda x: blank(x, present)).reshape(-1)
        return blank(self.module(seen.get(keys.OBSERVATION)).reshape(*data.shape, -1), present)

    def update(self, data: TensorDictBase, present: Tensor | None) -> None:
        pass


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
