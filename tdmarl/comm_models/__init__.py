"""Actors, channels and critics that run once per row for a whole team."""

from tdmarl.comm_models._actor import Actor
from tdmarl.comm_models._attention import Attention, Graph
from tdmarl.comm_models._channels import DIAL, CommNet, Concat, IC3Net
from tdmarl.comm_models._critic import Critic
from tdmarl.comm_models._super_agent import SuperAgent

__all__ = [
    "DIAL",
    "Actor",
    "Attention",
    "CommNet",
    "Concat",
    "Critic",
    "Graph",
    "IC3Net",
    "SuperAgent",
]
