"""The options of a run: declaring them, reading them, and building the parts they describe."""

from tdmarl.config._algorithm_options import AMOUNTS as AMOUNTS
from tdmarl.config._algorithm_options import DECLARED as DECLARED
from tdmarl.config._algorithm_options import RUN_WIDE as RUN_WIDE
from tdmarl.config._algorithm_options import algorithm_class as algorithm_class
from tdmarl.config._build import build_algorithms as build_algorithms
from tdmarl.config._build import build_env as build_env
from tdmarl.config._build import build_eval_env as build_eval_env
from tdmarl.config._build import env_count as env_count
from tdmarl.config._build import replay_capacity as replay_capacity
from tdmarl.config._build import worker_env as worker_env
from tdmarl.config._config import Config
from tdmarl.config._demos import origin_of as origin_of
from tdmarl.config._entries import entry_factory as entry_factory
from tdmarl.config._grid import Grid as Grid
from tdmarl.config._grid import config_with as config_with
from tdmarl.config._grid import settings_of as settings_of
from tdmarl.config._group_config import GroupConfig as GroupConfig
from tdmarl.config._group_config import changed_link as changed_link
from tdmarl.config._group_config import is_run as is_run
from tdmarl.config._guests import guest_lens as guest_lens
from tdmarl.config._guests import source_transforms as source_transforms
from tdmarl.config._ignored import warn_of_ignored as warn_of_ignored
from tdmarl.config._parser import SECTIONS as SECTIONS
from tdmarl.config._parser import TYPES as TYPES
from tdmarl.config._parser import Parser as Parser
from tdmarl.config._parser import add_options as add_options
from tdmarl.config._parser import dump_config as dump_config
from tdmarl.config._parser import edited_options as edited_options
from tdmarl.config._parser import flat_options as flat_options
from tdmarl.config._parser import run_parser as run_parser
from tdmarl.config._parser import text_of as text_of
from tdmarl.config._parser import to_config as to_config
from tdmarl.config._part_defaults import DEFAULTS_BY_VERSION as DEFAULTS_BY_VERSION
from tdmarl.config._part_defaults import PartDefaults as PartDefaults
from tdmarl.config._policy import bits_each as bits_each
from tdmarl.config._policy import build_policy as build_policy
from tdmarl.config._policy import heads_of as heads_of
from tdmarl.config._policy import heard_by as heard_by
from tdmarl.config._policy import link_of as link_of
from tdmarl.config._references import Reference as Reference
from tdmarl.config._references import references as references
from tdmarl.config._references import renamed as renamed
from tdmarl.config._sections import EvalConfig, ReplayConfig, SelfPlayConfig, StopConfig
from tdmarl.config._sharing import is_one_of_a_kind as is_one_of_a_kind
from tdmarl.config._sharing import isolated as isolated
from tdmarl.config._sharing import sharing_fault as sharing_fault
from tdmarl.config._yaml import PlainLoader as PlainLoader

__all__ = ["Config", "EvalConfig", "ReplayConfig", "SelfPlayConfig", "StopConfig"]
