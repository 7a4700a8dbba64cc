"""The learning suite: a sweep for each entry of `learning.yaml`, and one table of their reports.

Usage: python benchmarks/learning.py [NAME ...] --out DIR [--seeds 1 2 3] [--set JSON]

The same command again trains only what is missing. A score is that of the last evaluation, summed
over agents unless its metric says otherwise. All entries take a few hours on two cores.
"""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path

import yaml

from tdmarl.cli import main as tdmarl

HERE = Path(__file__).parent
SUITE = yaml.safe_load((HERE / "learning.yaml").read_text())
COLUMNS = "name", "metric", "task", "setting", "runs", "score", "published"


def rows(name: str, out: Path, seeds: list[int], changes: dict) -> list[str]:
    options = SUITE[name] | changes
    metric, published = options.pop("metric", "eval_return"), options.pop("published", {})
    options["eval"] = {"every": 10**12, "episodes": options.pop("episodes", 1000)}
    base = (
        ["--config", str(HERE.parent / "configs" / options.pop("config"))]
        if "config" in options
        else []
    )
    base += [options.pop("env")] if "env" in options else []
    flags = [
        word
        for key, x in options.items()
        for word in (f"--{key}", x if isinstance(x, str) else json.dumps(x))
    ]
    with contextlib.redirect_stdout(sys.stderr):
        if status := tdmarl(["sweep", *base, *flags, "--seeds", str(seeds), "--out", str(out)]):
            sys.exit(status)
    with contextlib.redirect_stdout(text := io.StringIO()):
        tdmarl(["report", str(out), "--metric", metric, "--published", json.dumps(published)])
    cells = (line[2:-2].split(" | ") for line in text.getvalue().split("\n\n")[0].splitlines()[2:])
    return [
        f"| {' | '.join([name, metric, *own[:4], ''.join(own[5:])])} |"
        for own in cells
        if own[0] != "all, normalised"
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SUITE, help=", ".join(SUITE))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", type=json.loads, default={}, help="options to change")
    args = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    for name in args.names:
        print(*rows(name, args.out / name, args.seeds, args.set), sep="\n", flush=True)
