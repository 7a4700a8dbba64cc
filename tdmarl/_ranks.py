"""The learners of a distributed run. Outside `joined`, there is one, and all of this is free.

Every rank must make the same calls in the same order, whatever its data.
"""

import contextlib
import datetime
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tdmarl import _pooling as pooling
from tdmarl.errors import RankError, UsageError

_T = TypeVar("_T")


@dataclass(frozen=True)
class _World:
    rank: int = 0
    size: int = 1
    group: Any = None


_world = _World()


@contextlib.contextmanager
def _as(world: _World) -> Iterator[None]:
    global _world
    before, _world = _world, world
    try:
        with pooling.split_into(pooling.Parts(world.size, world.rank, summed)):
            yield
    finally:
        _world = before


def rank() -> int:
    return _world.rank


def size() -> int:
    return _world.size


def share(total: int) -> int:
    """This rank's part of a number."""
    return len(range(_world.rank, total, _world.size))


def alone() -> contextlib.AbstractContextManager[None]:
    """For work that the other ranks have no part in."""
    return _as(_World()) if size() > 1 else contextlib.nullcontext()


def is_launched() -> bool:
    """Whether torchrun has started this process, and others with it."""
    return dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


def launch() -> str | None:
    """The id of torchrun's job, which all its attempts share, if it has one."""
    name = os.environ.get("TORCHELASTIC_RUN_ID")
    return None if name == "none" else name


def is_restart() -> bool:
    """Whether torchrun has counted one. It doesn't count those after a change of the machines."""
    return any(gathered(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Be one of the ranks of the default process group, or else of those that torchrun started."""
    with contextlib.ExitStack() as stack:
        if is_launched() and not dist.is_initialized():
            store, number, count = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(_attempt(store, number, count), store)
            dist.init_process_group("gloo", store=store, rank=number, world_size=count)
            stack.callback(dist.destroy_process_group)
        if dist.is_initialized() and size() == 1:
            group = dist.new_group(backend="gloo")
            stack.enter_context(_as(_World(dist.get_rank(), dist.get_world_size(), group)))
        yield


def _attempt(store: Any, number: int, count: int) -> str:
    """A name that is new to all ranks: torchrun's store outlives a restart, with old addresses."""
    own = uuid.uuid4().hex
    if number:
        store.set(f"tdmarl/asks/{number}", own)
        name = store.get(f"tdmarl/answer/{own}").decode()
        store.set(f"tdmarl/{name}/{number}", "here")
        return name
    limit = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, count):
        while not store.check([f"tdmarl/{own}/{other}"]):
            store.set(f"tdmarl/answer/{store.get(f'tdmarl/asks/{other}').decode()}", own)
            time.sleep(0.05)
            if time.monotonic() > limit:
                raise RankError(f"rank {other} hasn't started; see its own output")
    return own


@contextlib.contextmanager
def training(device: str, timeout: float) -> Iterator[None]:
    """A rank that keeps the others waiting for `timeout` seconds is lost. Each gets its own GPU."""
    with contextlib.ExitStack() as stack:
        if size() > 1:
            if is_cuda := device.startswith("cuda"):
                if device != "cuda":
                    raise UsageError("each rank takes a GPU of its own; set device to cuda")
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank())))
            group = dist.new_group(
                timeout=datetime.timedelta(seconds=timeout),
                backend="cpu:gloo,cuda:nccl" if is_cuda else "gloo",
            )
            stack.enter_context(_as(replace(_world, group=group)))
        yield


def _call(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments, group=_world.group)
    except RuntimeError as error:
        raise RankError(
            "another rank has died, or has taken longer than rank_timeout; go on from the last "
            "checkpoint with --resume, or let torchrun --max-restarts do that"
        ) from error


def summed(values: Tensor) -> Tensor:
    if size() > 1:
        _call(dist.all_reduce, values := values.detach().clone())
    return values


def totals(numbers: Sequence[int]) -> list[int]:
    return summed(torch.tensor(numbers, device="cpu")).tolist() if size() > 1 else list(numbers)


def gathered(value: _T) -> list[_T]:
    """Every rank's, in their order."""
    found = [value] * size()
    if size() > 1:
        _call(dist.all_gather_object, found, value)
    return found


def to_first(value: _T) -> list[_T]:
    """Likewise on rank 0, and nothing on the others."""
    found = [] if rank() else [value] * size()
    if size() > 1:
        _call(dist.gather_object, value, found or None, 0)
    return found


def scattered(values: Sequence[_T] | None) -> _T:
    """Rank 0 gives a value for each rank."""
    found: list[Any] = [values and values[0]]
    if size() > 1:
        _call(dist.scatter_object_list, found, values, 0)
    return found[0]


def by_first(work: Callable[[], _T]) -> _T:
    """Rank 0 does it alone, and all get its result or its `UsageError`."""
    if size() == 1:
        return work()
    found: list[Any] = [None, None]
    if rank() == 0:
        try:
            with alone():
                found[0] = work()
        except UsageError as error:
            found[1] = error
    _call(dist.broadcast_object_list, found, 0)
    if found[1] is not None:
        raise found[1]
    return found[0]


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if size() > 1 else ():
        _call(dist.broadcast, tensor.detach(), 0)
