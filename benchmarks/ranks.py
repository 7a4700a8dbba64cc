"""Two ranks of one thread against one. Prints Markdown rows.

Usage: python benchmarks/ranks.py {speed,learning,kills}

torchrun's store listens on all interfaces. To keep it to loopback, run this in a network namespace.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tdmarl.trainers import evaluate, load_run

# The env; and its envs, batch and minibatch.
WORKLOADS = {
    "mpe2 simple_spread": ("mpe2.simple_spread_v4:parallel_env", 128, 8192, 4096),
    "VMAS navigation": ("vmas/navigation", 16384, 65536, 16384),
}
LEARNERS = {
    "goal_swap, concat": "tdmarl/goal_swap --comm concat --frames 150000 "
    "--entropy_coeff 0.003 --lmbda 0.9",
    "two_step, QMIX": "tdmarl/two_step --algo qmix --frames 30000",
}


def start(options: str, ranks: int, out: Path, restarts: int = 0) -> subprocess.Popen:
    launch = f"torch.distributed.run --nproc-per-node {ranks} --max-restarts {restarts} -m tdmarl"
    command = f"{launch if ranks > 1 else 'tdmarl'} train {options} --progress false".split()
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *command, "--out", str(out)]
    return subprocess.Popen(command, env=variables, stdout=sys.stderr)


def lines(out: Path) -> list[dict]:
    text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def trained(options: str, ranks: int, out: Path) -> Path:
    if start(options, ranks, out).wait():
        sys.exit(1)
    return out


def speed(folder: Path) -> None:
    """The median iteration, without the first. Two separate halves show what the machine allows."""

    def options(env: str, envs: int, batch: int, minibatch: int) -> str:
        sizes = f"--num_envs {envs} --batch.size {batch} --minibatch {minibatch}"
        return f"{env} {sizes} --epochs 4 --frames {6 * batch}"

    def rate(out: Path) -> float:
        return statistics.median(line["steps_per_second"] for line in lines(out)[1:])

    for name, (env, *sizes) in WORKLOADS.items():
        one, two = (rate(trained(options(env, *sizes), n, folder / f"{name} {n}")) for n in (1, 2))
        halves = [folder / f"{name} half {n}" for n in range(2)]
        for each in [start(options(env, *(x // 2 for x in sizes)), 1, out) for out in halves]:
            each.wait()
        apart = sum(map(rate, halves))
        print(
            f"| {name} | {one:,.0f} | {two:,.0f} | {two / one:.2f} | {apart / one:.2f} |",
            flush=True,
        )


def learning(folder: Path) -> None:
    for name, options in LEARNERS.items():
        runs = (trained(f"{options} --seed 1", n, folder / f"{name} {n}") for n in (1, 2))
        returns = (f"{evaluate(*load_run(run), 5000, seed=0)['return']:.2f}" for run in runs)
        print(f"| {name} | {' | '.join(returns)} |", flush=True)


def kills(folder: Path) -> None:
    """A random rank is killed ten times. The run must end as one that was left alone."""
    options = "tdmarl/two_step --algo qmix --frames 30000 --checkpoint_seconds 0"
    launcher, stream, since = start(options, 2, out := folder / "killed", 10), random.Random(0), 0
    for _ in range(10):
        while len(lines(out)) < since + 8:
            time.sleep(0.01)
        time.sleep(0.1 * stream.random())
        (victim := stream.choice(psutil.Process(launcher.pid).children())).kill()
        psutil.wait_procs([victim])
        since = len(lines(out))
    status, whole = launcher.wait(), trained(options, 2, folder / "whole")
    ours, theirs = (load_run(run)[1].state_dict() for run in (out, whole))
    print(
        f"exit status {status}; equal weights: {all(x.equal(theirs[n]) for n, x in ours.items())}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        {"speed": speed, "learning": learning, "kills": kills}[sys.argv[1]](Path(path))
