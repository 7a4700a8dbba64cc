"""Types of options. The parser reads them its own way; the values are plain ints and dicts."""

import dataclasses
import numbers
import typing
from collections.abc import Container, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tdmarl.errors import UsageError, chosen

if TYPE_CHECKING:
    Count = int
    JSON = dict[str, Any]
    JSONList = list[Any]
    Loose = Any
else:

    class Count(int):
        """A whole number, which may be written as `1e6`."""

    class JSON(dict):
        """A mapping that is passed on as it is: text in it stays text."""

    class JSONList(list):
        """A list that is passed on likewise."""

    class Loose:
        """Any value, which the parser leaves for others to check."""


def checked_type(name: str, value: Any, kind: Any) -> Any:
    """`value`, if it is of the type `kind`; with `1e6` as a whole number, and 0 and 1 as bools."""
    is_union = typing.get_origin(kind) in (typing.Union, UnionType)
    kinds = typing.get_args(kind) if is_union else (kind,)
    for own in kinds:
        origin, arguments = typing.get_origin(own) or own, typing.get_args(own)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if origin is Literal and isinstance(value, str):
            return chosen(name, value, arguments)
        if origin is bool and isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
            return bool(value)
        if origin in (int, Count) and is_number and value % 1 == 0:
            return int(value)
        if origin is float and is_number:
            return float(value) if isinstance(value, np.generic) else value
        if origin in (list, JSONList) and isinstance(value, list | tuple):
            items = [checked_type(f"each of {name}", x, (*arguments, Any)[0]) for x in value]
            return tuple(items) if isinstance(value, tuple) else items
        if origin in (dict, JSON) and isinstance(value, Mapping):
            return value
        if origin is Any or (
            isinstance(origin, type) and type(value) is not bool and isinstance(value, origin)
        ):
            return value
    raise UsageError(f"{name} must be {expected(kinds[0])}, not {value!r}")


def check_types(options: Any, prefix: str = "", *, but: Container[str] = ()) -> None:
    """`checked_type` for each field of a dataclass, frozen or not."""
    for each in (each for each in dataclasses.fields(options) if each.name not in but):
        vars(options)[each.name] = checked_type(
            prefix + each.name, vars(options)[each.name], each.type
        )


def expected(kind: Any) -> str:
    """What a value of this type looks like, for messages."""
    if typing.get_origin(kind) is Literal:
        return f"one of {', '.join(typing.get_args(kind))}"
    return _EXPECTED.get(kind, f"a {getattr(kind, '__name__', kind)}")


_EXPECTED: dict[Any, str] = {
    **dict.fromkeys((int, Count), "a whole number"),
    **dict.fromkeys((list[int], list[Count]), "a list of whole numbers, such as [64,64]"),
    float: "a number",
    bool: "true or false",
    str: "text",
    JSON: """a JSON object, such as '{"name": 3}'""",
    JSONList: """a JSON list, such as '[{"class_path": "FILE.py:NAME", "init_args": {}}]'""",
    list[float]: "a list of numbers, such as [1,0.5]",
    list[str]: "a list of names, such as [cars,lights]",
    list[list[str]]: "a list of lists of groups, such as [[cars,lights]]",
}
