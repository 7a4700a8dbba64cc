"""The state that a step keeps in Python objects: its tensors and its hyper-parameters."""

import contextlib
import enum
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tdmarl._compile.tracer import NotNow, Untraceable
from tdmarl._utils import buffers_of, children_of

_PLAIN = (bool, int, float, str, type(None), np.generic, enum.Enum)
_LIBRARIES = ("builtins", "torch", "torchrl", "tensordict", "tdmarl", "abc", "typing")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"} | {
    "in_keys",
    "out_keys",
    "_in_keys",
    "_out_keys",
}
_DEPTH = 2  # of the dicts and lists that are looked into


class Parts(NamedTuple):
    """The objects that a step reads or writes, besides its arguments.

    Attributes:
        watched: their tensors are state. A public attribute with a plain value is part of the
            graph, which holds only while that value does.
        tunable: likewise, but the step gets their floats as tensors, so a schedule needs no new
            graph. A float that is 0 stays a float, since it often turns a term off.
        ignored: the names of attributes that change often, and that the step doesn't read.
    """

    watched: Sequence[object] = ()
    tunable: Sequence[object] = ()
    ignored: Sequence[str] = ()


class _Slot(NamedTuple):
    holder: Any  # a dict or a list
    key: Hashable
    name: str


class Attributes:
    """Where some `Parts` keep their values. It is built again whenever `holds` is false.

    Attributes:
        key: equal for as long as the same graph is right.
        tensors: the present tensors of the parts, and then one for each tunable float.
    """

    def __init__(self, parts: Parts, device: torch.device) -> None:
        self._ignored, self._device = {*parts.ignored, *_OF_EVERY_MODULE}, device
        self._tensor_slots, self._floats = list[_Slot](), list[_Slot]()
        self._constants, self._private = list[_Slot](), list[_Slot]()
        self._holders: dict[int, Any] = {}
        self._computed: list[tuple[object, str]] = []
        self._found = list(parts.watched)  # it grows by the modules that are attributes
        for owner in parts.tunable:
            self._add(owner, is_tunable=True)
        for owner in self._found:
            self._add(owner, is_tunable=False)
        self._unset = [slot for slot in self._private if slot.holder[slot.key] is None]
        self._sizes = list(map(len, self._holders.values()))
        self._columns = [
            ([slot.holder for slot in slots], [slot.key for slot in slots])
            for slots in (self._constants, self._floats, self._tensor_slots)
        ]
        self._fixed, self._numbers = self._plain_values(), self._column(1)
        self.tensors: list[Tensor] = self._column(2)
        self.tensors += [torch.full((), float(x), device=device) for x in self._numbers]
        self._layout = self._layout_of(self._column(2))
        self._names = [slot.name for slot in self._constants] + [x for _, x in self._computed]
        slots = *self._tensor_slots, *self._floats
        modules = [x for x in self._found if isinstance(x, nn.Module)]
        self._weights = [p for x in modules for p in x.parameters(recurse=False)]
        self._trained = [p.requires_grad for p in self._weights]
        described = *self._fixed, *self._layout, *(slot.name for slot in slots)
        # A frozenset remembers its hash, and the key is looked up at every call.
        self.key = frozenset([(*described, *map(id, self._weights), *self._trained)])

    def _add(self, owner: object, *, is_tunable: bool) -> None:
        if isinstance(owner, Optimizer):
            self._add_optimizer(owner)
            return
        if id(vars(owner)) in self._holders:
            return
        names = [name for name in vars(owner) if name not in self._ignored]
        self._look_into(vars(owner), "", _DEPTH, names, is_tunable=is_tunable)
        if isinstance(owner, nn.Module):
            self._look_into(buffers_of(owner), "", 0)
            self._look_into(children_of(owner), "", 0)
        for kind in type(owner).__mro__:  # a user's class attributes and properties
            for name, value in () if _is_of_a_library(kind) else vars(kind).items():
                is_value = isinstance(value, (property, *_PLAIN)) and name not in vars(owner)
                if is_value and name[0] != "_" and name not in self._ignored:
                    self._computed.append((owner, name))

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._constants += [_Slot(vars(optimizer), x, x) for x in ("state", "param_groups")]
        for group in optimizer.param_groups:
            self._look_into(group, "", 0, names=[x for x in group if not x.endswith("lr")])
            self._note(_Slot(group, "lr", "lr"), 0, is_tunable=True)
            for parameter in filter(optimizer.state.__contains__, group["params"]):
                self._look_into(optimizer.state[parameter], "", 0)

    def _look_into(
        self,
        holder: Any,
        name: str,
        depth: int,
        names: Iterable[Hashable] | None = None,
        *,
        is_tunable: bool = False,
    ) -> None:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = holder
            everything = holder if isinstance(holder, dict) else range(len(holder))
            for key in everything if names is None else names:
                self._note(_Slot(holder, key, name or str(key)), depth, is_tunable=is_tunable)

    def _note(self, slot: _Slot, depth: int, *, is_tunable: bool) -> None:
        value = slot.holder[slot.key]
        if isinstance(value, Tensor):
            self._tensor_slots += [] if isinstance(value, nn.Parameter) else [slot]
        elif type(value) in (dict, list):
            if depth:
                self._constants.append(slot)
                self._look_into(value, slot.name, depth - 1)
        elif slot.name.startswith("_"):  # only a trace looks at these, for changes of its own
            self._private += [slot] if isinstance(value, _PLAIN) else []
        elif isinstance(value, nn.Module):
            self._constants.append(slot)
            self._found += value.modules()
        elif is_tunable and _is_tunable(value):
            self._floats.append(slot)
        elif isinstance(value, _PLAIN) or (isinstance(value, tuple) and _are_plain(value)):
            self._constants.append(slot)

    def _column(self, number: int) -> list[Any]:
        return list(map(operator.getitem, *self._columns[number]))

    def _plain_values(self) -> list[Hashable]:
        values = self._column(0) + [getattr(owner, name, None) for owner, name in self._computed]
        self._seen = values
        return [x if _are_plain(x if isinstance(x, tuple) else [x]) else None for x in values]

    def _layout_of(self, tensors: Sequence[Tensor]) -> list[Hashable]:
        first: dict[int, int] = {}
        return [(x.shape, x.dtype, first.setdefault(id(x), len(first))) for x in tensors]

    def holds(self) -> bool:
        """Whether only tensors and tunable floats have changed. `tensors` then follows them."""
        if list(map(len, self._holders.values())) != self._sizes:
            return False
        if [p.requires_grad for p in self._weights] != self._trained:
            return False
        try:
            constants, numbers, tensors = map(self._column, range(3))
        except KeyError:
            return False
        constants += [getattr(owner, name, None) for owner, name in self._computed]
        if not all(map(operator.is_, constants, self._seen)):
            return False
        if any(isinstance(holder[key], Tensor) for holder, key, _ in self._unset):
            return False
        if not all(map(operator.is_, tensors, self.tensors)):
            if not all(isinstance(x, Tensor) for x in tensors):
                return False
            if self._layout_of(tensors) != self._layout:
                return False
            self.tensors[: len(tensors)] = tensors
        if not all(map(operator.is_, numbers, self._numbers)):
            if not all(map(_is_tunable, numbers)):
                return False
            for tensor, now, before in zip(
                self.tensors[len(tensors) :], numbers, self._numbers, strict=True
            ):
                if now != before:
                    tensor.fill_(now)
            self._numbers = numbers
        return True

    def difference(self, other: "Attributes") -> str | None:
        """The name of an attribute whose plain value differs from that in `other`."""
        ours, theirs = (zip(x._names, x._fixed, strict=True) for x in (self, other))
        return next((a[0] for a, b in zip(ours, theirs, strict=False) if a != b), None)

    def put(self, number: int, tensor: Tensor) -> None:
        """Replace one of `tensors`, in the object that holds it."""
        holder, key, _ = self._tensor_slots[number]
        holder[key] = tensor

    @contextlib.contextmanager
    def as_tensors(self) -> Iterator[dict[int, Tensor]]:
        """For a trace: the tunable floats are tensors. All is put back afterwards.

        Then the dict holds the tensors that the code has put in the place of others, by number.
        """
        count, replaced = len(self._tensor_slots), dict[int, Tensor]()
        before = [(holder, holder.copy()) for holder in self._holders.values()]
        for (holder, key, _), tensor in zip(self._floats, self.tensors[count:], strict=True):
            holder[key] = tensor
        slots = *self._floats, *self._constants, *self._private
        values = [holder[key] for holder, key, _ in slots]
        try:
            yield replaced
            for (holder, key, name), old in zip(slots, values, strict=True):
                if _is_alike(old, holder[key]):  # its entries count, not the dict itself
                    old.update(holder[key])
                else:
                    _check_unchanged(name, old, holder[key])
            for holder, old in before:
                added = holder[len(old) :] if isinstance(holder, list) else _added(holder, old)
                if any(isinstance(x, Tensor | nn.Module) for x in added):
                    raise NotNow("it makes a tensor of its state")
            now = self._column(2)
            replaced.update((i, x) for i, x in enumerate(now) if x is not self.tensors[i])
            if not all(isinstance(x, Tensor) for x in replaced.values()):
                raise NotNow("it drops a tensor of its state")
        finally:
            for holder, old in before:
                holder.clear()
                (holder.update if isinstance(holder, dict) else holder.extend)(old)


def _added(holder: dict[Any, Any], old: dict[Any, Any]) -> Iterable[object]:
    return itertools.compress(holder.values(), (key not in old for key in holder))


def _is_alike(old: object, new: object) -> bool:
    return isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys()


def _check_unchanged(name: str, old: object, new: object) -> None:
    """A graph can't repeat a change of a Python value."""
    if new is old or (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old):
        return
    if old is None and not isinstance(new, (Tensor, nn.Module, dict, list, *_PLAIN)):
        return  # a cache
    if old is None or isinstance(old, bool | dict):  # this happens once
        raise NotNow(f"it sets {name}")
    raise Untraceable(f"it changes the Python value {name}; keep that in a tensor")


def _is_of_a_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _is_tunable(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(value != 0)


def _are_plain(values: Iterable[object]) -> bool:
    return all(isinstance(value, _PLAIN) for value in values)
