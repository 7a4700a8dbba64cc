"""The command line of a run, which train and plan share."""

import argparse
from typing import Any

from tdmarl.config import DECLARED, Config, Parser, add_options, to_config
from tdmarl.envs import SOURCES
from tdmarl.errors import UsageError


def parse_run(parser: Parser, arguments: list[str], own: list[str]) -> tuple[Config, list[Any]]:
    """The config, and the values of the `own` arguments that `parser` has already."""
    parser.add_argument("env", nargs="?", default=argparse.SUPPRESS, help=SOURCES)
    parser.add_argument("--config", action="config", help="A YAML or JSON file of options.")
    options = add_options(parser).parse_args(arguments).as_dict()
    options.pop("config")
    given = parser.parse_args(arguments, defaults=False)
    # An algorithm of the user's may have defaults of its own.
    options = {name: x for name, x in options.items() if name not in DECLARED or name in given}
    values = [options.pop(name) for name in own]
    if not options.get("env"):
        raise UsageError(f"no env given; name one, as in: {parser.prog} vmas/navigation")
    return to_config(options), values
