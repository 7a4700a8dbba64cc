"""Resident memory over a long run of the `navigation` workload. Linux only.

Usage: python benchmarks/memory.py [--batches 300]
"""

import argparse
import dataclasses
import resource
import statistics
import tempfile
import threading
from pathlib import Path

from with_tdmarl import config_for
from workloads import WORKLOADS

from tdmarl.trainers import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=300)
    work = dataclasses.replace(WORKLOADS["navigation"], batches=parser.parse_args().batches)
    config = config_for(work)
    samples, finished = [], threading.Event()

    def watch() -> None:
        while not finished.wait(0.2):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            samples.append(pages * resource.getpagesize() / 2**20)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as out:
        train(config, out)
    finished.set()
    fifth = len(samples) // 5
    medians = (statistics.median(samples[i * fifth : (i + 1) * fifth]) for i in range(5))
    print(f"MiB in each fifth of {config.frames:,} env steps:", *(f"{m:.0f}" for m in medians))


if __name__ == "__main__":
    main()
