"""Letting a CUDA graph hold an optimiser's step."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from tdmarl._utils import has_step_hooks


class CapturableAdam:
    """Outside `ready`, the optimiser is as its owner made it, with floats for learning rates."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._rates: dict[int, tuple[float, Tensor]] = {}

    @contextlib.contextmanager
    def ready(self) -> Iterator[Hashable | None]:
        """Gives a value that stays equal while steps launch the same work, or `None` if unknown."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if (
            type(optimizer) not in (Adam, AdamW)
            or has_step_hooks(optimizer)
            or not all(g["fused"] and isinstance(g["lr"], float) for g in groups)
        ):
            yield None
            return
        usual = [{name: group[name] for name in ("lr", "capturable")} for group in groups]
        names = "betas", "eps", "weight_decay", "amsgrad", "maximize"
        settings = repr([[group[name] for name in names] for group in groups])
        for number, group in enumerate(groups):
            group.update(lr=self._rate(number, group["lr"], group["params"][0]), capturable=True)
        try:
            with warnings.catch_warnings():  # of the first step, which isn't captured
                warnings.filterwarnings("ignore", ".*capturable=True")
                # Loading a state replaces its tensors.
                yield (
                    settings,
                    *(each["step"].untyped_storage() for each in optimizer.state.values() if each),
                )
        finally:
            for group, options in zip(groups, usual, strict=True):
                group.update(options)

    def _rate(self, number: int, value: float, like: Tensor) -> Tensor:
        before, tensor = self._rates.get(number) or (None, torch.zeros((), device=like.device))
        self._rates[number] = value, tensor
        return tensor if value == before else tensor.fill_(value)
