"""Action masks, from the forms in which envs give them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tdmarl import keys
from tdmarl._utils import Reading
from tdmarl.envs._base import Group
from tdmarl.envs._spaces import Leaf
from tdmarl.errors import ContractError, UsageError


def mask_in(place: Any) -> Any:
    """Of an observation, an info or an observation space; or `None`."""
    has = isinstance(place, Mapping) and keys.ACTION_MASK in place.keys()  # noqa: SIM118
    return place[keys.ACTION_MASK] if has else None


def _sizes(leaf: Leaf) -> np.ndarray:
    return np.asarray(getattr(leaf.space, "nvec", None) if leaf.space.shape else leaf.space.n)


def choices(group: Group) -> list[Leaf]:
    """The parts of the action that can have a mask."""
    return [x for x in group.action if isinstance(x.space, spaces.Discrete | spaces.MultiDiscrete)]


def is_given(group: Group, infos: Iterable[Any], reading: Reading) -> bool:
    """Whether the user, the observation space or one of `infos` says that the group has masks."""
    if reading.action_mask is False:
        return False
    is_seen = any(mask_in(place) is not None for place in (group.observation_space, *infos))
    if is_seen and not choices(group):
        raise UsageError(
            f"agent {group.agents[0]!r} has an action_mask for {type(group.action_space).__name__} "
            "actions; use Discrete or MultiDiscrete actions, or set reading.action_mask to false"
        )
    return is_seen or bool(reading.action_mask and choices(group))


def mask_shapes(group: Group, reading: Reading) -> Any:
    """`Group.action_mask`. Every choice has a mask, since an env may give its first at any step."""
    if reading.action_mask is False:
        return None
    shapes = {x.key: (*x.space.shape, int(_sizes(x).max())) for x in choices(group)}
    return shapes.get((), shapes or None)


def forbids(group: Group, path: tuple[str, ...], legal: np.ndarray) -> bool:
    """Whether any of the masks `legal`, for this part of the action, rules an option out."""
    leaf = next(leaf for leaf in choices(group) if leaf.key == path)
    return bool((legal.sum(-1) < _sizes(leaf)).any())


def action_masks(
    group: Group,
    observations: Sequence[Any],
    infos: Sequence[Any],
    acts: Sequence[bool],
    who: Callable[[int], str],
) -> dict[tuple[str, ...], np.ndarray]:
    """By key, the legal actions of each agent: from its observation, else its info, else all."""
    pairs = zip(map(mask_in, observations), map(mask_in, infos), strict=True)
    given = [second if first is None else first for first, second in pairs]
    parts = choices(group)
    ends = np.cumsum([0, *(_sizes(leaf).sum() for leaf in parts)])
    found = {}
    for leaf, start, stop in zip(parts, ends, ends[1:], strict=False):
        sizes = _sizes(leaf)
        exists = np.arange(sizes.max()) < sizes[..., None]
        masks = exists[None].repeat(len(given), 0)
        for n, legal in ((n, x) for n, x in enumerate(given) if x is not None):
            try:
                if leaf.path:
                    legal = _part(legal, leaf.path, slice(start, stop), ends[-1])
                masks[n][exists] = True if legal is None else _flat(legal, stop - start)
            except (LookupError, TypeError, ValueError) as error:
                raise ContractError(
                    f"the action mask of {who(n)} doesn't fit {group.action_space} ({error}); give "
                    "an entry for each option, laid out like the action"
                ) from error
        stuck = ~masks.any(-1).reshape(len(masks), sizes.size).all(-1) & np.asarray(acts, bool)
        if stuck.any():
            raise ContractError(
                f"{who(int(stuck.argmax()))} must act, but its action mask allows nothing; allow "
                "one action, such as a no-op"
            )
        found[(keys.ACTION_MASK, *leaf.key)] = masks
    return found


def _part(legal: Any, path: tuple[Any, ...], place: slice, total: int) -> Any:
    """A nested action's mask is nested like it, or is the masks of all its choices end to end."""
    if isinstance(legal, np.ndarray | list | tuple) and len(legal) and np.isscalar(legal[0]):
        return _flat(legal, total)[place]
    for step in path:
        if legal is not None:
            legal = legal.get(step) if isinstance(legal, Mapping) else legal[step]
    return legal


def _flat(legal: Any, size: int) -> np.ndarray:
    """A team's masks may be padded to one length, with zeros."""
    flat = np.ravel(np.hstack(legal) if isinstance(legal, tuple | list) else legal)
    if len(flat) < size or flat[size:].any():
        raise ValueError(f"it has {len(flat)} entries, not {size}")
    return flat[:size]
