"""Playing a policy against others, from every seat."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdmarl._utils import own_randomness
from tdmarl.analysis._evaluate import OUTCOMES, play, with_interval
from tdmarl.comm_models import SuperAgent
from tdmarl.config import Config, is_run
from tdmarl.errors import UsageError
from tdmarl.league import Lineup, sides_of
from tdmarl.runs import with_players


def lineups(
    env: EnvBase, config: Config, policy: SuperAgent, opponent: str, own: str | None = None
) -> list[Lineup]:
    """One for each side that `policy` learns, or `own` in its place plays, against `opponent`."""
    sides, found = sides_of(env, config.sides), []
    for side in sides:
        others = [name for other in sides if other is not side for name in other]
        players = dict.fromkeys(others, opponent) | dict.fromkeys(side if own else (), own)
        groups = (g for g, agents in env.group_map.items() if {g, *agents} & set(side))
        if own or set(groups).isdisjoint(policy.fixed_groups):
            if own == opponent and is_run(own):  # as the whole team that it is
                players = dict.fromkeys(env.group_map, own)
            with own_randomness(0):
                found.append(with_players(env, config, policy, players, others))
    if not found:
        raise UsageError("every side has a fixed group; list the groups that learn in sides")
    return found


def play_seats(
    env: EnvBase, seats: Sequence[Lineup], episodes: int, **how: Any
) -> list[TensorDictBase]:
    return [play(env, lineup, -(-episodes // len(seats)), **how) for lineup in seats]


def summary(tables: Sequence[TensorDictBase]) -> dict[str, Any]:
    """Of each seat's episodes. Those that all are the same game count as one in `games`.

    There is then no interval, as they say nothing of the spread.
    """
    table: Any = torch.cat(list(tables))
    games = sum(len(x) if len(x["game"].unique()) > 1 else 1 for x in tables)
    values = {name: table[name] for name in ("return", *OUTCOMES)}
    result: dict[str, Any] = {"episodes": len(table), "games": games}
    for name, x in (values | {"score": table["wins"] + table["draws"] / 2}).items():
        result |= with_interval(name, x) if games == len(table) else {name: x.mean().item()}
    return result


def names_of(players: Sequence[str]) -> list[str]:
    """Short ones: the last parts of a folder's path that tell it from the others."""
    paths = {x: Path(os.path.abspath(x)).parts for x in players if is_run(x)}
    longest = max(map(len, paths.values()), default=0)
    enough = (n for n in range(1, longest) if len({x[-n:] for x in paths.values()}) == len(paths))
    depth = next(enough, longest)
    return ["/".join(paths[x][-depth:]) if x in paths else x.rpartition(":")[2] for x in players]


def lineups_against(
    env: EnvBase, config: Config, policy: SuperAgent, opponents: Sequence[str]
) -> dict[str, list[Lineup]]:
    pairs = zip(names_of(opponents), opponents, strict=True)
    return {name: lineups(env, config, policy, opponent) for name, opponent in pairs}


def play_against(
    env: EnvBase, opponents: Mapping[str, Sequence[Lineup]], episodes: int, **how: Any
) -> dict[str, dict[str, Any]]:
    return {n: summary(play_seats(env, seats, episodes, **how)) for n, seats in opponents.items()}
