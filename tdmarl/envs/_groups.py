"""Sorting agents into groups."""

import re
from collections.abc import Mapping

from tdmarl._utils import RESERVED, Groups, checked_groups


def group_agents(
    spaces: Mapping[str, object], groups: Groups | None, *, plural: bool = False
) -> dict[str, list[str]]:
    """Groups of agents with equal spaces: the user's, or else by name and spaces.

    If the user's groups join unequal spaces, they are left for a `Regroup` transform to make.

    Args:
        spaces: each agent's spaces by its name, in the env's order.
        plural: `agent_0` and `agent_1` form `agents`, as in TorchRL's `VmasEnv`.
    """
    if groups is not None:
        chosen = checked_groups(groups, spaces)
        if all(spaces[name] == spaces[names[0]] for names in chosen.values() for name in names):
            return chosen
    found = _by_name_and_spaces(spaces)
    if plural and "agents" not in found:
        return {"agents" if group == "agent" else group: names for group, names in found.items()}
    return found


def kind_of(name: str) -> str:
    """A name without its final number, UUID or hash: `car_12` and `car-3f2a9c1d` are `car`."""
    name = re.sub(r"(?<![a-z])[0-9a-f]{8}[0-9a-f-]*$", "0", name)
    return re.sub(r"[\s_.:-]*\d[\d.]*$", "", name) or "agent"


def _by_name_and_spaces(spaces: Mapping[str, object]) -> dict[str, list[str]]:
    """`car_0` and `car_1` form `car`; if their spaces differ, each kind takes its first's name."""
    stems: dict[str, list[list[str]]] = {}
    for name, space in spaces.items():
        kinds = stems.setdefault(kind_of(name), [])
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
            while group in RESERVED or group in group_map:
                group += "_agents"
            group_map[group] = kind
    return group_map
