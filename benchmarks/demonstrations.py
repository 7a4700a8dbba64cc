"""What recorded episodes are worth: cloning, fine-tuning a clone, mixed replay, and reading speed.

Usage: python benchmarks/demonstrations.py NAME --out DIR [--seeds 1 2 3] [--set JSON]

`--set` changes the options of the runs that are measured. Runs that are in DIR already are not
trained again. The scripts that are recorded are in this file.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl.analysis import evaluate
from tdmarl.cli import main as tdmarl
from tdmarl.runs import load_run

Options = dict[str, object]

GOAL_SWAP: Options = {"env": "tdmarl/goal_swap", "comm": "concat"}
NAVIGATION: Options = {"env": "vmas/navigation", "env_kwargs": {"n_agents": 3}}
FORAGING: Options = {"env": "gym/lbforaging:Foraging-6x6-2p-1f-coop-v3", "algo": "qmix"}

READER = r"""
import re, sys, time
from tdmarl import make_env
from tdmarl.data import read_episodes
env, start = make_env("vmas/navigation", 1, n_agents=3), time.process_time()
steps = sum(batch.numel() for batch in read_episodes(sys.argv[1], env))
peak = re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]
print(steps, time.process_time() - start, int(peak) / 1024)
"""


def all_seeing(agents: TensorDictBase) -> Tensor:
    """goal_swap: walk to the goal that the next agent sees, first along x and then along y."""
    seen = agents["observation"]
    x, y = (seen[..., 2:].roll(-1, -2) - seen[..., :2]).unbind(-1)
    return torch.where(x != 0, 1 + (x < 0), torch.where(y != 0, 3 + (y < 0), 0))


def never_down(agents: TensorDictBase) -> Tensor:
    """goal_swap: like `all_seeing`, but wait instead of walking down."""
    action = all_seeing(agents)
    return action.where(action != 4, 0)


def timid(agents: TensorDictBase) -> Tensor:
    """VMAS navigation: push too gently towards the goal, and away from what the lidar sees."""
    seen, angles = agents["observation"], torch.arange(12) * torch.pi / 6
    obstacles = seen[..., 6:] @ torch.stack([angles.cos(), angles.sin()], -1)
    return (-0.15 * seen[..., 4:6] - obstacles).clamp(-1, 1)


def forager(agents: TensorDictBase) -> list[list[int]]:
    """Level-based foraging: both agents walk to the first food that is left, and load it."""
    moves, actions = {1: (-1, 0), 2: (1, 0), 3: (0, -1), 4: (0, 1)}, []
    for seen in agents["observation"][:, 0].unflatten(-1, (-1, 3))[..., :2].long().tolist():
        foods, players = [x for x in seen[:-2] if x[0] >= 0] or [[0, 0]], seen[-2:]
        taken = [*foods, *players]
        actions.append([])
        for y, x in players:
            cells = {action: [y + dy, x + dx] for action, (dy, dx) in moves.items()}
            free = {a: math.dist(cell, foods[0]) for a, cell in cells.items() if cell not in taken}
            action = 5 if foods[0] in cells.values() else min(free, key=free.__getitem__, default=0)
            actions[-1].append(action)
            taken.append(cells.get(action))
    return actions


def command(name: str, out: Path, options: Options) -> Path:
    """Run a tdmarl command, unless its output folder exists."""
    words = [name, str(options["env"]), "--out", str(out)]
    for key, x in options.items():
        text = str(x) if isinstance(x, str | Path) else json.dumps(x)
        words += [] if key == "env" else [f"--{key}", text]
    with contextlib.redirect_stdout(sys.stderr):
        if not out.exists() and (status := tdmarl(words)):
            sys.exit(status)
    return out


def record(out: Path, task: Options, script: Callable, episodes: int, seed: int) -> Path:
    env = {key: x for key, x in task.items() if key in ("env", "env_kwargs")}
    how = {"policy": f"{__file__}:{script.__name__}", "episodes": episodes, "seed": 1000 + seed}
    return command("record", out / f"demos_{seed}", env | how)


def train(out: Path, name: str, seed: int, options: Options) -> Path:
    quiet = {"seed": seed, "compile": False, "progress": False}
    return command("train", out / f"{name}_{seed}", options | quiet)


def curve(run: Path, metric: str) -> dict[int, float]:
    """The metric's values by env step."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {line["env_steps"]: line[metric] for line in lines if line.get(metric) is not None}


def first_at(run: Path, level: float) -> int | None:
    """The env steps at the first evaluation that reaches `level`."""
    return next((steps for steps, x in curve(run, "eval_return").items() if x >= level), None)


def score(run: Path, episodes: int) -> float:
    """The greedy return. All runs are evaluated on the same start states."""
    return evaluate(*load_run(run, num_envs=min(episodes, 1000)), episodes, seed=0)["return"]


def show(**figures: object) -> None:
    print(json.dumps({n: round(x, 3) if isinstance(x, float) else x for n, x in figures.items()}))
    sys.stdout.flush()


def talking(out: Path, seed: int, changes: Options) -> None:
    """Clone an all-seeing script into agents that must communicate, and into silent ones."""
    demos = record(out, GOAL_SWAP, all_seeing, 1000, seed)
    options = GOAL_SWAP | {"algo": "bc", "demos": demos, "frames": 50_000} | changes
    for comm in (options["comm"], "none"):
        run = train(out, f"clone_{comm}", seed, options | {"comm": comm})
        *_, loss = curve(run, "agents/held_out_loss").values()
        show(seed=seed, comm=comm, score=score(run, 10_000), held_out_loss=loss)


def clone_of(out: Path, task: Options, script: Callable, seed: int) -> Path:
    demos = record(out, task, script, 300, seed)
    return train(out, "clone", seed, task | {"algo": "bc", "demos": demos, "frames": 30_000})


def fine_tune(
    out: Path, seed: int, changes: Options, task: Options, script: Callable, episodes: int
) -> None:
    """MAPPO from scratch and from a clone of a middling script, evaluated at every iteration."""
    clone = clone_of(out, task, script, seed)
    options = task | {"frames": 100_000, "eval.every": 1, "eval.episodes": episodes}
    scratch = train(out, "scratch", seed, options)
    tuned = train(out, "tuned", seed, options | {"init_from": clone} | changes)
    *_, final = curve(scratch, "eval_return").values()
    level = final - 0.02 * abs(final)
    greedy, sampled = (list(curve(tuned, f"eval_{x}return").values()) for x in ("", "sampled_"))
    show(
        seed=seed,
        clone=greedy[0],  # the first iteration trains only the critic
        lowest=min(greedy),
        sampled_clone=sampled[0],
        sampled_lowest=min(sampled),
        final=greedy[-1],
        scratch_final=final,
        steps=first_at(tuned, level),
        scratch_steps=first_at(scratch, level),
    )


def navigation(out: Path, seed: int, changes: Options) -> None:
    fine_tune(out, seed, changes, NAVIGATION, timid, 128)


def goal_swap(out: Path, seed: int, changes: Options) -> None:
    fine_tune(out, seed, changes, GOAL_SWAP, never_down, 512)


def masac(out: Path, seed: int, changes: Options) -> None:
    """MASAC from those clones, with its anchor and without."""
    for task, script in (GOAL_SWAP, never_down), (NAVIGATION, timid):
        folder = out / script.__name__
        clone = clone_of(folder, task, script, seed)
        options = task | {"algo": "masac", "activation": "tanh", "init_from": clone}
        options |= {"frames": 20_000, "eval.every": 1500, "eval.episodes": 128}
        for name, more in {"anchored": changes, "free": {"anchor_weight": 0}}.items():
            first, *later = curve(train(folder, name, seed, options | more), "eval_return").values()
            show(seed=seed, env=task["env"], run=name, clone=first, low=min(later), end=later[-1])


def foraging(out: Path, seed: int, changes: Options) -> None:
    """The env steps that QMIX needs for a return of 0.8, with 100 recorded episodes and without."""
    demos = record(out, FORAGING, forager, 100, seed)
    watched = {"eval.every": 5000, "eval.episodes": 96}
    options = FORAGING | {"frames": 100_000, "memory": "none"} | watched | changes
    halfway = {"demos": demos, "stop.agent_steps": 100_000}  # of two agents
    for name, more in {"with_demos": halfway, "without": {}}.items():
        run = train(out, name, seed, options | more)
        returns = list(curve(run, "eval_return").values())
        show(seed=seed, run=name, steps=first_at(run, 0.8), best=max(returns), final=returns[-1])


def reading(out: Path, seed: int, changes: Options) -> None:
    """Read 1,000 and 10,000 episodes, in order and shuffled, each in a new process. Needs Linux."""
    table = pq.read_table(record(out, NAVIGATION, timid, 1000, seed))
    for copies in (1, 10):
        renumbered = (pc.add(table["episode"], 1000 * copy) for copy in range(copies))
        whole = pa.concat_tables(table.set_column(0, "episode", x) for x in renumbered)
        for order in ("sorted", "shuffled"):
            if order == "shuffled":
                whole = whole.take(np.random.default_rng(seed).permutation(len(whole)))
            pq.write_table(whole, file := out / f"{order}_{copies}.parquet", row_group_size=2**16)
    for file in sorted(out.glob("*.parquet")):
        text = subprocess.check_output([sys.executable, "-c", READER, str(file)], text=True)
        steps, seconds, peak = map(float, text.split())
        show(file=file.name, env_steps=steps, seconds=seconds, peak_mib=peak)


if __name__ == "__main__":
    benchmarks = {x.__name__: x for x in (talking, navigation, goal_swap, masac, foraging, reading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", type=json.loads, default={}, help="options to change")
    args = parser.parse_args()
    for number in args.seeds:
        benchmarks[args.name](args.out / args.name, number, args.set)
