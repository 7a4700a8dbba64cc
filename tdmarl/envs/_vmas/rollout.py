"""Steps of a VMAS env with resets that the device chooses, for the engine to compile.

The resets are exactly those of `Pools`. The next few pools are drawn before the steps. The device
keeps count of the pool that it has reached, and of the envs that have used that one.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tdmarl import keys
from tdmarl._compile import NotNow, Parts, require
from tdmarl._utils import to_device, version_of
from tdmarl.envs._base import Entries
from tdmarl.envs._vmas.resets import Pool, Pools, fits, observations
from tdmarl.envs._vmas.snapshot import Snapshot, describe
from tdmarl.envs._vmas.step import Layout, PlainStep

_REACHED, _USED, _COUNT = ("pools", "reached"), ("pools", "used"), ("pools", "count")
_LATEST = "latest"  # begins the keys of the row that the next step starts from
_AGES = ("steps",)  # the path of the episodes' lengths so far
_LONGEST_PAUSE = 64


@dataclasses.dataclass
class Pace:
    """What earlier rollouts have shown. It is saved, so that a resumed run takes the same path.

    Attributes:
        depth: how many pools are drawn ahead.
        since: the number of the present pool when the latest rollout started.
        played: the steps that were made since then.
        pause: how many steps must be made before another rollout is tried.
        failures: how many rollouts in a row haven't held.
    """

    depth: int = 0
    since: int | None = None
    played: int = 0
    pause: int = 0
    failures: int = 0


class Rollouts:
    """Plans the rollouts of one env.

    Args:
        plain: the env's step.
        pools: its start states.
        first_row: makes the entries of an episode's first row from its observations.
        keep: gets the last row of a rollout that holds.
    """

    def __init__(
        self,
        plain: PlainStep,
        pools: Pools,
        first_row: Callable[[Entries], Entries],
        keep: Callable[[Entries], None],
    ) -> None:
        self.plain, self.pools, self.first_row, self._keep = plain, pools, first_row, keep
        self.pace = Pace()
        self._ages: tuple[Tensor, int, np.ndarray] | None = None  # with its version and its values

    def start(self, steps: int, latest: Entries) -> "VmasRollout | None":
        pace, findings = self.pace, self.pools.findings
        if pace.played < pace.pause or self.plain.is_first():
            return None
        limit = float(self.plain.env.max_steps or math.inf)
        used = 0 if pace.since is None else self.pools.number - pace.since
        expected = max(math.ceil(used * steps / max(pace.played, steps)), int(steps / limit))
        depth = max(pace.depth, min(2 * expected + 2, steps))
        now = self.pools.snapshot()
        layout, pools = self._plan(now, min(depth, steps))
        if not (pools and findings.for_some and findings.for_all) and limit < math.inf:
            ages = self._read_ages()
            if not (pools and (findings.for_all if (ages == ages[0]).all() else findings.for_some)):
                steps = min(steps, math.ceil(limit - ages.max()) - 1)  # the host makes that reset
        if steps < 1:
            return None
        self.pace = Pace(depth, self.pools.number, failures=pace.failures)
        return VmasRollout(self, steps, now, layout, pools, latest)

    def _plan(self, now: Snapshot, count: int) -> tuple[Layout, list[Pool]]:
        """The state's layout, and the pools that the device can use. There may be none."""
        findings = self.pools.findings
        if (findings.for_some or findings.for_all) and findings.inputs.isdisjoint(
            self.plain.changed
        ):
            pools = self.pools.ahead(now, count)
            if pools and fits(pools[0], now):
                written = pools[0].written
                layout = self.plain.layout(now, [path for path in written if written[path]])
                if not layout.views:
                    return layout, pools
        return self.plain.layout(now), []

    def _read_ages(self) -> np.ndarray:
        """It reads the device only if the latest step wasn't a rollout's."""
        ages: Tensor = self.plain.env.steps
        if self._ages is None or self._ages[0] is not ages or self._ages[1] != version_of(ages):
            return ages.cpu().numpy()
        return self._ages[2]

    def note_failure(self, steps: int) -> None:
        """After two failures in a row, ever more steps are made singly before the next try."""
        self.pace.pause = steps * min(2**self.pace.failures - 1, _LONGEST_PAUSE)
        self.pace.failures += 1

    def note_success(self, steps: int, latest: Entries, ages: np.ndarray) -> None:
        self.pace.played, self.pace.failures = steps, 0
        self._ages = self.plain.env.steps, version_of(self.plain.env.steps), ages
        self._keep(latest)


class VmasRollout:
    """The `Rollout` of a VMAS env. Without pools, it only holds if no episode ends."""

    def __init__(
        self,
        owner: Rollouts,
        steps: int,
        now: Snapshot,
        layout: Layout,
        pools: list[Pool],
        latest: Entries,
    ) -> None:
        self._owner, self._now, self._layout = owner, now, layout
        self._pool = pools[0] if pools else None
        self._row = sorted(key for key in latest if key[-1] != keys.REWARD)
        self.steps = steps
        self.state = layout.read(now.tensors) | {(_LATEST, *key): latest[key] for key in self._row}
        self.data: Entries = {}
        self.report: Sequence[tuple[str, ...]] = [
            next(key for key, paths in layout.paths.items() if _AGES in paths)
        ]
        self.key: Hashable = layout.key, pools[0].kind if pools else None
        if pools:
            device = owner.plain.env.device
            self.state[_REACHED] = torch.zeros((), dtype=torch.long, device=device)
            self.state[_USED] = to_device(owner.pools.used, device)
            self.report = [*self.report, _REACHED, _USED]
            self.data[_COUNT] = torch.full((), len(pools), device=device)
            room = 8  # each size needs a graph of its own, so there are few
            while room <= owner.pace.depth:
                room *= 4
            for number, flats in enumerate(zip(*(x.starts.flat for x in pools), strict=True)):
                self.data["pools", str(number)] = table = flats[0].new_empty(room, len(flats[0]))
                torch.stack(flats, out=table[: len(pools)])

    def parts(self) -> Parts:
        """The scenario's tensors are all in the state, and its other values in the key."""
        return Parts()

    def step(self, state: Entries, row: Entries) -> tuple[Entries, Entries]:
        return self._owner.plain(self._now, self._layout, state, row)

    def reset(self, state: Entries, data: Entries, following: Entries) -> tuple[Entries, Entries]:
        first = {key: value for key, value in following.items() if key[-1] != keys.REWARD}
        done, findings = first[keys.DONE,].reshape(-1), self._owner.pools.findings
        if self._pool is None or not findings.inputs.isdisjoint(self._owner.plain.changed):
            require(~done.any())
        else:
            if not findings.for_all:
                require(~done.all())
            if not findings.for_some:
                require(done.all() | ~done.any())
            state, first = self._restart(self._pool, state, data, first)
        return state | {(_LATEST, *key): first[key] for key in self._row}, first

    def _restart(
        self, pool: Pool, state: Entries, data: Entries, row: Entries
    ) -> tuple[Entries, Entries]:
        done, used = row[keys.DONE,].reshape(-1), state[_USED]
        moves_on = done.all() | (used & done).any()
        reached = state[_REACHED] + moves_on
        require(reached < data[_COUNT])
        index = torch.minimum(reached, data[_COUNT] - 1).view(1)
        tables = (data["pools", str(number)] for number in range(len(pool.starts.flat)))
        starts = pool.starts.unpack([table.index_select(0, index)[0] for table in tables])

        def chosen(start: Tensor, old: Tensor) -> Tensor:
            return torch.where(done.view(-1, *[1] * (start.ndim - 1)), start, old)

        new: Entries = {_REACHED: reached, _USED: (used & ~moves_on) | done}
        for key, (path, *others) in self._layout.paths.items():
            if any(starts.get(other) is not starts.get(path) for other in others):
                raise NotNow(f"its reset replaces {describe(path)} under only some of its names")
            if path in starts:
                if starts[path].shape != state[key].shape:
                    raise NotNow(f"its reset gives {describe(path)} another shape than its step")
                new[key] = chosen(starts[path], state[key])
        fresh = self._owner.first_row(observations(starts))
        return state | new, {key: chosen(fresh[key], old) for key, old in row.items()}

    def finish(self, state: Entries | None, report: Mapping[tuple[str, ...], np.ndarray]) -> None:
        owner = self._owner
        if state is None:
            owner.note_failure(self.steps)
            return
        owner.plain.put(self._now, self._layout, state, self._pool.written if self._pool else ())
        if self._pool is not None:
            owner.pools.number += int(report[_REACHED].item())
            owner.pools.used = report[_USED].astype(bool)
        latest = {key: state[_LATEST, *key] for key in self._row}
        owner.note_success(self.steps, latest, report[self.report[0]])
