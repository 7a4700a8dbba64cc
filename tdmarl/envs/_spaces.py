"""Gymnasium spaces as TorchRL specs, and values carried between the two."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from tdmarl import keys
from tdmarl.errors import UsageError

_SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGEST = np.iinfo(np.int64).max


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
        if np.issubdtype(self.space.dtype, np.floating):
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
        top = np.minimum(space.high, _LARGEST) if space.dtype == np.uint64 else space.high
        low, high = torch.tensor(space.low).to(dtype), torch.tensor(top).to(dtype)
        if with_zero:
            low, high = low.clamp(max=0), high.clamp(min=0)
        return Bounded(low, high, space.shape, dtype=dtype).expand(shape)

    def raw(self, value: Any) -> Any:
        """This leaf of a value of the whole space."""
        for step in self.path:
            value = value[step]
        return value

    def reader(self) -> Callable[[Any], Any]:
        """A function from a value of the whole space to this leaf's, with indices from 0."""
        start = getattr(self.space, "start", 0)
        return (lambda value: np.subtract(self.raw(value), start)) if np.any(start) else self.raw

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


def leaves(
    space: spaces.Space, what: str, owner: str = "of the env", path: tuple[Any, ...] = ()
) -> Iterator[Leaf]:
    """The arrays that make up `space`. `what` is its key in a row, which errors name."""
    if isinstance(space, _SIMPLE):
        yield Leaf(path, space)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in parts_of(space).items():
            yield from leaves(part, what, owner, (*path, name))
    else:
        entry = ".".join(map(str, path))
        ways = ["use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them"]
        if what == keys.STATE:
            ways.append("set with_state to false")
        elif what == keys.OBSERVATION:
            is_list = isinstance(space, spaces.Sequence | spaces.Graph)
            ways = ["pad it with reading.max_entities"] if is_list else ways
            ways += [f"leave it out with reading.drop [{entry}]"] * bool(path)
        raise UsageError(
            f"the {what}{'.' * bool(path)}{entry} {owner} is a {type(space).__name__} space, whose "
            f"values have no fixed size; {', or '.join(ways)}"
        )


def parts_of(space: spaces.Dict | spaces.Tuple) -> dict[Any, spaces.Space]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def assemble(space: spaces.Space, parts: Mapping[tuple[Any, ...], Any], path: Any = ()) -> Any:
    """A value of `space`, from the values of its leaves by their paths."""
    if isinstance(space, spaces.Dict):
        return {name: assemble(part, parts, (*path, name)) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, parts, (*path, i)) for i, part in enumerate(space.spaces))
    return parts[path]
