"""Replay of whole rows."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl import logger
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer

from tdmarl import _ranks as ranks
from tdmarl import keys
from tdmarl._utils import (
    env_ids,
    on_host,
    pack,
    to_device,
    unpack,
)
from tdmarl.data._counts import AgentCounts, tally
from tdmarl.data._demonstrations import Demonstrations
from tdmarl.data._draws import Draw
from tdmarl.data._gaps import Gaps
from tdmarl.data._joining import with_entries_of
from tdmarl.data._minibatches import take
from tdmarl.data._mixing import Mix
from tdmarl.data._priorities import Priorities
from tdmarl.data._ring import Ring
from tdmarl.errors import UsageError, check_choice, check_range
from tdmarl.masks import flag, groups_in

_UNUSED = (
    *(keys.COMM, keys.NEXT_MEMORY, keys.LOG_PROB, keys.RAW_ACTION),
    *(keys.MESSAGE, keys.ATTENTION, keys.ARRIVED),
)


class Replay:
    """A replay buffer that keeps a collector's latest rows in a TorchRL `ReplayBuffer`.

    Each row is stored with all its agents. Entries keep their dtype, so images stay bytes. Counts
    and priorities are kept in main memory.

    Args:
        capacity: the number of env steps to keep, rounded up to a whole step of all envs.
        alpha: the exponent of prioritised replay. A row's probability is proportional to its
            priority raised to this power, so 0 samples uniformly.
        beta: how fully importance weights correct for prioritised sampling, from 0 to 1.
        beta_end: `beta` moves to this value as the attribute `progress` goes from 0 to 1. With
            `None`, `beta` is constant.
        device: the device on which rows are kept. By default it is the device that they come from.
            Samples are always returned on the device that the rows came from.
        directory: keep the rows in memory-mapped files in this folder instead.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> env, replay = make_env("tdmarl/goal_swap", num_envs=4), Replay(1000)
        >>> for batch in Collector(env, frames_per_batch=8, total_frames=40):
        ...     replay.extend(batch)
        >>> len(replay), replay.sample(16, n_steps=3).shape
        (40, torch.Size([16, 3]))
    """

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.0,
        beta: float = 0.4,
        beta_end: float | None = 1.0,
        device: torch.device | str | None = None,
        directory: str | Path | None = None,
    ) -> None:
        check_range("replay capacity", capacity, 1)
        check_range("alpha", alpha, 0)
        check_range("beta", beta, 0, 1)
        self.capacity, self.alpha, self.beta = int(capacity), alpha, beta
        check_range("beta_end", beta_end, 0, 1)
        self.beta_end, self.progress = beta_end, 0.0
        self._where, self._directory = device, directory
        self.buffer: ReplayBuffer | None = None
        self.row_bytes = 0
        self._mix: Mix | None = None

    def __len__(self) -> int:
        return 0 if self.buffer is None else len(self._ring)

    def _start(self, envs: int, groups: list[str], device: torch.device) -> None:
        self._envs, self._groups, self._gaps, self._device = envs, groups, Gaps(groups), device
        self.capacity = -(-self.capacity // envs) * envs
        self.buffer, self._ring = self._new_buffer(), Ring(self.capacity, 1 + 2 * len(groups))
        self._priorities = Priorities(self._ring)

    def _new_buffer(self, folder: str = "") -> ReplayBuffer:
        if self._directory is None:
            storage = LazyTensorStorage(self.capacity, device=self._where or self._device)
        else:
            storage = LazyMemmapStorage(self.capacity, scratch_dir=Path(self._directory, folder))
        return ReplayBuffer(storage=storage)

    def extend(self, batch: TensorDictBase) -> None:
        """Add an `[envs, time]` batch, which continues the episodes of the previous batch.

        If the batch has `env_ids`, they say which envs it continues.
        """
        ids = env_ids(batch) if batch.ndim == 2 else None
        if batch.ndim != 2 or (ids is None and len(self) and len(batch) != self._envs):
            raise UsageError(f"a batch of {list(batch.shape)} doesn't follow; give [envs, time]")
        if self.buffer is None:
            self._start(len(batch), groups_in(batch), flag(batch, keys.IDLE).device)
        self._priorities.apply_waiting()
        self._gaps.note(batch)
        steps = max(1, self.capacity // len(batch))
        rows = stored_part(batch)[:, -steps:].transpose(0, 1).reshape(-1)
        counts = tally(batch, self._groups)[:, -steps:].transpose(1, 0, 2).reshape(len(rows), -1)
        if len(self) and (filled := with_entries_of(self._rows, rows)) is not self._rows:
            self._replace_rows(filled.clone())
        self._write(rows.detach())
        places = self._ring.add(
            list(range(len(batch))) if ids is None else on_host(ids).tolist(), counts
        )
        self._priorities.add(places)

    def _write(self, rows: TensorDictBase) -> None:
        """By slices: `buffer.extend` writes by an index, and then reads that from the device."""
        assert self.buffer is not None
        written, level = self.buffer.write_count, logger.level
        start = self.buffer.writer.state_dict()["_cursor"]
        room = min(len(rows), self.capacity - start)
        logger.setLevel(max(level, logging.WARNING))  # TorchRL announces each new storage
        try:
            for place, part in (start, rows[:room]), (0, rows[room:]):
                if len(part):
                    self.buffer.storage.set(slice(place, place + len(part)), part)
        finally:
            logger.setLevel(level)
        self.buffer.writer.load_state_dict(
            {"_cursor": (start + len(rows)) % self.capacity, "_write_count": written + len(rows)}
        )
        self._rows = self.buffer.storage[:]
        self.row_bytes = self.row_bytes or self._rows.bytes() // len(self._rows)
        self._lean_rows = self._rows.exclude(*_needless(self._gaps.complete))

    def _replace_rows(self, rows: TensorDictBase) -> None:
        """A storage can't gain entries, so this fills a new one."""
        assert self.buffer is not None
        writer = self.buffer.writer.state_dict()
        self.buffer = self._new_buffer("more")
        self._write(rows)
        self.buffer.writer.load_state_dict(writer)

    @property
    def written(self) -> int:
        """The number of rows added so far, including those that newer rows have replaced."""
        return 0 if self.buffer is None else self._ring.written

    def state_dict(self) -> dict[str, Any]:
        """Return the buffer's state. On the CPU, its rows are the buffer's own, and not a copy."""
        if self.buffer is None:
            return {}
        return self._state(self._ring.state()) | {"rows": pack(self._rows, copy=False)}

    def state_without_rows(self) -> dict[str, Any]:
        """Return the buffer's state without its rows.

        Before you load it, add the entry `"segments"`: a list of results of `rows_since` that
        covers all rows.
        """
        return self._state(self._ring.state_without_rows())

    def rows_since(self, written: int) -> dict[str, Any]:
        """Return a copy of the rows that were added since `written` had the given value."""
        first = max(written, self.written - len(self))
        places = np.arange(first, self.written) % self.capacity
        rows = take(self._rows, to_device(places, self._rows.device))
        return {
            "first": first,
            "rows": pack(rows, copy=False),
            "ring": pack(self._ring.part(places)),
        }

    def _state(self, ring: tuple) -> dict[str, Any]:
        assert self.buffer is not None
        weights = self._priorities.weights()
        notes = *vars(self._gaps).values(), self._priorities.highest
        return {
            "layout": (self._envs, self._groups, self.capacity),
            "writer": self.buffer.writer.state_dict(),
            "index": pack((ring, weights, notes)),
        }

    def _load_segments(self, segments: Sequence[Mapping[str, Any]], ring: tuple) -> None:
        oldest, pieces = max(0, ring[0] - self.capacity), []
        for segment in segments:
            first, rows = segment["first"], unpack(segment["rows"], None, copy=False)
            start, end = max(first, oldest), first + len(rows)
            turn = min(end, (start // self.capacity + 1) * self.capacity)
            columns = rows, *unpack(segment["ring"], None)
            for low, high in (start, turn), (turn, end):
                parts = (x[low - first : high - first] for x in columns)
                pieces += [(low % self.capacity, *parts)] if low < high else []
        newest = rows  # of the last segment
        _, rows, counts, before = zip(*sorted(pieces, key=lambda piece: piece[0]), strict=True)
        for piece in rows:
            self._write(with_entries_of(piece, newest))
        self._ring.load_parts(ring, np.concatenate(counts), np.concatenate(before))

    def load_state_dict(self, state_dict: Mapping[str, Any], device: Any = "cpu") -> None:
        """Load a state into a new buffer. Its samples will be returned on `device`."""
        if not state_dict:
            return
        envs, groups, capacity = state_dict["layout"]
        ring, weights, notes = unpack(state_dict["index"], device)
        self.capacity = capacity if ring[0] > capacity else max(capacity, self.capacity)
        self._start(envs, groups, torch.device(device))
        self._gaps, highest = Gaps(*notes[:-1]), notes[-1]
        if "segments" in state_dict:
            self._load_segments(state_dict["segments"], ring)
        else:
            self._ring.load(ring)
            self._write(unpack(state_dict["rows"], None, copy=False))
        if self.buffer is not None and self.capacity == capacity:
            self.buffer.writer.load_state_dict(state_dict["writer"])
        self._priorities.load(weights, highest)

    def mix(self, demos: Demonstrations | None, share: float = 0.25) -> None:
        """From now on, draw the fraction `share` of each sample from `demos`. `None` stops that.

        Demonstrations are sampled uniformly and are never replaced. They aren't part of the
        `state_dict`.
        """
        check_range("the share of demonstrations", share, 0, 1)
        self._mix = None
        if demos is not None and share:
            self._checked(demos.groups)
            self._mix = Mix(demos, share, self._rows)

    def totals(self, groups: Sequence[str]) -> tuple[int, int]:
        """Return the number of stored transitions, and the agent steps of `groups` in them."""
        return int(self._ring.totals[0]), int(self._ring.totals[self._columns(groups)].sum())

    def _columns(self, groups: Sequence[str]) -> list[int]:
        return [1 + self._groups.index(group) for group in groups]

    def sample(
        self,
        size: int,
        groups: Sequence[str] | None = None,
        *,
        unit: str = "env_steps",
        n_steps: int = 1,
        sequence_length: int = 1,
        burn_in: int = 0,
        lean: bool = False,
    ) -> TensorDictBase:
        """Sample windows of consecutive rows with replacement, as `[windows, time]`.

        Each row has an importance `weight` of at most 1. The weight is 0 for rows that are included
        only for burn-in or for n-step returns. The loss trains on the other rows.

        Args:
            size: the number of steps to train on, in `unit`, rounded up to whole windows.
            groups: the groups whose agent steps, waiting times and priorities are used. By default
                all are.
            unit: `"env_steps"` or `"agent_steps"`.
            n_steps: the `n_steps` of the loss.
            sequence_length: the number of rows to train on in each window.
            burn_in: the number of rows before those, for `tdmarl.comm_models.burn_in`.
            lean: leave out flags that carry no information, such as the masks of a group whose
                agents have all acted at every step. The loss has the same value, and is faster.
        """
        sizes = {"n_steps": n_steps, "sequence_length": sequence_length, "burn_in": burn_in}
        return self.gather(self.draw(size, groups, unit=unit, **sizes), lean=lean)

    def sample_and_count(
        self, size: int, groups: Sequence[str] | None = None, *, lean: bool = False, **options: Any
    ) -> tuple[TensorDictBase, AgentCounts]:
        """Like `sample`, but also count the agents in the trained rows, without a device read."""
        draw = self.draw(size, groups, **options)
        return self.gather(draw, lean=lean), draw.agents

    def draw(
        self,
        size: int,
        groups: Sequence[str] | None = None,
        *,
        unit: str = "env_steps",
        n_steps: int = 1,
        sequence_length: int = 1,
        burn_in: int = 0,
    ) -> Draw:
        """Choose the windows, which is the first half of `sample`. This runs only on the CPU."""
        length, burn = sequence_length, burn_in
        for name, value in {"size": size, "n_steps": n_steps, "sequence_length": length}.items():
            check_range(name, value, 1)
        check_range("off-policy sequence_length", length, 1)
        check_choice("unit", unit, ("env_steps", "agent_steps"))
        names = self._checked(groups)
        columns = [0] if unit == "env_steps" else self._columns(names)
        if not self._ring.totals[columns].any():
            raise UsageError(f"the replay has no {unit} of {list(names)}; collect more first")
        recorded = 0 if self._mix is None else min(size - 1, round(size * self._mix.share))
        starts = self._starts(size - recorded, names, columns, length)
        waits = [self._gaps.longest_wait, *([self._mix.longest_wait] if self._mix else [])]
        ahead = n_steps - 1 + max((own.get(g, 0) for own in waits for g in names), default=0)
        # A target needs the messages that substitutes sent at the step after its last.
        ahead += any(keys.OVERHEARD in self._rows.get(group) for group in self._groups)
        index, exists = self._ring.window(starts, -burn, length + ahead)
        real = exists & (self._ring.counts[index, 0] > 0)
        trained = real.copy()
        trained[:, :burn] = trained[:, burn + length :] = False
        weight = trained.astype(np.float32)
        if self.alpha:
            priorities = self._priorities.tree(names).weights[starts]
            rise = 0 if self.beta_end is None else (self.beta_end - self.beta) * self.progress
            weight *= (priorities.min() / priorities)[:, None] ** (self.beta + rise)
        counts = self._ring.counts[index[trained]].sum(0).tolist()
        draw = Draw(index, real, weight, starts, AgentCounts.from_tally(counts, self._groups))
        if self._mix is None or not recorded:
            return draw
        return self._mix.added_to(
            draw, recorded, None if unit == "env_steps" else names, burn, length
        )

    def gather(self, draw: Draw, *, lean: bool = False) -> TensorDictBase:
        """Copy the windows' rows on the device, which is the second half of `sample`."""
        # The losses of all ranks must go the same way, whatever gaps their replays have seen.
        rows = self._lean_rows if lean and ranks.size() == 1 and self._mix is None else self._rows
        shape, places = draw.places.shape, draw.places.reshape(-1).clip(min=0)
        windows = take(rows, to_device(places, rows.device), shape, "time")
        if self._mix is not None:
            self._mix.fill(windows, draw.places)
        extra = {
            keys.WEIGHT: draw.weight[..., None],
            keys.IDLE: ~draw.real[..., None],
            keys.REPLAY_INDEX: draw.starts.repeat(shape[-1]).reshape(shape),
        }
        for key, value in extra.items():
            windows.set(key, to_device(value, rows.device))
        return windows.to(self._device) if windows.device != self._device else windows

    def _checked(self, groups: Sequence[str] | None) -> tuple[str, ...]:
        if self.buffer is None:
            raise UsageError("the replay is empty; extend it first")
        for group in groups or ():
            check_choice("group", group, self._groups)
        return tuple(sorted(groups or self._groups))

    def _starts(self, size: int, groups: tuple[str, ...], columns: list[int], length: int) -> Any:
        per_window = length * self._ring.totals[columns].sum() / len(self)
        starts, weights = np.zeros(0, int), np.zeros(0, int)
        while weights.sum() < size:
            shares = torch.rand(
                int(size / per_window) + 8, dtype=torch.float64, device="cpu"
            ).numpy()
            if self.alpha:
                more = self._priorities.tree(groups).find(shares)
            else:
                more = (shares * len(self)).astype(int)
            index, exists = self._ring.window(more, 0, length)
            counts = (self._ring.counts.take(index, 0) * exists[..., None]).sum(1)
            held, real = counts[:, columns].sum(-1), counts[:, 0] > 0
            starts, weights = np.append(starts, more[real]), np.append(weights, held[real])
        return starts[: np.searchsorted(weights.cumsum(), size) + 1]

    def update_priority(self, windows: TensorDictBase, groups: Sequence[str] | None = None) -> None:
        """Update a sample's priorities, after the losses of `groups` and before the next `extend`.

        A window's priority becomes the mean `td_error` of the agents that act in it. On a GPU,
        priorities change only at the next `extend`, so that no update has to wait for the device.
        """
        names = self._checked(groups)
        if self.alpha:
            self._priorities.update(windows, names, self.alpha)


def _needless(complete: Sequence[str]) -> list[NestedKey]:
    ends, masks = (keys.DONE, keys.TERMINATED, keys.TRUNCATED), (keys.ALIVE, keys.MASK)
    return [
        *ends,
        *((group, key) for group in complete for key in (*ends, *masks)),
        *((keys.NEXT, group, key) for group in complete for key in masks),
    ]


def stored_part(batch: TensorDictBase) -> TensorDictBase:
    return batch.exclude("collector", *((g, key) for g in groups_in(batch) for key in _UNUSED))
