"""Options of a user's own types, such as enums and dataclasses, as plain data and back.

Such a value is stored as `{"!type": NAME, "value": ...}`, where `NAME` is like a plug-in's.
"""

import contextlib
import dataclasses
import enum
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tdmarl._utils.plugins import load_plugin, plugin_name
from tdmarl.errors import UsageError

TYPE, _VALUE, _PAIRS = "!type", "value", "builtins:dict"
_SCALARS = (bool, int, float, str, type(None))


def encoded(value: Any, name: str) -> Any:
    """Of scalars, lists, tuples and dicts only. `name` is the option's, for errors."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in (list, tuple):
        return kind(encoded(x, f"{name}.{i}") for i, x in enumerate(value))
    if kind is dict:
        pairs = [[encoded(key, name), encoded(x, f"{name}.{key}")] for key, x in value.items()]
        with contextlib.suppress(TypeError):  # a key of a user's type is now a dict
            return dict(pairs)
        return {TYPE: _PAIRS, _VALUE: pairs}
    with contextlib.suppress(TypeError, ValueError):
        content = _content(value)
        _built(kind, content)
        return {TYPE: plugin_name(kind, f"the type of {name},"), _VALUE: encoded(content, name)}
    raise UsageError(
        f"the config can't be saved, as {name} is a {kind.__name__}; use plain values, or enums "
        "and dataclasses from the top level of a .py file"
    )


def _content(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.generic):
        return json.loads(json.dumps(value.item()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, _SCALARS):
        return json.loads(json.dumps(value))
    raise TypeError


def _built(kind: Any, content: Any) -> Any:
    if dataclasses.is_dataclass(kind):  # its fields are final, so __post_init__ mustn't run again
        value = object.__new__(kind)  # type: ignore[arg-type]
        for name, field in content.items():
            object.__setattr__(value, name, field)
        return value
    return kind._make(content) if hasattr(kind, "_make") else kind(content)


def decoded(value: Any) -> Any:
    """The reverse of `encoded`. It runs the code of the types that are named."""
    if type(value) in (list, tuple):
        return type(value)(map(decoded, value))
    if type(value) is not dict:
        return value
    if value.keys() != {TYPE, _VALUE}:
        return {key: decoded(x) for key, x in value.items()}
    kind = load_plugin(value[TYPE], "an option's type", object, may_be_imported=True)
    return _built(kind, decoded(value[_VALUE]))


def type_names(value: Any) -> Iterator[dict[str, Any]]:
    """The dicts within an encoded value that name a type, under `"!type"`."""
    if isinstance(value, dict) and TYPE in value:
        yield value
    for part in (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    ):
        yield from type_names(part)
