"""Training speed on a GPU, beside stock TorchRL and `resident_ppo.py`, in a few minutes.

Usage: python benchmarks/gpu.py [--envs 4096 32768]

All graphs are compiled first, side by side. Then each side is timed once, alone, in a new process.
"Busy" is nvidia-smi's utilisation while tdmarl is timed: the share of time in which a kernel runs.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from throughput import HERE, measure
from workloads import WORKLOADS

COLUMNS = "workload", "envs", "stock", "resident_ppo", "tdmarl", "to stock", "to resident", "busy"
RUNS, ENVS_OF_A_RUN = 64, 128
MARGIN = 0.5  # seconds; nvidia-smi's figure lags


@contextlib.contextmanager
def utilisation() -> Iterator[list[tuple[float, float]]]:
    """A list that fills with times and percentages."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"
    samples: list[tuple[float, float]] = []
    with subprocess.Popen(["nvidia-smi", f"--id={card}", *query], stdout=subprocess.PIPE) as smi:
        read = ((time.time(), float(line)) for line in smi.stdout)
        threading.Thread(target=samples.extend, args=[read], daemon=True).start()
        try:
            yield samples
        finally:
            smi.terminate()


def workload(script: str, name: str, envs: int, batches: int) -> list[object]:
    sizes = "--envs", envs, "--batches", batches
    fast = ("--compile", "--precision", "bf16") if script == "with_tdmarl.py" else ()
    return [sys.executable, HERE / script, name, "--device", "cuda", *sizes, *fast]


def resident(envs: int) -> list[object]:
    return [sys.executable, HERE / "resident_ppo.py", envs, 1, "bf16"]


def seeds(batches: int) -> list[object]:
    sizes = "--runs", RUNS, "--envs", ENVS_OF_A_RUN, "--batches", batches, "--precision", "bf16"
    return [sys.executable, HERE / "vectorized.py", "spread", "--device", "cuda", *sizes]


def row(name: str, envs: int) -> list[str]:
    stock = measure(workload("stock_torchrl.py", name, envs, 5))["env_steps_per_second"]
    peer = measure(resident(envs))["env_steps_per_second"] if name == "spread" else None
    with utilisation() as samples:
        ours = measure(workload("with_tdmarl.py", name, envs, 150))
    rate, end = ours["env_steps_per_second"], ours["ended"]
    busy = [x for when, x in samples if end - ours["seconds"] + MARGIN < when < end - MARGIN]
    return [
        name,
        *(f"{x:,.0f}" if x else "" for x in (envs, stock, peer, rate)),
        f"{rate / stock:.1f}",
        f"{rate / peer:.2f}" if peer else "",
        f"{statistics.mean(busy):.0f}%" if busy else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, nargs="+", default=[4096, 32768])
    sizes = parser.parse_args().envs
    cases = [(name, envs) for name in WORKLOADS for envs in sizes]
    first = [*(workload("with_tdmarl.py", *case, 4) for case in cases), *map(resident, sizes)]
    with ThreadPoolExecutor(len(first)) as pool:
        list(pool.map(measure, first))
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    for case in cases:
        print("|", " | ".join(row(*case)), "|", flush=True)
    alone = measure(workload("with_tdmarl.py", "spread", ENVS_OF_A_RUN, 150))
    together, alone = (each["env_steps_per_second"] for each in (measure(seeds(40)), alone))
    print(f"{RUNS} seeds of {ENVS_OF_A_RUN} envs: {together:,.0f} steps/s; one: {alone:,.0f}")


if __name__ == "__main__":
    main()
