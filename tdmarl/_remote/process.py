"""A worker in a child process."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.util import Finalize
from typing import Any, Self

import psutil

from tdmarl._remote.calls import Host, Lost, Remote


class Process(Remote):
    def __init__(self, name: str, threads: int) -> None:
        super().__init__(name)
        # A fork of this process would inherit its threads' locks. The server has none, and imports
        # torch once for all workers.
        context: Any = multiprocessing.get_context(
            "spawn" if sys.platform == "win32" else "forkserver"
        )
        multiprocessing.set_forkserver_preload(["tdmarl.collectors", "tdmarl.envs"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, threads, dict(os.environ)))
        self._process.start()
        theirs.close()
        self._end = Finalize(self, _kill, (self._process, self._pipe), exitpriority=0)

    @classmethod
    def ready(cls, remotes: Sequence[Self], timeout: float) -> list[Self]:
        found = wait([remote._pipe for remote in remotes], timeout)
        return [remote for remote in remotes if remote._pipe in found]

    def _send(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(request)

    def _receive(self) -> bytes:
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError) as error:
            self._process.join(1)
            raise Lost(f"{self.name} ended with the exit code {self._process.exitcode}") from error

    def kill(self) -> None:
        self._end()


def _serve(pipe: Connection, threads: int, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    # These reach the whole process group, and the parent needs its workers for a last checkpoint.
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & vars(signal).keys():
        signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    host = Host(threads)
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(host.handle(pipe.recv_bytes()))


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    _kill_children(os.getpid())
    os._exit(1)


def _kill(process: Any, pipe: Connection) -> None:
    if process.is_alive():
        _kill_children(process.pid)
        process.kill()
    process.join()
    pipe.close()


def _kill_children(pid: int) -> None:
    """An env may have started a simulator."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
