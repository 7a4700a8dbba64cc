"""Envs of many libraries as batched TorchRL envs with nested per-agent data."""

from tdmarl._utils import Reading
from tdmarl.envs._base import Entries as Entries
from tdmarl.envs._base import Group, TeamEnv
from tdmarl.envs._base import Rollout as Rollout
from tdmarl.envs._host.adapter import SerialAdapter as SerialAdapter
from tdmarl.envs._host.layout import NoRosterError as NoRosterError
from tdmarl.envs._make import env_from as env_from
from tdmarl.envs._make import is_known_to_compile as is_known_to_compile
from tdmarl.envs._make import is_vectorised as is_vectorised
from tdmarl.envs._make import make_env
from tdmarl.envs._options import MAX_SEED as MAX_SEED
from tdmarl.envs._options import EnvOptions as EnvOptions
from tdmarl.envs._options import checked_device as checked_device
from tdmarl.envs._rows import life_flags as life_flags
from tdmarl.envs._rows import with_new_episodes as with_new_episodes
from tdmarl.envs._sources import SOURCES as SOURCES
from tdmarl.envs._sources import is_jax as is_jax
from tdmarl.envs._sources import resolve as resolve
from tdmarl.envs._transformed import with_transform as with_transform

__all__ = ["Group", "Reading", "TeamEnv", "make_env"]
