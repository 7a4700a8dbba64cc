"""The step of an unmodified VMAS scenario, as a function of tensors that can be compiled."""

import itertools
import pickle
import random
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._compile import Mode, NotNow, Step, Tracer, Untraceable, active_tracer
from tdmarl._utils import storage_of
from tdmarl.envs._base import Entries
from tdmarl.envs._stream import RandomStream
from tdmarl.envs._vmas.contacts import VmasRewrites
from tdmarl.envs._vmas.outside import Path
from tdmarl.envs._vmas.snapshot import Snapshot, describe

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, itertools.count)


class Layout(NamedTuple):
    """The env's tensors as the entries of a state.

    Attributes:
        key: equal for as long as the step runs the same operators.
        paths: where each entry is in the env. A tensor that is written in place has one entry for
            all its paths. Other tensors have one for each, as it doesn't matter what they share.
        views: the tensors that are written in place, and share their memory with another tensor.
    """

    key: Hashable
    paths: dict[tuple[str, ...], tuple[Path, ...]]
    views: tuple[Path, ...]

    def read(self, tensors: Mapping[Path, Tensor]) -> Entries:
        return {key: tensors[paths[0]] for key, paths in self.paths.items()}

    def by_path(self, state: Entries) -> dict[Path, Tensor]:
        return {path: state[key] for key, paths in self.paths.items() for path in paths}


class PlainStep:
    """Call this under a tracer. It steps the env on other tensors, and then puts the env back.

    Attributes:
        changed: the tensors that a traced step has replaced or written to.
    """

    def __init__(self, env: Environment, simulate: Callable[[Entries], Entries]) -> None:
        self.env, self.simulate = env, simulate
        self.changed: set[Path] = set()
        self._in_place: set[Path] = set()
        self._layout = Layout(None, {}, ())
        self._numbers: dict[
            Hashable, int
        ] = {}  # for each set of Python values that the env has had
        self._values: Hashable = None

    def is_first(self) -> bool:
        """Whether the env has yet to make a step. The first one adds tensors, so VMAS makes it."""
        return self.env.agents[0].action.u is None

    def layout(self, now: Snapshot, in_place: Collection[Path] = ()) -> Layout:
        """`in_place` are the tensors that a reset writes to, besides those that the step does."""
        same, views = _sharing(now.tensors, self._in_place.union(in_place))
        if now.values is not self._values:  # a number is much quicker to compare
            self._values = now.values
            self._number = self._numbers.setdefault(now.values, len(self._numbers))
        if (key := (self, self._number, same, views)) != self._layout.key:
            groups = {path: paths for paths in same for path in paths}
            each = dict.fromkeys(groups.get(path, (path,)) for path in now.tensors)
            self._layout = Layout(key, {("env", str(i)): x for i, x in enumerate(each)}, views)
        return self._layout

    def __call__(
        self, now: Snapshot, layout: Layout, state: Entries, row: Entries
    ) -> tuple[Entries, Entries]:
        """The next state, and the entries that follow `row`."""
        tracer = active_tracer()
        assert tracer is not None
        # The step writes to copies, so the entries of `state` may share memory in any way.
        copies = {key: state[key].clone() for key in layout.paths}
        before, foreign_writes = now.again(), len(tracer.written())
        try:
            before.put(layout.by_path(copies))
            start = before.again()
            following = self._trace(tracer, start, row)
            end = start.again()
        finally:
            before.restore(contents=False)  # the tracer undoes the writes in place
        if changes := start.changes(end):
            raise NotNow(f"it keeps state in the Python value {describe(changes[0])}; use a tensor")
        found = set(map(storage_of, tracer.constants_and_outside()))
        reads_own = not found.isdisjoint(map(storage_of, now.tensors.values()))
        if reads_own or len(tracer.written()) > foreign_writes:
            raise Untraceable("it keeps a tensor of its state outside its scenario and world")
        written, in_place = start.written(end), start.overwritten()
        self.changed.update(written)
        self._in_place.update(in_place)
        self._check_sharing(layout, in_place, now, end)
        new = {
            key: end.tensors[paths[0]] for key, paths in layout.paths.items() if paths[0] in written
        }
        return state | new, following

    def _trace(self, tracer: Tracer, start: Snapshot, row: Entries) -> Entries:
        own = [x for x in start.contents if isinstance(x, _GENERATORS)]
        in_numpy, in_python = np.random.get_state(), random.getstate()
        states = list(map(pickle.dumps, (in_numpy, in_python, *own)))
        try:
            with VmasRewrites(tracer, self.env.world).on_the_world():
                following = self.simulate(row)
            if states != list(map(pickle.dumps, (np.random.get_state(), random.getstate(), *own))):
                raise Untraceable("it draws from NumPy's or Python's generator; use torch's")
        finally:
            np.random.set_state(in_numpy)
            random.setstate(in_python)
        return following

    def _check_sharing(
        self, layout: Layout, in_place: list[Path], now: Snapshot, end: Snapshot
    ) -> None:
        """A write in place must reach the same paths as in VMAS, in this step and in the next."""
        groups = {paths for paths in layout.paths.values() if len(paths) > 1}
        for same, views in (_sharing(each.tensors, in_place) for each in (now, end)):
            if views:
                raise NotNow(f"it writes to {describe(views[0])}, which shares memory with a view")
            if other := set(same) - groups:
                raise NotNow(f"it gives a second name to the tensor {describe(other.pop()[0])}")
        for paths in groups:
            if len({id(end.tensors[path]) for path in paths}) > 1:
                raise NotNow(f"it replaces {describe(paths[0])} under only some of its names")

    def put(
        self, now: Snapshot, layout: Layout, state: Entries, also: Collection[Path] = ()
    ) -> None:
        """Put a later state into the env. A tensor that never changes stays the same object."""
        now.put({p: x for p, x in layout.by_path(state).items() if p in self.changed or p in also})


def _sharing(
    tensors: dict[Path, Tensor], chosen: Collection[Path]
) -> tuple[tuple[tuple[Path, ...], ...], tuple[Path, ...]]:
    """The paths of each chosen tensor that has several, and the chosen ones that have views."""
    by_memory: dict[int, list[Path]] = {storage_of(tensors[p]): [] for p in chosen if p in tensors}
    for path, tensor in tensors.items():
        if (paths := by_memory.get(storage_of(tensor))) is not None:
            paths.append(path)
    same, views = list[tuple[Path, ...]](), list[Path]()
    for paths in sorted((x for x in by_memory.values() if len(x) > 1), key=repr):
        if len({id(tensors[path]) for path in paths}) == 1:
            same.append(tuple(paths))
        else:
            views += [path for path in paths if path in chosen]
    return tuple(same), tuple(views)


class CompiledStep:
    """Makes single steps with a graph that holds for the env as it is now, or else eagerly.

    Attributes:
        engine: traces, compiles and runs the plain step.
        eager_steps: how many steps no graph has held for.
    """

    def __init__(self, plain: PlainStep, stream: RandomStream, name: str, mode: Mode) -> None:
        self.plain, self.stream, self.eager_steps = plain, stream, 0
        self.engine = Step(self._function, f"VMAS scenario {name!r}", compile=mode, exact=True)
        self._now = Snapshot(plain.env)
        self._errors: list[Exception] = []  # those that tracing has raised

    def __call__(self, row: Entries) -> Entries:
        errors = len(self._errors)
        if (following := self.attempt(row)) is None:
            self.eager_steps += 1
            with self.stream.active():
                following = self.plain.simulate(row)  # this raises if the action is at fault
            if len(self._errors) > errors:
                self.engine.give_up(f"tracing it raises {self._errors[-1]!r}")
        return following

    def attempt(self, row: Entries) -> Entries | None:
        """Make the step with a graph. If none holds, return `None` and change nothing."""
        if self.engine.obstacle is not None or self.plain.is_first():
            return None
        stream = self.stream.state()
        with self.stream.active():
            state, key = self._prepare()
            outcome = self.engine.run(state, row, key=key)
        if outcome is None:
            self.stream.load(stream)
            return None
        self.plain.put(self._now, self._layout, dict(outcome.state))
        return {key: value[0] for key, value in outcome.results.items()}

    def identity(self, row: Entries) -> Hashable:
        """Equal for states of the env that need the same graph; `None` if there is no graph."""
        state, key = self._prepare()
        graph = self.engine.graph(state, row, {}, key)
        return None if graph is None else graph.identity

    def _prepare(self) -> tuple[Entries, Hashable]:
        self._now = self._now.again()
        self._layout = self.plain.layout(self._now)
        return self._layout.read(self._now.tensors), (self._layout.key, len(self._errors))

    def _function(
        self, state: Mapping[Any, Tensor], row: Entries, given: object
    ) -> tuple[Entries, Entries]:
        try:
            return self.plain(self._now, self._layout, dict(state), row)
        except (NotNow, Untraceable):
            raise
        except Exception as error:
            self._errors.append(error)
            raise NotNow(f"tracing it raises {error!r}") from error
