"""Gymnasium spaces as TorchRL specs, and values carried between the two."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from tdmarl.errors import UsageError

_SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    """A part of a space that is one array: the space itself, or an entry of a Dict or Tuple."""

    path: tuple[Any, ...]
    space: Any

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(map(str, self.path))

    @property
    def dtype(self) -> np.dtype:
        """The dtype in a TensorDict: float32 for all floats, int64 for all indices."""
        if isinstance(self.space, spaces.MultiBinary):
            return np.dtype(bool)
        if not isinstance(self.space, spaces.Box):
            return np.dtype(np.int64)
        if self.space.dtype.kind == "f":
            return np.dtype(np.float32)
        return self.space.dtype if self.space.dtype in (np.uint8, bool) else np.dtype(np.int64)

    def spec(self, batch: tuple[int, ...], *, with_zero: bool = False) -> TensorSpec:
        """The spec of a batch of values. `with_zero` widens bounds to admit an empty slot."""
        space, shape = self.space, torch.Size((*batch, *self.space.shape))
        dtype = torch.from_numpy(np.zeros((), self.dtype)).dtype
        if isinstance(space, spaces.Discrete):
            return Categorical(int(space.n), shape)
        if isinstance(space, spaces.MultiDiscrete):
            return MultiCategorical(torch.tensor(space.nvec, dtype=dtype), shape=shape)
        if dtype == torch.bool:
            return Binary(shape=shape, dtype=dtype)
        if not (space.bounded_below.any() or space.bounded_above.any()):
            return Unbounded(shape, dtype=dtype)
        low, high = torch.tensor(space.low).to(dtype), torch.tensor(space.high).to(dtype)
        if with_zero:
            low, high = low.clamp(max=0), high.clamp(min=0)
        return Bounded(low, high, space.shape, dtype=dtype).expand(shape)

    def reader(self) -> Callable[[Any], Any]:
        """A function from a value of the whole space to this leaf's, with indices from 0."""
        path, start = self.path, getattr(self.space, "start", 0)
        shifted = bool(np.any(start))

        def read(value: Any) -> Any:
            for step in path:
                value = value[step]
            return np.subtract(value, start) if shifted else value

        return read

    def for_env(self, values: np.ndarray) -> np.ndarray:
        """A copy of a batch of values, in the dtype and with the offset that the env expects."""
        space = self.space
        if isinstance(space, spaces.Box):
            # A float64 bound can lie just inside its float32 rounding.
            return np.clip(values.astype(space.dtype), space.low, space.high)
        return (values + getattr(space, "start", 0)).astype(space.dtype)

    def contains(self, values: np.ndarray) -> np.ndarray:
        """For each element of values as a TensorDict holds them, whether the space allows it."""
        space = self.space
        if isinstance(space, spaces.Box):
            return (space.low.astype(self.dtype) <= values) & (
                values <= space.high.astype(self.dtype)
            )
        sizes = 2 if self.dtype == bool else getattr(space, "nvec", None)
        return (values >= 0) & (values < (space.n if sizes is None else sizes))


def leaves(space: spaces.Space, owner: str, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    """The arrays that make up `space`. `owner` names the space in errors."""
    if isinstance(space, _SIMPLE):
        yield Leaf(path, space)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, part in parts:
            yield from leaves(part, owner, (*path, name))
    else:
        raise UsageError(
            f"{owner} uses a {type(space).__name__} space, whose values have no fixed size; use "
            "Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them"
        )


def assemble(space: spaces.Space, parts: Mapping[tuple[Any, ...], Any], path: Any = ()) -> Any:
    """A value of `space`, from the values of its leaves by their paths."""
    if isinstance(space, spaces.Dict):
        return {name: assemble(part, parts, (*path, name)) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, parts, (*path, i)) for i, part in enumerate(space.spaces))
    return parts[path]
