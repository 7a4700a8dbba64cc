"""What a link costs, and what teams achieve over limited links.

Usage: python benchmarks/links.py {overhead,bits,loss,cost} [--out FOLDER] [NAME ...]

`overhead` compares the CPU time of compiled iterations. The others train goal_swap on three seeds
in FOLDER, where finished runs are kept, and print each run's return. `bits` and `loss` also draw
the figures of docs/links.md there.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from tdmarl.cli import main
from tdmarl.trainers import Config, Metrics, evaluate, load_run, train

SEEDS, EPISODES = (1, 2, 3), 4096
SWAP = {"env": "tdmarl/goal_swap", "comm": "concat", "progress": False}
RADIO = {"range": 1.0, "loss": 0.2, "bits": 16}
LINKS = {
    "range, loss and bits": RADIO,
    "and bursts and noise": RADIO | {"burst": 3, "noise": 0.1},
    "and a delay of 1": RADIO | {"delay": 1},
}
ITERATIONS, WARM_UP = 14, 3


def seconds(link: dict) -> float:
    """The median of an iteration."""
    options = {"env": "vmas/navigation", "comm": "attention", "compile": True, "progress": False}
    stamps, count = [], Metrics._count
    Metrics._count = lambda *args: stamps.append(time.process_time()) or count(*args)
    with tempfile.TemporaryDirectory() as out:
        train(Config(**options, link=link, frames=4096 * ITERATIONS), out)
    Metrics._count = count
    return statistics.median(b - a for a, b in itertools.pairwise(stamps[WARM_UP:]))


def overhead(names: list[str]) -> None:
    """Runs with and without the link take turns."""
    for name in names or LINKS:
        pairs = [(seconds({}), seconds(LINKS[name])) for _ in range(3)]
        plain, linked = map(statistics.median, zip(*pairs, strict=True))
        more = ", ".join(f"{b / a - 1:+.0%}" for a, b in pairs)
        print(f"| {name} | {1e3 * plain:.0f} | {1e3 * linked:.0f} | {more} |", flush=True)


def trained(folder: Path, **options) -> Path:
    cells = []
    for seed in SEEDS:
        if not (run := folder / f"seed_{seed}").exists():
            train(Config(**SWAP | options, seed=seed), run)
        result = evaluate(*load_run(run, num_envs=1024), EPISODES, seed=0)
        cells.append(f"{result['return']:.2f} with {result['agents/bits_sent']:.3g} bits")
    print(f"| {folder.name} | {' | '.join(cells)} |", flush=True)
    return folder


def plot(folders: list[Path], out: Path, *flags: str) -> None:
    runs = [str(run) for folder in folders for run in sorted(folder.iterdir())]
    main(["plot", *runs, "--episodes", "2048", "--out", str(out), *flags])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["overhead", "bits", "loss", "cost"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/links"))
    args = parser.parse_args()
    if args.what == "overhead":
        overhead(args.names)
    elif args.what == "bits":
        runs = [trained(args.out / f"bits_{n}", link={"bits": n}) for n in (8, 6, 4, 2, 1)]
        plot(runs, args.out / "bits.png", "--x", "link.bits")
    elif args.what == "loss":
        runs = [trained(args.out / "bits_8", link={"bits": 8})]
        runs.append(trained(args.out / "loss_0.3", link={"bits": 8, "loss": 0.3}))
        plot(runs, args.out / "loss.png", "--x", "link.loss", "--values", "[0,0.1,0.3,0.5,0.7,0.9]")
    else:
        for cost in 0, 0.1:
            options = {"comm": "ic3net", "memory": "gru", "agent_index": True}
            trained(args.out / f"cost_{cost}", **options, link={"cost": cost})
