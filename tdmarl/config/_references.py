"""The places in a config that name code."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tdmarl._utils import is_plugin, type_names
from tdmarl.config import _yaml
from tdmarl.config._config import Config
from tdmarl.config._group_config import PLUGINS, is_run
from tdmarl.config._parser import dump_config


class Reference(NamedTuple):
    """`role` is an option's name, or `"type"`. `name` is `FILE.py:NAME` or `MODULE:NAME`."""

    role: str
    name: str


def references(config: Config) -> list[Reference]:
    """All code that the config names, apart from the built-in choices. This runs none of it."""
    places = _places(_yaml.load(dump_config(config)))
    found = (Reference(role, holder[key]) for role, holder, key in places)
    return list(dict.fromkeys(found))


def renamed(config: Config, new_name: Callable[[str], str]) -> Config:
    """The config with other names for its code."""
    if all(new_name(name) == name for _, name in references(config)):
        return config
    before = _yaml.load(dump_config(config))
    options = copy.deepcopy(before)
    for _, holder, key in list(_places(options)):
        holder[key] = new_name(holder[key])
    changes = {name: x for name, x in options.items() if x != before[name]}
    if "eval" in changes:
        changes["eval"] = dataclasses.replace(config.eval, **changes["eval"])
    return dataclasses.replace(config, **changes)


def _places(options: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each one's role, and the dict or list that holds its name under a key."""
    places: list[tuple[str, Any, Any]] = [("env", options, "env")]
    entries = [(name, entry) for name in ("transforms", "hooks") for entry in options[name]]
    for own in (options, *options["per_group"].values()):
        places += [(name, own, name) for name in (*PLUGINS, "policy") if own.get(name)]
        entries += [("transforms", x) for x in (own.get("saved_as") or {}).get("transforms", ())]
    places += [(role, entry, "class_path") for role, entry in entries]
    against = options["eval"]["against"]
    places += [("against", against, number) for number in range(len(against))]
    places += [("type", holder, "!type") for holder in type_names(options)]
    for role, holder, key in places:
        if is_plugin(name := holder[key]) and not (role in ("policy", "against") and is_run(name)):
            yield role, holder, key
