"""The command line of a run, which train, plan and sweep share."""

import argparse
from typing import Any

from tdmarl.config import DECLARED, Config, Parser, add_options, to_config
from tdmarl.envs import SOURCES
from tdmarl.errors import UsageError


def parse_options(parser: Parser, arguments: list[str]) -> dict[str, Any]:
    """Those of a run, and those that `parser` has already."""
    parser.add_argument("env", nargs="?", default=argparse.SUPPRESS, help=SOURCES)
    parser.add_argument("--config", action="config", help="A YAML or JSON file of options.")
    options = add_options(parser).parse_args(arguments).as_dict()
    options.pop("config")
    given = parser.parse_args(arguments, defaults=False)
    # An algorithm of the user's may have defaults of its own.
    return {name: x for name, x in options.items() if name not in DECLARED or name in given}


def parse_run(parser: Parser, arguments: list[str], own: list[str]) -> tuple[Config, list[Any]]:
    """The config, and the values of the `own` arguments that `parser` has already."""
    options = parse_options(parser, arguments)
    values = [options.pop(name) for name in own]
    if not options.get("env"):
        raise UsageError(f"no env given; name one, as in: {parser.prog} vmas/navigation")
    return to_config(options), values
