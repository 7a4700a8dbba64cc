"""Train a team, and write the run to a new folder."""

import argparse
import shlex

from tdmarl._errors import UsageError
from tdmarl.envs._sources import SOURCES
from tdmarl.trainers import train
from tdmarl.trainers._parser import Parser, add_options, to_config


def run(arguments: list[str]) -> int:
    parser = Parser(
        prog="tdmarl train", description=__doc__, usage="%(prog)s ENV [options] --out DIR"
    )
    parser.add_argument(
        "env",
        nargs="?",
        default=argparse.SUPPRESS,
        help=SOURCES,
    )
    parser.add_argument("--config", action="config", help="A YAML or JSON file of options.")
    parser.add_argument("--out", help="The run folder, which must be new or empty.")
    options = add_options(parser).parse_args(arguments).as_dict()
    options.pop("config")
    out = options.pop("out")
    if not options.get("env"):
        raise UsageError("no env given; name one, as in: tdmarl train vmas/navigation --out DIR")
    config = to_config(options)
    if not out:
        raise UsageError("no run folder given; add --out DIR")
    steps = train(config, out)["env_steps"] or 0
    finished = steps >= config.frames
    print(
        f"{'Finished' if finished else 'Stopped'} after {steps:,} env steps. "
        f"To evaluate: tdmarl eval {shlex.quote(str(out))}"
    )
    return 0 if finished else 130
