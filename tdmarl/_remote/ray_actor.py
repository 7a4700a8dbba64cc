"""A worker in a Ray actor."""

import contextlib
import functools
import importlib.util
import logging
import os
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tdmarl._remote.calls import Host, Lost, Remote
from tdmarl.errors import UsageError


def check_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("the ray backend needs Ray; run pip install ray")


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    """To the cluster at `address`, or to a new local instance; unless Ray is connected already."""
    check_ray()
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            options: dict[str, Any] = {"address": address}
            if address is None:
                stack.enter_context(on_loopback())
                options = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
            try:
                if found := re.fullmatch(r"([\w.-]+):(\d+)", address or ""):  # Ray is slow to fail
                    socket.create_connection((found[1], int(found[2])), timeout=10).close()
                ray.init(**options, logging_level=logging.ERROR)
            except (OSError, OverflowError, ValueError) as error:
                raise UsageError(
                    f"Ray can't be reached at {options['address']} ({str(error).splitlines()[0]}); "
                    "start it with ray start --head, or leave ray_address out"
                ) from error
            stack.callback(ray.shutdown)
        yield


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """What Ray starts meanwhile listens on loopback alone, and reports no usage."""
    from ray._private import ray_constants

    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_worker_niceness"] = "0"  # or else actors starve beside any other work
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    # This process read the first when it imported Ray.
    clustered, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clustered
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


class _RayHost(Host):
    def __init__(self, threads: int, paths: list[str]) -> None:
        super().__init__(threads)
        sys.path += [path for path in paths if path not in sys.path]


@functools.cache
def _actor_class() -> Any:
    import ray

    return ray.remote(_RayHost)


class RayActor(Remote):
    def __init__(self, name: str, threads: int) -> None:
        super().__init__(name)
        self._actor = _actor_class().options(num_cpus=1).remote(threads, sys.path)

    @classmethod
    def ready(cls, remotes: Sequence[Self], timeout: float) -> list[Self]:
        import ray

        calls = [remote._call for remote in remotes]
        ray.wait(calls, timeout=timeout)
        found = ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        return [remote for remote in remotes if remote._call in found]

    def _send(self, request: bytes) -> None:
        self._call: Any = self._actor.handle.remote(request)

    def _receive(self) -> bytes:
        import ray

        try:
            return ray.get(self._call)
        except ray.exceptions.RayError as error:
            raise Lost(f"{self.name} ended ({str(error).strip().splitlines()[-1]})") from error

    def kill(self) -> None:
        import ray

        if ray.is_initialized():
            ray.kill(self._actor)
