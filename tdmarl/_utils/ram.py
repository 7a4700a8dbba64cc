"""Refusing what can't fit in memory."""

import psutil
import torch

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
