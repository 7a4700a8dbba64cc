"""Checking a user's groups."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tdmarl import keys
from tdmarl.errors import UsageError, check_choice

Groups = Mapping[str, Sequence[Any]]

# A group is a root entry of the TensorDict, so it can't share a name with another one.
RESERVED = {
    *(keys.STATE, keys.DONE, keys.TERMINATED, keys.TRUNCATED, keys.NEXT),
    *(keys.SUCCESS, keys.IDLE, keys.TEAM_RETURN, keys.WEIGHT, keys.REPLAY_INDEX, "collector"),
}


def name_of(agent: Any) -> str:
    """An agent's id as text: `("car", 3)` is `car_3`."""
    return "_".join(map(str, agent)) if isinstance(agent, tuple) else str(agent)


def check_group_name(group: object) -> None:
    if not isinstance(group, str) or not group or group in RESERVED:
        raise UsageError(f"{group!r} can't name a group; choose another name")


def checked_groups(groups: Groups, agents: Collection[str]) -> dict[str, list[str]]:
    """`groups` with names for ids, once it is clear that it lists each of `agents` once."""
    group_map = {}
    for group, members in groups.items():
        check_group_name(group)
        if isinstance(members, str) or not isinstance(members, Sequence) or not members:
            raise UsageError(f"group {group!r} needs a list of agents, not {members!r}")
        group_map[group] = [name_of(agent) for agent in members]
        for name in group_map[group]:
            check_choice("agent", name, agents)
    counts = Counter(name for names in group_map.values() for name in names)
    for name in agents:
        if counts[name] != 1:
            raise UsageError(
                f"agent {name!r} is listed {counts[name]} times in groups; list it once"
            )
    return group_map


def label_of(options: Mapping[str, Any], between: str = ", ") -> str:
    """Such as `lr=0.01, hidden=[64,64]`."""
    form: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False, "default": _class_name}
    texts = {
        name: x if isinstance(x, str) else json.dumps(x, **form) for name, x in options.items()
    }
    return between.join(f"{name}={text}" for name, text in texts.items())


def _class_name(value: Any) -> str:
    return getattr(value, "__name__", None) or str(value)
