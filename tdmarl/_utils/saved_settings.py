"""The values of settings, with their types, in a form that a checkpoint can hold."""

import copy
import dataclasses
import enum
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdmarl._utils.saved import PACKED_KIND, pack, unpack
from tdmarl.errors import UsageError

_KIND, _PROCESS = "tdmarl_value", uuid.uuid4().hex
PLAIN = (bool, int, float, str, type(None), enum.Enum, np.generic, PurePath)


def pack_value(value: Any, name: str) -> Any:
    """`pack`, also for enums, paths, sets, named tuples and dataclasses."""
    kind = type(value)
    content: Any
    if isinstance(value, enum.Enum):
        content = value.value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        content = vars(value)
    elif hasattr(kind, "_make") or kind is set:
        content = list(value)
    elif isinstance(value, PurePath):
        return {_KIND: "path", "of": str(value)}
    elif isinstance(value, dict):
        return {key: pack_value(x, name) for key, x in value.items()}
    elif isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(pack_value(x, name) for x in value)
    elif isinstance(value, (*PLAIN, Tensor, np.ndarray)):
        return pack(value)
    else:
        raise UsageError(f"a checkpoint can't keep {name}, a {kind.__name__}; use a plain value")
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "").name
    where = {"file": file, "module": kind.__module__, "process": _PROCESS}
    return {_KIND: kind.__qualname__, **where, "of": pack_value(content, name)}


def unpack_value(value: Any, device: torch.device | None) -> Any:
    """The reverse of `pack_value`. It imports nothing, and takes a value that isn't packed too."""
    if type(value) in (list, tuple):
        return type(value)(unpack_value(x, device) for x in value)
    if type(value) is not dict:
        return unpack(value, device) if isinstance(value, Tensor) else copy.deepcopy(value)
    if PACKED_KIND in value:
        return unpack(value, device)
    if _KIND not in value:
        return {key: unpack_value(x, device) for key, x in value.items()}
    content = unpack_value(value["of"], device)
    if "file" not in value or value[_KIND] == "set":
        return set(content) if value[_KIND] == "set" else Path(content)
    kind = _loaded_class(value)
    if issubclass(kind, enum.Enum):
        return kind(content)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, content)
    vars(made := object.__new__(kind)).update(content)
    return made


def _loaded_class(saved: Mapping[str, Any]) -> Any:
    """In a new process a plug-in's module has a new name, so the latest from its file is taken."""
    file, name = saved["file"], saved[_KIND]
    same = [sys.modules.get(saved["module"])] if saved["process"] == _PROCESS else []
    for module in [*same, *reversed(list(sys.modules.values()))]:
        if str(getattr(module, "__dict__", {}).get("__file__")).endswith(file):
            kind: Any = module
            for part in name.split("."):
                kind = getattr(kind, part, None)
            if isinstance(kind, type) and (
                issubclass(kind, enum.Enum | tuple) or dataclasses.is_dataclass(kind)
            ):
                return kind
    raise UsageError(
        f"the checkpoint holds a {name} from {file}, which nothing has imported; define it at the "
        "top level of that file, and import it in a plug-in"
    )
