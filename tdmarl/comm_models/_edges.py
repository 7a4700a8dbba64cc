"""Who is near whom in a large team, at a cost that grows with the edges and not with all pairs.

The search runs on the host, and its results have no fixed shape. So only an eager pass uses it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

DENSE_UP_TO = 128  # senders; for fewer, looking at all pairs is faster

_SLACK = 1 + 1e-4  # the search is in fp64, and must find all that a test in fp32 would accept


class Reach(NamedTuple):
    """The senders that a listener may hear: those within `radius`, and of those the nearest.

    Attributes:
        here: `[*B, N, axes]`, the listeners' positions.
        there: `[*B, M, axes]`, the senders'.
        radius: or `None` for any distance.
        nearest: how many, with any that tie with the last; or `None` for all.
    """

    here: Tensor
    there: Tensor
    radius: float | None
    nearest: int | None = None


def edges(
    reach: Reach, listens: Tensor, sent: Tensor, counts: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The listener and the sender of each edge, counted over all rows, in the listeners' order.

    There may be more edges than `reach` asks for. `counts` says which edges count as the nearest.
    """
    from scipy.spatial import KDTree  # which is slow to import, and only needed here

    def on_device(index: np.ndarray) -> Tensor:
        return torch.as_tensor(index, device=sent.device)

    (targets, here), (sources, there) = _points(reach.here, listens), _points(reach.there, sent)
    if not (len(targets) and len(sources)):
        return on_device(targets[:0]), on_device(sources[:0])
    # One tree serves all rows, as a further axis keeps them apart.
    across = float(np.linalg.norm(np.ptp(np.concatenate([here, there]), axis=0)))
    radius = (across if reach.radius is None else min(reach.radius, across)) * _SLACK + 1e-9
    here = np.column_stack([here, targets // listens.shape[-1] * (2 * radius + 1)])
    tree = KDTree(np.column_stack([there, sources // sent.shape[-1] * (2 * radius + 1)]))
    if reach.nearest is None:
        pairs = KDTree(here).sparse_distance_matrix(tree, radius, output_type="ndarray")
        found = [(targets[pairs["i"]], sources[pairs["j"]])]
    else:
        found, width = [], reach.nearest + 2
        while len(targets):  # those who have too few, or a tie, look twice as far down the list
            distance, index = tree.query(here, width, distance_upper_bound=radius)
            exists, source = np.isfinite(distance), sources[index.clip(max=len(sources) - 1)]
            target = np.repeat(targets[:, None], width, 1)
            usable = counts(on_device(target.ravel()), on_device(source.ravel())).cpu().numpy()
            is_inside = usable.reshape(exists.shape) & (distance * _SLACK < distance[:, -1:])
            is_done = ~exists[:, -1] | (is_inside.sum(1) >= reach.nearest)
            found.append((target[exists & is_done[:, None]], source[exists & is_done[:, None]]))
            targets, here, width = targets[~is_done], here[~is_done], 2 * width
    target, source = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(target, kind="stable")
    return on_device(target[order]), on_device(source[order])


def _points(positions: Tensor, mask: Tensor) -> tuple[np.ndarray, np.ndarray]:
    points = positions.detach().flatten(0, -2).double().cpu().numpy()
    index = np.flatnonzero(mask.flatten().cpu().numpy() & np.isfinite(points).all(-1))
    return index, points[index]


def lists(target: Tensor, source: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Sorted edges as padded lists: some listeners `[n]`, their senders `[n, K]`, and a mask.

    Listeners with about as many senders go together, so less than half of a list is padding.
    """
    listeners, degree = target.unique_consecutive(return_counts=True)
    start, size = degree.cumsum(0) - degree, degree.double().log2().ceil()
    for own in (size == each for each in size.unique()):
        places = torch.arange(int(degree[own].max()), device=target.device)
        index = (start[own, None] + places).clamp(max=len(source) - 1)
        yield listeners[own], source[index], places < degree[own, None]
