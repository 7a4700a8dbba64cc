"""From agents' observations and infos to a group's arrays."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tdmarl import keys
from tdmarl.envs._base import Group
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._spaces import Leaf
from tdmarl.errors import ContractError, UsageError

# Names the owner of the n-th value, for errors.
Who = Callable[[int], str]


def described(group: Group, infos: Sequence[Any], options: EnvOptions) -> Group:
    """`group` with the action mask and info shapes that some first `infos` show."""
    mask: tuple[int, ...] | None = None
    if any(
        lookup(place, (keys.ACTION_MASK,)) is not None
        for place in (group.observation_space, *infos)
    ):
        space = group.action_space
        if isinstance(space, spaces.Discrete):
            mask = (int(space.n),)
        elif isinstance(space, spaces.MultiDiscrete):
            mask = (*space.shape, int(space.nvec.max()))
        else:
            raise UsageError(
                f"agent {group.agents[0]!r} has an action_mask for {type(space).__name__} "
                "actions; use Discrete or MultiDiscrete actions, or rename the entry"
            )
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


def action_masks(
    group: Group, observations: Sequence[Any], infos: Sequence[Any], acts: Sequence[bool], who: Who
) -> np.ndarray:
    """The legal actions of each agent: from its observation, else its info, else all."""
    assert group.action_mask is not None
    space: Any = group.action_space
    sizes = np.asarray(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
    exists = np.arange(group.action_mask[-1]) < sizes[..., None]
    masks = np.zeros((len(observations), *exists.shape), bool)
    for n, places in enumerate(zip(observations, infos, strict=True)):
        found = (m for place in places if (m := lookup(place, (keys.ACTION_MASK,))) is not None)
        legal = next(found, True)
        if sizes.ndim and isinstance(legal, tuple | list):  # one mask for each choice
            legal = np.hstack(legal)
        if legal is not True and np.size(legal) != sizes.sum():
            raise ContractError(
                f"the action mask of {who(n)} has {np.size(legal)} entries for {space}; give "
                f"{sizes.sum()}"
            )
        masks[n][exists] = np.ravel(legal)
    stuck = ~masks.any(-1).reshape(len(masks), sizes.size).all(-1) & np.asarray(acts, bool)
    if stuck.any():
        raise ContractError(
            f"{who(int(stuck.argmax()))} must act, but its action mask allows nothing; allow "
            "one action, such as a no-op"
        )
    return masks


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


def rewards(values: Sequence[Any], who: Who) -> np.ndarray:
    """`[len(values), 1]`."""
    try:
        return np.array(values, np.float32).reshape(len(values), 1)
    except (ValueError, TypeError):  # numbers mixed with arrays of one number, perhaps
        for n, value in enumerate(values):
            if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                raise ContractError(
                    f"the reward of {who(n)} is {value!r}; give one number"
                ) from None
        return np.array([np.ravel(value) for value in values], np.float32)
