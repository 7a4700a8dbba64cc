"""Collection with two workers, and what limits one learner on the way to many.

Usage: python benchmarks/workers.py [collection] [saturation]

Rates are env steps per second. Collection uses random actions, and gives medians of 3 turns.
Saturation uses MAPPO's defaults on mpe2's simple_spread, with one thread for each part.
"""

import argparse
import contextlib
import pickle
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from mpe2 import simple_spread_v4
from torchrl.collectors import Collector as StockCollector
from torchrl.envs import ParallelEnv, PettingZooWrapper, SerialEnv

from tdmarl import make_env
from tdmarl.collectors import Collector, WorkerCollector
from tdmarl.config._build import build_policy
from tdmarl.trainers import Config
from tdmarl.trainers._assembly import build_stepper, build_trainer

SPREAD, PURSUIT = "mpe2.simple_spread_v4:parallel_env", "pettingzoo/sisl/pursuit-v6"
ENVS = 16


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def stock_spread() -> PettingZooWrapper:
    return PettingZooWrapper(simple_spread_v4.parallel_env(), categorical_actions=True)


def collectors(source: str, frames: int) -> Iterator[tuple[str, object]]:
    create, size = partial(make_env, source, with_state=False), {"frames_per_batch": frames}
    yield "one process", Collector(create(ENVS), **size)
    yield "`make_env(workers=2)`", Collector(create(ENVS, workers=2), **size)
    for backend in ("process", "ray"):
        options = {"workers": 2, "backend": backend, "num_envs": ENVS}
        yield f"2 actors, {backend}", WorkerCollector(create, **options, **size)
    if source == SPREAD:
        many = partial(SerialEnv, ENVS // 2, stock_spread)
        for name, each in {"1 env": stock_spread, f"{ENVS // 2} envs": many}.items():
            env = ParallelEnv(2, each, mp_start_method="spawn")
            yield f"stock `ParallelEnv`, 2 workers of {name}", StockCollector(env, **size)


def collection() -> None:
    print("| env | collector | env steps/s | ratio |\n" + "| --- " * 4 + "|")
    for name, source, frames in (("pursuit", PURSUIT, 480), ("simple_spread", SPREAD, 2400)):
        with contextlib.ExitStack() as stack:
            sides = {}
            for side, collector in collectors(source, frames):
                stack.callback(collector.shutdown)
                next(batches := iter(collector))
                sides[side] = batches.__next__
            turns = [[frames / seconds(batch) for batch in sides.values()] for _ in range(3)]
        rates = list(map(statistics.median, zip(*turns, strict=True)))
        for side, rate in zip(sides, rates, strict=True):
            print(f"| {name} | {side} | {rate:,.0f} | {rate / rates[0]:.2f} |", flush=True)


class Replaying(list):
    """A collector of batches that are there already."""

    init_random_frames = 0

    def shutdown(self) -> None:
        pass


def saturation() -> None:
    torch.set_num_threads(1)
    env = make_env(SPREAD, ENVS, seed=0)
    config = Config(env=SPREAD).settled()
    policy = build_policy(env, config)
    batches = iter(Collector(env, policy, budget=config.batch))
    size = (batch := next(batches)).numel()
    actor = size / statistics.median(seconds(batches.__next__) for _ in range(3))
    message = pickle.dumps(batch.clone())
    stepper, given = build_stepper(env, policy, config), Replaying()
    given.env = env
    trainer = build_trainer(config, given, stepper)

    def learn() -> None:
        given[:] = [pickle.loads(message)]
        trainer.train()

    learner = size / statistics.median(seconds(learn) for _ in range(5))
    intake = size / statistics.median(seconds(partial(pickle.loads, message)) for _ in range(5))
    print(f"one actor: {actor:,.0f}; the learner: {learner:,.0f}; unpickling alone: {intake:,.0f}")
    weights = len(pickle.dumps(policy.state_dict()))
    print(f"bytes for each env step: {len(message) / size:,.0f}; of the weights: {weights:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["collection", "saturation"])
    for part in parser.parse_args().parts:
        {"collection": collection, "saturation": saturation}[part]()
