"""The statistics of Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice", 2021. Scores come as one array for each task, with an entry for each run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 5000


class Estimate(NamedTuple):
    """With its 95% interval, unless a task has only one run."""

    value: float
    low: float | None
    high: float | None


def interquartile_mean(tasks: Sequence[Any]) -> Estimate:
    """The mean of all scores, without the lowest and the highest quarter (rounded down)."""
    from scipy import stats  # which is slow, and only needed here

    return _bootstrap(tasks, lambda *x, axis: stats.trim_mean(np.concatenate(x, -1), 0.25, -1))


def probability_of_improvement(ours: Sequence[Any], theirs: Sequence[Any]) -> Estimate:
    """That one of our runs beats one of theirs, on a task drawn at random. A tie counts half."""

    def chance(*tasks: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(tasks[: len(ours)], tasks[len(ours) :], strict=True)
        signs = [np.sign(x[..., None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs]
        return (1 + np.mean(signs, 0)) / 2

    return _bootstrap([*ours, *theirs], chance)


def _bootstrap(tasks: Sequence[Any], statistic: Callable[..., Any]) -> Estimate:
    """It is stratified: each task's runs are drawn anew among themselves."""
    from scipy import stats

    samples = [np.asarray(scores, float) for scores in tasks]
    value = float(statistic(*samples, axis=-1))
    if min(map(len, samples)) < 2:
        return Estimate(value, None, None)
    how = {"n_resamples": _RESAMPLES, "batch": 500, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap(samples, statistic, **how).confidence_interval
    return Estimate(value, float(low), float(high))
