"""VMAS, PettingZoo and Gymnasium envs as batched TorchRL envs with nested per-agent data."""

from tdmarl.envs._make import make_env

__all__ = ["make_env"]
