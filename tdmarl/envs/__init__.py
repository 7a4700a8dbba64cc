"""VMAS, PettingZoo and Gymnasium envs as batched TorchRL envs with nested per-agent data."""

from tdmarl.envs._base import Entries as Entries
from tdmarl.envs._base import Group as Group
from tdmarl.envs._base import TeamEnv as TeamEnv
from tdmarl.envs._host.adapter import SerialAdapter as SerialAdapter
from tdmarl.envs._host.layout import NoRosterError as NoRosterError
from tdmarl.envs._make import build as build
from tdmarl.envs._make import is_vectorised as is_vectorised
from tdmarl.envs._make import make_env
from tdmarl.envs._options import MAX_SEED as MAX_SEED
from tdmarl.envs._options import Options as Options
from tdmarl.envs._options import checked_device as checked_device
from tdmarl.envs._sources import SOURCES as SOURCES
from tdmarl.envs._sources import absolute as absolute
from tdmarl.envs._sources import portable as portable

__all__ = ["make_env"]
