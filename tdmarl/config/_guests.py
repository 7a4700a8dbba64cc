"""The transforms that a policy from another run brings along."""

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase, Transform

from tdmarl import keys
from tdmarl._utils import Reading, attribute_of, innermost, transforms_of
from tdmarl.config._entries import entry_factory
from tdmarl.transforms import Layout, Lens, Regroup, Reshape


def source_transforms(env: EnvBase) -> list[Transform]:
    """Those that a run's env came with, before the run's options `groups` and `transforms`."""
    return transforms_of(env)[: vars(innermost(env)).get("source_transforms", 0)]


def guest_lens(env: EnvBase, group: str, saved_as: Mapping[str, Any]) -> Lens:
    """For the policy that plays `group` in `env`. Its statistics are still to be loaded."""
    first = source_transforms(env) if saved_as["source_transforms"] else []
    later = [entry_factory(entry, "transform", Transform)() for entry in saved_as["transforms"]]
    here, groups = Layout.of(innermost(env)).under(first).group_map, saved_as["groups"]
    before = saved_as["env_groups"] or (
        here if any(isinstance(part, Reshape) for part in later) else groups
    )
    if before != here and _agents(before) == _agents(here):
        first.append(Regroup(before))
    return Lens(env, group, first + later, saved_as["group"], groups, "guest", is_guest=True)


def _agents(groups: Mapping[str, list[str]]) -> set[str]:
    return {agent for agents in groups.values() for agent in agents}


def as_seen_by(lens: Lens, env: EnvBase, saved_as: Mapping[str, Any]) -> EnvBase:
    """An env whose specs and reading are those that the policy is to be built on."""
    if lens.is_empty:
        reshapes = [part for part in transforms_of(env) if isinstance(part, Reshape)]
        layout = Layout.of(Layout.of(innermost(env)).under(reshapes))
    else:
        layout = Layout.of(env)
        layout.action[lens.group, keys.ACTION], layout.observation[lens.group] = lens.specs()
    seen = layout.under([], device=env.device)
    seen.reading = Reading(**saved_as["reading"])
    seen.position_start = attribute_of(env, "position_start")
    return seen
