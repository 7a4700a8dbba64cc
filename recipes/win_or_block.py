"""A scripted opponent for connect_four: it wins or blocks when it can, and else plays at random.

Run: python recipes/win_or_block.py
With a run: tdmarl eval DIR --against recipes/win_or_block.py:win_or_block
"""

import argparse

import torch
import torch.nn.functional as F

from tdmarl import make_env
from tdmarl.league import Lineup, RandomPolicy, ScriptedPolicy, Substitute
from tdmarl.trainers import evaluate


def completes_a_line(stones):
    """`[..., 6, 7]`: the cells where one more stone would make four in a row."""
    padded, found = F.pad(stones, (3, 3, 3, 3)), torch.zeros_like(stones)
    for down, right in (0, 1), (1, 0), (1, 1), (1, -1):
        steps = (-3, -2, -1, 1, 2, 3)
        near = [padded[..., 3 + k * down :, 3 + k * right :][..., :6, :7] for k in steps]
        for start in range(4):
            found |= near[start] & near[start + 1] & near[start + 2]
    return found


def win_or_block(agents):
    own, other = agents["observation"].bool().unbind(-1)
    taken = own | other
    lands = ~taken & F.pad(taken[..., 1:, :], (0, 0, 0, 1), value=True)
    wins, blocks = ((completes_a_line(x) & lands).any(-2) for x in (own, other))
    return (4 * wins + 2 * blocks + lands.any(-2) + torch.rand(wins.shape)).argmax(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    env = make_env("pettingzoo/classic/connect_four-v3", num_envs=16)
    script = Substitute(env, ["player_0"], ScriptedPolicy(env, "player", win_or_block))
    random = Substitute(env, ["player_1"], RandomPolicy(env, "player"))
    lineup = Lineup(env, [], [script, random], opponents=["player_1"])
    result = evaluate(env, lineup, max(1, parser.parse_args().frames // 20), seed=0)
    print(f"moving first, the script wins {result['wins']:.1%} against random play")
