"""Does it learn? Trains each task, and evaluates the result beside a random policy.

Usage: python benchmarks/learning.py [TASK ...] [--seeds 0 1 2] [--keep DIR]

Prints a Markdown table. Returns are per episode and summed over agents. `first` and `last` are
the training returns of the first and last tenth of the run; `evaluation` takes the likeliest
actions. Seconds count training alone.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from tdmarl.trainers import Config, evaluate, load_run, train

EPISODES = 500
TASKS = {
    "navigation": {"env": "vmas/navigation", "env_kwargs": {"n_agents": 3, "max_steps": 100}},
    "balance": {"env": "vmas/balance"},
    "speaker_listener": {"env": "mpe2.simple_speaker_listener_v4:parallel_env"},
}


def curve_ends(run: Path) -> list[float]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    returns = [line["return"] for line in lines if line["return"] is not None]
    tenth = max(1, len(returns) // 10)
    return [statistics.mean(returns[:tenth]), statistics.mean(returns[-tenth:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    args = parser.parse_args()
    columns = ["task", "seed", "env steps", "seconds", "random", "first", "last", "evaluation"]
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for task in args.tasks:
            for seed in args.seeds:
                run = (args.keep or Path(scratch)) / f"{task}-{seed}"
                last = train(Config(**TASKS[task], seed=seed, progress=False), run)
                env, policy = load_run(run, seed=seed)
                random, trained = (evaluate(env, p, EPISODES)["return"] for p in (None, policy))
                returns = " | ".join(f"{x:.2f}" for x in (random, *curve_ends(run), trained))
                cost = f"{last['env_steps']:,} | {last['seconds']:.0f}"
                print(f"| {task} | {seed} | {cost} | {returns} |", flush=True)


if __name__ == "__main__":
    main()
