"""Learning curves over seeds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torchrl.collectors import bootstrap_estimate

from tdmarl.analysis._evaluate import OUTCOMES
from tdmarl.analysis._settings import is_evaluated, labels, options_of, runs_in
from tdmarl.config import Config
from tdmarl.errors import UsageError, check_choice
from tdmarl.runs import RunFolder

_OF_EPISODES = ("return", "return_once", "length", "success", *OUTCOMES)
_POINTS = 100

_FEWEST_TO_JUDGE, _DEVIATIONS = 5, 4


class Curve(NamedTuple):
    """The interquartile mean over runs, and its 95% bootstrap interval."""

    label: str
    runs: int
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


def curves(paths: Sequence[str | Path], x: str, y: str) -> list[Curve]:
    """One for each set of runs that differ only in their seed and length.

    It is named by its folder, or in a sweep or where folders don't tell, by what differs.
    """
    runs, alike = runs_in(paths), dict[tuple[str, str], list[RunFolder]]()
    for run, key in zip(
        runs, labels([options_of(r, y, ("frames", "stop")) for r in runs]), strict=True
    ):
        alike.setdefault(key, []).append(run)
    names = [Path(os.path.commonpath([r.path.resolve() for r in x])).name for x in alike.values()]
    if len(set(names)) < len(names) or any(
        RunFolder(r.path.resolve().parent.parent).sweep.exists() for r in runs
    ):
        has_tasks = len({task for task, _ in alike}) > 1
        names = [f"{task}: {setting}" if has_tasks else setting for task, setting in alike]
    pairs = zip(names, alike.values(), strict=True)
    return [_curve(name, [series(run, x, y) for run in each]) for name, each in pairs]


def usual_return(configs: Sequence[Config]) -> str:
    """The learner's return in training: with opponents, the total says nothing of the learner."""
    has_opponents = any(config.has_fixed_players or config.self_play.pool for config in configs)
    return "learner_" * has_opponents + "return"


def series(run: RunFolder, x: str, y: str) -> np.ndarray:
    """`[3, points]`: `x`, `y` and a weight, which for a mean over episodes is their number."""
    lines = [line for line, _ in run.lines()]
    if not lines:
        raise UsageError(f"{run.path} has no metrics yet; leave it out, or let it train")
    names = set().union(*lines) - {"stop_reason"}
    y = y if y in names else y.replace("learner_return", "return")  # without opponents, all learn
    check_choice(f"metric of {run.path}:", y, sorted(names))
    is_of_episodes = y.rpartition("/")[2] in _OF_EPISODES or y.startswith("info/")
    ended = np.diff([0, *(line.get("episodes", 0) for line in lines)])
    weights = ended.clip(1) if is_of_episodes and not is_evaluated(y) else np.ones_like(ended)
    points = [
        (
            sum(value for key, value in line.items() if key.rpartition("/")[2] == x),
            line[y],
            line.get(f"{y}_episodes", weight),
        )
        for line, weight in zip(lines, weights, strict=True)
        if line.get(y) is not None
    ]
    if not points:
        raise UsageError(f"{run.path} has no value of {y} yet; let an episode end")
    return np.array(points, float).T


def _curve(label: str, runs: list[np.ndarray]) -> Curve:
    """Over the range that all runs cover."""
    first, last = max(xs[0] for xs, *_ in runs), min(xs[-1] for xs, *_ in runs)
    if first > last:
        raise UsageError(f"the runs of {label!r} have no range in common; leave the shortest out")
    longest = max(((first <= xs) & (xs <= last)).sum() for xs, *_ in runs)
    grid = np.linspace(first, last, min(longest, _POINTS))
    values = torch.tensor(np.stack([on_grid(points, grid) for points in runs], -1))
    summary = bootstrap_estimate(values, generator=torch.Generator().manual_seed(0))
    parts = (summary[key].numpy() for key in ("estimate", "ci_low", "ci_high"))
    return Curve(label, len(runs), grid, *parts)


def on_grid(points: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The mean of the points nearest to each grid point, if there are several; else a line."""
    xs, ys, weights = points
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, xs[xs <= grid[-1]])
    counts = np.bincount(nearest, minlength=len(grid))
    totals, weight = (
        np.bincount(nearest, x[: len(nearest)], len(grid)) for x in (ys * weights, weights)
    )
    means = totals / weight.clip(1)
    return np.where(counts > 1, means, np.interp(grid, xs, ys))


def decline(run: RunFolder) -> tuple[float, float] | None:
    """The returns of a run's first and last tenth, if it has fallen by far more than they vary."""
    # Against a pool, a return says nothing of progress.
    found = (x.get("learner_return", x.get("return")) for x, _ in run.lines() if "pool" not in x)
    returns = np.array([x for x in found if x is not None])
    size = max(_FEWEST_TO_JUDGE, len(returns) // 10)
    if len(returns) < 2 * size:
        return None
    ends = returns[:size], returns[-size:]
    # From each iteration to the next, so that a steady fall doesn't count as noise.
    noise = np.sqrt(np.mean([np.diff(each) ** 2 / 2 for each in ends]))
    first, last = (float(each.mean()) for each in ends)
    return (first, last) if first - last > _DEVIATIONS * noise + 1e-6 * abs(first) else None
