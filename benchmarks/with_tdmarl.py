"""A workload in tdmarl's whole `train`, metrics and checkpoints included. Prints JSON."""

import argparse
import json
import resource
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil
from workloads import AGENTS, EPOCHS, LR, WIDTH, Workload, parse

from tdmarl.collectors import Budget
from tdmarl.trainers import Config, train


def config_for(work: Workload, **options: object) -> Config:
    return Config(
        env=f"vmas/{work.scenario}",
        env_kwargs={
            "n_agents": AGENTS,
            "max_steps": work.episode_limit,
            "continuous_actions": work.continuous,
        },
        num_envs=work.envs,
        device=work.device,
        seed=work.seed,
        frames=work.batch * work.batches,
        batch=Budget(size=work.batch),
        algo="mappo" if work.central_critic else "ippo",
        hidden=[WIDTH, WIDTH],
        activation="tanh",
        epochs=EPOCHS,
        minibatch=work.minibatch,
        lr=LR,
        lr_schedule="constant",
        entropy_coeff=1e-4,
        normalize_value=False,
        progress=False,
        **options,
    )


def measure(config: Config) -> dict[str, float]:
    """The rate leaves out the first batch, and on a GPU those that capture CUDA graphs."""
    start, resident = time.perf_counter(), psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as out:
        last = train(config, out)
        lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    first, late = lines[0 if config.device == "cpu" else min(5, len(lines) - 2)], lines[-6:]
    total = sum((b["return"] or 0) * (b["episodes"] - a["episodes"]) for a, b in pairwise(late))
    seconds = last["seconds"] - first["seconds"]
    return {
        "env_steps_per_second": (last["env_steps"] - first["env_steps"]) / seconds,
        "start_seconds": time.perf_counter() - start - seconds,
        "seconds": seconds,
        "ended": time.time(),
        "return": total / max(1, last["episodes"] - late[0]["episodes"]),
        "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--precision", default="fp32")
    work, args = parse(parser)
    print(json.dumps(measure(config_for(work, compile=args.compile, precision=args.precision))))
