"""Multi-agent reinforcement learning for TorchRL."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from tdmarl.errors import UsageError

if TYPE_CHECKING:
    from tdmarl.envs import make_env

__version__ = "0.1.0"
__all__ = ["UsageError", "make_env"]


def __getattr__(name: str) -> Any:
    """`make_env` and the packages are imported when they are first used, as torch is slow to."""
    if name == "make_env":
        return importlib.import_module("tdmarl.envs").make_env
    if name.isidentifier() and importlib.util.find_spec(f"tdmarl.{name}"):
        return importlib.import_module(f"tdmarl.{name}")
    raise AttributeError(f"module 'tdmarl' has no attribute {name!r}")
