"""The YAML of configs: what is written is read back as it was."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import yaml

from tdmarl._utils import encoded
from tdmarl.errors import UsageError

_DEEPEST, _MOST_VALUES = 100, 10**6
_FLOAT, _TUPLE = "tag:yaml.org,2002:float", "!tuple"
_SCALARS = (bool, int, float, str, type(None))


class PlainLoader(yaml.SafeLoader):
    """Dates stay text. So does `1e3`, as in YAML 1.1."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if not pair[0].endswith(":timestamp")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class Loader(PlainLoader):
    """`1e3` is a number."""


class _Dumper(yaml.SafeDumper):
    pass


for _kind in (Loader, _Dumper):
    _kind.add_implicit_resolver(
        _FLOAT, re.compile(r"^[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
    )
PlainLoader.add_constructor(_TUPLE, lambda own, node: tuple(own.construct_sequence(node, True)))
_Dumper.add_representer(tuple, lambda own, items: own.represent_sequence(_TUPLE, items))


def compose(text: str, loader: type[PlainLoader] = Loader) -> Any:
    """The tree of nodes, if it is of a size that can be walked. JSON may have tabs."""
    try:
        root = yaml.compose(text.expandtabs(1) if text.lstrip()[:1] in "{[" else text, loader)
        for number, _ in enumerate(walk(root)):
            if number > _MOST_VALUES:
                raise UsageError(f"it has over {_MOST_VALUES:,} values; move some to a data file")
    except RecursionError as error:
        raise UsageError(f"it nests over {_DEEPEST} levels deep; make it flatter") from error
    return root


def walk(root: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each node, with the keys that lead to it."""
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), root)]
    while waiting:
        path, node = waiting.pop()
        if len(path) > _DEEPEST:
            raise RecursionError
        yield path, node
        if isinstance(node, yaml.MappingNode):
            waiting += [((*path, key.value), value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [((*path, i), value) for i, value in enumerate(node.value)]


def construct(root: Any) -> Any:
    return root and Loader("").construct_document(root)


def load(text: str) -> Any:
    return construct(compose(text))


def dump(options: Mapping[str, Any]) -> str:
    return yaml.dump(_plain(options, ()), Dumper=_Dumper, sort_keys=False)


def _plain(value: Any, path: tuple[str, ...]) -> Any:
    """What goes to a user's code keeps its types."""
    name = ".".join(path)
    if len(path) > _DEEPEST:
        raise UsageError(f"{path[0]} nests over {_DEEPEST} levels deep; make it flatter")
    if any(key.endswith(("_kwargs", "init_args")) for key in path[:-1]):
        try:
            return encoded(value, name)
        except RecursionError as error:
            raise UsageError(
                f"{path[0]} nests over {_DEEPEST} levels deep; make it flatter"
            ) from error
    if isinstance(value, Mapping):
        return {_plain(key, ()): _plain(x, (*path, str(key))) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x, (*path, str(i))) for i, x in enumerate(value)]
    if isinstance(value, np.generic):
        return _plain(value.item(), path)
    if isinstance(value, _SCALARS):  # of an enum, its value
        return value if type(value) in _SCALARS else json.loads(json.dumps(value))
    if dataclasses.is_dataclass(value):
        return _plain(vars(value), path)
    raise UsageError(
        f"the config can't be saved, as {name} is a {type(value).__name__}; use plain values"
    )
