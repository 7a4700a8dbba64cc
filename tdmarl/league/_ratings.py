"""Elo ratings."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_SCALE = 400 / np.log(10)


def expected_score(lead: Any) -> Any:
    """Of a player whose rating is so much higher. A win scores 1, and a draw a half."""
    return 1 / (1 + np.exp(-lead / _SCALE))


def elo_ratings(scores: ArrayLike, games: ArrayLike) -> list[float]:
    """The Bradley-Terry ratings that best explain all games, on Elo's scale, with a mean of 0.

    Each pair that has played also counts one draw, so that a perfect record has a finite rating.

    Args:
        scores: `[players, players]`: the row's mean score against the column.
        games: likewise, how many independent games that is the mean of.

    Examples:
        >>> [round(x) for x in elo_ratings([[0.5, 0.76], [0.24, 0.5]], [[0, 9999], [9999, 0]])]
        [100, -100]
    """
    from scipy.optimize import minimize  # which is slow, and only needed here

    counts = np.asarray(games, float)
    points = np.asarray(scores) * counts + 0.5 * (counts > 0)
    points = points + (counts + (counts > 0) - points).T

    def surprise(strength: np.ndarray) -> float:
        return (points * np.logaddexp(0, strength - strength[:, None])).sum() / points.sum()

    strength = minimize(surprise, np.zeros(len(counts)), tol=1e-9).x
    return (_SCALE * (strength - strength.mean())).tolist()
