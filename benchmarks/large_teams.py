"""The cost of a large team's policy step, and the memory that `plan` predicts. Linux only.

Usage: python benchmarks/large_teams.py {step,plan} [NAME ...]

Memory is the growth of the peak resident size, in a new process for each figure.
"""

import argparse
import concurrent.futures
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import scipy.spatial  # noqa: F401, as the code of libraries is no part of the figures
import torch
from tensordict import TensorDict

from tdmarl import make_env
from tdmarl.collectors import Budget
from tdmarl.comm_models import Actor, Attention, CommNet, Graph, LinkConfig
from tdmarl.trainers import Config, ReplayConfig, plan, train

ENVS, SIZES = 8, (500, 1500, 5000)
# There is one agent in each unit square, so about 7 are within 1.5 of each.
STEPS = {
    "attention, range and loss": lambda: (Attention(), LinkConfig(range=1.5, loss=0.2)),
    "commnet, range": lambda: (CommNet(), LinkConfig(range=1.5)),
    "graph, radius": lambda: (Graph(radius=1.5), None),
    "graph, 4 nearest": lambda: (Graph(neighbours=4), None),
}


def team(agents: int, **options) -> dict:
    return {"env": "tdmarl/goal_swap", "env_kwargs": {"n_agents": agents}, **options}


FEW = {"num_envs": 4, "batch": Budget(size=64), "minibatch": 16}
ATTENTION = {"comm": "attention", "comm_kwargs": {"heads": 2}}
RUNS = {
    "100 agents": team(100),
    "100 agents, attention": team(100, **ATTENTION),
    "100 agents, graph": team(100, comm="graph"),
    "500 agents, graph": team(500, comm="graph", critic_input="pool", **FEW),
    "500 agents, attention": team(500, **FEW, **ATTENTION),
    "500 agents, range": team(500, comm="commnet", link={"range": 0.5, "loss": 0.2}, **FEW),
    "30 agents, memory, delay": team(30, memory="gru", link={"delay": 2}, **ATTENTION),
    "20 agents, large batches": team(20, batch=Budget(size=32768), minibatch=8192),
    "navigation": {"env": "vmas/navigation", "num_envs": 2048, "batch": Budget(size=65536)},
    "qmix, 50 agents": team(
        50,
        algo="qmix",
        memory="none",
        n_steps=1,
        replay=ReplayConfig(size=32768),
        replay_ratio=0.25,
    ),
}


def resident(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_during(run) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before


def in_a_new_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *arguments).result()


@torch.no_grad()
def step(name: str, agents: int) -> tuple[float, float]:
    """Milliseconds of CPU time, and MiB."""
    channel, link = STEPS[name]()
    actor = Actor(make_env("tdmarl/goal_swap"), "agents", channel=channel, link=link)

    def rows(envs: int, size: int) -> TensorDict:
        seen = TensorDict(
            observation=torch.rand(envs, size, 4) * size**0.5, batch_size=[envs, size]
        )
        return TensorDict(agents=seen, batch_size=[envs])

    actor(rows(1, 200))  # which loads the libraries
    row, times = rows(ENVS, agents), []
    memory = peak_during(lambda: actor(row))
    for _ in range(9):
        start = time.process_time()
        actor(row)
        times.append(time.process_time() - start)
    return 1e3 * statistics.median(times), memory


def config_of(name: str) -> Config:
    options = {"progress": False, "compile": False} | RUNS[name]
    batch = Config(**options).batch.size or 4096
    is_replayed = "replay" in options
    more = {"frames": options["replay"].size} if is_replayed else {"frames": 3 * batch, "epochs": 1}
    return Config(**options | more)


def planned_and_used(name: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        small = Config(**team(2, comm="graph", num_envs=2, frames=8, progress=False))
        train(small, f"{out}/small")  # which loads the libraries
        used = peak_during(lambda: train(config_of(name), f"{out}/run"))
    return plan(config_of(name)).memory_bytes / 2**20, used


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["step", "plan"])
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    for name in args.names or (STEPS if args.what == "step" else RUNS):
        if args.what == "plan":
            planned, used = in_a_new_process(planned_and_used, name)
            print(f"| {name} | {planned:.0f} | {used:.0f} | {used / planned:.2f} |", flush=True)
            continue
        costs = [in_a_new_process(step, name, agents) for agents in SIZES]
        ratios = (f"{large / small:.1f}" for small, large in zip(costs[0], costs[-1], strict=True))
        cells = [name, *(f"{ms:.0f} ms, {mib:.0f} MiB" for ms, mib in costs), ", ".join(ratios)]
        print(f"| {' | '.join(cells)} |", flush=True)
