"""Sorting agents into groups."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tdmarl import keys
from tdmarl._errors import UsageError, check_choice

Groups = Mapping[str, Sequence[Any]]

# A group is a root entry of the TensorDict, so it can't share a name with another one.
_RESERVED = {keys.STATE, keys.DONE, keys.TERMINATED, keys.TRUNCATED, keys.NEXT, "collector"}


def group_agents(spaces: Mapping[str, object], groups: Groups | None) -> dict[str, list[str]]:
    """Each group's agents: the user's `groups` once checked, or else by name and spaces.

    `spaces` maps each agent's name, in the env's order, to its spaces.
    """
    if groups is None:
        return _by_name_and_spaces(spaces)
    group_map = {}
    for group, agents in groups.items():
        if not isinstance(group, str) or not group or group in _RESERVED:
            raise UsageError(f"{group!r} can't name a group; choose another name")
        if isinstance(agents, str) or not agents:
            raise UsageError(f"group {group!r} needs a list of agents, not {agents!r}")
        group_map[group] = names = [str(agent) for agent in agents]
        for name in names:
            check_choice("agent", name, list(spaces))
            if spaces[name] != spaces[names[0]]:
                raise UsageError(
                    f"{names[0]!r} and {name!r} in group {group!r} have different observation "
                    "or action spaces; put them in separate groups"
                )
    counts = Counter(name for names in group_map.values() for name in names)
    for name in spaces:
        if counts[name] != 1:
            raise UsageError(
                f"agent {name!r} is listed {counts[name]} times in groups; list it once"
            )
    return group_map


def _by_name_and_spaces(spaces: Mapping[str, object]) -> dict[str, list[str]]:
    """`car_0` and `car_1` form `car`; if their spaces differ, each kind takes its first's name."""
    stems: dict[str, list[list[str]]] = {}
    for name, space in spaces.items():
        kinds = stems.setdefault(re.sub(r"[\s_-]*\d+$", "", name) or "agent", [])
        for kind in kinds:
            if spaces[kind[0]] == space:
                kind.append(name)
                break
        else:
            kinds.append([name])
    group_map: dict[str, list[str]] = {}
    for stem, kinds in stems.items():
        for kind in kinds:
            group = stem if len(kinds) == 1 else kind[0]
            while group in _RESERVED or group in group_map:
                group += "_agents"
            group_map[group] = kind
    return group_map
