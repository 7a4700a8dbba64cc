"""Training speed of tdmarl beside stock TorchRL, on the workloads of `stock_torchrl.py`.

Usage: python benchmarks/throughput.py [--repeats 3] [--workloads spread navigation]

Both sides run the same envs, networks, epochs and minibatches in eager fp32, each measurement in
a new process, taking turns. Rates count collection and training, and leave out the first batch.
tdmarl runs its whole `train` function, so it also pays for metrics and checkpoints.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import stock_torchrl as stock

from tdmarl.collectors import Budget
from tdmarl.trainers import Config, train


def config_for(work: stock.Workload, batches: int = stock.BATCHES) -> Config:
    batch = stock.ENVS * work.steps_per_batch
    return Config(
        env=f"vmas/{work.scenario}",
        env_kwargs={
            "n_agents": stock.AGENTS,
            "max_steps": work.episode_limit,
            "continuous_actions": work.continuous,
        },
        num_envs=stock.ENVS,
        frames=batch * batches,
        batch=Budget(size=batch),
        algo="mappo" if work.central_critic else "ippo",
        hidden=[stock.WIDTH, stock.WIDTH],
        activation="tanh",
        epochs=stock.EPOCHS,
        minibatch=work.minibatch,
        lr=stock.LR,
        lr_schedule="constant",
        entropy_coeff=1e-4,
        normalize_value=False,
        progress=False,
    )


def tdmarl_rate(work: stock.Workload) -> float:
    with tempfile.TemporaryDirectory() as out:
        last = train(config_for(work), out)
        first = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[0])
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def measure(*command: str) -> float:
    result = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE)
    return json.loads(result.stdout.splitlines()[-1])["env_steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=stock.WORKLOADS, default=stock.WORKLOADS)
    parser.add_argument("--only-tdmarl", choices=stock.WORKLOADS, help="one measurement, as JSON")
    args = parser.parse_args()
    if args.only_tdmarl:
        print(json.dumps({"env_steps_per_second": tdmarl_rate(stock.WORKLOADS[args.only_tdmarl])}))
        return
    print("| workload | stock TorchRL | tdmarl | ratio |\n| --- | --- | --- | --- |")
    for name in args.workloads:
        pairs = [
            (measure(stock.__file__, name), measure(__file__, "--only-tdmarl", name))
            for _ in range(args.repeats)
        ]
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
