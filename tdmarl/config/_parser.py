"""Reading a `Config` from flags and files, with one-line errors."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import json
import os
import pprint
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml
from jsonargparse import ArgumentParser, set_dumper, set_loader
from jsonargparse.typing import register_type

from tdmarl._utils import JSON, Count, JSONList, Loose, Reading, checked_type, expected, is_plugin
from tdmarl.collectors import Budget
from tdmarl.comm_models import LinkConfig
from tdmarl.config import _yaml
from tdmarl.config._algorithm_options import DECLARED, first_declared, flat_default, flat_type
from tdmarl.config._config import Config
from tdmarl.config._group_config import GROUP_OPTIONS, GroupConfig
from tdmarl.config._sections import EvalConfig, ReplayConfig, SelfPlayConfig, StopConfig
from tdmarl.errors import UsageError, check_choice, check_range, chosen, unknown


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


def _anything(value: Any) -> Any:
    with contextlib.suppress(yaml.YAMLError):
        return _yaml.load(value) if isinstance(value, str) and value.strip() else value
    return value


register_type(
    Loose, lambda value: value, _anything, type_check=lambda value, _: type(value) is not str
)
register_type(JSONList, list, _entries, type_check=lambda value, _: type(value) is list)
register_type(Count, int, _count, type_check=lambda value, _: type(value) is int)
register_type(JSON, dict, _mapping, type_check=lambda value, _: type(value) is dict)

set_loader("tdmarl", _yaml.load, exceptions=(yaml.YAMLError,))
set_dumper("tdmarl", _yaml.dump)

_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
SECTIONS: dict[str, Any] = {
    "reading": Reading,
    "link": LinkConfig,
    "batch": Budget,
    "replay": ReplayConfig,
    "self_play": SelfPlayConfig,
    "stop": StopConfig,
    "eval": EvalConfig,
}
TYPES = typing.get_type_hints(Config) | {
    f"{section}.{name}": kind
    for section, options in SECTIONS.items()
    for name, kind in typing.get_type_hints(options).items()
}


def _kinds(name: str) -> tuple[Any, ...]:
    return TYPES.get(name), *typing.get_args(TYPES.get(name))


def _tidied(name: str, text: str) -> str:
    """An option's value as it was typed, in the form that the parser takes."""
    if name in SECTIONS and text and text.lstrip()[:1] != "{" and not os.path.isfile(text):
        example = next(iter(typing.get_type_hints(SECTIONS[name])))
        raise UsageError(f"{name} is a section, not {text!r}; set its options, as {name}.{example}")
    if Count in _kinds(name) and _THOUSANDS.fullmatch(text):
        raise UsageError(
            f"{name} {text} is ambiguous; write {text.replace('.', '')} or {text.split('.')[0]}"
        )
    if bool in _kinds(name) and text.strip().lower() in (
        "true",
        "false",
        "yes",
        "no",
        "on",
        "off",
        "0",
        "1",
    ):
        return text
    for kind in _kinds(name):
        if typing.get_origin(kind) is Literal and not re.fullmatch(
            r"|null|~|{.*", text.strip(), re.S
        ):
            # The options of an algorithm are checked later, as a user's may have other choices.
            with contextlib.suppress(*[UsageError] * (name in DECLARED)):
                return chosen(name, text, typing.get_args(kind))
    return text


def _tidy(root: Any, path: Any) -> None:
    """YAML would keep the last of two equal keys in silence."""
    for keys, node in _yaml.walk(root):
        if isinstance(node, yaml.ScalarNode):
            name = ".".join(map(str, keys[2:] if keys[:1] == ("per_group",) else keys))
            node.value = _tidied(name, node.value)
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (own := (key.tag, str(key.value))) in seen:
                line = key.start_mark.line + 1
                raise UsageError(f"line {line} of {path} sets {key.value} again; keep one of them")
            seen.add(own)


def _options_in(text: str, path: Any, loader: type[_yaml.PlainLoader]) -> Any:
    try:
        root = _yaml.compose(text, loader)
    except UsageError as error:
        raise UsageError(f"can't take {path}, as {error}") from error
    _tidy(root, path)
    return _yaml.construct(root)


def text_of(path: Any) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} isn't UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error


def _unreadable(error: yaml.YAMLError, path: Any) -> UsageError:
    if "character '\\t'" in str(error) and isinstance(error, yaml.MarkedYAMLError):
        line = error.problem_mark and error.problem_mark.line + 1
        return UsageError(f"line {line} of {path} has a tab, which YAML doesn't allow; use spaces")
    return UsageError(" ".join(f"{path} isn't valid YAML: {error}".split()))


class Parser(ArgumentParser):
    """Raises `UsageError` where argparse would print its usage and exit."""

    loader: type[_yaml.PlainLoader] = _yaml.Loader

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs |= {"allow_abbrev": False, "exit_on_error": False, "parser_mode": "tdmarl"}
        kwargs["epilog"] = "With --trust_code true, the code that someone else's run names is run."
        super().__init__(*args, **kwargs)
        self._open_files: list[Path] = []

    def parse_args(self, args: Sequence[str] | None = None, *more: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        for i, word in enumerate(words):
            flag, equals, value = word.partition("=")
            if flag in self._option_string_actions and equals:
                words[i] = f"{flag}={_tidied(flag[2:], value)}"
            elif flag in self._option_string_actions and words[i + 1 :]:
                words[i + 1] = _tidied(flag[2:], words[i + 1])
        return super().parse_args(words, *more, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        file, text = Path(path).expanduser(), text_of(path)
        if file.resolve() in self._open_files:
            raise UsageError(f"{path} includes itself; remove its config entry")
        check_range("the number of nested config files", len(self._open_files) + 1, 0)
        self._open_files.append(file.resolve())
        try:
            return self.parse_string(text, str(path), *args, **kwargs)
        finally:
            self._open_files.pop()

    def parse_string(self, text: str, path: Any = "the config", *args: Any, **kwargs: Any) -> Any:
        try:
            options = _options_in(text, path, self.loader)
        except yaml.YAMLError as error:
            raise _unreadable(error, path) from error
        if not isinstance(options, dict):
            raise UsageError("the config isn't a mapping; write its options as 'name: value'")
        for name in options:
            if not isinstance(name, str) or (name in SECTIONS and isinstance(options[name], list)):
                raise UsageError(f"{name} in {path} holds no options; write them as 'name: value'")
        return super().parse_string(_yaml.dump(options), path, *args, **kwargs)

    def actions(self) -> dict[str, argparse.Action]:
        """All its arguments but `--help`, by name."""
        names = (
            x.option_strings[-1].lstrip("-").rstrip("+") if x.option_strings else x.dest
            for x in self._actions
        )
        return {name: x for name, x in zip(names, self._actions, strict=True) if name != "help"}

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
        match = re.match(
            r'Parser key "(.+?)": .*(?:(?:Got|Given) value:?|Not of type \w+:) (.*)', message
        )
        if match is None or match[1] not in TYPES:
            return UsageError(message)
        name, value, kind = match[1], match[2], TYPES[match[1]]
        if type(None) in typing.get_args(kind):
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is Literal:
            return unknown(name, value, typing.get_args(kind))
        return UsageError(f"{name} must be {expected(kind)}, not {value!r}")


def add_options(parser: Parser, options: type = Config) -> Parser:
    """Add every option but `env`, which is positional on the command line.

    An algorithm's options take any value, as a user's algorithm may give them other types.
    """
    parser.add_class_arguments(options, skip={"env", *DECLARED})
    for name in DECLARED:
        kind, default = flat_type(name) | Loose, copy.copy(flat_default(name))
        parser.add_argument(f"--{name}", type=kind, default=default, help=first_declared(name).help)
    return parser


def _refuse_empty(options: Mapping[str, Any], prefix: str = "", algo: str | None = None) -> None:
    """The parser lets an empty value through, whatever the option's type."""
    for name, value in options.items():
        if name in DECLARED and is_plugin(options.get("algo") or algo or ""):
            continue
        if value is None and type(None) not in typing.get_args(TYPES[prefix + name]):
            raise UsageError(f"{prefix}{name} has no value; give it one, or leave it out")
        if name in SECTIONS:
            for key in checked_type(name, value, JSON):
                check_choice("option", f"{name}.{key}", TYPES)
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
        _refuse_empty(given, algo=options["algo"])
        given = {name: _tidied(name, x) if isinstance(x, str) else x for name, x in given.items()}
        per_group[group] = _group_parser().parse_object(given, defaults=False).as_dict()
    sections = {name: section(**options[name]) for name, section in SECTIONS.items()}
    return Config(**{**options, **sections, "per_group": per_group})


@functools.cache
def _group_parser() -> Parser:
    return add_options(Parser(), GroupConfig)


def run_parser() -> Parser:
    """A parser for the config file of a run."""
    parser = add_options(Parser())
    parser.add_argument("--env", type=str, required=True)
    return parser


def dump_config(config: Config) -> str:
    """YAML with every option, so that later changes of a default leave the run as it was."""
    options = {each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
    return _yaml.dump({"env": config.env} | options)


def flat_options(text: str) -> dict[str, Any]:
    """Those of a dumped config, with the options of a section as `SECTION.NAME`."""
    options = _yaml.load(text)
    sections = {name: options.pop(name, {}) for name in SECTIONS}
    return options | {f"{s}.{name}": x for s in sections for name, x in sections[s].items()}


def edited_options(then: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Those of the flat options `then` that `config` has changed. A .py file may have moved."""

    def essence(value: Any) -> str:
        return re.sub(r"'[^']*[/\\]([^'/\\]*\.py:)", r"'\1", pprint.pformat(value, width=10**9))

    now = flat_options(dump_config(config))
    return {
        name: x for name, x in then.items() if x != now[name] and essence(x) != essence(now[name])
    }
