"""Vectorised seeds against one large run and against separate runs.

Usage: python benchmarks/seeds.py {speed,memory,returns}
"""

import argparse
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from scipy import stats
from throughput import HERE, measure

from tdmarl.trainers import sweep

RUNS, ENVS, REPEATS = 16, 16, 3


def alone(envs: int) -> float:
    command = HERE / "with_tdmarl.py", "spread", "--compile", "--envs", envs, "--batches", 40
    return measure([sys.executable, *command])["env_steps_per_second"]


def program(runs: int, *more: object, threads: int = 2) -> dict[str, float]:
    sizes = "--runs", runs, "--envs", ENVS, "--batches", 40
    command = sys.executable, HERE / "vectorized.py", "spread", *sizes, *more
    return measure(["env", f"OMP_NUM_THREADS={threads}", *command])


def one_for_each_core() -> float:
    """As a sweep does it."""
    with ThreadPoolExecutor(2) as pool:
        halves = pool.map(lambda seed: program(RUNS // 2, "--seed", seed, threads=1), (0, RUNS))
        return sum(half["env_steps_per_second"] for half in halves)


def speed() -> None:
    sides = {
        f"one run of {RUNS * ENVS} envs": lambda: alone(RUNS * ENVS),
        f"one run of {ENVS} envs": lambda: alone(ENVS),
        f"{RUNS} runs in one program": lambda: program(RUNS)["env_steps_per_second"],
        f"{RUNS} runs in two programs": one_for_each_core,
    }
    rounds = [[side() for side in sides.values()] for _ in range(REPEATS)]
    for name, rates in zip(sides, zip(*rounds, strict=True), strict=True):
        shares = [rate / each[0] for rate, each in zip(rates, rounds, strict=True)]
        print(f"| {name} | {statistics.median(rates):,.0f} | {statistics.median(shares):.0%} |")


def memory() -> None:
    for runs in (8, 16, 32):
        print(f"| {runs} | {program(runs, '--eager', '--batches', 12)['bytes'] / 1e6:,.0f} MB |")


def returns() -> None:
    """The two sides have different seeds: on VMAS, a run would else be nearly the same in both."""
    options = {"env": "tdmarl/goal_swap", "comm": "commnet", "frames": 50_000, "progress": False}
    options |= {"entropy_coeff": 0.003, "lmbda": 0.9}
    sides = []
    for vectorize in (True, False):
        with tempfile.TemporaryDirectory() as out:
            seeds = range(RUNS * vectorize, RUNS * (1 + vectorize))
            runs = sweep({}, out, seeds=seeds, vectorize=vectorize, **options)
        sides.append(own := [run.metrics["return"] for run in runs])
        print(f"vectorize {vectorize}: {statistics.mean(own):.2f} ± {statistics.stdev(own):.2f}")
    print(json.dumps({"Kolmogorov-Smirnov p": stats.ks_2samp(*sides).pvalue}))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, returns)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
