"""Collection with random actions on a JaxMARL env, beside the raw env's jitted step.

Usage: python benchmarks/jax_collection.py [jaxmarl/smax/2s3z] [--envs 128]

The raw side is one jitted function, which draws legal actions and calls the vmapped `step`, and
keeps nothing. tdmarl's side stores all rows. Each figure is the median of three turns, in env
steps a second.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

from tdmarl import make_env
from tdmarl.collectors import Collector

STEPS = 128


def raw_batches(env, count: int):
    def step(key, state):
        own, *each = jax.random.split(key, 1 + len(env.agents))
        legal = env.get_avail_actions(state)
        pairs = zip(env.agents, each, strict=True)
        return env.step(
            own, state, {a: jax.random.categorical(k, jnp.log(legal[a])) for a, k in pairs}
        )

    @jax.jit
    def step_all(key, states):
        key, use = jax.random.split(key)
        return key, jax.vmap(step)(jax.random.split(use, count), states)

    key = jax.random.PRNGKey(0)
    outputs = jax.vmap(env.reset)(jax.random.split(key, count))
    while True:
        for _ in range(STEPS):
            key, outputs = step_all(key, outputs[1])
        yield jax.block_until_ready(outputs)


def seconds(batches) -> float:
    start = time.perf_counter()
    next(batches)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="jaxmarl/smax/2s3z")
    parser.add_argument("--envs", type=int, default=128)
    args = parser.parse_args()
    size, sides = STEPS * args.envs, {}
    for name, compile in {"eager": False, "compiled": True}.items():
        env = make_env(args.source, args.envs, seed=0, compile=compile)
        sides[name] = iter(Collector(env, frames_per_batch=size, compile=compile))
    sides["raw"] = raw_batches(env.raw_env, args.envs)
    turns = [{name: seconds(batches) for name, batches in sides.items()} for _ in range(4)][1:]
    rates = {name: size / statistics.median(turn[name] for turn in turns) for name in sides}
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.0f} | {rate / rates['raw']:.0%} |")
