"""What the PettingZoo adapter costs, beside the raw envs in the same process.

Usage: python benchmarks/adapters.py

Both sides take the same fixed actions, and reset finished envs. They take turns, and each
figure is the median over turns. With `state`, both sides also read the global state.
"""

import statistics
import time
import tracemalloc
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from magent2.environments import gather_v5
from mpe2 import simple_spread_v4
from pettingzoo import ParallelEnv

from tdmarl import make_env

TURNS = 21


class Crowd(ParallelEnv):
    """Costs next to nothing itself. At each step one agent in 50 leaves, and a new one comes."""

    metadata: ClassVar = {}
    SPACES = spaces.Box(0, 1, (16,)), spaces.Discrete(5)

    def __init__(self, size: int) -> None:
        self.size, self.seen = size, np.zeros(16, np.float32)

    def observation_space(self, agent):
        return self.SPACES[0]

    def action_space(self, agent):
        return self.SPACES[1]

    def reset(self, seed=None, options=None):
        self.agents, self.born = [f"car_{i}" for i in range(self.size)], self.size
        return dict.fromkeys(self.agents, self.seen), {}

    def step(self, actions):
        turnover = self.size // 50
        listed = self.agents + [f"car_{self.born + i}" for i in range(turnover)]
        self.agents, self.born = listed[turnover:], self.born + turnover
        ended = dict.fromkeys(listed[:turnover], True)
        return dict.fromkeys(listed, self.seen), dict.fromkeys(listed, 1.0), ended, {}, {}


def raw_stepper(factory, num_envs: int, state: bool):
    envs = [factory() for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    choices = envs[0].action_space(envs[0].agents[0]).n
    actions = {agent: i % choices for i, agent in enumerate(envs[0].possible_agents)}

    def step() -> None:
        for env in envs:
            env.step({agent: actions[agent] for agent in env.agents})
            if not env.agents:
                env.reset()
            if state:
                env.state()

    return step


def our_stepper(factory, num_envs: int, **options):
    env = make_env(factory, num_envs, seed=0, **options)
    actions, row = env.full_action_spec.zero(), env.reset()
    for key, spec in env.full_action_spec.items(True, True):
        actions[key] += torch.arange(spec.shape[-1]) % spec.n

    def step() -> None:
        nonlocal row
        row = env.step_and_maybe_reset(row.update(actions))[1]

    return step


def seconds(step, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


def main() -> None:
    print("| envs | state | raw env steps/s | tdmarl | share |\n" + "| --- " * 5 + "|")
    for name, factory, num_envs, steps in [
        ("16 of mpe2 simple_spread", simple_spread_v4.parallel_env, 16, 50),
        ("1 of magent2 gather", gather_v5.parallel_env, 1, 25),
    ]:
        for state in (False, True):
            both = raw_stepper(factory, num_envs, state)
            both = both, our_stepper(factory, num_envs, with_state=state)
            turns = [[seconds(step, steps) for step in both] for _ in range(TURNS)]
            raw, ours = (num_envs / statistics.median(side) for side in zip(*turns, strict=True))
            share = statistics.median(first / second for first, second in turns)
            print(f"| {name} | {state} | {raw:,.0f} | {ours:,.0f} | {share:.0%} |")
    print("\n| agents | ms per step | peak KiB |\n| --- | --- | --- |")
    for size in (100, 300, 1000):
        tracemalloc.start()
        step = our_stepper(lambda size=size: Crowd(size), 4, max_agents=size + size // 50)
        seconds(step, 5)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cost = statistics.median(seconds(step, 50) for _ in range(TURNS))
        print(f"| {size} | {1e3 * cost:.2f} | {peak / 1024:,.0f} |")


if __name__ == "__main__":
    main()
