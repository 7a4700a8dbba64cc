"""The command line of a run, which train, plan and sweep share."""

import argparse
import itertools
import os
from typing import Any

from tdmarl.cli._help import asks_for_help, help_text
from tdmarl.config import DECLARED, Config, Parser, add_options, to_config
from tdmarl.envs import SOURCES
from tdmarl.errors import UsageError
from tdmarl.runs import TO_TRAIN, RunFolder, check_trust


def parse_options(parser: Parser, arguments: list[str]) -> dict[str, Any]:
    """Those of a run, and those that `parser` has already."""
    parser.add_argument("env", nargs="?", default=argparse.SUPPRESS, help=SOURCES)
    parser.add_argument(
        "--config", action="config", metavar="FILE", help="A YAML or JSON file of options."
    )
    add_options(parser)
    if asks_for_help(arguments):
        print(help_text(parser, arguments))
        raise SystemExit(0)  # as argparse does for the other commands
    for flag, value in itertools.pairwise(x for word in arguments for x in word.split("=", 1)):
        if flag == "--config" and os.path.isfile(file := os.path.expanduser(value)):
            run = RunFolder(os.path.dirname(file))
            if run.is_run() and os.path.basename(file) == run.config.name:
                check_trust(run, TO_TRAIN)
    options = parser.parse_args(arguments).as_dict()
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
