"""One group's loss, optimiser and counters."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tdmarl.data import REMAINDERS
from tdmarl.errors import check_choice, check_range
from tdmarl.losses import MAPPOLoss

# The share of the initial learning rate, by the share of the run that is over.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class BaseLearner:
    def __init__(
        self,
        loss: Any,
        optimizer: Optimizer,
        minibatch: int,
        unit: str,
        sequence_length: int,
        max_grad_norm: float | None,
        lr_schedule: str,
    ) -> None:
        check_range("minibatch", minibatch, 1)
        check_choice("minibatch unit", unit, ("env_steps", "agent_steps"))
        check_range("sequence_length", sequence_length, 1)
        check_range("max_grad_norm", max_grad_norm, 0)
        check_choice("lr_schedule", lr_schedule, _SCHEDULES)
        self.loss, self.optimizer = loss, optimizer
        self.minibatch, self.unit, self.sequence_length = minibatch, unit, sequence_length
        self.max_grad_norm, self.lr_schedule = max_grad_norm, lr_schedule
        self.updates = self.trained_steps = 0
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._figures: dict[str, list[Tensor]] = {}  # of each update in the latest iteration

    def _schedule_lr(self, progress: float) -> None:
        for options in self.optimizer.param_groups:
            initial = options.setdefault("initial_lr", options["lr"])
            if self.lr_schedule != "constant":
                options["lr"] = initial * _SCHEDULES[self.lr_schedule](progress)

    def _note(self, figures: Mapping[str, Tensor]) -> None:
        for key, figure in figures.items():
            self._figures.setdefault(key, []).append(figure)

    def _apply_gradients(self) -> None:
        self.optimizer.step()
        self.updates += 1

    def _totals(self) -> dict[str, int]:
        return {"trained_steps": self.trained_steps, "updates": self.updates}

    def metrics(self) -> dict[str, float]:
        """The running totals, the learning rate, and the loss's means in the latest iteration."""
        result = {**self._totals(), "lr": self.optimizer.param_groups[0]["lr"]}
        if self._figures:
            means = torch.stack([torch.stack(row).mean() for row in self._figures.values()])
            result.update(zip(self._figures, means.tolist(), strict=True))
        return result

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), **self._totals()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state_dict["optimizer"]))
        for name in self._totals():
            setattr(self, name, state_dict[name])


class Learner(BaseLearner):
    """How one group learns on-policy: its loss, its optimiser and its use of each batch.

    Args:
        loss: the group's loss.
        optimizer: holds the loss's parameters.
        epochs: passes over each batch.
        minibatch: the size of an update, in `unit`.
        unit: `"env_steps"`, or `"agent_steps"`: the valid ones of this group and those tied to it.
        remainder: as for `minibatches`. Dropped steps are counted in the metrics.
        sequence_length: with memory, the most steps that gradients flow back through.
        max_grad_norm: the norm to which gradients are clipped, if any.
        target_kl: skip a batch's remaining epochs once an epoch's mean KL exceeds this.
        lr_schedule: `"constant"`, or `"linear"` or `"cosine"` decay to 0 over the run.

    Attributes:
        updates: optimiser steps so far.
        trained_steps: valid agent steps trained on so far, counting each use.
        dropped_steps: valid agent steps that epochs have skipped as their remainder.
    """

    def __init__(
        self,
        loss: MAPPOLoss,
        optimizer: Optimizer,
        *,
        epochs: int,
        minibatch: int,
        unit: str = "env_steps",
        remainder: str = "spread",
        sequence_length: int = 16,
        max_grad_norm: float | None = 1.0,
        target_kl: float | None = None,
        lr_schedule: str = "constant",
    ) -> None:
        super().__init__(
            loss, optimizer, minibatch, unit, sequence_length, max_grad_norm, lr_schedule
        )
        check_range("epochs", epochs, 1)
        check_choice("remainder", remainder, REMAINDERS)
        check_range("target_kl", target_kl, 0)
        self.epochs, self.remainder, self.target_kl = epochs, remainder, target_kl
        self.dropped_steps = 0

    def _totals(self) -> dict[str, int]:
        return super()._totals() | {"dropped_steps": self.dropped_steps}
