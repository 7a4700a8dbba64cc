"""Drawing by priority, on the host. TorchRL's own tree needs an extension that may not load."""

import numpy as np

_FAN = 32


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
