"""The sides of a game, and the slots of their agents."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from tdmarl.errors import UsageError, check_choice


def agents_named(group_map: Mapping[str, Sequence[str]], names: Collection[str]) -> list[str]:
    """Each name is that of a group or of an agent."""
    agents = [agent for members in group_map.values() for agent in members]
    for name in names:
        check_choice("group or agent", name, [*group_map, *agents])
    return [agent for name in names for agent in group_map.get(name, [name])]


def slots_of(env: EnvBase, names: Collection[str]) -> dict[str, Tensor]:
    """`[N]` for every group: the slots of these groups and agents."""
    chosen = agents_named(env.group_map, names)
    return {
        group: torch.tensor([agent in chosen for agent in agents], device=env.device)
        for group, agents in env.group_map.items()
    }


def sides_of(env: EnvBase, given: Sequence[Sequence[str]] | None) -> list[list[str]]:
    """The names on each side. By default each group is a side; or if there is one, each agent."""
    groups = env.group_map
    each = groups if len(groups) > 1 else agents_named(groups, groups)
    sides = [list(side) for side in given or [[name] for name in each]]
    agents = [agent for side in sides for agent in agents_named(groups, side)]
    if len(sides) < 2 or not all(sides):
        raise UsageError("a game needs two sides or more, each with an agent; name them in sides")
    if sorted(agents) != sorted(agents_named(groups, groups)):
        raise UsageError(f"each agent belongs on one side; list all of {groups} once in sides")
    return sides
