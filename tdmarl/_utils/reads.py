"""Keeping the host from waiting for a device, as it does whenever it reads a tensor's values."""

import weakref
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdmarl._utils.private_torch import version_of

_FREE: Collection[str] = ("cpu",)
_NOTES = WeakIdKeyDictionary()  # by storage


def reads_are_free(device: torch.device | None) -> bool:
    """Where they are, code may look at values to skip work. Elsewhere it does the work."""
    return (device or torch.device("cpu")).type in _FREE


class Pending:
    """Numbers that the host will need. The first `get` fetches all that wait, in one read."""

    _waiting: ClassVar[list["weakref.ref[Pending]"]] = []

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._is_read = tensor.detach(), tensor.is_cpu and "cpu" in _FREE
        if self._is_read:
            self._values = self._tensor.double().numpy().flatten()
        else:
            self._tensor = self._tensor.double().flatten()
            self._waiting.append(weakref.ref(self))

    def get(self) -> np.ndarray:
        """Flat, as fp64."""
        if not self._is_read:
            alive = [each for ref in self._waiting if (each := ref()) is not None]
            own = [each for each in alive if each._tensor.device == self._tensor.device]
            self._waiting[:] = [weakref.ref(each) for each in alive if each not in own]
            values, start = torch.cat([each._tensor for each in own]).cpu().numpy(), 0
            for each in own:
                each._values, each._is_read = values[start : start + len(each._tensor)], True
                start += len(each._tensor)
        return self._values


def note(tensor: Tensor, value: object) -> Tensor:
    """Record what the host knows of `tensor`. That holds for its views, until it is written to."""
    if not tensor.is_inference():
        _NOTES[tensor.untyped_storage()] = version_of(tensor), value
    return tensor


def noted(tensor: Tensor) -> Any:
    """What `note` has recorded, or `None`."""
    version, value = _NOTES.get(tensor.untyped_storage(), (None, None))
    return value if version is not None and version == version_of(tensor) else None


def to_device(array: np.ndarray, device: torch.device | None) -> Tensor:
    """Without waiting for the device's earlier work."""
    return torch.from_numpy(array).to(device, non_blocking=True)
