"""Following the Python attributes that traced code reads, so that no change goes unseen."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmarl._utils import without_dispatch_modes

Objects = Callable[[], Iterable[object]]

_PLAIN = (bool, int, float, str, type(None), np.generic)


def is_off(number: float | Tensor) -> bool:
    """Whether a hyper-parameter is 0, without a branch on a tensor: a 0 is never traced as one."""
    return not isinstance(number, Tensor) and number == 0


class _Read(NamedTuple):
    owner: object
    name: str
    value: Any
    frozen: Any


class Attributes:
    """The public attributes that one trace has read.

    A float of a `tunable` object is given to the code as a tensor, which follows the attribute. So
    a schedule needs no new graph. Every other plain value, and a float that is 0, is part of the
    graph, which only holds while that value does.
    """

    def __init__(self, tunable: Iterable[object], watched: Iterable[object], device: Any) -> None:
        self._tunable = {id(owner): owner for owner in tunable}
        self._owners = {id(owner): owner for owner in watched} | self._tunable
        self._device = device
        self._constants: dict[tuple[int, str], _Read] = {}
        self._floats: dict[tuple[int, str], list[Any]] = {}  # owner, name, value and tensor

    @property
    def has_tensors(self) -> bool:
        return bool(self._floats)

    def changed(self) -> str | None:
        """An attribute for which the graph no longer holds. If none, the tensors are up to date."""
        for owner, name, _, frozen in self._constants.values():
            if _frozen(getattr(owner, name)) != frozen:
                return name
        for entry in self._floats.values():
            owner, name, before, tensor = entry
            if not _is_tunable(now := getattr(owner, name)):
                return name
            if now != before:
                entry[2] = now
                tensor.fill_(now)
        return None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The owners' classes report each read, until this ends."""
        kinds = {type(owner) for owner in self._owners.values()}
        usual = {
            kind: (vars(kind).get("__getattribute__"), kind.__getattribute__) for kind in kinds
        }
        try:
            for kind, (_, getter) in usual.items():
                kind.__getattribute__ = self._reporting(getter)  # type: ignore[method-assign]
            yield
        finally:
            for kind, (own, _) in usual.items():
                del kind.__getattribute__
                if own is not None:
                    kind.__getattribute__ = own  # type: ignore[method-assign]

    def _reporting(self, getter: Any) -> Any:
        def get(owner: object, name: str) -> Any:
            value = getter(owner, name)
            if name[0] == "_" or id(owner) not in self._owners:
                return value
            key = id(owner), name
            if id(owner) in self._tunable and _is_tunable(value):
                if key not in self._floats:
                    with without_dispatch_modes():
                        tensor = torch.full((), float(value), device=self._device)
                    self._floats[key] = [owner, name, value, tensor]
                return self._floats[key][-1]
            if _is_plain(value) or (isinstance(value, Tensor) and vars(owner).get(name) is value):
                self._constants.setdefault(key, _Read(owner, name, value, _frozen(value)))
            return value

        return get


def _is_tunable(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(value != 0)


def _is_plain(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(part, _PLAIN) for part in parts)


def _frozen(value: Any) -> Any:
    """A tensor may change in place, and stands for itself."""
    if isinstance(value, Tensor):
        return id(value)
    return tuple(value) if isinstance(value, list) else value
