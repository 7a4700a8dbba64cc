"""Objects that live in other processes: `multiprocessing`'s, or Ray's actors."""

from tdmarl._remote.calls import Lost, Remote, WorkerError
from tdmarl._remote.process import Process

__all__ = ["Lost", "Process", "Remote", "WorkerError"]
