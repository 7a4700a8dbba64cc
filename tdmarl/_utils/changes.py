"""Following the attributes that hooks change, so that workers and checkpoints get them too."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tdmarl._utils.private_torch import buffers_of, version_of
from tdmarl._utils.saved_settings import PLAIN, pack_value, unpack_value
from tdmarl.errors import UsageError

_CHANGED = "_changed"  # on an object: by the name of each changed attribute, how often it was
_FUNCTIONS = (FunctionType, functools.partial)
_MOST_ITEMS, _MOST_NUMBERS, _DEEPEST = 4096, 10**5, 4  # anything larger is data, not a setting
_LIBRARIES = ("tdmarl.", "torch.", "torchrl.", "tensordict.", "vmas.simulator.")


def _is_setting(value: Any, depth: int = _DEEPEST) -> bool:
    if isinstance(value, (*PLAIN, *_FUNCTIONS)):
        return True
    if isinstance(value, Tensor):
        is_plain = not (is_lazy(value) or value.requires_grad or value.is_sparse)
        return is_plain and not value.is_complex() and value.numel() <= _MOST_NUMBERS
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_ITEMS and value.dtype != object
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _is_setting(getattr(value, "__dict__", object()), depth)
    if depth and isinstance(value, dict | list | tuple | set) and len(value) <= _MOST_ITEMS:
        items = value.values() if isinstance(value, dict) else value
        return all(_is_setting(item, depth - 1) for item in items)
    return False


def _fingerprint(value: Any) -> Any:
    """Equal for as long as a setting is unchanged. It never waits for a GPU."""
    if isinstance(value, Tensor):
        if not value.is_cpu:
            return _Same(value), value.is_inference() or version_of(value)
        value = value.double().numpy()
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: _fingerprint(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_fingerprint, value))
    if dataclasses.is_dataclass(value):
        return _fingerprint(vars(value))
    return frozenset(value) if isinstance(value, set) else [value]  # in a list, NaN equals itself


class _Same:
    """Compares by identity, and keeps its tensor alive so that no other takes its place."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.tensor is self.tensor


def _parts(root: Any) -> Iterator[tuple[str, Any]]:
    """With the prefix of each one's attributes."""
    named = root.named_modules() if isinstance(root, nn.Module) else [("", root)]
    return ((path and f"{path}.", part) for path, part in named)


class Watch:
    """Notices which settings of an object, or of a module and those in it, change after `start`.

    Args:
        root: the object.
        buffers: buffers count too, as nothing else carries them.
    """

    def __init__(self, root: Any, *, buffers: bool = False) -> None:
        self._root, self._buffers = root, buffers
        self.start()

    def _settings(self, part: Any) -> dict[str, Any]:
        own = getattr(part, "__dict__", {})
        own = own | buffers_of(part) if self._buffers and isinstance(part, nn.Module) else own
        is_users = _is_users(part)
        hidden = _OF_A_MODULE if isinstance(part, nn.Module) else {_CHANGED}
        names = (name for name in own if name not in hidden and (is_users or name[0] != "_"))
        return {name: own[name] for name in names if _is_setting(own[name])}

    def start(self) -> None:
        parts = (part for _, part in _parts(self._root))
        self._before = [(part, _fingerprint(self._settings(part))) for part in parts]

    def note(self) -> None:
        """Mark what has changed, for `changes_of`."""
        for part, before in self._before:
            for name, now in _fingerprint(self._settings(part)).items():
                if before.get(name, now) != now:
                    counts = vars(part).setdefault(_CHANGED, {})
                    counts[name] = counts.get(name, 0) + 1
                    before[name] = now

    def note_own_state(self, envs: int) -> None:
        """Mark what a user's module has changed in itself, such as its running statistics.

        A tensor with a row for each of `envs` belongs to the episodes, and is left out.
        """
        for part, before in self._before:
            for name, value in self._settings(part).items() if _is_users(part) else ():
                is_number = isinstance(value, int | float | np.generic | np.ndarray | Tensor)
                is_state = is_number and np.shape(value)[:1] != (envs,) and name in vars(part)
                if is_state and before.get(name) != _fingerprint(value):
                    vars(part).setdefault(_CHANGED, {}).setdefault(name, 0)


def _is_users(part: Any) -> bool:
    return not type(part).__module__.startswith(_LIBRARIES)


def has_users_parts(root: Any) -> bool:
    return any(_is_users(part) for _, part in _parts(root))


_OF_A_MODULE = {*vars(nn.Module()), _CHANGED, "changed_parameters", "seeds"} - {"training"}


def changes_of(root: Any, *, packed: bool = True) -> dict[str, tuple[int, Any]]:
    """By the path of each marked attribute, how often it has changed, and its present value.

    With `packed`, a checkpoint can hold them.
    """
    found = {
        prefix + name: (count, getattr(part, name))
        for prefix, part in _parts(root)
        for name, count in getattr(part, "__dict__", {}).get(_CHANGED, {}).items()
    }
    for path in list(found) if packed else ():
        try:
            found[path] = found[path][0], pack_value(found[path][1], path)
        except UsageError as error:
            del found[path]
            warnings.warn(f"{error}, or let your hook set it in load_state_dict", stacklevel=1)
    return found


def apply_changes(root: Any, changes: Mapping[str, Any], *, only_new: bool = False) -> None:
    """With `only_new`, a hook's change that `root` has had already isn't made again."""
    parts = dict(_parts(root)) if changes else {}
    for path, (count, value) in changes.items():
        prefix, dot, name = path.rpartition(".")
        if (part := parts.get(prefix + dot)) is None:
            continue
        counts = vars(part).setdefault(_CHANGED, {})
        if not only_new or counts.get(name) != count:
            device = getattr(getattr(part, name, None), "device", None)
            counts[name] = count
            setattr(part, name, unpack_value(value, device))
