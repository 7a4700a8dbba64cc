"""Multi-agent reinforcement learning for TorchRL."""

from tdmarl.envs import make_env

__version__ = "0.1.0"
__all__ = ["make_env"]
