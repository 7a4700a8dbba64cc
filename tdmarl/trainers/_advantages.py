"""The advantages of a batch, eagerly or by one compiled graph."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl._compile import Compiled, Speed, put, written
from tdmarl.data import cut_off, padded
from tdmarl.trainers._cohort import Cohort
from tdmarl.trainers._gradients import Room


class Advantages:
    """Writes those of a cohort's groups into a batch. `room` counts its steps."""

    def __init__(self, cohort: Cohort, speed: Speed) -> None:
        self._losses = [learner.loss for learner in cohort.learners.values()]
        self._speed, self.room = speed, Room()
        self._varies = cohort.first.unit == "agent_steps"
        self._compiled = (
            Compiled(self._estimate, "the advantage estimate") if speed.compile else None
        )

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase, may_grow: bool) -> None:
        steps = batch.shape[-1]
        if self._compiled is not None and may_grow:
            self.room.fit(steps, varies=self._varies)
        if self._compiled is None or steps > self.room.size or batch.ndim != 2:
            with self._speed.autocast(batch.device):
                for loss in self._losses:
                    loss.compute_advantages(batch)
            return
        for loss in self._losses:
            loss._start_values(batch)
        whole = batch if steps == self.room.size else padded(cut_off(batch.clone()), self.room.size)
        put(batch, {name: value[:, :steps] for name, value in self._compiled(whole).items()})
        for loss in self._losses:
            loss._update_value_norms(batch)

    def _estimate(self, batch: TensorDictBase) -> dict[Any, Tensor]:
        with self._speed.autocast(batch.device):
            return {
                k: v for loss in self._losses for k, v in written(loss._estimate, batch).items()
            }
