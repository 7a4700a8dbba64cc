"""Building the entries of the options `transforms` and `hooks`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from tdmarl._utils import check_arguments, construct, decoded, load_plugin, takes


def entry_factory(entry: Mapping[str, Any], role: str, base: type) -> Callable[[], Any]:
    """Builds an entry of `transforms` or `hooks`. Its class and keywords are checked at once."""
    kind, arguments = (
        load_plugin(entry["class_path"], role, base),
        decoded(dict(entry["init_args"])),
    )
    for name, value in arguments.items():  # JSON has no tuples, and TorchRL's nested keys are such
        if isinstance(value, list) and "keys" in name.split("_"):
            arguments[name] = [tuple(key) if isinstance(key, list) else key for key in value]
        elif isinstance(value, list) and "key" in name.split("_"):
            arguments[name] = tuple(value)
    if takes(kind, "reduce_batch_dims"):  # VecNorm's statistics must serve any number of envs
        arguments.setdefault("reduce_batch_dims", True)
    check_arguments(kind, "init_args", arguments)
    return functools.partial(construct, kind, "init_args", arguments)
