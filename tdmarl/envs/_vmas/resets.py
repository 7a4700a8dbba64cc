"""Resetting some envs of a VMAS batch while the others play on."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl.envs._vmas.probe import Findings, shared
from tdmarl.envs._vmas.snapshot import Path, Snapshot, is_broadcast
from tdmarl.envs._vmas.stream import RandomStream, unseeded
from tdmarl.envs._vmas.watch import Watch


def with_positions(env: Environment, observations: list[Any]) -> list[Any]:
    """Each agent's observation, and then each one's position."""
    return [*observations, *(agent.state.pos.clone() for agent in env.agents)]


@dataclass
class Pool:
    """One start state for each env, from a full reset that was undone again."""

    origin: Snapshot  # the env that it was drawn from
    starts: dict[Path, Tensor]
    in_place: set[Path]  # the reset wrote into these tensors, and replaced the others
    observations: list[Any]
    used: np.ndarray
    stream_after: Any = None  # of one that was drawn ahead
    entries: dict[Any, Tensor] = dataclasses.field(default_factory=dict)  # for `Rollouts`


class Resetter:
    """Resets envs from a pool of start states, or with `reset_at` where that isn't safe.

    Env `i` only ever takes row `i` of a pool, and only once. When it needs another, or when
    something that resets depend on has changed, the pool is dropped and a new one drawn.
    Call its methods within the env's random stream.
    """

    def __init__(self, env: Environment, name: str, findings: Findings) -> None:
        self.obstacle = findings.obstacle
        self._env, self._name, self._findings = env, name, findings
        self._pool: Pool | None = None
        self._ahead: list[Pool] = []
        self._stream_before: Any = None  # that those were drawn from
        self._warned = False

    def reset_all(self) -> list[Any]:
        self.drop_pool()
        return with_positions(self._env, unseeded("reset")(self._env))

    def drop_pool(self) -> None:
        self._pool = None

    def state(self) -> dict[str, Any]:
        pool, nobody = self._pool, np.zeros(self._env.num_envs, bool)
        if pool is None or self._is_stale(pool, Snapshot(self._env), nobody):
            return {"obstacle": self.obstacle, "pool": None}
        parts = pool.starts, list(pool.in_place), pool.observations, pool.used
        return {"obstacle": self.obstacle, "pool": parts}

    def load(self, state: dict[str, Any]) -> None:
        """Call this once the env has the state that goes with it."""
        self.obstacle, self._pool = state["obstacle"], None
        if state["pool"] is not None:
            starts, in_place, observations, used = state["pool"]
            if len(observations) == len(self._env.agents):  # formats 1 and 2 have no positions
                observations = with_positions(self._env, observations)
            self._pool = Pool(Snapshot(self._env), starts, set(in_place), observations, used)

    def reset(self, envs: np.ndarray, rows: Tensor) -> list[Any]:
        """Reset `envs` (a mask; `rows` are its indices). Returns observations, right in `rows`."""
        if self.obstacle is None:
            now = Snapshot(self._env)
            if self._pool is None or self._is_stale(self._pool, now, envs):
                self._pool = self._draw_pool(functools.partial(Snapshot, self._env))
            if self._pool is not None:
                self._pool.used |= envs
                _copy_rows(now, self._pool.starts, rows, self._pool.in_place)
                return self._pool.observations
        return self._reset_one_by_one(envs)

    @property
    def inputs(self) -> frozenset[Path]:
        """The tensors whose contents a reset depends on."""
        return self._findings.inputs

    def pools_ahead(
        self, count: int, stream: RandomStream, watch: Watch
    ) -> tuple[list[Pool], np.ndarray]:
        """The present pool and the next `count`, and the envs that have used the first.

        The stream stays where it is, so this changes no result. Call it outside the stream.
        """
        now, nobody = watch.snapshot(), np.zeros(self._env.num_envs, bool)
        start = stream.state()
        if self._stream_before is not start or any(
            self._is_stale(p, now, nobody) for p in self._ahead
        ):
            self._ahead, self._stream_before = [], start
        if self._pool is not None and self._is_stale(self._pool, now, nobody):
            self._pool = None
        while len(self._ahead) < count and self.obstacle is None:
            with stream.detour(self._ahead[-1].stream_after if self._ahead else start):
                with stream.active():
                    pool = self._draw_pool(watch.snapshot)
                if pool is not None:
                    pool.stream_after = stream.state()
                    self._ahead.append(pool)
        if self.obstacle is not None:
            return [], nobody
        if self._pool is None:  # which is like one that all have used
            return [self._ahead[0], *self._ahead], ~nobody
        return [self._pool, *self._ahead], self._pool.used.copy()

    def advance(self, count: int, used: np.ndarray, stream: RandomStream) -> None:
        """Go on as if `count` of the pools ahead had been drawn, and `used` had used the last."""
        if count:
            self._pool, self._ahead = self._ahead[count - 1], self._ahead[count:]
            stream.move_to(self._pool.stream_after)
            self._stream_before = stream.state()
        if self._pool is not None:
            self._pool.used = used

    def _is_stale(self, pool: Pool, now: Snapshot, envs: np.ndarray) -> bool:
        return bool(
            (pool.used & envs).any()
            or pool.origin.other_change(now) is not None
            or not all(pool.origin.same_tensor(now, path) for path in self._findings.inputs)
        )

    def _draw_pool(self, snapshot: Callable[..., Snapshot]) -> Pool | None:
        """Sets `obstacle` instead, if the reset does something that the probe didn't see."""
        before = snapshot(restorable=True)
        try:
            observations = with_positions(self._env, unseeded("reset")(self._env))
            after = snapshot()
            written = [p for p in before.written(after) if p not in self._findings.constants]
            path = before.other_change(after) or next(
                (p for p in written if not self._has_rows(before, after, p)), None
            )
            if path is not None:
                self.obstacle = shared(path)
                return None
            in_place = {p for p in written if before.tensors[p] is after.tensors[p]}
            copies = {id(after.tensors[p]): after.tensors[p].clone() for p in written}
            starts = {p: copies[id(after.tensors[p])] for p in written}
        finally:
            before.restore()
        used = np.zeros(self._env.num_envs, bool)
        return Pool(before.again(), starts, in_place, observations, used)

    def _has_rows(self, before: Snapshot, after: Snapshot, path: Path) -> bool:
        old, new = before.tensors[path], after.tensors[path]
        return (
            old.shape == new.shape
            and new.shape[:1] == (self._env.num_envs,)
            and (old is new or not isinstance(before.places[path][0], tuple))
        )

    def _reset_one_by_one(self, envs: np.ndarray) -> list[Any]:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"VMAS scenario {self._name!r} is reset one env at a time, which is slower: "
                f"{self.obstacle}",
                stacklevel=2,
            )
        env = self._env
        before = Snapshot(env, restorable=True)
        for index in np.flatnonzero(envs).tolist():
            unseeded("reset_at")(env, index, return_observations=False)
        observations = unseeded("get_from_scenario")(env, True, False, False, False)[0]
        # `reset_at` reaches into other envs in some scenarios, through joints above all.
        after = Snapshot(env)
        spilled = {
            path: before.copies[path]
            for path in before.written(after)
            if path in self._findings.per_env
            and path in before.tensors
            and self._has_rows(before, after, path)
        }
        others = torch.from_numpy(np.flatnonzero(~envs)).to(env.device, non_blocking=True)
        in_place = {path for path in spilled if before.tensors[path] is after.tensors[path]}
        _copy_rows(after, spilled, others, in_place)
        return with_positions(env, observations)


def _copy_rows(
    state: Snapshot, sources: dict[Path, Tensor], rows: Tensor, in_place: set[Path]
) -> None:
    """Write `rows` of `sources` into the env, each tensor the way the scenario's reset does.

    So views of a tensor that is written in place follow it, and other names for a tensor that
    is replaced keep their contents.
    """
    merged: dict[tuple[int, int], Tensor] = {}
    for path, source in sources.items():
        target = state.tensors[path]
        if path in in_place:
            if not is_broadcast(target):
                target.index_copy_(0, rows, source.index_select(0, rows))
            continue
        pair = id(target), id(source)
        if pair not in merged:
            dtype = torch.promote_types(target.dtype, source.dtype)
            merged[pair] = target.to(dtype).index_copy(
                0, rows, source.index_select(0, rows).to(dtype)
            )
        holder, key = state.places[path]
        holder[key] = merged[pair]
