"""Everything that a VMAS env remembers: finding it, comparing it and putting it back."""

import copy
import enum
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._utils import version_of

Path = tuple[Any, ...]

_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic)
_CODE = (type, FunctionType, MethodType, ModuleType)
_NOT_STATE = {"viewer", "text_lines", "action_space", "observation_space"}


class Snapshot:
    """The values reachable from an env, each under the path that leads to it.

    Attributes:
        tensors: the tensors themselves, not copies.
        versions: their version counters, which in-place writes advance.
        places: the container and key that hold each tensor.
        objects: those that were looked into.
        values: all else, in a form that `==` compares. A second way to an object that was
            already seen has that object's path as its value.
    """

    def __init__(self, env: Environment, *, restorable: bool = False) -> None:
        self.tensors: dict[Path, Tensor] = {}
        self.places: dict[Path, tuple[Any, Any]] = {}
        self.values: dict[Path, Any] = {}
        self.objects: dict[Path, Any] = {}
        self._holders: list[Any] = []
        self._walk(env)
        self._note(restorable)

    def _note(self, restorable: bool) -> None:
        self.versions = {path: version_of(tensor) for path, tensor in self.tensors.items()}
        self.copies = {p: t.detach().clone() for p, t in self.tensors.items()} if restorable else {}
        self._contents = [(x, x.copy()) for x in self._holders] if restorable else None

    def again(self, *, restorable: bool = False) -> "Snapshot":
        """A new one, much faster, of an env in which only tensors are known to have changed."""
        later = copy.copy(self)
        later.tensors = {path: holder[key] for path, (holder, key) in self.places.items()}
        later._note(restorable)
        return later

    def _walk(self, env: Environment) -> None:
        # Entities come first, so that their paths don't depend on who points at them.
        entities = [((entity.name, i), entity) for i, entity in enumerate(env.world.entities)]
        queue: deque[tuple[Path, Any]] = deque(
            [*entities, (("scenario",), env.scenario), ((), env)]
        )
        seen = {id(item): path for path, item in queue}
        while queue:
            base, item = queue.popleft()
            holder, self.objects[base] = contents_of(item), item
            if not isinstance(holder, tuple):
                self._holders.append(holder)
            entries: Iterable[Any] = (
                holder.items() if isinstance(holder, dict) else enumerate(holder)
            )
            for index, (key, value) in enumerate(entries):
                path = (*base, key if type(key) in (str, int) else index)
                if isinstance(value, _PLAIN):
                    self.values[path] = value if value == value else "nan"
                elif isinstance(value, Tensor):
                    self.tensors[path] = value
                    self.places[path] = holder, key
                elif item is env and key in _NOT_STATE:
                    continue
                elif id(value) in seen:
                    self.values[path] = seen[id(value)]
                elif isinstance(value, set | np.ndarray):
                    self.values[path] = set(value) if isinstance(value, set) else value.tobytes()
                    self._holders.append(value)
                elif isinstance(value, dict | list | tuple | deque) or (
                    hasattr(value, "__dict__") and not isinstance(value, _CODE)
                ):
                    if not isinstance(value, tuple):
                        seen[id(value)] = path
                    queue.append((path, value))
                else:
                    self.values[path] = value

    def written(self, later: "Snapshot") -> list[Path]:
        """The paths whose tensor was replaced or written to before `later` was taken."""
        return [path for path in later.tensors if not self.same_tensor(later, path)]

    def same_tensor(self, later: "Snapshot", path: Path) -> bool:
        return self.tensors.get(path) is later.tensors.get(path) and (
            self.versions.get(path) == later.versions.get(path)
        )

    def other_change(self, later: "Snapshot") -> Path | None:
        """A path where more than a tensor's contents differ from `later`, if there is one."""
        if self.places is later.places:
            return None
        if self.values == later.values and self.tensors.keys() == later.tensors.keys():
            return None
        absent = object()
        for path in (*self.values, *later.values):
            if self.values.get(path, absent) != later.values.get(path, absent):
                return path
        return min(self.tensors.keys() ^ later.tensors.keys(), key=str)

    def restore(self) -> None:
        """Put the env back as it was, with the same objects in the same places."""
        assert self._contents is not None
        for holder, contents in self._contents:
            if isinstance(holder, np.ndarray):
                if holder.flags.writeable:
                    holder[...] = contents
                continue
            holder.clear()
            (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)
        for path, tensor in self.tensors.items():
            if version_of(tensor) != self.versions[path] and not is_broadcast(tensor):
                tensor.detach().copy_(self.copies[path])


def contents_of(item: Any) -> Any:
    return item if isinstance(item, dict | list | tuple | deque) else vars(item)


def is_broadcast(tensor: Tensor) -> bool:
    """Whether `tensor` is an expanded view, which can't be written to."""
    return any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))


def describe(path: Path) -> str:
    return ".".join(step.lstrip("_") for step in path if isinstance(step, str))
