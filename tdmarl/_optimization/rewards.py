"""An off-policy loss's statistics of rewards, as one graph."""

import torch
from tensordict import TensorDictBase
from torch import nn

from tdmarl._compile import Entries, Parts, Step
from tdmarl.losses import TDLoss


class RewardStatistics:
    """Stands in for a loss's `update_normalization`, which has over a hundred tiny operators.

    They are traced into one graph, which a GPU replays with one launch. The graph is for the first
    shape of batch that comes twice in a row, and other batches go to the loss itself. Inductor
    isn't used, so both ways round alike, and a resumed run stays exact.
    """

    def __init__(self, loss: TDLoss) -> None:
        self._loss = loss
        self._step = Step(
            self._add, "the statistics of rewards", compile="trace", parts=self._parts
        )
        self._latest: torch.Size | None = None
        self._usual: torch.Size | None = None

    @staticmethod
    def can_follow(module: nn.Module) -> bool:
        if not isinstance(module, TDLoss) or module.reward_scale is None:
            return False
        return type(module).update_normalization is TDLoss.update_normalization

    def update_normalization(self, batch: TensorDictBase) -> None:
        if self._usual is None and batch.shape == self._latest:
            self._usual = batch.shape
        self._latest = batch.shape
        self._loss.prepare_for(batch)
        if batch.shape != self._usual or self._step.run({}, batch) is None:
            self._loss.add_rewards(batch)

    def _parts(self) -> Parts:
        assert self._loss.reward_scale is not None
        return Parts(list(self._loss.reward_scale.modules()), [self._loss], ["_pairs"])

    def _add(self, state: Entries, batch: TensorDictBase, given: object) -> tuple[Entries, Entries]:
        self._loss.add_rewards(batch)
        return state, {}
