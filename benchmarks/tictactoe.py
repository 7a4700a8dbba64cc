"""Tic-tac-toe by self-play, then against a random player.

Usage: python benchmarks/tictactoe.py [--seeds 0 1 2]
"""

import argparse
import tempfile

import torch

from tdmarl.collectors import Collector
from tdmarl.trainers import Config, load_run, train

GAMES = 2000  # for each side
OPTIONS = {"frames": 400_000, "num_envs": 64, "entropy_coeff": 0.1, "hidden": [128, 128]}


def outcomes(env, policy, side: int) -> torch.Tensor:
    """The final rewards of the policy, which takes its likeliest move."""

    def against_random(row):
        random = env.rand_action(row.copy())["player", "action"]
        policy(row)["player", "action"][:, 1 - side] = random[:, 1 - side]
        return row

    results = []
    for batch in Collector(env, against_random, frames_per_batch=4096, exploration_type="mode"):
        results.append(batch["next"][batch["next", "done"][..., 0]]["player", "reward"][:, side, 0])
        if sum(map(len, results)) >= GAMES:
            return torch.cat(results)
    raise AssertionError("the collector never stops")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    print("| seed | won | drawn | lost | lost as second player |\n" + "| --- " * 5 + "|")
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as run:
            source = "pettingzoo/classic/tictactoe-v3"
            train(Config(env=source, seed=seed, progress=False, **OPTIONS), run)
            env, policy = load_run(run, seed=seed)
        sides = [outcomes(env, policy, side) for side in (0, 1)]
        shares = [sum((side == x).float().mean() for side in sides) / 2 for x in (1, 0, -1)]
        shares.append((sides[1] < 0).float().mean())
        print(f"| {seed} |", " | ".join(f"{share:.1%}" for share in shares), "|", flush=True)


if __name__ == "__main__":
    main()
