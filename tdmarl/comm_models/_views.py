"""Rows as saved policies see them, each through the transforms that it was trained under."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl.comm_models._memory import Timeline
from tdmarl.transforms import MEMORY, Sight


class Views:
    """Rows as actors see them through their own transforms.

    Attributes:
        rows: `data`, or a copy in which the groups of actors with a lens are as those see them.
    """

    def __init__(self, actors: Iterable[Any], data: TensorDictBase, *, writes: bool) -> None:
        self._data = self.rows = data
        self._sights: list[tuple[Any, Sight]] = []
        for actor in actors:
            if actor.lens is not None and actor.lens.applies_to(data.get(actor.group)):
                self._sights.append((actor, self._see(actor, writes)))
        if self._sights:
            self.rows = data.copy()
            for actor, sight in self._sights:
                self.rows.set(actor.group, sight.agents)

    def _see(self, actor: Any, writes: bool) -> Sight:
        memory = Timeline(self._data, writes=writes).carried(actor.group, (MEMORY,))
        sight = actor.lens.see(self._data, memory, actor.entries)
        if writes and sight.state:
            like = next(iter(sight.state.values()))
            shape = *sight.agents.shape, actor.lens.memory_size(sight.agents.shape[-1])
            memory = like.new_zeros(shape, dtype=torch.float32) if memory is None else memory
            sight.agents.set((keys.MEMORY, MEMORY), memory)
        return sight

    def write_back(self, groups: Iterable[str]) -> None:
        """Give `data` what has been written to `rows`, with the actions in the env's terms."""
        lenses = {actor.group: (actor, sight) for actor, sight in self._sights}
        for group in groups if lenses else ():
            agents, seen = self._data.get(group), self.rows.get(group)
            if group not in lenses:
                agents.update(seen)
                continue
            actor, sight = lenses[group]
            agents.update(seen.select(*_WRITTEN, strict=False))
            if keys.ACTION not in seen:  # it only spoke
                continue
            if (memory := actor.lens.act(sight._replace(agents=seen), agents)) is not None:
                agents.set((keys.NEXT_MEMORY, MEMORY), memory)


_WRITTEN = (
    *(keys.RAW_ACTION, keys.LOG_PROB, keys.MEMORY, keys.NEXT_MEMORY),
    *(keys.COMM, keys.OVERHEARD, keys.MESSAGE, keys.ATTENTION, keys.ARRIVED),
)
