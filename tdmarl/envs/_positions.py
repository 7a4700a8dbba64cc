"""Finding an agent's position within its observation."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def common_start(views: Iterable[tuple[Any, Any]]) -> int | None:
    """For pairs of an observation and a position, the index at which all of them hold it."""
    starts = set()
    for seen, position in views:
        places = range(len(seen) - len(position) + 1 if np.ndim(seen) == 1 else 0)
        found = (i for i in places if np.allclose(seen[i : i + len(position)], position, 1e-5, 0))
        starts.add(next(found, None))
    return starts.pop() if len(starts) == 1 else None
