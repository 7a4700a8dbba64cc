"""Time and memory for each env step of a compiled run, with ten times the envs. Medians of 3.

Usage: python benchmarks/more_envs.py

Memory is the process's peak above what its imports took, for each env step of a batch.
"""

import statistics
import sys

from throughput import HERE, measure
from workloads import ENVS, WORKLOADS

if __name__ == "__main__":
    print("| workload | envs | µs an env step | KiB an env step |\n" + "| --- " * 4 + "|")
    for name, work in WORKLOADS.items():
        ours = [sys.executable, HERE / "with_tdmarl.py", name, "--compile"]
        commands = {
            envs: [*ours, "--envs", envs, "--batches", batches]
            for envs, batches in ((ENVS, 16), (10 * ENVS, 4))
        }
        for command in commands.values():  # fills the cache
            measure([*command, "--batches", 2])
        turns = [{envs: measure(command) for envs, command in commands.items()} for _ in range(3)]
        for envs in commands:
            rate, size = (
                statistics.median(turn[envs][key] for turn in turns)
                for key in ("env_steps_per_second", "bytes")
            )
            memory = size / 1024 / envs / work.steps_per_batch
            print(f"| {name} | {envs:,} | {1e6 / rate:.1f} | {memory:.1f} |", flush=True)
