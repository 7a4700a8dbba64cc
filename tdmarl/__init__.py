"""Multi-agent reinforcement learning for TorchRL."""

from tdmarl.envs import make_env
from tdmarl.errors import UsageError

__version__ = "0.1.0"
__all__ = ["UsageError", "make_env"]
