"""Which agent sits in which slot of one env."""

import heapq
from collections.abc import Collection

from tdmarl.envs._host.drivers import Agent, Driver
from tdmarl.envs._host.layout import Layout
from tdmarl.errors import UsageError


class SlotTable:
    """A newcomer takes its own slot, or the lowest free one of its group.

    Attributes:
        slots: for each group, the slot of each agent in the latest row, leavers included.
        steps: the steps of this episode so far.
    """

    def __init__(self, layout: Layout, driver: Driver, index: int) -> None:
        self.slots: dict[str, dict[Agent, int]] = {group: {} for group in layout.groups}
        self.steps = -1
        self._layout, self._driver, self._index = layout, driver, index
        self._free = {g: list(range(len(layout.groups[g].agents))) for g in layout.pooled}
        self._group_of: dict[Agent, str] = {}
        self._leavers: Collection[Agent] = ()

    def advance(self, living: Collection[Agent]) -> tuple[Collection[Agent], Collection[Agent]]:
        """Move on to the next row, in which `living` go on. Returns its newcomers and leavers."""
        self.steps += 1
        for agent in self._leavers:
            group = self._group_of.pop(agent)
            slot = self.slots[group].pop(agent)
            if group in self._free:
                heapq.heappush(self._free[group], slot)
        newcomers = [agent for agent in living if agent not in self._group_of]
        stay = len(living) - len(newcomers) == len(self._group_of)
        self._leavers = () if stay else self._group_of.keys() - living
        homes = [self._layout.home(agent, self._driver) for agent in newcomers]
        for agent, (group, own) in zip(newcomers, homes, strict=True):
            if own is None and not self._free[group]:
                raise self._crowded(
                    group, [a for a, (g, _) in zip(newcomers, homes, strict=True) if g == group]
                )
            self.slots[group][agent] = heapq.heappop(self._free[group]) if own is None else own
            self._group_of[agent] = group
        return newcomers, self._leavers

    def group_of(self, agent: Agent) -> str:
        return self._group_of[agent]

    def _crowded(self, group: str, newcomers: list[Agent]) -> UsageError:
        return UsageError(
            f"group {group!r} has {len(self._layout.groups[group].agents)} slots, but "
            f"{len({*self.slots[group], *newcomers})} agents are present at step {self.steps} of "
            f"env {self._index}; raise max_agents"
        )
