"""From a minibatch to an optimiser step, eagerly or by one compiled graph."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.nn.utils.rnn import pad_sequence

from tdmarl import _ranks as ranks
from tdmarl import keys
from tdmarl._compile import (
    Compiled,
    Loop,
    Replayed,
    Speed,
    can_replay,
    flat,
    is_tracing,
    lockstep,
    put,
    written,
)
from tdmarl._utils import described, foreach_mul
from tdmarl.algorithms._averaging import Averaging
from tdmarl.algorithms._capturable import CapturableAdam
from tdmarl.data import cut_off, mark_idle, padded, take
from tdmarl.errors import UsageError
from tdmarl.masks import blank

Metrics = dict[str, dict[str, Tensor]]  # by group and name

_SPARE = 1.25


class PaddedSize:
    """The fixed size that rows are padded to. It only grows, and then leaves some to spare."""

    def __init__(self) -> None:
        self.size = 0

    def fit(self, size: int, *, varies: bool) -> None:
        if size > self.size:
            self.size = math.ceil(size * _SPARE) if varies or self.size else size
            if lockstep() and self.size > size:  # runs share a kernel if they come to one size
                self.size = 1 << (self.size - 1).bit_length()


def parameters_of(algorithm: Any) -> list[Tensor]:
    return [p for group in algorithm.optimizer.param_groups for p in group["params"]]


class Gradients:
    """Steps the optimisers of tied algorithms. The gradients of each are clipped by their own norm.

    A compiled run pads its minibatches to one size. One that is larger in the last iteration, or in
    which one of the groups doesn't act, runs eagerly: each would need a graph of its own.

    Attributes:
        rows, steps: the sizes that minibatches, and the time of whole batches, are padded to.
        may_grow: whether those sizes may. A stepper clears it for a run's last iteration.
        memo: while the losses run, their `rows`, the `active` algorithms, and what those share.
    """

    def __init__(
        self, algorithms: Sequence[Any], networks: Sequence[nn.Module], speed: Speed
    ) -> None:
        self._algorithms = {each.group: each for each in algorithms}
        self._parameters = {each.group: parameters_of(each) for each in algorithms}
        self._networks, self.speed = networks, speed
        self.rows, self.steps, self.may_grow = PaddedSize(), PaddedSize(), True
        self.memo: dict[str, Any] = {}
        self._update = self._compiled(self._compute, "the update") if speed.compile else None
        self._averaging = Averaging(
            self._terms, self._raw, self._compiled if speed.compile else None
        )
        self._writers: dict[Any, Compiled] = {}
        self._replayed = Replayed("the update")
        self._loop = Loop("the update", fused_products=True)
        self._adams = {each.group: CapturableAdam(each.optimizer) for each in algorithms}

    def _compiled(self, function: Callable[..., Any], what: str) -> Compiled:
        algorithms = self._algorithms.values()
        return Compiled(
            function,
            what,
            tunable=lambda: [*algorithms, *(each.networks for each in algorithms)],
            watched=lambda: [module for root in self._networks for module in root.modules()],
        )

    def expect(self, rows: int, *, varies: bool) -> None:
        """Say how large the coming minibatches are, so that one graph does for them all."""
        if self.speed.compile and self.may_grow:
            self.rows.fit(rows, varies=varies)

    def __call__(
        self, rows: TensorDictBase, groups: tuple[str, ...], moved: tuple[str, ...]
    ) -> tuple[Tensor, Metrics]:
        """Step the `moved` groups on the loss of the `groups` that act.

        Returns that loss, and metrics by group. `rows` get any `td_error`.
        """
        size, update = len(rows), self._update
        self.expect(size, varies=False)
        results: Mapping[Any, Tensor]
        fits, is_usual = (
            update is not None and size <= self.rows.size,
            len(groups) == len(self._algorithms),
        )
        if ranks.size() > 1:
            own = _padded(rows, self.rows.size) if fits else rows
            mean = self._averaging(own, groups, is_usual=is_usual, fits=fits)
            results = self._step(self._clip(mean), moved)
        elif update is None or not (fits and is_usual):
            results = self._step(self._compute(rows, groups), moved)
        elif lockstep():
            whole = _padded(rows, self.rows.size).contiguous()  # so that all runs trace alike
            key = update.version(guards=True)
            results = self._step(self._loop.once(lambda: update(whole, groups), whole, key), moved)
        else:
            with contextlib.ExitStack() as stack:
                versions: list[Any] = [None]
                if can_replay(rows.device):
                    versions = [stack.enter_context(self._adams[g].ready()) for g in moved]
                    versions.append(update.version())
                results = self._replayed(
                    lambda rows: self._step(update(rows, groups), moved),
                    _padded(rows, self.rows.size),
                    None if None in versions else (*versions, moved),
                )
        for (group, name), value in results.items():
            if name == keys.TD_ERROR:
                rows.set((group, name), value[:size])
        return self._by_group(results)

    def _by_group(self, results: Mapping[Any, Tensor]) -> tuple[Tensor, Metrics]:
        metrics: Metrics = {group: {} for group in self._algorithms}
        for (group, name), value in results.items():
            if group is not None and name != keys.TD_ERROR:
                metrics[group][name] = value
        return results[None, "loss"], metrics

    def repeat(self, items: TensorDictBase, indices: list[Tensor]) -> tuple[Tensor, Metrics] | None:
        """In a lockstep, step all groups on each of `items[indices]`, with no Python in between.

        The results have a number for each step. `None` if the steps must be made one by one.
        """
        update, groups, lengths = self._update, tuple(self._algorithms), list(map(len, indices))

        def key() -> Hashable | None:
            assert update is not None
            versions = update.version(guards=True), *(x.version() for x in self._adams.values())
            return None if None in versions else versions

        if update is None or max(lengths) > self.rows.size or key() is None:
            return None
        if min(lengths) == self.rows.size:
            by_step = {"index": torch.stack(indices)}
        else:
            index = pad_sequence([*indices, indices[0].new_zeros(self.rows.size)], True, -1)[:-1]
            by_step = {"index": index.where(index >= 0, index[:, :1]), "real": index >= 0}

        def step(state: Any, given: Mapping[str, Tensor]) -> tuple[Any, dict[Any, Tensor]]:
            rows = take(items, given["index"])
            rows = _idle_unless(given["real"], rows) if "real" in given else rows
            return state, self._step(update(rows, groups), groups, traceable=True)

        return self._by_group(self._loop(step, flat(items), key, len(indices), by_step)[1])

    def _step(
        self, results: Mapping[Any, Tensor], moved: tuple[str, ...], *, traceable: bool = False
    ) -> dict[Any, Tensor]:
        """Uses the gradients among `results`, and returns the rest."""
        for group, parameters in self._parameters.items():
            for number, parameter in enumerate(parameters):
                parameter.grad = results.get((group, number))
        for group in moved:
            (self._adams[group] if traceable else self._algorithms[group].optimizer).step()
        return {key: value for key, value in results.items() if isinstance(key[1], str)}

    def _compute(self, rows: TensorDictBase, groups: tuple[str, ...]) -> dict[Any, Tensor]:
        """By group and name the metrics, and by group and number each parameter's gradient."""
        return self._clip(self._raw(rows, groups))

    def _terms(self, rows: TensorDictBase, groups: tuple[str, ...]) -> dict[Any, Tensor]:
        active = [self._algorithms[group] for group in groups]
        self.memo = {"rows": rows, "active": active}
        try:
            with self.speed.autocast(rows.device):
                terms = {each.group: checked_terms(each, rows) for each in active}
        finally:
            self.memo = {}
        return {(group, key): x for group, each in terms.items() for key, x in each.items()}

    def _raw(self, rows: TensorDictBase, groups: tuple[str, ...]) -> dict[Any, Tensor]:
        rows = rows.copy() if is_tracing() else rows
        results = self._terms(rows, groups)
        total = torch.stack([v for (_, key), v in results.items() if key.startswith("loss_")]).sum()
        trained: dict[Any, Any] = {
            (group, number): parameter
            for group, parameters in self._parameters.items()
            for number, parameter in enumerate(parameters)
            if parameter.requires_grad and total.requires_grad
        }
        found = trained and torch.autograd.grad(total, list(trained.values()), allow_unused=True)
        results |= {key: x for key, x in zip(trained, found, strict=True) if x is not None}
        for group, algorithm in self._algorithms.items():
            names = getattr(algorithm.loss_module, "tensor_keys", None)
            error = rows.get(getattr(names, "priority", (group, keys.TD_ERROR)), None)
            results |= {} if error is None else {(group, keys.TD_ERROR): error}
        results[None, "loss"] = total
        return {key: v.detach() if v.requires_grad else v for key, v in results.items()}

    def _clip(self, results: dict[Any, Tensor]) -> dict[Any, Tensor]:
        like = results[None, "loss"]
        for group, algorithm in self._algorithms.items():
            sets = {id(p): i for i, each in enumerate(algorithm.clipped_together()) for p in each}
            parts: dict[int | None, list[Any]] = {}
            for number, parameter in enumerate(self._parameters[group]):
                if (group, number) in results:
                    parts.setdefault(sets.get(id(parameter)), []).append((group, number))
            norms = []
            for part in parts.values():
                norm, clipped = _clipped([results[x] for x in part], algorithm.max_grad_norm, like)
                results |= dict(zip(part, clipped, strict=True))
                norms.append(norm)
            results[group, "grad_norm"] = torch.stack(norms or [like.new_zeros(())]).norm()
        return results

    @torch.no_grad()
    def annotate(self, function: Callable[[Any], Any], batch: TensorDictBase, varies: bool) -> None:
        """`function(batch)`, which only writes entries. `varies`: batches differ in length."""
        steps = batch.shape[-1]
        if self.speed.compile and self.may_grow:
            self.steps.fit(steps, varies=varies)
        if not self.speed.compile or steps > self.steps.size or batch.ndim != 2:
            with self.speed.autocast(batch.device):
                function(batch)
            return
        if function not in self._writers:
            entries = functools.partial(self._written, function)
            self._writers[function] = self._compiled(entries, function.__name__)
        whole = (
            batch if steps == self.steps.size else padded(cut_off(batch.clone()), self.steps.size)
        )
        write = functools.partial(writer := self._writers[function], whole)
        new = self._loop.once(write, whole, writer.version(guards=True)) if lockstep() else write()
        put(batch, {name: x[:, :steps] for name, x in new.items()})

    def _written(self, function: Callable[[Any], Any], batch: TensorDictBase) -> dict[Any, Tensor]:
        with self.speed.autocast(batch.device):
            return written(function, batch)


def checked_terms(algorithm: Any, rows: TensorDictBase) -> dict[str, Tensor]:
    """What an algorithm's loss gives, with a plain error if that isn't what a step needs."""
    terms, name = algorithm._terms(rows), f"{type(algorithm).__name__}.loss"
    if not isinstance(terms, TensorDictBase | Mapping):
        raise UsageError(
            f"{name} gave {described(terms)}; return a TensorDict, with entries loss_*"
        )
    entries = dict(terms.items())
    for key, value in entries.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UsageError(f"{name} gave {described(value)} as {key!r}; return a scalar tensor")
    if not any(key.startswith("loss_") for key in entries):
        raise UsageError(f"{name} gave {list(entries)}; name the entries to minimise loss_*")
    return {key: value.reshape(()) if value.ndim else value for key, value in entries.items()}


def _clipped(grads: list[Tensor], limit: float | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Their norm, and copies that are scaled down to `limit`."""
    norm = get_total_norm(grads, foreach=not is_tracing())
    scale = like.new_ones(()) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
    # A fused optimiser needs a gradient to be laid out like its parameter.
    grads = [grad.contiguous() for grad in grads]
    if is_tracing():
        return norm, [grad * scale for grad in grads]
    return norm, list(foreach_mul(grads, scale))


def _padded(rows: TensorDictBase, size: int) -> TensorDictBase:
    if len(rows) == size:
        return rows
    index = torch.arange(size, device=rows.device)
    return _idle_unless(index < len(rows), take(rows, index.clamp(max=len(rows) - 1)))


def _idle_unless(real: Tensor, rows: TensorDictBase) -> TensorDictBase:
    mark_idle(rows, ~real.view(-1, *[1] * (rows.ndim - 1)).expand(rows.shape))
    if keys.WEIGHT in rows:
        rows.set(keys.WEIGHT, blank(rows.get(keys.WEIGHT), real))
    return rows
