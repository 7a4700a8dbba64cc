"""Noticing, at every step and at little cost, what has changed in a VMAS env."""

import itertools
import operator
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl.envs._vmas.outside import Outside, comparable
from tdmarl.envs._vmas.snapshot import Path, Snapshot, contents_of

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, itertools.count)


class Watch:
    """Where an env keeps its tensors, for as long as all else in it stays as it is.

    Attributes:
        paths: of the tensors, in a fixed order.
        values: all that isn't a tensor, with what the scenario's code reaches `outside`.
    """

    def __init__(self, env: Environment) -> None:
        self._env, self._snapshot = env, (now := Snapshot(env))
        self.paths = sorted(now.tensors, key=repr)
        self._places = [now.places[path] for path in self.paths]
        holders = [contents_of(item) for item in now.objects.values()]
        self.outside = Outside(now)
        self.values = now.values | self.outside.comparable()
        self._views = [*(h.values() if isinstance(h, dict) else h for h in holders), self.outside]
        self._seen, self._sizes = self._contents(), self.outside.sizes()
        self._mutable = [x for x in self._seen if isinstance(x, np.ndarray | set)]
        self._copies = list(map(comparable, self._mutable))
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
        if (
            list(map(comparable, self._mutable)) != self._copies
            or self.outside.sizes() != self._sizes
        ):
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
