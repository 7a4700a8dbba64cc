"""Train a team, and write the run to a new folder."""

import shlex

from tdmarl._errors import UsageError
from tdmarl.cli._options import parse_run
from tdmarl.trainers import train
from tdmarl.trainers._parser import Parser


def run(arguments: list[str]) -> int:
    parser = Parser(
        prog="tdmarl train", description=__doc__, usage="%(prog)s ENV [options] --out DIR"
    )
    parser.add_argument("--out", help="The run folder, which must be new or empty.")
    config, (out,) = parse_run(parser, arguments, ["out"])
    if not out:
        raise UsageError("no run folder given; add --out DIR")
    last = train(config, out)
    interrupted = last["stop_reason"].startswith("received")
    print(
        f"{'Stopped' if interrupted else 'Finished'} after {last['env_steps']:,} env steps "
        f"({last['stop_reason']}). To evaluate: tdmarl eval {shlex.quote(str(out))}"
    )
    return 130 if interrupted else 0
