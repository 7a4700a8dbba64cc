"""Where a replay's rows are, what they hold, and which follows which. This runs on the host."""

import numpy as np


class Ring:
    """Rows are numbered as they come, and row `i` is in place `i % capacity`.

    Attributes:
        counts: by place, the columns of `tally`.
        totals: their sums.
    """

    def __init__(self, capacity: int, columns: int) -> None:
        self.capacity, self.written = capacity, 0
        self.counts = np.zeros((capacity, columns), np.int32)
        self.totals = np.zeros(columns, int)
        self._links = np.full((2, capacity), -1)  # the rows of the same env before and after it
        self._last: dict[int, int] = {}  # by env id

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def add(self, envs: list[int], counts: np.ndarray) -> np.ndarray:
        """Add rows that are ordered by step and then by env. Returns their places."""
        rows = self.written + np.arange(len(counts))
        places, self.written = rows % self.capacity, self.written + len(rows)
        before = np.append([self._last.get(env, -1) for env in envs], rows[: -len(envs)])
        self._links[0, places], self._links[1, places] = before, -1
        kept = before >= self.written - len(self)
        self._links[1, before[kept] % self.capacity] = rows[kept]
        self._last.update(zip(envs, rows[-len(envs) :].tolist(), strict=True))
        self.totals += (counts - self.counts[places]).sum(0)
        self.counts[places] = counts
        return places

    def window(self, starts: np.ndarray, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The places of the rows around `starts`, and which exist. The nearest stands in."""
        index = starts[:, None].repeat(stop - first, 1)
        exists, oldest = np.ones(index.shape, bool), self.written - len(self)
        for links, steps in zip(
            self._links, (range(-1, first - 1, -1), range(1, stop)), strict=True
        ):
            place = starts
            for step in steps:
                row = links[place]
                exists[:, step - first] = there = row >= oldest
                index[:, step - first] = place = np.where(there, row % self.capacity, place)
        return index, exists

    def state(self) -> tuple:
        return self.written, self.counts[: len(self)], self._links[:, : len(self)], self._last

    def part(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What never changes about some rows: their counts, and the rows before them."""
        return self.counts[places], self._links[0, places]

    def state_without_rows(self) -> tuple:
        return self.written, self._last

    def load_parts(self, state: tuple, counts: np.ndarray, before: np.ndarray) -> None:
        """With the `part` of all its places."""
        self.written, rows = state[0], np.arange(state[0] - len(counts), state[0])
        after, earlier = np.full(len(rows), -1), before[rows % self.capacity]
        after[earlier[earlier >= rows[0]] % self.capacity] = rows[earlier >= rows[0]]
        self.load((state[0], counts, np.stack([before, after]), state[1]))

    def load(self, state: tuple) -> None:
        self.written, counts, links, self._last = state
        self.counts[: len(self)], self._links[:, : len(self)] = counts, links
        self.totals = self.counts.sum(0)
