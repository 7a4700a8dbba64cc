"""Carrying the state of a VMAS env over to a new copy of it, as plain data."""

import enum
from collections import deque
from typing import Any

import numpy as np
from vmas.simulator.environment import Environment

from tdmarl.envs._vmas.snapshot import Path, Snapshot, contents_of

_DATA = (type(None), bool, int, float, str, bytes)


def dump(env: Environment) -> dict[str, Any]:
    """The env's own tensors and numbers, and the shape of all that holds them."""
    now = Snapshot(env)
    data, links, others = dict[Path, Any](now.tensors), {}, {}
    for path, seen in now.values.items():
        holder, key = _place(now, path)
        value = holder[key]
        numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        if type(value) in _DATA or numeric:
            data[path] = value
        elif isinstance(seen, tuple) and now.objects.get(seen) is value:
            links[path] = seen
        elif isinstance(value, enum.Enum):
            others[path] = value.name
        elif isinstance(value, set):  # which can only be compared
            others[path] = repr(sorted(map(repr, value)))
    sizes = {p: len(x) for p, x in now.objects.items() if isinstance(x, list | deque | tuple)}
    return {"data": data, "links": links, "others": others, "sizes": sizes}


def load(env: Environment, state: dict[str, Any]) -> bool:
    """Whether `env` now has that state. If not, it is as it was."""
    before = Snapshot(env, restorable=True)
    try:
        _write(before, state)
        now = dump(env)
        if now["data"].keys() == state["data"].keys() and all(
            now[part] == state[part] for part in ("links", "others", "sizes")
        ):
            return True
    except (LookupError, TypeError, RuntimeError):  # its objects aren't those that were saved
        pass
    before.restore()
    return False


def _write(now: Snapshot, state: dict[str, Any]) -> None:
    for path, size in state["sizes"].items():
        if isinstance(items := now.objects[path], list | deque):
            items.extend([None] * (size - len(items)))
            while len(items) > size:
                items.pop()
    links = {path: now.objects[target] for path, target in state["links"].items()}
    members = {
        path: type(now.values[path])[name]
        for path, name in state["others"].items()
        if isinstance(now.values.get(path), enum.Enum)
    }
    for path, value in (state["data"] | links | members).items():
        put(now, path, value)


def put(snapshot: Snapshot, path: Path, value: Any) -> None:
    """Put `value` at `path`. A tuple that holds it is replaced."""
    holder, key = _place(snapshot, path)
    if not isinstance(holder, tuple):
        holder[key] = value
    elif holder[key] is not value:
        rebuild = getattr(holder, "_make", tuple)  # a named one stays so
        snapshot.objects[path[:-1]] = new = rebuild((*holder[:key], value, *holder[key + 1 :]))
        put(snapshot, path[:-1], new)


def _place(snapshot: Snapshot, path: Path) -> tuple[Any, Any]:
    holder, key = contents_of(snapshot.objects[path[:-1]]), path[-1]
    if isinstance(holder, dict) and type(key) is int and key not in holder:
        key = list(holder)[key]  # a path holds the position of a key that is an object
    return holder, key
