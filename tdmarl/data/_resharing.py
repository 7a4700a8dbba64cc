"""Sharing the saved replays of some ranks among another number of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from tdmarl._utils import pack, unpack
from tdmarl.data._joining import with_entries_of


class _Rows(NamedTuple):
    """From the oldest. `before` is the index of the same env's previous row, or negative."""

    rows: TensorDictBase
    counts: np.ndarray
    before: np.ndarray
    priorities: dict[Any, np.ndarray]


def reshared(states: Sequence[Mapping[str, Any]], count: int) -> list[dict[str, Any]]:
    """`count` states for `Replay.load_state_dict`, which hold each row of `states` once.

    `states` have their `segments`. The consecutive rows of an env stay together.
    """
    parts = list(map(_held, states))
    starts = np.cumsum([0, *(len(part.before) for part in parts)])
    before = np.concatenate(
        [np.where(x.before < 0, -1, x.before + n) for x, n in zip(parts, starts, strict=False)]
    )
    rows = torch.cat([with_entries_of(part.rows, parts[0].rows) for part in parts])
    counts = np.concatenate([part.counts for part in parts])
    priorities = {
        groups: np.concatenate([x.priorities.get(groups, x.counts[:, 0]) for x in parts])
        for groups in parts[0].priorities
    }
    by_age = np.concatenate([np.linspace(0, 1, len(x.before)) for x in parts]).argsort(
        kind="stable"
    )
    owners, notes, found = _owners(before, count), _notes(states), []
    for own in (by_age[owners[by_age] == number] for number in range(count)):
        places = np.full(len(before) + 1, -1)  # the last entry is for the index -1
        places[own] = np.arange(len(own))
        segment = {
            "first": 0,
            "rows": pack(rows[torch.from_numpy(own)], copy=False),
            "ring": pack((counts[own], places[before[own]])),
        }
        state = {
            "layout": (1, states[0]["layout"][1], len(own)),
            "writer": {"_cursor": 0, "_write_count": len(own)},
            "index": pack(((len(own), {}), {g: x[own] for g, x in priorities.items()}, notes)),
            "segments": [segment],
        }
        found.append(state if len(own) else {})
    return found


def _held(state: Mapping[str, Any]) -> _Rows:
    capacity, segments = state["layout"][2], state["segments"]
    (written, _), weights, _ = unpack(state["index"], None)
    oldest = max(0, written - capacity)
    kept = slice(oldest - segments[0]["first"], None)
    pieces = [unpack(segment["rows"], None, copy=False) for segment in segments]
    rows = torch.cat([with_entries_of(piece, pieces[-1]) for piece in pieces])
    counts, before = map(
        np.concatenate, zip(*(unpack(x["ring"], None) for x in segments), strict=True)
    )
    places = np.arange(oldest, written) % capacity
    priorities = {groups: x[places] for groups, x in weights.items()}
    return _Rows(rows[kept], counts[kept], before[kept] - oldest, priorities)


def _owners(before: np.ndarray, count: int) -> np.ndarray:
    """A rank for each row. Each chain of rows, from the longest, goes to the emptiest rank."""
    first = np.where(before < 0, np.arange(len(before)), before)
    while (first != first[first]).any():
        first = first[first]
    _, chain, sizes = np.unique(first, return_inverse=True, return_counts=True)
    owners, loads = np.zeros(len(sizes), int), np.zeros(count, int)
    for number in np.argsort(-sizes, kind="stable"):
        owners[number] = loads.argmin()
        loads[owners[number]] += sizes[number]
    return owners[chain]


def _notes(states: Sequence[Mapping[str, Any]]) -> tuple[Any, ...]:
    """What holds for the rows of all: the complete groups, and the longest waits and priorities."""
    complete, _, waits, highest = zip(*(unpack(x["index"], None)[2] for x in states), strict=True)

    def largest(tables: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
        return {key: max(x.get(key, 0) for x in tables) for table in tables for key in table}

    everywhere = [group for group in complete[0] if all(group in own for own in complete)]
    return everywhere, {}, largest(waits), largest(highest)
