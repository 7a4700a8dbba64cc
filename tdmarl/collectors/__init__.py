"""Collecting rows of experience, and serving them as minibatches."""

from tdmarl._remote import WorkerError
from tdmarl.collectors._budget import Budget
from tdmarl.collectors._collector import Collector
from tdmarl.collectors._episodes import EpisodeTracker
from tdmarl.collectors._minibatches import minibatches
from tdmarl.collectors._replay import Replay
from tdmarl.collectors._workers import WorkerCollector

__all__ = [
    "Budget",
    "Collector",
    "EpisodeTracker",
    "Replay",
    "WorkerCollector",
    "WorkerError",
    "minibatches",
]
