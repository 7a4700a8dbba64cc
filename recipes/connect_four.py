"""Parts for connect_four: an encoder of the board, and a script that wins or blocks when it can.

Run: python recipes/connect_four.py [ENV_STEPS]
Self-play: tdmarl train --config configs/connect_four.yaml --out DIR
And then: tdmarl eval DIR --against random recipes/connect_four.py:win_or_block
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from tdmarl import make_env
from tdmarl.league import Lineup, RandomPolicy, ScriptedPolicy, Substitute
from tdmarl.trainers import evaluate


class Columns(nn.Module):
    """One small network looks at the 7 by 7 cells around the place where each move would land."""

    def __init__(self, spec):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3 * 49, 64), nn.ReLU(), nn.Linear(64, 8), nn.ReLU())

    def forward(self, seen):
        board = seen["observation"].float()
        row = (5 - board.sum((1, 3))).clamp(min=0).long()
        planes = F.pad(F.pad(board, (0, 1), value=1), (0, 0, 3, 3, 3, 3))
        windows = planes.unfold(1, 7, 1).unfold(2, 7, 1)
        boards, columns = (torch.arange(n, device=row.device) for n in row.shape)
        return self.net(windows[boards[:, None], row, columns].flatten(2)).flatten(1)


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
    own, other = agents["observation", "observation"].bool().unbind(-1)
    taken = own | other
    lands = ~taken & F.pad(taken[..., 1:, :], (0, 0, 0, 1), value=True)
    wins, blocks = ((completes_a_line(x) & lands).any(-2) for x in (own, other))
    return (4 * wins + 2 * blocks + lands.any(-2) + torch.rand(wins.shape)).argmax(-1)


if __name__ == "__main__":
    frames = int(sys.argv[1]) if sys.argv[1:] else 20_000
    env = make_env("pettingzoo/classic/connect_four-v3", num_envs=16)
    script = Substitute(env, ["player_0"], ScriptedPolicy(env, "player", win_or_block))
    random = Substitute(env, ["player_1"], RandomPolicy(env, "player"))
    lineup = Lineup(env, [], [script, random], opponents=["player_1"])
    result = evaluate(env, lineup, frames // 20, seed=0)
    print(f"evaluation: moving first, the script wins {result['wins']:.1%} against random play")
