"""Calling a method in a worker, and getting its result or its traceback."""

import abc
import io
import pickle
import threading
import traceback
from collections.abc import Sequence
from types import FunctionType
from typing import Any, Self

import cloudpickle
import threadpoolctl
import torch
from tqdm import tqdm

from tdmarl._utils import run_top_level, sources_of
from tdmarl.errors import UsageError


class WorkerError(RuntimeError):
    """A worker raised an exception, whose traceback is in the message, or was lost for good.

    Examples:
        >>> from tdmarl.collectors import WorkerError
        >>> issubclass(WorkerError, RuntimeError)
        True
    """


class Lost(WorkerError):
    """A worker's process has ended."""


class _Pickler(cloudpickle.Pickler):
    """Notes the modules of the classes and functions that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: list[str] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType):
            self.modules.append(obj.__module__)
        return super().reducer_override(obj)


class Host:
    """The worker's side. The first request builds its object, and the others call its methods."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        threadpoolctl.threadpool_limits(threads)
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
        self._target: Any = None

    def handle(self, request: bytes) -> bytes:
        try:
            sources, request = pickle.loads(request)
            for path, source in sources:
                run_top_level(path, source)
            method, arguments = pickle.loads(request)
            if isinstance(method, str):
                return cloudpickle.dumps((getattr(self._target, method)(*arguments), None))
            self._target = method(*arguments)
            return cloudpickle.dumps((None, None))
        except Exception as error:
            usage = error if isinstance(error, UsageError) else None
            return cloudpickle.dumps((usage, traceback.format_exc()))


class Remote(abc.ABC):
    """The caller's side. It takes one request at a time."""

    def __init__(self, name: str) -> None:
        self.name, self.busy = name, False

    def ask(self, method: Any, *arguments: Any) -> None:
        try:
            (pickler := _Pickler(file := io.BytesIO())).dump((method, arguments))
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the env's source or the policy can't be sent to a worker ({error}); build that "
                "object inside the function that makes the env"
            ) from error
        self.busy = True
        self._send(pickle.dumps((sources_of(pickler.modules), file.getvalue())))

    def answer(self) -> Any:
        result, trace = pickle.loads(self._receive())
        self.busy = False
        if trace is None:
            return result
        error = WorkerError(f"{self.name} raised an exception:\n\n{trace}")
        if result is None:
            raise error
        raise result from error

    def call(self, method: Any, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    @classmethod
    @abc.abstractmethod
    def ready(cls, remotes: Sequence[Self], timeout: float) -> list[Self]:
        """Those whose `answer` won't wait, as soon as there is one."""

    @abc.abstractmethod
    def _send(self, request: bytes) -> None:
        """If the worker is lost, that shows in `_receive`."""

    @abc.abstractmethod
    def _receive(self) -> bytes: ...

    @abc.abstractmethod
    def kill(self) -> None: ...

    def stop(self) -> None:
        """An idle worker's object gets a moment to `close`."""
        try:
            if not self.busy:
                self.ask("close")
                self.ready([self], timeout=5)
        finally:
            self.kill()
