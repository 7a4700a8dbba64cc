"""The options of a run, reading them, and building the env and the policy that they describe."""

from tdmarl.config._build import build_env as build_env
from tdmarl.config._build import build_policy as build_policy
from tdmarl.config._build import env_count as env_count
from tdmarl.config._build import network_options as network_options
from tdmarl.config._build import worker_env as worker_env
from tdmarl.config._config import Config, EvalConfig, ReplayConfig, StopConfig
from tdmarl.config._group_config import ON_POLICY as ON_POLICY
from tdmarl.config._group_config import Q_LEARNING as Q_LEARNING
from tdmarl.config._parser import Parser as Parser
from tdmarl.config._parser import add_options as add_options
from tdmarl.config._parser import dump_config as dump_config
from tdmarl.config._parser import read_config as read_config
from tdmarl.config._parser import to_config as to_config

__all__ = ["Config", "EvalConfig", "ReplayConfig", "StopConfig"]
