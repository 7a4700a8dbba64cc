"""Does it learn? Trains each task, and evaluates the result beside a random policy.

Usage: python benchmarks/learning.py [TASK ...] [--seeds 0 1 2] [--keep DIR] [--set JSON]

The tasks and their settings are in `learning.yaml`; what isn't set there is the default. Prints a
Markdown table. Returns are per episode and summed over agents. `first` and `last` are the training
returns of the first and last tenth of the run; `evaluation` takes the likeliest actions, unless
the task says `sample`. Seconds count training alone.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import yaml

from tdmarl.collectors import Budget
from tdmarl.trainers import Config, ReplayConfig, evaluate, load_run, train

TASKS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
COLUMNS = ["env steps", "seconds", "random", "first", "last", "evaluation", "success"]


def curve_ends(run: Path) -> list[float]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    returns = [line["return"] for line in lines if line["return"] is not None]
    tenth = max(1, len(returns) // 10)
    return [statistics.mean(returns[:tenth]), statistics.mean(returns[-tenth:])]


def measure(options: dict, seed: int, run: Path) -> list[str]:
    playing = {"episodes": 500} | options.pop("evaluation", {})
    sections = {"batch": Budget, "replay": ReplayConfig}
    options |= {name: kind(**options.get(name, {})) for name, kind in sections.items()}
    last = train(Config(**options, seed=seed, progress=False), run)
    env, policy = load_run(run, seed=seed)
    random, trained = (evaluate(env, p, **playing) for p in (None, policy))
    returns = (random["return"], *curve_ends(run), trained["return"])
    success = f"{trained['success']:.1%}" if "success" in trained else ""
    cost = f"{last['env_steps']:,}", f"{last['seconds']:.0f}"
    return [*cost, *(f"{x:.4g}" for x in returns), success]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    parser.add_argument("--set", type=json.loads, default={}, help="options to change")
    args = parser.parse_args()
    print("| task | seed |", " | ".join(COLUMNS), "|\n" + "| --- " * (len(COLUMNS) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for task in args.tasks:
            for seed in args.seeds:
                run = (args.keep or Path(scratch)) / f"{task}-{seed}"
                cells = measure(TASKS[task] | args.set, seed, run)
                print(f"| {task} | {seed} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
