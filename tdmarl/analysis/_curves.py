"""Learning curves over seeds."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.collectors import bootstrap_estimate

from tdmarl.errors import UsageError, check_choice
from tdmarl.runs import RunFolder

_POINTS = 100
_NO_DIFFERENCE = (
    "seed",
    "frames",
    "stop",
    "eval",
    "checkpoint_seconds",
    "logger",
    "progress",
    "best_metric",
    "best_mode",
)


class Curve(NamedTuple):
    """The interquartile mean over runs, and its 95% bootstrap interval."""

    label: str
    runs: int
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


def curves(paths: Sequence[str | Path], x: str, y: str) -> list[Curve]:
    """One for each set of runs that differ only in their seed and length."""
    runs = {run.path.resolve(): run for path in paths for run in RunFolder(path).seeds()}
    alike: list[tuple[dict[str, Any], list[RunFolder]]] = []
    for run in runs.values():
        options = dataclasses.asdict(run.read_config())
        options = {name: value for name, value in options.items() if name not in _NO_DIFFERENCE}
        if (same := next((each for known, each in alike if known == options), None)) is None:
            alike.append((options, same := []))
        same.append(run)
    names = [Path(os.path.commonpath([r.path.resolve() for r in each])).name for _, each in alike]
    if len(set(names)) < len(names):
        first = alike[0][0]
        varied = [name for name in first if any(o[name] != first[name] for o, _ in alike)]
        names = [", ".join(f"{name}={options[name]}" for name in varied) for options, _ in alike]
    pairs = zip(names, alike, strict=True)
    return [_curve(name, [_series(run, x, y) for run in each]) for name, (_, each) in pairs]


def _series(run: RunFolder, x: str, y: str) -> np.ndarray:
    """`[2, points]`."""
    lines = [line for line, _ in run.lines()]
    if not lines:
        raise UsageError(f"{run.path} has no metrics yet; leave it out, or let it train")
    check_choice(f"metric of {run.path}:", y, sorted(set().union(*lines) - {"stop_reason"}))
    points = [
        (sum(value for key, value in line.items() if key.rpartition("/")[2] == x), line[y])
        for line in lines
        if line.get(y) is not None
    ]
    if not points:
        raise UsageError(f"{run.path} has no value of {y} yet; let an episode end")
    return np.array(points, float).T


def _curve(label: str, series: list[np.ndarray]) -> Curve:
    """Over the range that all runs cover."""
    first, last = max(xs[0] for xs, _ in series), min(xs[-1] for xs, _ in series)
    if first > last:
        raise UsageError(f"the runs of {label!r} have no range in common; leave the shortest out")
    longest = max(((first <= xs) & (xs <= last)).sum() for xs, _ in series)
    grid = np.linspace(first, last, min(longest, _POINTS))
    values = torch.tensor(np.stack([_on_grid(xs, ys, grid) for xs, ys in series], -1))
    summary = bootstrap_estimate(values, generator=torch.Generator().manual_seed(0))
    parts = (summary[key].numpy() for key in ("estimate", "ci_low", "ci_high"))
    return Curve(label, len(series), grid, *parts)


def _on_grid(xs: np.ndarray, ys: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The mean of the points nearest to each grid point, if there are several; else a line."""
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, xs[xs <= grid[-1]])
    counts = np.bincount(nearest, minlength=len(grid))
    means = np.bincount(nearest, ys[: len(nearest)], len(grid)) / counts.clip(1)
    return np.where(counts > 1, means, np.interp(grid, xs, ys))
