"""Losses and advantages with one term per agent, in which empty slots have no effect."""

from tdmarl.losses._gae import gae
from tdmarl.losses._mappo import MAPPOLoss

__all__ = ["MAPPOLoss", "gae"]
