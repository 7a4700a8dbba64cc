"""The state of a VMAS env: finding it, comparing it, putting it back and saving it."""

import copy
import enum
import functools
import itertools
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self, TypedDict

import numpy as np
import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._utils import version_of
from tdmarl.envs._vmas.outside import Outside, Path, comparable, refill

_PLAIN = (type(None), bool, int, float, str, bytes)
_CODE = (type, FunctionType, MethodType, ModuleType)
_KIND = operator.attrgetter("dtype", "device", "shape")
_NOT_STATE = {"viewer", "text_lines", "action_space", "observation_space"}


class Saved(TypedDict):
    """A snapshot as plain data, which another copy of the env can load."""

    data: dict[Path, object]  # tensors, numbers, text and arrays
    links: dict[Path, Path]  # references to other objects of the env
    others: dict[Path, str]  # enums and sets
    sizes: dict[Path, int]  # of the lists and tuples


class Snapshot:
    """All that can be reached from an env, with the path that leads to each value.

    Making one walks through the whole env. `again` is much faster while only tensors have changed.

    Attributes:
        tensors: the env's own tensors, not copies, sorted by path.
        values: all that isn't a tensor, as a hashable set of paths with their values. It includes
            the paths of the tensors, and what the scenario's code reaches outside the env.
        outside: those values outside the env.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._objects: dict[Path, Any] = {}  # those that were looked into
        self._places: dict[Path, tuple[Any, Any]] = {}  # the container and key of each tensor
        self._plain: dict[Path, Hashable] = {}  # a second reference to an object is its path
        self._walk()
        self._places = dict(sorted(self._places.items(), key=lambda item: repr(item[0])))
        self.outside = Outside(self._plain, self._objects.values())
        everything = self._plain | self.outside.comparable() | dict.fromkeys(self._places, Tensor)
        self.values = frozenset(everything.items())
        self._index()
        self._note(holder[key] for holder, key in self._places.values())

    def _walk(self) -> None:
        env = self._env
        # Entities come first, so that their paths don't depend on who points at them.
        entities = [((entity.name, i), entity) for i, entity in enumerate(env.world.entities)]
        queue: deque[tuple[Path, object]] = deque(
            [*entities, (("scenario",), env.scenario), ((), env)]
        )
        seen = {id(item): path for path, item in queue}
        while queue:
            base, item = queue.popleft()
            holder, self._objects[base] = _contents(item), item
            entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for index, (key, value) in enumerate(entries):
                path = (*base, key if type(key) in (str, int) else index)
                if isinstance(value, (*_PLAIN, enum.Enum, np.generic)):
                    self._plain[path] = value if value == value else "nan"
                elif isinstance(value, Tensor):
                    self._places[path] = holder, key
                elif item is env and key in _NOT_STATE:
                    continue
                elif id(value) in seen:
                    self._plain[path] = seen[id(value)]
                elif isinstance(value, dict | list | tuple | deque) or (
                    hasattr(value, "__dict__") and not isinstance(value, _CODE)
                ):
                    if not isinstance(value, tuple):
                        seen[id(value)] = path
                    queue.append((path, value))
                else:
                    self._plain[path] = value if isinstance(value, Hashable) else comparable(value)

    def _index(self) -> None:
        """Prepare `_present_tensors`, which compares the contents of all containers as one list."""
        holders = list(map(_contents, self._objects.values()))
        self._views = [*(h.values() if isinstance(h, dict) else h for h in holders), self.outside]
        self.contents = list(itertools.chain.from_iterable(self._views))
        starts = dict(
            zip(map(id, holders), itertools.accumulate(map(len, holders), initial=0), strict=False)
        )
        slots = [
            starts[id(holder)] + (list(holder).index(key) if isinstance(holder, dict) else key)
            for holder, key in self._places.values()
        ]
        self._get_tensors = operator.itemgetter(*slots)
        self._get_others = operator.itemgetter(*set(range(len(self.contents))).difference(slots))
        self._others = self._get_others(self.contents)
        self._arrays = [x for x in self.contents if isinstance(x, np.ndarray | set)]
        self._summary = self._summarize()
        self._containers = [
            (x, x.copy()) for x in (*holders, *self._arrays) if not isinstance(x, tuple)
        ]

    def _summarize(self) -> tuple[list[Hashable], list[int]]:
        return list(map(comparable, self._arrays)), self.outside.sizes()

    def _present_tensors(self) -> tuple[Tensor, ...] | None:
        """The env's tensors now, or `None` if anything else may have changed."""
        now = list(itertools.chain.from_iterable(self._views))
        if (
            len(now) != len(self.contents)
            or not all(map(operator.is_, self._get_others(now), self._others))
            or self._summarize() != self._summary
        ):
            return None
        tensors: tuple[Tensor, ...] = self._get_tensors(now)
        return tensors if all(issubclass(x, Tensor) for x in set(map(type, tensors))) else None

    def _note(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = dict(zip(self._places, tensors, strict=True))
        self._all = [*self.tensors.values(), *self.outside.tensors]
        self._versions = list(map(version_of, self._all))
        self._backup: Packed | None = None

    def again(self) -> "Snapshot":
        """A snapshot of the env as it is now."""
        if (tensors := self._present_tensors()) is None:
            return Snapshot(self._env)
        later = copy.copy(self)
        later._note(tensors)
        return later

    def changes(self, later: "Snapshot") -> list[Path]:
        """The paths at which more than a tensor's contents differ in `later`."""
        if later.values is self.values:
            return []
        return sorted({path for path, _ in self.values ^ later.values}, key=repr)

    def written(self, later: "Snapshot") -> dict[Path, bool]:
        """The tensors that were replaced or written before `later`, and whether in place."""
        found = {}
        for (path, old), version in zip(self.tensors.items(), self._versions, strict=False):
            new = later.tensors.get(path)
            if new is not None and (new is not old or version_of(old) != version):
                found[path] = new is old
        return found

    def overwritten(self) -> list[Path]:
        """The paths of its tensors that have been written in place, even if replaced afterwards."""
        pairs = zip(self.tensors.items(), self._versions, strict=False)
        return [path for (path, tensor), version in pairs if version_of(tensor) != version]

    def wrote_outside(self) -> bool:
        """Whether a tensor outside the env has been written in place."""
        return list(map(version_of, self.outside.tensors)) != self._versions[len(self.tensors) :]

    def with_backup(self) -> Self:
        """Copy the contents of the tensors, so that `restore` can undo writes in place."""
        self._backup = Packed(dict(enumerate(self._all)))
        return self

    def copies(self) -> dict[Path, Tensor]:
        """The contents that the tensors had at `with_backup`."""
        assert self._backup is not None
        return dict(zip(self.tensors, self._backup.unpack().values(), strict=False))

    def restore(self, *, contents: bool = True) -> None:
        """Put the env back as it was, with the same objects in the same places.

        With `contents`, writes in place are undone too. That needs `with_backup`.
        """
        if self._present_tensors() is None:
            for container, items in self._containers:
                refill(container, items)
            self.outside.restore()
        self.put(self.tensors)
        for number, (tensor, version) in enumerate(zip(self._all, self._versions, strict=True)):
            if contents and version_of(tensor) != version and not is_broadcast(tensor):
                assert self._backup is not None
                tensor.detach().copy_(self._backup[number])
                self._versions[number] = version_of(tensor)

    def put(self, values: Mapping[Path, object]) -> None:
        """Put each value into the env at its path. A tuple that holds one is replaced."""
        for path, value in values.items():
            place = self._places.get(path)
            holder, key = self._place(path) if not place or isinstance(place[0], tuple) else place
            if not isinstance(holder, tuple):
                holder[key] = value
            elif holder[key] is not value:
                rebuild = getattr(holder, "_make", tuple)  # a named tuple keeps its class
                self.put({path[:-1]: rebuild((*holder[:key], value, *holder[key + 1 :]))})

    def _place(self, path: Path) -> tuple[Any, Any]:
        holder, key = _contents(self._objects[path[:-1]]), path[-1]
        if isinstance(holder, tuple):  # `put` may have replaced it
            holder = operator.getitem(*self._place(path[:-1]))
        elif isinstance(holder, dict) and type(key) is int and key not in holder:
            key = list(holder)[key]  # a path holds the position of a key that is an object
        return holder, key

    def dump(self) -> Saved:
        """The env's own state. It doesn't include the values outside the env."""
        sizes = {p: len(x) for p, x in self._objects.items() if isinstance(x, list | deque | tuple)}
        saved = Saved(data=dict(self.tensors), links={}, others={}, sizes=sizes)
        for path, seen in self._plain.items():
            value = operator.getitem(*self._place(path))
            numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
            if type(value) in _PLAIN or numeric:
                saved["data"][path] = value
            elif isinstance(seen, tuple) and self._objects.get(seen) is value:
                saved["links"][path] = seen
            elif isinstance(value, enum.Enum):
                saved["others"][path] = value.name
            elif isinstance(value, set):  # a set can only be compared, not loaded
                saved["others"][path] = repr(sorted(map(repr, value)))
        return saved

    def load(self, saved: Saved) -> bool:
        """Whether the env now has that state. If not, it is as it was."""
        try:
            for path, size in saved["sizes"].items():
                if isinstance(items := self._objects[path], list | deque):
                    refill(items, [*items, *[None] * size][:size])
            self.put(saved["data"])
            self.put({path: self._objects[target] for path, target in saved["links"].items()})
            for path, name in saved["others"].items():
                if isinstance(member := self._plain.get(path), enum.Enum):
                    self.put({path: type(member)[name]})
            now = Snapshot(self._env).dump()
            if now["data"].keys() == saved["data"].keys() and {**now, "data": 0} == {
                **saved,
                "data": 0,
            }:
                return True
        except (LookupError, TypeError, RuntimeError):  # its objects aren't those that were saved
            pass
        self.restore()
        return False


class Packed:
    """Copies of many tensors, end to end in one flat tensor for each dtype and device.

    Attributes:
        flat: those few tensors.
        layout: for each key, the number of its flat tensor, where it starts there, and its shape.
            Keys of one and the same tensor have the same place.
    """

    def __init__(self, tensors: Mapping[Any, Tensor]) -> None:
        each, first = list(tensors.values()), dict[int, int]()
        same = tuple(map(first.setdefault, map(id, each), itertools.count()))
        self.layout, parts = _plan(tuple(tensors), same, tuple(map(_KIND, each)))
        with torch.no_grad():
            self.flat = [torch.cat([each[i].flatten() for i in part]) for part in parts]

    def __getitem__(self, key: Hashable) -> Tensor:
        return _part(self.flat, *self.layout[key])

    def unpack(self, flat: list[Tensor] | None = None) -> dict[Any, Tensor]:
        """Views of its own flat tensors, or of others with the same layout."""
        views = {
            place: _part(flat or self.flat, *place) for place in dict.fromkeys(self.layout.values())
        }
        return {key: views[place] for key, place in self.layout.items()}


@functools.lru_cache(maxsize=32)
def _plan(
    keys: tuple[Hashable, ...],
    same: tuple[int, ...],
    kinds: tuple[tuple[torch.dtype, torch.device, torch.Size], ...],
) -> tuple[dict[Any, tuple[int, int, torch.Size]], list[list[int]]]:
    """The layout of a `Packed`, and the tensors that make up each flat one."""
    parts: dict[Hashable, list[int]] = {}
    for index in dict.fromkeys(same):
        parts.setdefault(kinds[index][:2], []).append(index)
    places = {}
    for number, part in enumerate(parts.values()):
        start = 0
        for index in part:
            places[index] = number, start, kinds[index][2]
            start += kinds[index][2].numel()
    return {key: places[index] for key, index in zip(keys, same, strict=True)}, list(parts.values())


def _part(flat: list[Tensor], number: int, start: int, shape: torch.Size) -> Tensor:
    return flat[number].narrow(0, start, shape.numel()).view(shape)


def _contents(item: object) -> Any:
    return item if isinstance(item, dict | list | tuple | deque) else vars(item)


def is_broadcast(tensor: Tensor) -> bool:
    """Whether `tensor` is an expanded view, which can't be written to."""
    return any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))


def describe(path: Path) -> str:
    return ".".join(step.lstrip("_") for step in path if isinstance(step, str))
