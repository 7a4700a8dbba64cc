"""Letting a graph hold an optimiser's step."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from tdmarl._utils import has_step_hooks

_SETTINGS = "betas", "eps", "weight_decay", "amsgrad", "maximize"


class CapturableAdam:
    """Outside `ready`, the optimiser is as its owner made it, with floats for learning rates."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._rates: dict[int, tuple[float, Tensor]] = {}

    def version(self) -> Hashable | None:
        """Equal while steps launch the same work, or `None` if that is unknown.

        It brings the tensors of the learning rates up to date.
        """
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if (
            type(optimizer) not in (Adam, AdamW)
            or has_step_hooks(optimizer)
            or not all(g["fused"] and isinstance(g["lr"], float) for g in groups)
        ):
            return None
        for number, group in enumerate(groups):
            zero = None, group["params"][0].new_zeros((), dtype=torch.float32)
            before, tensor = self._rates.get(number, zero)
            rate = group["lr"]
            self._rates[number] = rate, tensor if rate == before else tensor.fill_(rate)
        # Loading a state replaces its tensors.
        steps = (each["step"].untyped_storage() for each in optimizer.state.values() if each)
        return repr([[group[name] for name in _SETTINGS] for group in groups]), *steps

    @contextlib.contextmanager
    def ready(self) -> Iterator[Hashable | None]:
        """Gives the `version`. A CUDA graph may then hold the optimiser's own step."""
        if (version := self.version()) is None:
            yield None
            return
        groups = self._optimizer.param_groups
        usual = [{name: group[name] for name in ("lr", "capturable")} for group in groups]
        for number, group in enumerate(groups):
            group.update(lr=self._rates[number][1], capturable=True)
        try:
            with warnings.catch_warnings():  # of the first step, which isn't captured
                warnings.filterwarnings("ignore", ".*capturable=True")
                yield version
        finally:
            for group, options in zip(groups, usual, strict=True):
                group.update(options)

    @torch.no_grad()
    def step(self) -> None:
        """The optimiser's step as plain operators, which can be traced. Call `version` first."""
        state = self._optimizer.state
        for number, group in enumerate(groups := self._optimizer.param_groups):
            if any(p.grad is not None and not state[p] for g in groups for p in g["params"]):
                self._optimizer.step()  # which makes its state
                return
            own = [p for p in group["params"] if p.grad is not None]
            means, squares, highest, steps = (
                [state[p][name] for p in own if name in state[p]]
                for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
            )
            adam(
                *(own, [p.grad for p in own], means, squares, highest, steps),
                foreach=False,
                fused=False,
                differentiable=True,  # so that it reads no tensor
                lr=self._rates[number][1],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in (*_SETTINGS[1:], "decoupled_weight_decay")},
            )
