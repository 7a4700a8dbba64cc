"""What a link costs, and what teams achieve over limited links.

Usage: python benchmarks/links.py {overhead,tuned,bits,loss} [--out FOLDER] [NAME ...]

`overhead` compares the CPU time of compiled iterations. The others train goal_swap on three seeds
in FOLDER, where finished runs are kept, print each run's return, and draw the figures of
docs/links.md there.
"""

import argparse
import concurrent.futures
import statistics
import tempfile
import threading
import time
from pathlib import Path

from tdmarl.cli import main
from tdmarl.trainers import Config, Metrics, evaluate, load_run, train

SEEDS, EPISODES = (1, 2, 3), 4096
SWAP = {"env": "tdmarl/goal_swap", "comm": "concat", "progress": False}
SWAP |= {"entropy_coeff": 0.003, "lmbda": 0.9}
RADIO = {"range": 1.0, "loss": 0.2, "bits": 16}
LINKS = {
    "range, loss and bits": RADIO,
    "those, bursts and noise": RADIO | {"burst": 3, "noise": 0.1},
    "those and a delay of 1": RADIO | {"delay": 1},
}
ITERATIONS, WARM_UP = 30, 4


def overhead(names: list[str]) -> None:
    """Each run has a thread, and they take turns iteration by iteration."""
    links = {"none": {}} | {name: LINKS[name] for name in names or LINKS}
    turns = [threading.Semaphore(number == 0) for number in range(len(links))]
    times, own, count = [[] for _ in links], threading.local(), Metrics._count

    def wait() -> None:
        turns[own.number].acquire()
        own.start = time.process_time()

    def hand_over(*arguments):
        times[own.number].append(time.process_time() - own.start)
        turns[(own.number + 1) % len(turns)].release()
        if len(times[own.number]) < ITERATIONS:
            wait()
        return count(*arguments)

    def run(number: int, link: dict) -> None:
        own.number, options = number, {"comm": "attention", "compile": True, "progress": False}
        options["comm_kwargs"] = {"heads": 2}
        wait()
        with tempfile.TemporaryDirectory() as out:
            train(
                Config(env="vmas/navigation", **options, link=link, frames=4096 * ITERATIONS), out
            )

    Metrics._count = hand_over
    with concurrent.futures.ThreadPoolExecutor(len(links)) as pool:
        list(pool.map(run, range(len(links)), links.values()))
    for name, seconds in zip(links, times, strict=True):
        ratios = [x / plain - 1 for x, plain in zip(seconds, times[0], strict=True)][WARM_UP:]
        low, middle, high = statistics.quantiles(ratios)
        median = 1e3 * statistics.median(seconds[WARM_UP:])
        print(f"| {name} | {median:.0f} | {middle:+.0%} [{low:+.0%}, {high:+.0%}] |")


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
    parser.add_argument("what", choices=["overhead", "tuned", "bits", "loss"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/links"))
    args = parser.parse_args()
    if args.what == "overhead":
        overhead(args.names)
    elif args.what == "tuned":
        trained(args.out / "two_numbers_of_4_bits", message_size=2, link={"bits": 8})
    elif args.what == "bits":
        runs = [trained(args.out / f"bits_{n}", link={"bits": n}) for n in (8, 6, 4, 2, 1)]
        plot(runs, args.out / "bits.png", "--x", "link.bits")
    else:
        runs = [trained(args.out / "bits_8", link={"bits": 8})]
        runs.append(trained(args.out / "loss_0.3", link={"bits": 8, "loss": 0.3}))
        plot(runs, args.out / "loss.png", "--x", "link.loss", "--values", "[0,0.1,0.3,0.5,0.7,0.9]")
