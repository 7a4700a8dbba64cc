"""Statistics over all of a run's data, of which this process may hold only a part.

Losses and models call these functions, and know nothing else of a distributed run. By default the
process holds all data, and they cost nothing. The engine says how the parts are added up.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Parts(NamedTuple):
    """How the data is split among processes.

    Attributes:
        count: the number of parts.
        own: which of them this process holds.
        add: sums a tensor over all parts.
        sizes: within `averaged`, the masks whose sizes are known already, by their id.
    """

    count: int = 1  # type: ignore[assignment]
    own: int = 0
    add: Callable[[Tensor], Tensor] = torch.clone
    sizes: dict[int, tuple[Tensor, Tensor]] | None = None


_parts = Parts()


@contextlib.contextmanager
def split_into(parts: Parts) -> Iterator[None]:
    global _parts
    before, _parts = _parts, parts
    try:
        yield
    finally:
        _parts = before


def parts() -> Parts:
    return _parts


def pooled(statistic: Tensor) -> Tensor:
    """The sum of `statistic` over all parts."""
    return statistic if _parts.count == 1 else _parts.add(statistic.detach())


def of_each(statistic: Tensor) -> Tensor:
    """`[parts, ...]`: every part's `statistic`."""
    if _parts.count == 1:
        return statistic[None]
    rows = [torch.zeros_like(statistic)] * _parts.count
    rows[_parts.own] = statistic
    return pooled(torch.stack(rows))


def averaged() -> contextlib.AbstractContextManager[None]:
    """Within this, a loss is computed whose gradients are then averaged over the parts."""
    return split_into(_parts._replace(sizes={}) if _parts.count > 1 else _parts)


def is_averaged() -> bool:
    return _parts.sizes is not None


def mean_count(mask: Tensor, total: Tensor | None = None) -> Tensor:
    """Within `averaged`: how often `mask` holds in the average part. It is never 0.

    If the `total` over all parts is known, giving it saves an exchange, in later calls too.
    """
    assert _parts.sizes is not None
    if id(mask) not in _parts.sizes:
        total = pooled(mask.sum().double()) if total is None else total
        _parts.sizes[id(mask)] = mask, (total.clamp(min=1) / _parts.count).float()
    return _parts.sizes[id(mask)][1]
