"""A schedule for exploration by added noise."""

from tdmarl.algorithms._algorithm import Algorithm
from tdmarl.algorithms._option import option


class Exploring(Algorithm):
    """For actors whose noise has the size in their buffer `exploration`. List it first."""

    exploration_start: float = option(
        1.0, "The first probability of a random action, or maddpg's noise.", 0
    )
    exploration_end: float = option(0.05, "The last.", 0)
    exploration_share: float = option(
        0.2, "The share of the run in which it goes from one to the other.", 0, 1
    )

    _exploration: float | None = None

    def explore(self, progress: float) -> None:
        first, last, share = self.exploration_start, self.exploration_end, self.exploration_share
        if (amount := getattr(self.actor, "exploration", None)) is not None:
            now = first + (progress / share if progress < share else 1) * (last - first)
            self._exploration = 0.0 if getattr(self.actor, "is_frozen", False) else now
            amount.fill_(self._exploration)

    def metrics(self) -> dict[str, float]:
        amount = self._exploration
        return super().metrics() | ({} if amount is None else {"exploration": amount})
