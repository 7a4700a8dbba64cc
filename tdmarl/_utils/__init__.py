"""Helpers that several packages share."""

from tdmarl._utils.actions import choice_mask, random_actions
from tdmarl._utils.by_env import ENV_IDS, env_ids, recall, remember
from tdmarl._utils.moments import Moments
from tdmarl._utils.names import RESERVED, Groups, check_group_name, checked_groups, name_of
from tdmarl._utils.output import checked_output, replacing
from tdmarl._utils.ram import check_fits, readable
from tdmarl._utils.saved import load_episodes, pack, restore_generator, save_episodes, unpack
from tdmarl._utils.seeds import derived_seed, or_random, own_randomness, seed_everything
from tdmarl._utils.types import JSON, Count

__all__ = [
    "ENV_IDS",
    "JSON",
    "RESERVED",
    "Count",
    "Groups",
    "Moments",
    "check_fits",
    "check_group_name",
    "checked_groups",
    "checked_output",
    "choice_mask",
    "derived_seed",
    "env_ids",
    "load_episodes",
    "name_of",
    "or_random",
    "own_randomness",
    "pack",
    "random_actions",
    "readable",
    "recall",
    "remember",
    "replacing",
    "restore_generator",
    "save_episodes",
    "seed_everything",
    "unpack",
]
