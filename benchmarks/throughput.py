"""Training speed of tdmarl beside stock TorchRL, on the workloads of `workloads.py`.

Usage: python benchmarks/throughput.py [--envs 512 ...] [--device cpu] [--benchmarl PYTHON]

All sides run the same envs, networks, epochs and minibatches, each measurement in a new process,
taking turns. Rates count collection and training, and leave out the first batch. The start is the
time until that batch is trained, with nothing in Inductor's cache (cold) or with the graphs in it.
tdmarl's turns have the seeds 0, 1 and 2. Returns are the means of each run's last five batches.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import BATCHES, ENVS, WORKLOADS

from tdmarl._compile.speed import cpu_has_bf16

HERE = Path(__file__).parent
COLUMNS = ["workload", "envs", "library", "env steps/s", "ratio", "start, s", "cold", "returns"]


def sides(args: argparse.Namespace) -> dict[str, list[object]]:
    ours = [sys.executable, HERE / "with_tdmarl.py"]
    found: dict[str, list[object]] = {"stock TorchRL": [sys.executable, HERE / "stock_torchrl.py"]}
    if args.benchmarl:
        found["BenchMARL"] = [args.benchmarl, HERE / "with_benchmarl.py"]
    found |= {"tdmarl, eager": ours, "tdmarl, compiled": [*ours, "--compile"]}
    if args.device != "cpu" or cpu_has_bf16():
        found["tdmarl, compiled, bf16"] = [*ours, "--compile", "--precision", "bf16"]
    return {side: x for side, x in found.items() if not any(word in side for word in args.without)}


def measure(command: list[object], cache: Path | None = None) -> dict[str, float]:
    variables = os.environ | ({"TORCHINDUCTOR_CACHE_DIR": str(cache)} if cache else {})
    result = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True)
    if result.returncode or re.search("runs eagerly|without a CUDA graph", result.stderr):
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def compare(name: str, envs: int, args: argparse.Namespace, scratch: Path) -> None:
    options = [name, "--envs", envs, "--device", args.device, "--batches", args.batches]
    commands = {side: [*command, *options] for side, command in sides(args).items()}
    caches = {side: scratch / str(number) for number, side in enumerate(commands)}
    cold = {
        side: f"{measure([*command, '--batches', 2], caches[side])['start_seconds']:.0f}"
        for side, command in commands.items()
        if "--compile" in command
    }
    turns = [
        {side: measure([*c, "--seed", seed], caches[side]) for side, c in commands.items()}
        for seed in range(args.repeats)
    ]
    medians = {
        side: {key: statistics.median(turn[side][key] for turn in turns) for key in figures}
        for side, figures in turns[0].items()
    }
    for side, figures in medians.items():
        rate = figures["env_steps_per_second"]
        ratio = rate / medians["stock TorchRL"]["env_steps_per_second"]
        cells = [name, f"{envs:,}", side, f"{rate:,.0f}", f"{ratio:.2f}", "", "", ""]
        if "bytes" in figures:
            returns = ", ".join(f"{turn[side]['return']:.4g}" for turn in turns)
            cells[5:] = f"{figures['start_seconds']:.0f}", cold.get(side, ""), returns
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--envs", type=int, nargs="+", default=[ENVS])
    parser.add_argument("--batches", type=int, default=BATCHES)
    parser.add_argument("--without", nargs="+", choices=("eager", "bf16"), default=())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--benchmarl", help="the python of an environment with benchmarl and vmas")
    args = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    for name in args.workloads:
        for envs in args.envs:
            with tempfile.TemporaryDirectory() as scratch:
                compare(name, envs, args, Path(scratch))


if __name__ == "__main__":
    main()
