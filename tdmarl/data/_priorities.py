"""Drawing by priority, on the host. TorchRL's own tree needs an extension that may not load."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._utils import Pending, reads_are_free
from tdmarl.data._ring import Ring
from tdmarl.errors import UsageError
from tdmarl.masks import acting, blank

Groups = tuple[str, ...]

_FAN = 32
_LEAST_PRIORITY = 1e-4


class SumTree:
    """Weights that are set and drawn from in logarithmic time. All are 0 at first."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # from the leaves up; a row is one node's children
        while not self._levels or size > 1:
            size = -(-size // _FAN)
            self._levels.append(np.zeros((size, _FAN)))
        self.weights = self._levels[0].reshape(-1)

    def set(self, index: np.ndarray, weights: np.ndarray) -> None:
        self.weights[index] = weights
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            index = np.unique(index // _FAN)
            above.reshape(-1)[index] = below[index].sum(-1)  # summed anew, so no error builds up

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The indices at which the running sum passes `shares`, in `[0, 1)`, of the total."""
        index, each = np.zeros(len(shares), int), np.arange(len(shares))
        for level in reversed(self._levels):
            children = level[index]
            ends = children.cumsum(-1)
            mass = np.minimum(shares * ends[:, -1], np.nextafter(ends[:, -1], 0))
            child = (ends <= mass[:, None]).sum(-1)
            shares = np.maximum(1 - (ends[each, child] - mass) / children[each, child], 0)
            index = index * _FAN + child
        return index


class Priorities:
    """The priorities of a ring's rows. Each set of groups that trains together has its own.

    Attributes:
        highest: by set of groups, the highest priority so far. A new row gets it.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, self._trees = ring, dict[Groups, SumTree]()
        self.highest: dict[Groups, float] = {}
        self._waiting: list[tuple[Groups, Pending, Pending, float]] = []

    def tree(self, groups: Groups) -> SumTree:
        if groups not in self._trees:
            rows = len(self._ring)
            self._trees[groups], self.highest[groups] = SumTree(self._ring.capacity), 1.0
            self._trees[groups].set(np.arange(rows), self._ring.counts[:rows, 0])
        return self._trees[groups]

    def add(self, places: np.ndarray) -> None:
        """For rows that are new in the ring. One that is no transition is never drawn."""
        for groups, tree in self._trees.items():
            tree.set(places, self.highest[groups] * self._ring.counts[places, 0])

    def update(self, windows: TensorDictBase, groups: Groups, alpha: float) -> None:
        """From the TD errors of a sample. On a GPU, they wait for the next `apply_waiting`."""
        error = _mean_errors(windows, groups)
        index = windows.get(keys.REPLAY_INDEX)[:, 0]
        self._waiting.append((groups, Pending(index), Pending(error), alpha))
        if reads_are_free(error.device):
            self.apply_waiting()

    def apply_waiting(self) -> None:
        for groups, index, error, alpha in self._waiting:
            places = index.get().astype(int)
            weights = (np.nan_to_num(error.get(), posinf=0) + _LEAST_PRIORITY) ** alpha
            places, weights = places[places >= 0], weights[places >= 0]  # the rest are recorded
            self.tree(groups).set(places, weights)
            self.highest[groups] = max(self.highest[groups], float(weights.max(initial=0)))
        self._waiting.clear()

    def weights(self) -> dict[Groups, np.ndarray]:
        self.apply_waiting()
        return {groups: tree.weights[: len(self._ring)] for groups, tree in self._trees.items()}

    def load(self, weights: Mapping[Groups, np.ndarray], highest: dict[Groups, float]) -> None:
        for groups, saved in weights.items():
            self.tree(groups).set(np.arange(len(saved)), saved)
        self.highest = highest


def _mean_errors(windows: TensorDictBase, groups: Sequence[str]) -> Tensor:
    """`[windows]`: over the agents that act in each."""
    totals, counts = [], []
    for agents in (windows.get(g) for g in groups if keys.TD_ERROR in windows.get(g)):
        mask, acts = (windows.get(keys.WEIGHT) > 0).expand(agents.shape), acting(agents)
        mask = mask if acts is None else mask & acts
        totals.append(blank(agents.get(keys.TD_ERROR).squeeze(-1), mask).sum((1, 2)))
        counts.append(mask.sum((1, 2)))
    if not totals:
        raise UsageError("the sample has no td_error; call the loss on it first")
    return torch.stack(totals).sum(0) / torch.stack(counts).sum(0).clamp(min=1)
