"""Resetting some envs of a VMAS batch, by copying rows from a pool of start states.

A pool has one start state for each env. Env `i` only ever takes row `i`, and only once. When an env
needs a second row, all envs move on to the next pool.

Pools are numbered, and each is drawn from a seed of its own. So a pool depends on its number and on
the scenario's parameters, and not on when it is drawn. It can be drawn ahead, or dropped and drawn
again, with no effect on any result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._utils import to_device, version_of
from tdmarl.envs._base import Entries
from tdmarl.envs._stream import RandomStream
from tdmarl.envs._vmas.outside import Path
from tdmarl.envs._vmas.probe import Findings
from tdmarl.envs._vmas.snapshot import Packed, Snapshot, is_broadcast
from tdmarl.envs._vmas.unseeded import unseeded

_SEEN = None  # begins the keys of a pool's observations, as no path does
_MOST_SPARE = 7


class Pool(NamedTuple):
    """One start state for each env.

    Attributes:
        starts: the tensors that a reset has written, and the observations that followed it.
        written: for each of those tensors, whether it was written in place, and not replaced.
        kind: equal for pools that differ only in the contents of their tensors.
    """

    starts: Packed
    written: dict[Path, bool]
    kind: int


class Progress(TypedDict):
    """How far the envs have come through the pools."""

    seed: int
    number: int
    used: np.ndarray


class Pools:
    """Draws an env's pools, and resets the env from them.

    Args:
        env: the env.
        findings: what its resets do.
        stream: its random stream.
        stack: turns VMAS's observations into entries, while the env is in the state that they show.

    Attributes:
        number: that of the present pool. It is 0 until the first reset after seeding.
        used: the envs that have taken their row of it.
    """

    def __init__(
        self,
        env: Environment,
        findings: Findings,
        stream: RandomStream,
        stack: Callable[[list[Any]], Entries],
    ) -> None:
        self.findings, self._env, self._stream, self._stack = findings, env, stream, stack
        self._latest = Snapshot(env)
        self._drawn: dict[int, Pool | None] = {}  # by full resets
        self._kinds: list[object] = []
        self._source: object = None  # what those were drawn from
        self._inputs: list[Tensor] = []
        self._count = 0  # how many have been drawn from that

    def seed(self, seed: int) -> None:
        mixed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.load(Progress(seed=mixed, number=0, used=np.ones(self._env.num_envs, bool)))

    def state(self) -> Progress:
        return Progress(seed=self._seed, number=self.number, used=self.used)

    def load(self, state: Progress) -> None:
        self._seed, self.number, self.used = state["seed"], state["number"], state["used"]
        self._drawn.clear()

    def snapshot(self) -> Snapshot:
        self._latest = self._latest.again()
        return self._latest

    def reset_all(self) -> Entries:
        """Make a full reset, which also draws the shared values anew. Returns the observations."""
        # Where a rollout could take a pool instead, this draws that very pool. Otherwise, and first
        # after seeding, it draws from the stream, as VMAS's own `reset` does.
        as_pool = self.findings.for_all and self.number > 0
        with self._stream.borrowed() if as_pool else self._stream.active():
            if as_pool:
                self._seed_for(self.number + 1)
            self.number, self.used = self.number + 1, np.ones_like(self.used)
            return self._stack(unseeded("reset")(self._env))

    def reset(self, envs: np.ndarray, rows: Tensor) -> Entries:
        """Reset `envs`, a mask whose indices are `rows`. Returns observations for those rows."""
        if (self.used & envs).any():
            self.number, self.used = self.number + 1, np.zeros_like(envs)
        self.used = self.used | envs
        with torch.inference_mode(False):
            now = self.snapshot()
            pool = self._get(now, self.number, self.number)[0] if self.findings.for_some else None
            if pool is None or not fits(pool, now):
                pool, now = self._draw_rows(now, envs), self.snapshot()
            starts = pool.starts.unpack()
            _copy_rows(now, starts, rows, pool.written)
        return observations(starts)

    def ahead(self, now: Snapshot, count: int) -> list[Pool]:
        """The present pool and up to `count` more, as far as full resets draw them alike."""
        is_spent = bool(self.used.all())
        drawn = self._get(now, self.number + is_spent, self.number + count, spare=True)
        first, pools = drawn[0], list[Pool]()
        if first is None or not self._is_repeatable(first):
            return []
        for pool in drawn:
            if pool is None or pool.kind != first.kind:
                break
            pools.append(pool)
        return [first] * is_spent + pools  # no row is taken from a spent pool, so any will do

    def _seed_for(self, number: int, row: int = -1) -> None:
        # With odd factors, no two pools have the same seed, and neither have two rows of a pool.
        self._stream.seed_globals((self._seed + number * 0x9E3779B1 + row * 0x85EBCA6B) % 2**32)

    def _get(self, now: Snapshot, first: int, last: int, spare: bool = False) -> list[Pool | None]:
        """The pools from `first` to `last`. One is `None` if a full reset can't draw it."""
        inputs = [now.tensors[path] for path in self.findings.inputs if path in now.tensors]
        inputs += now.outside.tensors
        source = now.values, list(map(id, inputs)), list(map(version_of, inputs))
        if source != self._source:
            self._drawn, self._count = {}, 0
        self._source, self._inputs = source, inputs  # while they are held, their ids stay unique
        self._drawn = {number: pool for number, pool in self._drawn.items() if number >= first}
        pools: list[Pool | None] = []
        for number in range(first, last + 1):
            if number not in self._drawn:
                # Several at once share the cost of undoing them. More are drawn as they get used.
                self._draw(now, range(number, last + 1 + spare * min(self._count, _MOST_SPARE)))
            pools.append(self._drawn[number])
            if not self._is_repeatable(pools[-1]):
                break
        return pools

    def _is_repeatable(self, pool: Pool | None) -> bool:
        """Whether the reset that drew `pool` has changed nothing that the next one depends on."""
        return pool is not None and self.findings.inputs.isdisjoint(pool.written)

    def _draw(self, before: Snapshot, numbers: range) -> None:
        """Make a full reset for each pool, and then undo them."""
        with self._stream.borrowed():
            last = before.with_backup()
            try:
                for number in numbers:
                    self._seed_for(number)
                    seen = self._stack(unseeded("reset")(self._env))
                    after = last.again()
                    pool, is_complete = self._pool(before, last.written(after), after, seen)
                    self._drawn[number], last = pool if is_complete else None, after
                    self._count += 1
                    if not self._is_repeatable(self._drawn[number]):
                        break
            finally:
                before.restore()

    def _draw_rows(self, before: Snapshot, envs: np.ndarray) -> Pool:
        """Draw the rows of `envs` with `reset_at`, and undo what that did to the env.

        `reset_at` reaches into other envs in some scenarios, above all through joints.
        """
        env = self._env
        with self._stream.borrowed():
            before.with_backup()
            for row in np.flatnonzero(envs).tolist():
                self._seed_for(self.number, row)
                unseeded("reset_at")(env, row, return_observations=False)
            seen = self._stack(unseeded("get_from_scenario")(env, True, False, False, False)[0])
        after = before.again()
        written = {
            path: in_place
            for path, in_place in before.written(after).items()
            if before.tensors[path].shape == after.tensors[path].shape
        }
        pool, is_complete = self._pool(before, written, after, seen)
        if is_complete and len(written) == len(before.written(after)):
            before.restore()
        else:  # the new episodes may need the other changes, such as a list with an item per env
            others = to_device(np.flatnonzero(~envs), env.device)
            _copy_rows(after, before.copies(), others, pool.written)
        return pool

    def _pool(
        self, before: Snapshot, written: dict[Path, bool], after: Snapshot, seen: Entries
    ) -> tuple[Pool, bool]:
        """What a reset has drawn, and whether that is all of its effect that matters."""
        rows = self.findings.rows_of(written, after, self._env.num_envs)
        starts = Packed(rows | {(_SEEN, *key): x for key, x in seen.items()})
        is_complete = self.findings.can_undo(before.changes(after)) and not before.wrote_outside()
        if is_complete and len(rows) < len(written):  # such as colours, which each reset sets again
            old = before.copies()
            is_complete = _equal([(old[p], after.tensors[p]) for p in written if p not in rows])
        written = {path: written[path] for path in rows}
        if (kind := (starts.layout, written)) not in self._kinds:
            self._kinds.append(kind)
        return Pool(starts, written, self._kinds.index(kind)), is_complete


def observations(starts: dict[Path, Tensor]) -> Entries:
    """The observations among a pool's unpacked starts."""
    return {key[1:]: start for key, start in starts.items() if key[0] is _SEEN}


def fits(pool: Pool, now: Snapshot) -> bool:
    """Whether the pool's tensors have the shapes that the env's have."""
    return all(now.tensors[path].shape == pool.starts.layout[path][2] for path in pool.written)


def _equal(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Whether the two tensors of each pair are equal. It takes one read for each dtype."""
    if any((a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) for a, b in pairs):
        return False
    old, new = (
        Packed({i: x.detach() for i, x in enumerate(side)}) for side in zip(*pairs, strict=True)
    )
    return all(map(torch.equal, old.flat, new.flat))


def _copy_rows(
    state: Snapshot, sources: dict[Path, Tensor], rows: Tensor, written: dict[Path, bool]
) -> None:
    """Write `rows` of `sources` into the env, each tensor as the scenario's reset does.

    So views of a tensor that is written in place follow it, and other names for a tensor that
    is replaced keep their contents.
    """
    merged: dict[tuple[int, int], Tensor] = {}
    for path, in_place in written.items():
        target, source = state.tensors[path], sources[path]
        if in_place:
            if not is_broadcast(target):
                target.index_copy_(0, rows, source.index_select(0, rows))
            continue
        pair = id(target), id(source)
        if pair not in merged:
            dtype = torch.promote_types(target.dtype, source.dtype)
            merged[pair] = target.to(dtype).index_copy(
                0, rows, source.index_select(0, rows).to(dtype)
            )
        state.put({path: merged[pair]})
