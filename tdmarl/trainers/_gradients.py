"""From a minibatch to clipped gradients, eagerly or by one compiled graph."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils import get_total_norm

from tdmarl import keys
from tdmarl._compile import Compiled, Speed, is_tracing
from tdmarl.data import mark_idle, take
from tdmarl.masks import blank
from tdmarl.trainers._cohort import Cohort

Terms = Mapping[str, TensorDictBase]  # each group's loss terms and figures

_SPARE = 1.25


class Room:
    """The fixed size that rows are padded to. It only grows, and then leaves some to spare."""

    def __init__(self) -> None:
        self.size = 0

    def fit(self, size: int, *, varies: bool) -> None:
        if size > self.size:
            self.size = math.ceil(size * _SPARE) if varies or self.size else size


class Gradients:
    """Trains a cohort on minibatches.

    One that doesn't fit the `room`, or in which one of the groups doesn't act, runs eagerly: such
    cases are rare, and each would need a graph of its own.
    """

    def __init__(self, cohort: Cohort, terms: Callable[..., Terms], speed: Speed) -> None:
        self._cohort, self._terms, self._speed, self.room = cohort, terms, speed, Room()
        self._compiled = Compiled(self._compute, "the update") if speed.compile else None

    def update(
        self,
        acting: Mapping[str, int],
        present: Mapping[str, int],
        rows: TensorDictBase,
        *options: Hashable,
    ) -> Tensor:
        """One optimiser step. Returns the loss. `rows` get any `td_error` that it gives."""
        learners, size = self._cohort.learners, len(rows)
        groups = tuple(group for group in learners if acting[group])
        results: Mapping[Any, Tensor]
        if self._compiled is None or size > self.room.size or len(groups) < len(learners):
            results = self._compute(rows, groups, *options)
        else:
            results = self._compiled(_padded(rows, self.room.size), groups, *options)
        figures: dict[str, dict[str, Tensor]] = {group: {} for group in learners}
        for group, learner in learners.items():
            for number, parameter in enumerate(learner._parameters):
                parameter.grad = results.get((group, number))
        for (group, name), value in results.items():
            if name == keys.TD_ERROR:
                rows.set((group, name), value[:size])
            elif group is not None and isinstance(name, str):
                figures[group][name] = value
        self._cohort.step(figures, acting, present)
        return results[None, "loss"]

    def _compute(
        self, rows: TensorDictBase, groups: tuple[str, ...], *options: Hashable
    ) -> dict[Any, Tensor]:
        """By group and name the figures, and by group and number each parameter's gradient."""
        learners, rows = self._cohort.learners, rows.copy() if is_tracing() else rows
        with self._speed.autocast(rows.device):
            terms = self._terms({group: learners[group].loss for group in groups}, rows, *options)
        results: dict[Any, Any] = {(g, k): v for g, each in terms.items() for k, v in each.items()}
        total = torch.stack([v for (_, key), v in results.items() if key.startswith("loss_")]).sum()
        trained: dict[Any, Any] = {
            (group, number): parameter
            for group, learner in learners.items()
            for number, parameter in enumerate(learner._parameters)
            if parameter.requires_grad and total.requires_grad
        }
        found = trained and torch.autograd.grad(total, list(trained.values()), allow_unused=True)
        for group, learner in learners.items():
            pairs = zip(trained, found, strict=True)
            own = {key: grad for key, grad in pairs if key[0] == group and grad is not None}
            norm, clipped = _clipped(list(own.values()), learner.max_grad_norm, total)
            results |= dict(zip(own, clipped, strict=True)) | {(group, "grad_norm"): norm}
            if (error := rows.get((group, keys.TD_ERROR), None)) is not None:
                results[group, keys.TD_ERROR] = error
        results[None, "loss"] = total
        return {key: v.detach() if v.requires_grad else v for key, v in results.items()}


def _clipped(grads: list[Tensor], limit: float | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Their norm, and copies that are scaled down to `limit`."""
    if not grads:
        return like.new_zeros(()), []
    norm = get_total_norm(grads, foreach=not is_tracing())
    scale = like.new_ones(()) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
    # A fused optimiser needs a gradient to be laid out like its parameter.
    grads = [grad.contiguous() for grad in grads]
    if is_tracing():
        return norm, [grad * scale for grad in grads]
    return norm, list(torch._foreach_mul(grads, scale))


def _padded(rows: TensorDictBase, size: int) -> TensorDictBase:
    if len(rows) == size:
        return rows
    index = torch.arange(size, device=rows.device)
    longer = take(rows, index.clamp(max=len(rows) - 1))
    real = index < len(rows)
    mark_idle(longer, ~real.view(-1, *[1] * (rows.ndim - 1)).expand(longer.shape))
    if keys.WEIGHT in longer:
        longer.set(keys.WEIGHT, blank(longer.get(keys.WEIGHT), real))
    return longer
