"""What it costs to count valid agent steps, as a share of training time.

Usage: python benchmarks/counting.py

Trains with batches and minibatches in agent steps, and with a minimum for each group, and times
all that counts: the collector's tallies, the dealing of minibatches, and the metrics' totals.
Two whole runs would differ by more noise than this costs.
"""

import contextlib
import tempfile
import time
from unittest import mock

from tdmarl.collectors import Budget, _collector
from tdmarl.collectors._budget import Quota
from tdmarl.data._minibatches import MinibatchSampler
from tdmarl.trainers import Config, _metrics, train

COUNTING = [
    (_collector, "count"),
    (_metrics, "count"),
    (Quota, "add"),
    (Quota, "steps_left"),
    (MinibatchSampler, "__init__"),
    (MinibatchSampler, "epoch"),
]


def share(env: str) -> tuple[float, float]:
    spent = []

    def timed(function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return result

        return call

    budget = Budget(size=16_384, unit="agent_steps", min_per_group=4096)
    config = Config(env=env, batch=budget, minibatch=2048, frames=100_000, progress=False)
    with contextlib.ExitStack() as stack:
        for owner, name in COUNTING:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        last = train(config, stack.enter_context(tempfile.TemporaryDirectory()))
    return last["env_steps"] / last["seconds"], sum(spent) / last["seconds"]


if __name__ == "__main__":
    print("| env | env steps/s | counting |\n| --- | --- | --- |")
    for env in ("tdmarl/traffic_junction", "vmas/simple_spread"):
        rate, part = share(env)
        print(f"| {env} | {rate:,.0f} | {part:.1%} |")
