"""Helpers that several packages share."""

from tdmarl._utils.actions import choice_mask, random_actions
from tdmarl._utils.by_env import ENV_IDS, env_ids, recall, remember
from tdmarl._utils.moments import Moments, Standardizer
from tdmarl._utils.names import RESERVED, Groups, check_group_name, checked_groups, name_of
from tdmarl._utils.output import checked_output, replacing
from tdmarl._utils.plugins import (
    absolute,
    check_arguments,
    construct,
    described,
    import_module,
    is_plugin,
    load_plugin,
    plugin_name,
    takes,
    tried,
)
from tdmarl._utils.ram import check_fits, readable
from tdmarl._utils.saved import (
    env_state,
    load_env_state,
    load_episodes,
    pack,
    restore_generator,
    save_episodes,
    unpack,
)
from tdmarl._utils.seeds import derived_seed, or_random, own_randomness, seed_everything
from tdmarl._utils.types import JSON, Count, JSONList, check_types, checked_type, expected

__all__ = [
    "ENV_IDS",
    "JSON",
    "RESERVED",
    "Count",
    "Groups",
    "JSONList",
    "Moments",
    "Standardizer",
    "absolute",
    "check_arguments",
    "check_fits",
    "check_group_name",
    "check_types",
    "checked_groups",
    "checked_output",
    "checked_type",
    "choice_mask",
    "construct",
    "derived_seed",
    "described",
    "env_ids",
    "env_state",
    "expected",
    "import_module",
    "is_plugin",
    "load_env_state",
    "load_episodes",
    "load_plugin",
    "name_of",
    "or_random",
    "own_randomness",
    "pack",
    "plugin_name",
    "random_actions",
    "readable",
    "recall",
    "remember",
    "replacing",
    "restore_generator",
    "save_episodes",
    "seed_everything",
    "takes",
    "tried",
    "unpack",
]
