"""Objects that live in other processes: `multiprocessing`'s, or Ray's actors."""

from tdmarl._remote.calls import Lost, Remote, WorkerError
from tdmarl._remote.process import Process
from tdmarl._remote.ray_actor import RayActor, check_ray, connected

__all__ = ["Lost", "Process", "RayActor", "Remote", "WorkerError", "check_ray", "connected"]
