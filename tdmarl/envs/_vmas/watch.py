"""Noticing, at every step and at little cost, what has changed in a VMAS env."""

import inspect
import itertools
import operator
import pickle
import random
from collections import deque
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vmas.simulator.environment import Environment
from vmas.simulator.scenario import BaseScenario

from tdmarl.envs._vmas.snapshot import Path, Snapshot, contents_of

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, itertools.count)


class Watch:
    """Where an env keeps its tensors, for as long as all else in it stays as it is.

    Attributes:
        paths: of the tensors, in a fixed order.
        values: all that isn't a tensor, with the scenario's class attributes and globals.
    """

    def __init__(self, env: Environment) -> None:
        self._env, self._snapshot = env, (now := Snapshot(env))
        self.paths = sorted(now.tensors, key=repr)
        self._places = [now.places[path] for path in self.paths]
        holders = [contents_of(item) for item in now.objects.values()]
        self.values = dict(now.values)
        self._views = [h.values() if isinstance(h, dict) else h for h in holders]
        self._views.append(outside := _Outside(env.scenario))
        for base, value in outside.items():
            self.values[base] = _comparable(value)
            if (inner := _inner(value)) is not None:
                self._views.append(inner)
                self.values[*base, 0] = list(map(_comparable, inner))
        self._seen = self._contents()
        self._mutable = [x for x in self._seen if isinstance(x, np.ndarray | set)]
        self._copies = list(map(_comparable, self._mutable))
        sizes = itertools.accumulate(map(len, holders), initial=0)
        starts = dict(zip(map(id, holders), sizes, strict=False))
        self._slots = [
            starts[id(holder)] + (list(holder).index(key) if isinstance(holder, dict) else key)
            for holder, key in self._places
        ]
        others = set(range(len(self._seen))).difference(self._slots)
        self._others = operator.itemgetter(*others)
        self._tensors = operator.itemgetter(*self._slots)
        self._fixed = self._others(self._seen)

    def _contents(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def tensors(self) -> tuple[Tensor, ...] | None:
        """Those that are there now; or `None` if anything else may have changed."""
        now = self._contents()
        if len(now) != len(self._seen) or not all(
            map(operator.is_, self._others(now), self._fixed)
        ):
            return None
        tensors = self._tensors(now)
        if list(map(_comparable, self._mutable)) != self._copies:
            return None
        return tensors if all(map(isinstance, tensors, itertools.repeat(Tensor))) else None

    def snapshot(self, *, restorable: bool = False) -> Snapshot:
        if self.tensors() is None:
            return Snapshot(self._env, restorable=restorable)
        return self._snapshot.again(restorable=restorable)

    def can_put(self, number: int) -> bool:
        return not isinstance(self._places[number][0], tuple)

    def put(self, numbers: Sequence[int], tensors: Sequence[Tensor]) -> None:
        for number, tensor in zip(numbers, tensors, strict=True):
            holder, key = self._places[number]
            holder[key] = tensor

    def generators(self) -> list[bytes]:
        """The states of all generators but torch's."""
        own = (x for x in self._seen if isinstance(x, _GENERATORS))
        return list(map(pickle.dumps, (np.random.get_state(), random.getstate(), *own)))

    def difference(self, other: "Watch") -> Path | None:
        absent = object()
        for path in (*self.values, *other.values):
            if self.values.get(path, absent) != other.values.get(path, absent):
                return path
        return min(set(self.paths) ^ set(other.paths), key=str, default=None)


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, set):
        return frozenset(value)
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def _inner(value: Any) -> Any:
    """The contents of a container or plain object."""
    if isinstance(value, dict | list | deque):
        return value.values() if isinstance(value, dict) else value
    is_plain = hasattr(value, "__dict__") and not callable(value) and not inspect.ismodule(value)
    return vars(value).values() if is_plain else None


def _outside(scenario: BaseScenario) -> Iterator[tuple[Path, Any, Any]]:
    """Holders and keys of what the scenario's code names: class attributes, globals, closures."""
    classes = type(scenario).__mro__
    functions: list[FunctionType] = []
    for kind in classes[: classes.index(BaseScenario)]:
        for name, value in vars(kind).items():
            if not name.startswith(("__", "_abc")):
                yield (kind.__name__, name), vars(kind), name
                function = getattr(value, "fget", getattr(value, "__func__", value))
                functions += [function] * isinstance(function, FunctionType)
    for function in functions:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            yield (name,), _Cell(cell), name
        for name in filter(function.__globals__.__contains__, _names(function.__code__)):
            yield (name,), function.__globals__, name
            value = function.__globals__[name]
            if isinstance(value, FunctionType) and value not in functions:
                functions += [value] * (value.__globals__ is function.__globals__)


def _names(code: CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part))
    return [*code.co_names, *inner]


class _Cell(NamedTuple):
    cell: CellType

    def get(self, name: str) -> Any:
        return self.cell.cell_contents


class _Outside:
    """The present values of what `_outside` finds."""

    def __init__(self, scenario: BaseScenario) -> None:
        self._places = {path: (holder, key) for path, holder, key in _outside(scenario)}

    def __iter__(self) -> Iterator[Any]:
        return (holder.get(key) for holder, key in self._places.values())

    def items(self) -> Iterator[tuple[Path, Any]]:
        return zip(self._places, self, strict=True)
