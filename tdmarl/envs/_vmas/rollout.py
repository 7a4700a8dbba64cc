"""Compiled steps of a VMAS env, with resets that the device chooses.

The resets are exactly those of `Resetter`. Its next few pools are drawn before they are needed, and
the device keeps count of the pool that it has reached, and of the envs that have used that one.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tdmarl import keys
from tdmarl._compile import Compiled, Untraceable, lockstep
from tdmarl._utils import Pending, reads_are_free, to_device, version_of
from tdmarl.envs._base import Entries
from tdmarl.envs._vmas.compiled import CompiledStep
from tdmarl.envs._vmas.resets import Pool, Resetter
from tdmarl.envs._vmas.snapshot import is_broadcast

_POOL, _USED, _FAILED = ("_pool",), ("_used",), ("_failed",)
_STATE = "_state"  # in the place of a group's name
_LONGEST_PAUSE = 64


class _Misfit(Exception):
    """A reset gives a tensor another shape than it has after this step."""


class Rollouts:
    """Makes the `Rollout`s of one env, one after another.

    Args:
        step: the env's compiled step.
        resetter: its pools.
        groups: its groups, in the order of the step's actions.
        first_row: the entries of a row that starts with a pool's observations.
        keep: gets the last row of a rollout that holds.

    Attributes:
        undone: how many haven't held.
    """

    generators: Sequence[torch.Generator] = ()

    def __init__(
        self,
        step: CompiledStep,
        resetter: Resetter,
        groups: Sequence[str],
        first_row: Callable[[list[Any]], Entries],
        keep: Callable[[Entries], object],
    ) -> None:
        self._keep = keep
        self._step, self._resetter, self._first_row = step, resetter, first_row
        self._action_keys = [(group, keys.ACTION) for group in groups]
        self._device, self.undone = step.env.device, 0
        self._depth, self._pause, self._next_pause = 0, 0, 0
        self._position: Entries = {}
        self._buffers: Entries = {}  # [pools, envs, ...]
        self._select = Compiled(self._selected, "the reset")
        self._actions: list[Tensor] = []  # the latest, for their shapes

    def start(self, steps: int, latest: Entries) -> Self | None:
        """After one that fails, the next few aren't tried, as they would likely fail too."""
        self._pause -= 1
        if self._pause >= 0:
            return None
        self._steps, self._may_look = steps, reads_are_free(self._device) and not lockstep()
        self._depth = max(self._depth, steps // int(self._step.env.max_steps or steps) + 1)
        self._trace: Any = None
        self._tensors: list[Tensor] = []
        self._was_reset = False
        self._pools: list[Pool] = []
        self._flags = (
            [] if self._may_look else [torch.zeros((), dtype=torch.bool, device=self._device)]
        )
        self._holds, self._first = True, None
        self._latest = {key: x for key, x in latest.items() if key[-1] != keys.REWARD}
        if self._actions and not self._may_look:  # so that the steps do nothing but launch work
            self._first = self._find(self._actions)
            self._holds = not isinstance(self._first, str) and self._load_pools()
        return self

    def version(self) -> Hashable | None:
        if not (self._holds and self._first) or self._first.program.mixes_devices:
            return None
        select = self._select.version()
        return select and (self._first.program, select, *(each[:2] for each in self._targets))

    @property
    def state(self) -> Entries:
        if len(self._flags) > 1:
            self._flags = [torch.stack(self._flags).any()]
        tensors = {(_STATE, str(i)): x for i, x in enumerate(self._tensors)}
        return self._latest | self._position | tensors | {_FAILED: self._flags[0]}

    @state.setter
    def state(self, entries: Entries) -> None:
        rest = dict(entries)
        self._flags = [rest.pop(_FAILED)]
        self._position = {key: rest.pop(key) for key in (_POOL, _USED)}
        self._replace([rest.pop((_STATE, str(i))) for i in range(len(self._tensors))])
        self._latest, self._trace, self._was_reset = rest, None, False

    def _replace(self, tensors: Sequence[Tensor]) -> None:
        changed = [i for i, x in enumerate(tensors) if x is not self._tensors[i]]
        changed, self._tensors = list(filter(self._watch.can_put, changed)), list(tensors)
        self._watch.put(changed, [tensors[i] for i in changed])

    def step(self, row: Entries) -> tuple[Entries, Entries] | None:
        self._actions = [row[key] for key in self._action_keys]
        following = self._advance(self._actions) if self._holds else None
        start = following and self._reset(following)
        if not (following and start):
            self._holds = False
            self._flags.append(torch.ones((), device=self._device))  # a replay keeps only this
            return None
        self._latest = start
        return following, start

    def _advance(self, actions: list[Tensor]) -> Entries | None:
        # A trace depends on which tensors share memory. That follows from the step before, and
        # from whether a reset came after it, so it is looked at only once for each such case.
        trace = self._trace.successors.get(self._was_reset) if self._trace else self._first
        if trace is None or trace is self._first:
            trace = trace or self._find(actions)
            if isinstance(trace, str) or trace.program.draws:  # the pools would come out of turn
                return None
            if self._trace is not None:
                self._trace.successors[self._was_reset] = trace
        flags = None if self._may_look else self._flags
        try:
            outputs = trace.program((*actions, *self._tensors), flags=flags)
        except Untraceable as reason:  # its first call compiles it
            self._step.give_up(str(reason))
            return None
        if outputs is None:
            return None
        self._put(trace.replaced, outputs[len(trace.names) :])
        self._trace, self._was_reset = trace, False
        return dict(zip(trace.names, outputs, strict=False))

    def _find(self, actions: list[Tensor]) -> Any:
        self._watch, tensors, trace = self._step.find_or_give_up(actions)
        if self._trace is None:
            self._tensors, self._before = list(tensors), tuple(tensors)
            self._versions = list(map(version_of, tensors))
            self._copies = [x.clone() for x in tensors]
        return trace

    def _put(self, numbers: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self._watch.put(numbers, tensors)
        for number, tensor in zip(numbers, tensors, strict=True):
            self._tensors[number] = tensor

    def _reset(self, following: Entries) -> Entries | None:
        row = {key: value for key, value in following.items() if key[-1] != keys.REWARD}
        # The first call compiles the selection, so that no later batch has to.
        if self._may_look and self._buffers and not row[keys.DONE,].any():
            return row
        if not self._pools and not self._load_pools():
            return None
        state = {(_STATE, str(i)): self._tensors[i] for i, *_ in self._targets}
        try:
            new = self._select(row | state | self._position, len(self._buffers[keys.DONE,]))
        except _Misfit:
            return None
        self._position = {key: new[key] for key in (_POOL, _USED)}
        # As in `Resetter`: written in place or replaced, and names of one tensor stay so.
        merged: dict[tuple[int, int], Tensor] = {}
        for key, (number, in_place, source) in zip(state, self._targets, strict=True):
            if not in_place:
                self._put([number], [merged.setdefault((id(state[key]), source), new[key])])
            elif not is_broadcast(state[key]):
                state[key].copy_(new[key])
        self._was_reset = True
        return {key: new[key] for key in row}

    def _load_pools(self) -> bool:
        pools, used = self._resetter.pools_ahead(self._depth, self._step.stream, self._watch)
        if not pools:
            return False
        first, numbers = pools[-1], {path: i for i, path in enumerate(self._watch.paths)}
        if any(
            (p.starts.keys(), p.in_place) != (first.starts.keys(), first.in_place) for p in pools
        ):
            return False
        starts = first.starts.items()
        self._targets = sorted((numbers[path], path in first.in_place, id(x)) for path, x in starts)
        self._inputs = [numbers[path] for path in self._resetter.inputs if path in numbers]
        for pool in pools:
            if not pool.entries:
                state = {(_STATE, str(numbers[path])): x for path, x in pool.starts.items()}
                pool.entries = self._first_row(pool.observations) | state
        room = max(8, 1 << self._depth.bit_length())  # so that few depths need a graph of their own
        like = {key: (room, *x.shape, x.dtype) for key, x in first.entries.items()}
        if like != {key: (*x.shape, x.dtype) for key, x in self._buffers.items()}:
            self._buffers = {key: x.new_zeros(room, *x.shape) for key, x in first.entries.items()}
            self._select = Compiled(self._selected, "the reset")
        for key, buffer in self._buffers.items():
            torch.stack([pool.entries[key] for pool in pools], out=buffer[: len(pools)])
        zero = torch.zeros((), dtype=torch.long, device=self._device)
        self._pools, self._position = pools, {_POOL: zero, _USED: to_device(used, self._device)}
        return True

    def _selected(self, given: Entries, room: int) -> Entries:
        done, used = given[keys.DONE,].reshape(-1), given[_USED]
        needs_new = done.all() | (used & done).any()
        pool = given[_POOL] + needs_new
        new: Entries = {_POOL: pool, _USED: (used & ~needs_new) | done}
        for key, buffer in self._buffers.items():
            if buffer.shape[1:] != given[key].shape:
                raise _Misfit
            start = buffer.index_select(0, pool.clamp(max=room - 1).view(1))[0]
            new[key] = torch.where(done.view(-1, *[1] * (start.ndim - 1)), start, given[key])
        return new

    def finish(self) -> bool:
        if self._holds and self._has_held():
            self._next_pause = 0
            self._keep(self._latest)
            return True
        for old, version, saved in zip(self._before, self._versions, self._copies, strict=True):
            if version_of(old) != version and not is_broadcast(old):
                old.copy_(saved)
        self._replace(self._before)
        self._pause, self._next_pause = (
            self._next_pause,
            min(2 * self._next_pause + 1, _LONGEST_PAUSE),
        )
        self.undone += 1
        return False

    def _has_held(self) -> bool:
        guards = Pending(torch.stack(self._flags).any()) if self._flags else None
        position = [Pending(self._position[key]) for key in (_POOL, _USED) if self._pools]
        if guards is not None and guards.get().any():
            return False
        if not position:
            return True
        if any(  # the later pools would have been drawn from another state
            self._tensors[i] is not self._before[i]
            or version_of(self._before[i]) != self._versions[i]
            for i in self._inputs
        ):
            return False
        reached = int(position[0].get()[0])
        self._depth = max(self._depth, min(self._steps, reached + reached // 2))
        if reached >= len(self._pools):
            return False
        self._resetter.advance(reached, position[1].get() > 0, self._step.stream)
        return True
