"""How the cost of a channel grows with the team, and what one pass for the team saves.

Usage: python benchmarks/channels.py

Each figure is for a forward and backward pass of the actor. Memory is what autograd keeps.
"""

import statistics
import time

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded

from tdmarl import make_env
from tdmarl.comm_models import Actor, Attention, CommNet, Graph

ROWS = 32


def seconds(*runs) -> list[float]:
    """The median time of each, as they take turns."""

    def timed(run) -> float:
        start = time.perf_counter()
        run().backward()
        return time.perf_counter() - start

    turns = [[timed(run) for run in runs] for _ in range(8)]
    return [statistics.median(times[1:]) for times in zip(*turns, strict=True)]


def mebibytes(run) -> float:
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    return sum(kept.values()) / 2**20


def rows(seen: torch.Tensor) -> TensorDict:
    shape = seen.shape[:2]
    agents = TensorDict(observation=seen, is_init=torch.ones(*shape, 1).bool(), batch_size=shape)
    return TensorDict(agents=agents, batch_size=shape[:1])


def scaling() -> None:
    print("| channel | agents | edges per row | ms | MiB |\n" + "| --- " * 5 + "|")
    for name, channel, degree in [
        ("commnet", CommNet, None),
        ("graph, 4 nearest", lambda: Graph(neighbours=4), 4),
        ("graph, 32 nearest", lambda: Graph(neighbours=32), 32),
        ("attention", Attention, 512),
    ]:
        actor = Actor(make_env("tdmarl/goal_swap"), "agents", channel=channel())
        teams = {size: rows(torch.randn(ROWS, size, 4)) for size in (8, 64, 512)}
        runs = [lambda d=data, a=actor: a.get_dist(d).entropy().sum() for data in teams.values()]
        for size, run, cost in zip(teams, runs, seconds(*runs), strict=True):
            edges = f"{size * min(degree, size - 1):,}" if degree else ""
            print(f"| {name} | {size} | {edges} | {1e3 * cost:.1f} | {mebibytes(run):.1f} |")


class Pictures:
    """The specs of a team that sees small images."""

    device = "cpu"

    def __init__(self, agents: int, image: tuple[int, ...]) -> None:
        shape = (1, agents)
        seen = Composite(observation=Unbounded((*shape, *image)), shape=shape)
        self.observation_spec = Composite(agents=seen, shape=[1])
        self.full_action_spec = {("agents", "action"): Categorical(5, shape)}


def one_pass(agents: int = 64, steps: int = 4) -> None:
    image = (16, 16, 3)
    actor = Actor(Pictures(agents, image), "agents", memory="lstm", channel=CommNet())
    data = rows(torch.rand(steps, agents, *image))
    # Each agent runs the same network on the whole team, batched, and keeps its own output.
    copies = rows(data["agents", "observation"].repeat_interleave(agents, 0))

    def together():
        return actor.get_dist(data).entropy().sum()

    def each_for_itself():
        return actor.get_dist(copies).entropy().view(steps, agents, agents).diagonal(0, 1, 2).sum()

    torch.testing.assert_close(together(), each_for_itself())
    ours, theirs = seconds(together, each_for_itself)
    print(
        f"\n{agents} agents with a CNN and an LSTM, {steps} rows: {1e3 * ours:.1f} ms in one pass, "
        f"{1e3 * theirs:.0f} ms if each encodes all; {theirs / ours:.0f} times as fast"
    )


if __name__ == "__main__":
    scaling()
    one_pass()
