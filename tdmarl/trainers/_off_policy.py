"""Updates from replay, at an exact ratio to what is collected."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from tdmarl._compile import Speed
from tdmarl.comm_models import burn_in
from tdmarl.data import Draw, Replay, count
from tdmarl.errors import UsageError, check_range
from tdmarl.losses import TDLoss
from tdmarl.trainers._cohort import Cohort
from tdmarl.trainers._gradients import Terms
from tdmarl.trainers._learner import BaseLearner
from tdmarl.trainers._stepper import Stepper, Update

_ROUNDING = 1e-9


class ReplayLearner(BaseLearner):
    """How one group learns off-policy.

    Args:
        loss: the group's `QLoss`, `SACLoss` or `DDPGLoss`.
        optimizer: holds the loss's parameters.
        minibatch: the size of an update, in `unit`.
        replay_ratio: valid agent steps trained on, for each one collected after the warm-up.
        updates_per_batch: a fixed count for each collected batch, in place of `replay_ratio`.
        unit: `"env_steps"`, or `"agent_steps"`: the valid ones of this group and those tied to it.
        sequence_length: with memory, the steps of a window that are trained on.
        burn_in: with memory, the steps before them that refresh it.
        target_every: copy the networks to their targets at every so many updates, in place of the
            loss's `tau`.
        exploration: for an actor that has one, its first and last value.
        exploration_share: the share of the run in which it goes from one to the other.
        max_grad_norm, lr_schedule: as for `Learner`.

    Attributes:
        updates: optimiser steps so far.
        trained_steps: valid agent steps trained on so far, counting each use.
        steps_after_warmup: valid agent steps collected since the warm-up.
    """

    def __init__(
        self,
        loss: TDLoss,
        optimizer: Optimizer,
        *,
        minibatch: int,
        replay_ratio: float | None = None,
        updates_per_batch: int | None = None,
        unit: str = "env_steps",
        sequence_length: int = 16,
        burn_in: int = 4,
        target_every: int | None = None,
        exploration: tuple[float, float] = (1.0, 0.05),
        exploration_share: float = 0.2,
        max_grad_norm: float | None = 10.0,
        lr_schedule: str = "constant",
    ) -> None:
        super().__init__(
            loss, optimizer, minibatch, unit, sequence_length, max_grad_norm, lr_schedule
        )
        if (replay_ratio is None) == (updates_per_batch is None):
            raise UsageError(
                "replay_ratio and updates_per_batch both say how much to train; give one"
            )
        check_range("replay_ratio", replay_ratio, 0)
        check_range("updates_per_batch", updates_per_batch, 0)
        check_range("burn_in", burn_in, 0)
        check_range("target_every", target_every, 1)
        check_range("exploration_share", exploration_share, 0, 1)
        for value in exploration:
            check_range("exploration", value, 0)
        self.replay_ratio, self.updates_per_batch = replay_ratio, updates_per_batch
        self.burn_in, self.target_every = burn_in, target_every
        self.exploration, self.exploration_share = exploration, exploration_share
        self.steps_after_warmup = self.batches_after_warmup = 0
        self._explore(0)

    def _explore(self, progress: float) -> None:
        first, last = self.exploration
        done = progress / self.exploration_share if progress < self.exploration_share else 1
        if (amount := getattr(self.loss.actor_network, "exploration", None)) is not None:
            amount.fill_(first + done * (last - first))

    def _apply_gradients(self) -> None:
        super()._apply_gradients()
        every = self.target_every
        self.loss.update_targets(None if every is None else float(self.updates % every == 0))

    def _totals(self) -> dict[str, int]:
        return super()._totals() | {
            "steps_after_warmup": self.steps_after_warmup,
            "batches_after_warmup": self.batches_after_warmup,
        }

    def metrics(self) -> dict[str, float]:
        result = super().metrics()
        del result["batches_after_warmup"]
        result["replay_ratio"] = self.trained_steps / (self.steps_after_warmup or float("nan"))
        if self.replay_ratio is not None:
            result["replay_ratio_asked"] = self.replay_ratio
        if (amount := getattr(self.loss.actor_network, "exploration", None)) is not None:
            result["exploration"] = float(amount)
        return result


class ReplayStepper(Stepper):
    """Puts a `Trainer`'s batches into `replay`, and makes the updates that each group is owed.

    It is used like `PPOStepper`. What is owed is a running total, so fractions carry over.

    Args:
        learners: one for each group that learns.
        replay: shared by all groups, each with its own priorities.
        warmup: the env steps to collect before any batch earns updates.
        compile, precision: as for `PPOStepper`.

    Examples:
        >>> import torch
        >>> from torchrl.trainers import Trainer
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> from tdmarl.comm_models import QActor
        >>> from tdmarl.losses import QLoss
        >>> env = make_env("gym/CartPole-v1")
        >>> loss = QLoss(actor := QActor(env, "agents"))
        >>> optimizer = torch.optim.Adam(loss.parameters())
        >>> learner = ReplayLearner(loss, optimizer, minibatch=256, replay_ratio=8)
        >>> stepper = ReplayStepper([learner], Replay(1000))
        >>> Trainer(
        ...     collector=Collector(env, actor, frames_per_batch=1), total_frames=96, frame_skip=1,
        ...     loss_module=stepper.losses, optimization_stepper=stepper,
        ...     optim_steps_per_batch=None, progress_bar=False,
        ... ).train()
        >>> learner.updates
        3
    """

    def __init__(
        self,
        learners: Sequence[ReplayLearner],
        replay: Replay,
        *,
        warmup: int = 0,
        compile: bool = False,
        precision: str = "fp32",
    ) -> None:
        super().__init__(learners, Speed(compile, precision))
        check_range("warmup", warmup, 0)
        for cohort in self._cohorts:
            for option in ("replay_ratio", "updates_per_batch", "minibatch", "unit", "burn_in"):
                cohort.agreed(option)
        self.replay, self.warmup = replay, warmup

    def _receive(self, batch: TensorDictBase) -> None:
        trainer = self._trainer
        steps, by_group = count(batch, self.learners)
        self.replay.extend(batch)
        for group, learner in self.learners.items():
            learner._explore(trainer.collected_frames / trainer.total_frames)
            if trainer.collected_frames - steps >= self.warmup:
                learner.steps_after_warmup += by_group[group]
                learner.batches_after_warmup += 1
        for cohort in self._cohorts:
            cohort.update_normalization(batch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self.replay.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.replay.load_state_dict(state_dict["replay"], next(self.losses.parameters()).device)

    def _updates(self) -> Iterator[Update]:
        for cohort in filter(self._is_due, self._cohorts):
            first, groups = cohort.first, list(cohort.learners)
            n_steps = max(each.loss.n_steps for each in cohort.learners.values())
            length, burn = (
                (cohort.sequence_length, first.burn_in) if cohort.sequence_length else (1, 0)
            )
            actors = [each.loss.actor_network for each in cohort.learners.values()]
            while self._is_owed(cohort):
                sizes = first.minibatch, groups, first.unit, n_steps, length, burn
                draw = self.replay._draw(*sizes, lean=not self._speed.compile)
                if any(draw.acting[group] for group in groups):
                    update = functools.partial(self._train, cohort, draw, length)
                    yield burn_in(actors, draw.windows, burn), update

    def _is_owed(self, cohort: Cohort) -> bool:
        """Whether the cohort has earned one more minibatch of the usual size."""
        first, learners = cohort.first, cohort.learners.values()
        if not (per_row := self.replay.agents_per_row(list(cohort.learners))):
            return False
        if first.replay_ratio is None:
            made = max(each.updates for each in learners)
            return made < first.updates_per_batch * first.batches_after_warmup
        owed = sum(first.replay_ratio * e.steps_after_warmup - e.trained_steps for e in learners)
        usual = first.minibatch * (per_row if first.unit == "env_steps" else 1)
        return owed >= usual * (1 - _ROUNDING)

    def _train(self, cohort: Cohort, draw: Draw, steps: int, windows: TensorDictBase) -> Tensor:
        gradients = self._gradients[cohort]
        if self._speed.compile:
            gradients.room.fit(len(windows), varies=steps > 1 or cohort.first.unit != "env_steps")
        phase = tuple(each.loss._phase() for each in cohort.learners.values())
        total = gradients.update(draw.acting, draw.present, windows, steps, phase)
        self.replay.update_priority(windows, list(cohort.learners))
        return total

    def _terms(self, losses: Mapping[str, Any], rows: TensorDictBase, *options: Any) -> Terms:
        return {group: loss(rows, options[0]) for group, loss in losses.items()}
