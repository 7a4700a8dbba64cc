"""PettingZoo and Gymnasium envs: they run on the host, and speak NumPy."""

from tdmarl.envs._host.build import adapt

__all__ = ["adapt"]
