"""Actors and critics that run once per row for a whole group."""

from tdmarl.comm_models._actor import Actor
from tdmarl.comm_models._critic import Critic

__all__ = ["Actor", "Critic"]
