"""The values that a scenario's code can reach outside its scenario and its world.

They are class attributes, closures, default arguments and globals, in the scenario's own module and
in any other that isn't a library's. A compiled step only holds while they stay as they are.
"""

import copy
import datetime
import dis
import functools
import operator
import os
import pathlib
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tdmarl._utils import is_installed

Path = tuple[Any, ...]  # the names and indices that lead to a value

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "tdmarl", "tensordict", "torch", "torchrl", "vmas"}
_CLOCKS = time.time, time.time_ns, time.monotonic, time.perf_counter, datetime.datetime, os.getenv
_MACHINERY = "logging", "tdmarl.", "torchrl."  # whose objects hold nothing of a scenario's state
_NOT_IN_A_STEP = "make_world", "extra_render", "__init__"
_ABSENT, _IMPORT = object(), dis.opmap["IMPORT_NAME"]


class _Place(NamedTuple):
    """An attribute of a class, a closure's cell, or an entry of a dict or a list."""

    holder: Any
    key: Any

    def reader(self) -> Callable[[], object]:
        if isinstance(self.holder, CellType):
            return functools.partial(getattr, self.holder, "cell_contents")
        holder = vars(self.holder) if isinstance(self.holder, type) else self.holder
        return functools.partial(operator.getitem, holder, self.key)

    def get(self) -> object:
        try:
            return self.reader()()
        except (LookupError, ValueError):
            return _ABSENT

    def set(self, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


class Outside:
    """Iterating over this gives the present values.

    Args:
        values: the env's values that aren't tensors. Its functions are among them.
        objects: the env's objects, whose classes hold its code.

    Attributes:
        tensors: those among the values.
        clock: the name of a clock or of the environment variables, if the code reads one.
    """

    def __init__(self, values: Mapping[Path, object], objects: Collection[object]) -> None:
        self.clock: str | None = None
        self._places: dict[Path, _Place] = {}
        self._containers: dict[Path, Any] = {}
        self._seen = set(map(id, objects))
        self._packages = {type(x).__module__.partition(".")[0] for x in objects}
        self._names: set[str] = set()  # all that the code uses, as globals or as attributes
        self._imported: list[tuple[ModuleType, set[str]]] = []  # and the names followed in each
        self._waiting: deque[tuple[Path, Any]] = deque(values.items())
        self._waiting += [((kind.__name__,), kind) for kind in dict.fromkeys(map(type, objects))]
        while self._waiting:
            self._follow(*self._waiting.popleft())
            for module, followed in () if self._waiting else self._imported:
                for name in sorted((self._names & vars(module).keys()) - followed):
                    followed.add(name)
                    self._follow_attribute(module, name)
        self._readers = [place.reader() for place in self._places.values()]
        self._values = {path: place.get() for path, place in self._places.items()}
        self._copies = {path: copy.copy(x) for path, x in self._containers.items()}
        self.tensors = [
            x for x in self._values.values() if isinstance(x, Tensor) and not x.is_inference()
        ]
        self._before = self.comparable()

    def _is_library(self, module: str | None) -> bool:
        """An installed package is one, unless the scenario or a part of its world is from there."""
        package = (module or "").partition(".")[0]
        return package in _LIBRARIES or (package not in self._packages and _is_installed(package))

    def _add(self, path: Path, holder: Any, key: Any) -> None:
        self._places[path] = place = _Place(holder, key)
        self._waiting.append((path, place.get()))

    def _follow_attribute(self, module: ModuleType, name: str) -> None:
        if not self._is_library(module.__name__):
            self._add((module.__name__, name), vars(module), name)
        elif _is_clock(vars(module)[name]):
            self.clock = f"{module.__name__}.{name}"

    def _follow(self, path: Path, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, Tensor):
            return
        self._seen.add(id(value))
        if _is_clock(value):
            self.clock = str(path[-1])
        elif isinstance(value, ModuleType):
            self._imported.append((value, set()))
        elif isinstance(value, FunctionType):
            self._follow_code(value)
        elif isinstance(value, type):
            for kind in (x for x in value.__mro__ if not self._is_library(x.__module__)):
                for name in vars(kind):
                    if name == "__call__" or not name.startswith(("__", "_abc", *_NOT_IN_A_STEP)):
                        self._add((kind.__name__, name), kind, name)
        elif isinstance(value, dict | list | deque | set | np.ndarray):
            self._containers[path] = value
            is_listed = isinstance(value, list | deque)
            for key in value if isinstance(value, dict) else range(len(value)) if is_listed else ():
                self._add((*path, key), value, key)
        elif isinstance(value, tuple):
            self._waiting += [((*path, number), item) for number, item in enumerate(value)]
        elif isinstance(value, MethodType):
            self._waiting += [(path, value.__func__), (path, value.__self__)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._waiting.append((path, getattr(value, "fget", None) or value.__func__))  # type: ignore[union-attr]
        elif hasattr(value, "__dict__") and not type(value).__module__.startswith(_MACHINERY):
            self._waiting += [(path, vars(value)), (path, type(value))]
            if isinstance(value, functools.partial):
                self._waiting.append((path, value.func))

    def _follow_code(self, function: FunctionType) -> None:
        if self._is_library(function.__module__):
            self._waiting.append(((function.__name__,), getattr(function, "__wrapped__", None)))
            return
        own, names = (function.__module__ or "", function.__qualname__), _names(function.__code__)
        self._names.update(names)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add((*own, name), cell, name)
        self._waiting += [(own, function.__defaults__), (own, function.__kwdefaults__)]
        self._waiting.append((own, vars(function)))
        for name in names:
            if name in function.__globals__:
                self._add((own[0], name), function.__globals__, name)
            elif name in sys.modules and _imports(function.__code__):
                self._waiting.append(((name,), sys.modules[name]))

    def __iter__(self) -> Iterator[Any]:
        try:
            return iter([read() for read in self._readers])
        except (LookupError, ValueError):  # one has been deleted, or a cell is still empty
            return (place.get() for place in self._places.values())

    def sizes(self) -> list[int]:
        return [
            np.size(x) if isinstance(x, np.ndarray) else len(x) for x in self._containers.values()
        ]

    def comparable(self) -> dict[Path, Hashable]:
        """The present values in a form that `==` compares. A tensor stands for itself."""
        values = {path: comparable(place.get()) for path, place in self._places.items()}
        return values | {
            (*path, None): n for path, n in zip(self._containers, self.sizes(), strict=True)
        }

    def restore(self) -> None:
        """Put all back as it was when this was made, apart from the contents of tensors."""
        if self.comparable() == self._before:
            return
        for path, container in self._containers.items():
            refill(container, self._copies[path])
        for path, place in self._places.items():
            if place.get() is not self._values[path] and self._values[path] is not _ABSENT:
                place.set(self._values[path])


def refill(container: Any, contents: Any) -> None:
    """Give an array, dict, set, list or deque these contents."""
    if not isinstance(container, np.ndarray):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)
    elif container.flags.writeable:
        container[...] = contents


def comparable(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return np.asarray(value).tobytes()
    if isinstance(value, set):
        return frozenset(value)
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


@functools.cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is not None and is_installed(pathlib.Path(file))


def _is_clock(value: object) -> bool:
    return value is os.environ or any(value is clock for clock in _CLOCKS)


def _inner(code: CodeType) -> list[CodeType]:
    """The code itself, and that of the functions and comprehensions within it."""
    return [
        code,
        *(x for part in code.co_consts if isinstance(part, CodeType) for x in _inner(part)),
    ]


def _names(code: CodeType) -> list[str]:
    return [name for part in _inner(code) for name in part.co_names]


def _imports(code: CodeType) -> bool:
    return any(_IMPORT in part.co_code[::2] for part in _inner(code))
