"""On-policy updates inside TorchRL's Trainer, with an optimiser and a schedule per group."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.trainers import OptimizationStepper, Trainer

from tdmarl import keys
from tdmarl._errors import UsageError, check_choice, check_range
from tdmarl._masks import acting, groups_in
from tdmarl.collectors._collector import env_steps
from tdmarl.collectors._finite import check_finite
from tdmarl.collectors._minibatches import shuffled, take
from tdmarl.losses import MAPPOLoss

# The share of the initial learning rate, by the share of the run that is over.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class Learner:
    """How one group learns: its loss, its optimiser and its use of each batch.

    Args:
        loss: the group's loss.
        optimizer: holds the loss's parameters.
        epochs: passes over each batch.
        minibatch: env steps in an update.
        max_grad_norm: the norm to which gradients are clipped, if any.
        target_kl: skip a batch's remaining epochs once an epoch's mean KL exceeds this.
        lr_schedule: `"constant"`, or `"linear"` or `"cosine"` decay to 0 over the run.

    Attributes:
        updates: optimiser steps so far.
        trained_steps: valid agent steps trained on so far, counting each use.
    """

    def __init__(
        self,
        loss: MAPPOLoss,
        optimizer: Optimizer,
        *,
        epochs: int,
        minibatch: int,
        max_grad_norm: float | None = 1.0,
        target_kl: float | None = None,
        lr_schedule: str = "constant",
    ) -> None:
        check_range("epochs", epochs, 1)
        check_range("minibatch", minibatch, 1)
        check_range("max_grad_norm", max_grad_norm, 0)
        check_range("target_kl", target_kl, 0)
        check_choice("lr_schedule", lr_schedule, _SCHEDULES)
        self.loss, self.optimizer = loss, optimizer
        self.epochs, self.minibatch = epochs, minibatch
        self.max_grad_norm, self.target_kl, self.lr_schedule = max_grad_norm, target_kl, lr_schedule
        self.updates = self.trained_steps = 0
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._figures: list[dict[str, Tensor]] = []  # of each update on the latest batch

    def _minibatches(self, rows: TensorDictBase, progress: float) -> Iterator[TensorDictBase]:
        """The minibatches to train on. The caller updates on each before it asks for the next."""
        for options in self.optimizer.param_groups:
            initial = options.setdefault("initial_lr", options["lr"])
            if self.lr_schedule != "constant":
                options["lr"] = initial * _SCHEDULES[self.lr_schedule](progress)
        epochs = [shuffled(rows, self.minibatch) for _ in range(self.epochs)]
        self._figures = []
        for indices, counts in zip(epochs, self._count_samples(rows, epochs), strict=True):
            start = len(self._figures)
            for index, count in zip(indices, counts, strict=True):
                if count:  # with no samples, momentum alone would move the weights
                    self.trained_steps += count
                    yield take(rows, index)
            if self.target_kl is not None and (latest := self._figures[start:]):
                kl = torch.stack([figures["kl"] for figures in latest]).mean()
                if kl > self.target_kl:
                    return

    def _count_samples(
        self, rows: TensorDictBase, epochs: list[tuple[Tensor, ...]]
    ) -> list[list[int]]:
        """Valid agent steps in every minibatch of every epoch, in one read of the device."""
        agents = rows.get(self.loss.group)
        mask = acting(agents)
        if mask is None:
            return [[len(index) * agents.shape[-1] for index in epoch] for epoch in epochs]
        per_row = mask.sum(-1)
        counts = torch.stack([per_row[index].sum() for epoch in epochs for index in epoch])
        return counts.view(len(epochs), -1).tolist()

    def _update(self, minibatch: TensorDictBase) -> Tensor:
        terms = dict(self.loss(minibatch).items())
        total = torch.stack([term for key, term in terms.items() if key.startswith("loss_")]).sum()
        self.optimizer.zero_grad()
        total.backward()
        limit = math.inf if self.max_grad_norm is None else self.max_grad_norm
        terms["grad_norm"] = nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
        self.optimizer.step()
        self.updates += 1
        self._figures.append({key: term.detach() for key, term in terms.items()})
        return total.detach()

    def metrics(self) -> dict[str, float]:
        """The running totals, the learning rate, and the loss's means on the latest batch."""
        result = {
            "trained_steps": self.trained_steps,
            "updates": self.updates,
            "lr": self.optimizer.param_groups[0]["lr"],
        }
        if self._figures:
            table = torch.stack([torch.stack(list(row.values())) for row in self._figures])
            result.update(zip(self._figures[0], table.mean(0).tolist(), strict=True))
        return result


class PPOStepper(OptimizationStepper):
    """Runs each group's epochs of minibatches on every batch that a `Trainer` collects.

    Give it to a `Trainer` with `optim_steps_per_batch=None` and `loss_module=stepper.losses`.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> from tdmarl.comm_models import Actor, Critic
        >>> env = make_env("vmas/balance", num_envs=8)
        >>> actor = Actor(env, "agents")
        >>> loss = MAPPOLoss(actor, Critic(env, "agents"), "agents")
        >>> learner = Learner(loss, torch.optim.Adam(loss.parameters()), epochs=3, minibatch=16)
        >>> stepper = PPOStepper([learner])
        >>> Trainer(
        ...     collector=Collector(env, actor, frames_per_batch=32), total_frames=64, frame_skip=1,
        ...     loss_module=stepper.losses, optimization_stepper=stepper,
        ...     optim_steps_per_batch=None, progress_bar=False,
        ... ).train()
        >>> learner.updates
        12
    """

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.learners = {learner.loss.group: learner for learner in learners}
        if len(self.learners) != len(learners) or not learners:
            raise UsageError("give the stepper exactly one learner for each group that learns")
        owners = Counter(id(p) for learner in learners for p in learner._parameters)
        if max(owners.values()) > 1:
            raise UsageError("a parameter is in two groups' optimisers; leave it in one of them")
        self.losses = nn.ModuleList(learner.loss for learner in learners)
        self._pending: Iterator[TensorDictBase] = iter(())
        self._active = learners[0]

    def register(self, trainer: Trainer, name: str = "optimization_stepper") -> None:
        if trainer.optim_steps_per_batch is not None or trainer.num_epochs != 1:
            raise UsageError(
                "each Learner sets its own epochs and minibatches; give the Trainer "
                "optim_steps_per_batch=None and no num_epochs"
            )
        super().register(trainer, name)
        # The Trainer would keep every batch's figures for good, and count one step too many.
        trainer.auto_log_optim_steps = False
        trainer.register_op("batch_process", self._check)
        trainer.register_op("pre_epoch", self._start_batch)
        trainer.register_op("process_optim_batch", self._next_minibatch)

    def _check(self, batch: TensorDictBase) -> TensorDictBase:
        env = getattr(self._trainer.collector, "env", None)
        check_finite(batch, getattr(env, "group_map", {}), self._trainer.collected_frames)
        return batch

    def _start_batch(self, batch: TensorDictBase) -> TensorDictBase:
        for learner in self.learners.values():
            learner.loss.compute_advantages(batch)
        trainer = self._trainer
        progress = (trainer.collected_frames - env_steps(batch)) / trainer.total_frames
        self._pending = self._schedule(_without_needless_entries(batch).reshape(-1), progress)
        return batch

    def _schedule(self, rows: TensorDictBase, progress: float) -> Iterator[TensorDictBase]:
        for learner in self.learners.values():
            self._active = learner
            yield from learner._minibatches(rows, progress)
        for module in self.losses.modules():
            if update := getattr(module, "update_normalization", None):
                update(rows)

    def _next_minibatch(self, batch: TensorDictBase) -> TensorDictBase:
        return next(self._pending)  # the Trainer takes StopIteration as the end of the batch

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss=self._active._update(sub_batch))

    def metrics(self) -> dict[str, float]:
        """Every learner's metrics, as `GROUP/NAME`."""
        return {
            f"{group}/{name}": value
            for group, learner in self.learners.items()
            for name, value in learner.metrics().items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            group: {
                "optimizer": learner.optimizer.state_dict(),
                "updates": learner.updates,
                "trained_steps": learner.trained_steps,
            }
            for group, learner in self.learners.items()
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, learner in self.learners.items():
            state = state_dict[group]
            learner.optimizer.load_state_dict(state["optimizer"])
            learner.updates, learner.trained_steps = state["updates"], state["trained_steps"]


def _without_needless_entries(batch: TensorDictBase) -> TensorDictBase:
    """Drops `next`, and the masks of groups that are always complete: none means the same."""
    masked = [(g, mask) for g in groups_in(batch) if (mask := acting(batch.get(g))) is not None]
    complete = torch.stack([mask.all() for _, mask in masked]).tolist() if masked else []
    needless = [
        (name, key)
        for (name, _), is_complete in zip(masked, complete, strict=True)
        if is_complete
        for key in (keys.ALIVE, keys.MASK)
    ]
    return batch.exclude(keys.NEXT, "collector", *needless)
