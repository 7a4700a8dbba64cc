"""Reading a `Config` from flags and files, with one-line errors."""

import contextlib
import copy
import dataclasses
import json
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml
from jsonargparse import ArgumentParser
from jsonargparse.typing import register_type

from tdmarl._utils import JSON, Count, JSONList, expected
from tdmarl.algorithms import BUILT_IN
from tdmarl.collectors import Budget
from tdmarl.config._algorithm_options import DECLARED, OPEN, first_declared, flat_default, flat_type
from tdmarl.config._config import Config, EvalConfig, ReplayConfig, StopConfig
from tdmarl.config._group_config import GROUP_OPTIONS, GroupConfig
from tdmarl.errors import UsageError, check_choice, unknown


def _count(value: Any) -> int:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and float(value).is_integer():
            return int(float(value))
    raise ValueError(value)


def _mapping(value: Any) -> dict[str, Any]:
    with contextlib.suppress(json.JSONDecodeError):
        mapping = json.loads(value) if isinstance(value, str) else value
        if isinstance(mapping, dict):
            return mapping
    raise ValueError(value)


def _entries(value: Any) -> list[Any]:
    with contextlib.suppress(json.JSONDecodeError):
        entries = json.loads(value) if isinstance(value, str) else value
        if isinstance(entries, list):
            return entries
    raise ValueError(value)


register_type(JSONList, list, _entries, type_check=lambda value, _: type(value) is list)
register_type(Count, int, _count, type_check=lambda value, _: type(value) is int)
register_type(JSON, dict, _mapping, type_check=lambda value, _: type(value) is dict)

_SECTIONS: dict[str, Any] = {
    "batch": Budget,
    "replay": ReplayConfig,
    "stop": StopConfig,
    "eval": EvalConfig,
}
_TYPES = typing.get_type_hints(Config) | {
    f"{section}.{name}": kind
    for section, options in _SECTIONS.items()
    for name, kind in typing.get_type_hints(options).items()
}


def _check_keys(text: str, path: Any) -> None:
    """YAML would keep the last of two equal keys in silence."""
    try:
        nodes = [yaml.compose(text.expandtabs(1) if text.lstrip()[:1] == "{" else text)]
    except yaml.YAMLError:
        return  # the parser says what is wrong
    for node in nodes:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        for number, (key, value) in enumerate(pairs):
            if any(key.value == earlier.value for earlier, _ in pairs[:number]):
                line = key.start_mark.line + 1
                raise UsageError(f"line {line} of {path} sets {key.value} again; keep one of them")
            if node is nodes[0] and len(pairs) == 1 and value.value == "":
                raise UsageError(f"{key.value} has no value; give it one, or leave it out")
            nodes += [value] * (value not in nodes)


class Parser(ArgumentParser):
    """Raises `UsageError` where argparse would print its usage and exit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False, "exit_on_error": False})

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} isn't UTF-8 text; save it as UTF-8") from error
        except OSError as error:
            raise UsageError(f"can't read {path}: {error.strerror}") from error
        _check_keys(text, path)
        return self.parse_string(text, str(path), *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise self._explain(" ".join(message.split())) from ex

    def _explain(self, message: str) -> UsageError:
        flags = [flag for flag in self._option_string_actions if not flag.endswith("+")]
        if match := re.match(r"unrecognized arguments:.*? (--[^ =]+)", message):
            return unknown("option", match[1], flags)
        if match := re.search(
            r"Option '(.+?)' is not|Group '(.+?)' does not accept option '(.+?)'", message
        ):
            name = match[1] or f"{match[2]}.{match[3]}"
            return unknown("key", name, [flag.lstrip("-") for flag in flags])
        if message.startswith("Unexpected config:"):
            return UsageError("the config isn't a mapping; write its options as 'name: value'")
        match = re.match(
            r'Parser key "(.+?)": .*(?:(?:Got|Given) value:?|Not of type \w+:) (.*)', message
        )
        if match is None or match[1] not in _TYPES:
            return UsageError(message)
        name, value, kind = match[1], match[2], _TYPES[match[1]]
        if type(None) in typing.get_args(kind):
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is Literal:
            return unknown(name, value, typing.get_args(kind))
        return UsageError(f"{name} must be {expected(kind)}, not {value!r}")


def add_options(parser: Parser, options: type = Config) -> Parser:
    """Add every option but `env`, which is positional on the command line."""
    parser.add_class_arguments(options, skip={"env", *DECLARED})
    groups: dict[str, Any] = {}
    for name, by_algo in sorted(DECLARED.items(), key=lambda pair: -len(pair[1])):
        title = "every algorithm" if len(by_algo) == len(BUILT_IN) else ", ".join(by_algo)
        if title not in groups:
            groups[title] = parser.add_argument_group(f"Options of {title}")
        default = copy.copy(flat_default(name))
        groups[title].add_argument(
            f"--{name}", type=flat_type(name), default=default, help=_help(name)
        )
    return parser


def _help(name: str) -> str:
    by_default: dict[Any, list[str]] = {}
    for algo, declared in DECLARED[name].items() if name in OPEN else ():
        if declared.default is not None:
            by_default.setdefault(declared.default, []).append(algo)
    defaults = "; ".join(f"{value} for {', '.join(algos)}" for value, algos in by_default.items())
    return first_declared(name).help + (defaults and f" By default {defaults}.")


def _refuse_empty(options: Mapping[str, Any], prefix: str = "") -> None:
    """The parser lets an empty value through, whatever the option's type."""
    for name, value in options.items():
        if value is None and type(None) not in typing.get_args(_TYPES[prefix + name]):
            raise UsageError(f"{prefix}{name} has no value; give it one, or leave it out")
        if name in _SECTIONS:
            _refuse_empty(value, f"{name}.")


def to_config(options: Mapping[str, Any]) -> Config:
    """The config for parsed options, with those of each group checked like the common ones."""
    _refuse_empty(options)
    per_group = {}
    for group, given in options["per_group"].items():
        if not isinstance(given, dict):
            raise UsageError(
                f"per_group.{group} must hold options, as in {{lr: 0.001}}, not {given}"
            )
        for name in given:
            check_choice(f"option for group {group!r}:", name, GROUP_OPTIONS)
        _refuse_empty(given)
        parser = add_options(Parser(), GroupConfig)
        per_group[group] = parser.parse_object(given, defaults=False).as_dict()
    sections = {name: section(**options[name]) for name, section in _SECTIONS.items()}
    return Config(**{**options, **sections, "per_group": per_group})


def read_config(path: Path) -> Config:
    parser = add_options(Parser())
    parser.add_argument("--env", type=str, required=True)
    return to_config(parser.parse_path(path).as_dict())


def dump_config(config: Config) -> str:
    """YAML with every option, so that later changes of a default leave the run as it was."""
    options = {"env": config.env} | dataclasses.asdict(config)
    try:
        return yaml.safe_dump(json.loads(json.dumps(options)), sort_keys=False)
    except TypeError as error:
        raise UsageError(f"the config can't be saved ({error}); use plain values") from error
