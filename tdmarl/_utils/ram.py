"""Measuring memory, and refusing what can't fit in it."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
from torch import Tensor

from tdmarl._utils.private_torch import TorchDispatchMode, tree_flatten
from tdmarl.errors import UsageError


def readable(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def free_memory(device: torch.device | None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free, process = psutil.virtual_memory().available, psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free = min(free, max(0, limit - process.memory_info().vms))  # ulimit -v
    return free


def check_fits(size: float, device: torch.device | None, what: str, way_out: str) -> None:
    if size > (free := free_memory(device)):
        raise UsageError(
            f"{what} needs about {readable(size)} of memory, and {readable(free)} is free; "
            + way_out
        )


def peak_bytes(run: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """The most memory that the tensors which `run` makes take at any one time.

    Those with the shape of one of `weights`, or of several joined, are left out. So the result is
    in proportion to the rows of data, however few there are.
    """
    with _Allocations(set(map(_shape, weights))) as allocations:
        run()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    def __init__(self, ignored: set[tuple[int, ...]]) -> None:
        super().__init__()
        self.peak, self._now, self._ignored = 0, 0, ignored

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _dense((args, kwargs))
        known = {id(x.untyped_storage()) for x in inputs}
        made = [x for x in _dense(result) if id(x.untyped_storage()) not in known]
        if func is torch.ops.aten.cat.default and self._ignored.issuperset(map(_shape, inputs)):
            self._ignored.update(map(_shape, made))
        for tensor in made:
            if _shape(tensor) not in self._ignored:
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._now += size
        self.peak = max(self.peak, self._now)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """The same for its transpose."""
    return tuple(sorted(tensor.shape))


def _dense(tree: object) -> list[Tensor]:
    return [x for x in tree_flatten(tree)[0] if isinstance(x, Tensor) and x.layout == torch.strided]
