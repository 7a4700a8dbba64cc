"""Giving observations a fixed size: entity lists are padded, and chosen entries left out."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tdmarl import keys
from tdmarl._utils import Reading
from tdmarl.envs._spaces import assemble, leaves, parts_of
from tdmarl.errors import UsageError

_EDGES_PER_ENTITY = 4


class Padded(NamedTuple):
    """A space, and the function that turns the raw space's values into its own."""

    space: Any
    convert: Callable[[Any], Any]


def needs_padding(reading: Reading) -> bool:
    """Otherwise observations are taken as they are, without `padded`."""
    return bool(reading.drop or reading.max_entities)


def padded(space: Any, reading: Reading, path: tuple[str, ...] = ()) -> Padded:
    name, size = ".".join((keys.OBSERVATION, *path)), reading.max_entities
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = {
            key: padded(part, reading, (*path, str(key)))
            for key, part in parts_of(space).items()
            if ".".join((*path, str(key))) not in reading.drop
        }
        if not parts:
            raise UsageError(f"reading.drop leaves nothing of the {name}; keep an entry")
        return Padded(
            spaces.Dict({key: part.space for key, part in parts.items()}),
            lambda value: {k: part.convert(value[k]) for k, part in parts.items()},
        )
    if size and isinstance(space, spaces.Sequence):
        items = padded(space.feature_space, reading, path)
        own = _list(items.space, size, (keys.ENTITIES, keys.ENTITY_MASK), name, "max_entities")
        return Padded(own.space, lambda x: own.convert(map(items.convert, _items(space, x))))
    if size and isinstance(space, spaces.Graph):
        return _graph(space, size, reading.max_edges or _EDGES_PER_ENTITY * size, name)
    return Padded(space, lambda value: value)


def entries_of(space: Any) -> Iterator[str]:
    """The names that `drop` can have."""
    space = space.feature_space if isinstance(space, spaces.Sequence) else space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in parts_of(space).items():
            yield from (str(key), *(f"{key}.{inner}" for inner in entries_of(part)))


def _items(space: Any, value: Any) -> Any:
    return _unstacked(space.feature_space, value) if space.stack else value


def _unstacked(space: Any, value: Any) -> list[Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return list(value)
    columns = {key: _unstacked(part, value[key]) for key, part in parts_of(space).items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _list(item: Any, size: int, names: tuple[str, str], name: str, option: str) -> Padded:
    """Padding is the value nearest to 0 that the space allows."""
    parts, whole = list(leaves(item, keys.OBSERVATION, f"in the {name}")), batch_space(item, size)
    empty = {}
    for leaf in leaves(whole, keys.OBSERVATION):
        zeros = np.zeros(leaf.space.shape, leaf.space.dtype) + getattr(leaf.space, "start", False)
        is_box = isinstance(leaf.space, spaces.Box)
        empty[leaf.path] = zeros.clip(leaf.space.low, leaf.space.high) if is_box else zeros

    def convert(values: Any) -> dict[str, Any]:
        values, arrays = list(values), {path: array.copy() for path, array in empty.items()}
        if len(values) > size:
            raise UsageError(
                f"the {name} has {len(values)} {names[0]}, and room for {size}; raise "
                f"reading.{option}"
            )
        for leaf in parts if values else ():
            arrays[leaf.path][: len(values)] = list(map(leaf.raw, values))
        return {names[0]: assemble(whole, arrays), names[1]: np.arange(size) < len(values)}

    return Padded(spaces.Dict({names[0]: whole, names[1]: spaces.MultiBinary(size)}), convert)


def _graph(space: Any, size: int, edges: int, name: str) -> Padded:
    nodes = _list(space.node_space, size, (keys.ENTITIES, keys.ENTITY_MASK), name, "max_entities")
    link = spaces.Box(0, size - 1, (2,), np.int64)
    links = _list(link, edges, (keys.EDGE_LINKS, keys.EDGE_MASK), name, "max_edges")
    parts = {"nodes": nodes, "edge_links": links}
    if space.edge_space is not None:
        parts["edges"] = _list(space.edge_space, edges, (keys.EDGES, keys.EDGE_MASK), name, "")

    def convert(graph: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for field, part in parts.items():
            found |= part.convert(() if (given := getattr(graph, field)) is None else given)
        return found

    return Padded(spaces.Dict({k: s for p in parts.values() for k, s in p.space.items()}), convert)
