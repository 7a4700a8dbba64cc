"""From agents' observations and infos to a group's arrays."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tdmarl.envs._base import Group
from tdmarl.envs._host.masks import mask_shapes
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._spaces import Leaf
from tdmarl.errors import ContractError, UsageError

# Names the owner of the n-th value, for errors.
Who = Callable[[int], str]


def described(group: Group, infos: Sequence[Any], options: EnvOptions) -> Group:
    """`group` with its action mask, and the info shapes that some first `infos` show."""
    mask = mask_shapes(group, options.reading)
    shapes = {}
    for path, shape in options.info.items():
        seen = (value for info in infos if (value := lookup(info, path)) is not None)
        shapes[path] = np.shape(next(seen, 0)) if shape is None else shape
    optional = options.optional_info
    return dataclasses.replace(group, action_mask=mask, info=shapes, optional_info=optional)


def lookup(value: Any, path: Sequence[str]) -> Any:
    """The entry at `path` of nested mappings, or `None`."""
    for step in path:
        if not isinstance(value, Mapping) or step not in value.keys():  # noqa: SIM118
            return None
        value = value[step]
    return value


def stack(leaf: Leaf, values: Sequence[Any], who: Who, what: str = "observation") -> np.ndarray:
    """This leaf of each of `values`, as one new array `[len(values), ...]`."""
    shape = leaf.space.shape
    read = leaf.reader() if leaf.path or hasattr(leaf.space, "start") else None
    try:
        array = np.array(values if read is None else [read(v) for v in values], leaf.dtype)
        if array.shape[1:] == shape or not values:
            return array.reshape(len(values), *shape)
    except (ValueError, TypeError, LookupError, OverflowError):
        pass
    name = ".".join((what, *leaf.key))
    for n, value in enumerate(values):
        try:
            found = np.array(leaf.reader()(value), leaf.dtype).shape
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise ContractError(
                f"the {name} of {who(n)} doesn't fit {leaf.space} ({error!r}); make them agree"
            ) from error
        if found != shape:
            raise ContractError(
                f"the {name} of {who(n)} has shape {found}, but its space has shape {shape}; "
                "make them agree"
            )
    raise AssertionError("one of the values must be at fault")


def info_entry(group: Group, path: tuple[str, ...], infos: Sequence[Any], who: Who) -> np.ndarray:
    """One entry of each info, as floats; zeros or NaN where it is absent."""
    shape = group.info[path]
    array = np.full((len(infos), *shape), np.nan if path in group.optional_info else 0, np.float32)
    for n, info in enumerate(infos):
        if (value := lookup(info, path)) is not None:
            if np.shape(value) != shape or np.asarray(value).dtype.kind not in "biuf":
                raise UsageError(
                    f"the info {'.'.join(path)!r} of {who(n)} is {value!r}, not numbers of shape "
                    f"{shape}; give info_keys as {{key: shape}}, and only entries with numbers"
                )
            array[n] = value
    return array


def rewards(values: Sequence[Any], weights: Sequence[float] | None, who: Who) -> np.ndarray:
    """`[len(values), 1]`. Without `weights`, each value is one number, of any type or shape."""
    if weights is None:
        with contextlib.suppress(ValueError, TypeError):
            return np.array(values, np.float32).reshape(len(values), 1)
    found = np.zeros((len(values), 1), np.float32)
    for n, value in enumerate(values):
        try:
            vector = np.asarray(value, np.float64).ravel()
        except (ValueError, TypeError) as error:
            raise ContractError(f"the reward of {who(n)} is {value!r}; give a number") from error
        if len(vector) == len(weights or [1]):
            found[n] = vector @ (weights or [1])
        elif len(vector) > 1 or vector.any():  # a plain 0 stands for no reward
            raise UsageError(
                f"the reward of {who(n)} is {value!r}; give reading.reward_weights a weight for "
                f"each of its {len(vector)} numbers"
            )
    return found
