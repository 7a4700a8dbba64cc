"""Working out the groups of a host env from its first episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tdmarl._utils import check_group_name, name_of
from tdmarl.envs._base import Group
from tdmarl.envs._groups import group_agents, kind_of
from tdmarl.envs._host.arrays import described
from tdmarl.envs._host.drivers import Agent, Driver, Frame
from tdmarl.envs._host.masks import is_given
from tdmarl.envs._options import EnvOptions
from tdmarl.errors import ContractError, UsageError, check_choice, unknown


class NoRosterError(UsageError):
    """The env doesn't say how many agents it can have, and nor did the user."""


class Layout:
    """The groups, and where an agent belongs.

    Attributes:
        groups: by name.
        homes: for the agents of the roster, the group, and the slot if it is theirs for good.
        pooled: the groups whose slots go to whoever comes.
        gives_masks: whether the env has shown an action mask so far.
        assumed, position_start: as in `TeamEnv`.
    """

    def __init__(self, drivers: Sequence[Driver], starts: Sequence[Frame], options: EnvOptions):
        limits, roster = options.max_agents, drivers[0].roster()
        if roster is None and limits is None:
            raise NoRosterError(
                "the env has no possible_agents; set max_agents to the most agents that a group "
                "has at one step (tdmarl check measures it)"
            )
        self._open = roster is None
        if options.reading.drop:
            entries = {e for agent in roster or starts[0].living for e in drivers[0].entries(agent)}
            for entry in options.reading.drop:
                check_choice("entry to drop", entry, sorted(entries))
        if roster is None:
            known = self._kinds(drivers, starts, options)
            members = {kind: [kind] for kind in known}
        else:
            ids = {name_of(agent): agent for agent in roster}
            if len(ids) < len(roster):
                raise ContractError("two of its possible_agents have one name; rename one")
            known = {name: drivers[0].spaces(agent) for name, agent in ids.items()}
        if roster is not None or options.groups is not None:
            members = group_agents(known, options.groups, plural=drivers[0].plural)
        if limits is not None and options.groups and members.keys() != options.groups.keys():
            raise UsageError(
                "groups joins unequal spaces, which max_agents doesn't allow; leave groups out, "
                "and append a MergeGroups transform"
            )
        for group in limits if isinstance(limits, Mapping) else ():
            check_choice("group in max_agents:", group, members)

        self.groups: dict[str, Group] = {}
        self.homes: dict[Agent, tuple[str, int | None]] = {}
        self.pooled: set[str] = set()
        self._group_of_kind = {name: group for group, names in members.items() for name in names}
        for group, names in members.items():
            check_group_name(group)
            size = limits.get(group) if isinstance(limits, Mapping) else limits
            if size is not None:
                self.pooled.add(group)
            elif roster is None:
                raise UsageError(f"max_agents has no entry for group {group!r}; add one")
            slots = names if size is None else [f"{group}_slot_{i}" for i in range(size)]
            self.groups[group] = Group(slots, *known[names[0]])
            if roster is not None:
                for slot, name in enumerate(names):
                    self.homes[ids[name]] = group, slot if size is None else None
        self._describe(drivers, starts, options)

    def _kinds(
        self, drivers: Sequence[Driver], starts: Sequence[Frame], options: EnvOptions
    ) -> dict[str, Any]:
        """The spaces of each kind of agent: those at the start, and those that the user names."""
        known: dict[str, Any] = {}
        for driver, start in zip(drivers, starts, strict=True):
            for agent in start.living:
                known.setdefault(kind_of(name_of(agent)), driver.spaces(agent))
        if options.groups is not None:
            named = [name_of(kind) for kinds in options.groups.values() for kind in kinds]
        else:
            named = list(options.max_agents) if isinstance(options.max_agents, Mapping) else []
        first = next(iter(known.values()))
        if len(named) == 1 and all(both == first for both in known.values()):
            return {named[0]: first}  # one group for all, whatever their names
        for kind in named:
            if kind not in known:
                try:
                    known[kind] = drivers[0].spaces(f"{kind}_0")
                except Exception as error:  # an env may raise anything for an id it doesn't know
                    raise unknown("kind of agent", kind, list(known)) from error
        return dict(sorted(known.items()))

    def _describe(
        self, drivers: Sequence[Driver], starts: Sequence[Frame], options: EnvOptions
    ) -> None:
        """Find the action masks and info shapes. A group that comes later goes by the others."""
        infos: dict[str, list[Any]] = {name: [] for name in self.groups}
        for driver, start in zip(drivers, starts, strict=True):
            for agent in start.living:
                infos[self.home(agent, driver)[0]].append(start.infos.get(agent))
        everyone = [info for some in infos.values() for info in some]
        for name, group in self.groups.items():
            self.groups[name] = described(group, infos[name] or everyone, options)
        groups, reading = self.groups.items(), options.reading
        self.gives_masks = True in [is_given(x, infos[n] or everyone, reading) for n, x in groups]
        self.assumed = drivers[0].assumed()
        self.position_start = drivers[0].position_start(starts[0])
        positions = {} if self.position_start is not None else drivers[0].positions()
        for group in (
            self.groups.values() if self.homes and self.homes.keys() <= positions.keys() else ()
        ):
            group.position = len(next(iter(positions.values())))

    def home(self, agent: Agent, driver: Driver) -> tuple[str, int | None]:
        """The group of an agent that has just appeared, and its slot if it has a fixed one."""
        if agent in self.homes:
            return self.homes[agent]
        if not self._open:
            raise ContractError(f"{agent!r} appeared, but isn't in possible_agents; add it there")
        own, kind = driver.spaces(agent), kind_of(name_of(agent))
        named = self._group_of_kind.get(kind)
        fits = [
            name
            for name, group in self.groups.items()
            if named in (None, name) and own == (group.observation_space, group.action_space)
        ]
        if len(fits) == 1:
            return fits[0], None
        if named is None:
            raise UsageError(
                f"{agent!r} appeared, and neither its name nor its spaces single out a group; "
                f"give max_agents by group, with an entry for {kind!r}"
            )
        group = self.groups[named]
        raise ContractError(
            f"{agent!r} has the spaces {own}, but its group {named!r} had "
            f"{group.observation_space, group.action_space}; keep a kind's spaces the same in "
            "every episode"
        )


def state_space(driver: Driver) -> spaces.Space | None:
    try:
        state = driver.state()
    except Exception:  # envs without a state raise all sorts, not only NotImplementedError
        return None
    if state is None:
        return None
    declared = driver.attribute("state_space")
    if isinstance(declared, spaces.Dict | spaces.Tuple):
        return declared
    try:
        shape = np.asarray(state, np.float32).shape
    except (TypeError, ValueError) as error:
        if driver.plural:  # in Gymnasium, such a method may be for something else
            return None
        raise UsageError(
            f"the env's state is a {type(state).__name__}, and it has no state_space that "
            "describes it; add one, or set with_state to false"
        ) from error
    if getattr(declared, "shape", None) == shape and (
        not isinstance(declared, spaces.Box) or declared.dtype == np.uint8
    ):
        return declared
    return spaces.Box(-np.inf, np.inf, shape)
