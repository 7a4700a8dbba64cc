"""What on-policy and off-policy updates share, inside TorchRL's Trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.trainers import OptimizationStepper, Trainer

from tdmarl._compile import Speed
from tdmarl.collectors import Quota, check_finite
from tdmarl.errors import UsageError
from tdmarl.trainers._cohort import TIED, Cohort, cohorts
from tdmarl.trainers._gradients import Gradients, Terms

# A minibatch, and the function that trains on it and returns the loss.
Update = tuple[TensorDictBase, Callable[[TensorDictBase], Tensor]]


class Stepper(OptimizationStepper):
    """Takes in every batch, and makes the updates that are due whenever the Trainer trains."""

    def __init__(self, learners: Sequence[Any], speed: Speed) -> None:
        self._cohorts, self._speed = cohorts(learners), speed
        self._gradients = {c: Gradients(c, self._terms, speed) for c in self._cohorts}
        self.learners = {learner.loss.group: learner for learner in learners}
        self.losses = nn.ModuleList(learner.loss for learner in learners)
        self._due: Iterator[Update] = iter(())

    def _receive(self, batch: TensorDictBase) -> None:
        raise NotImplementedError

    def _terms(self, losses: Mapping[str, Any], rows: TensorDictBase, *options: Any) -> Terms:
        raise NotImplementedError

    def _updates(self) -> Iterator[Update]:
        """The caller makes each update before it asks for the next."""
        raise NotImplementedError

    def register(self, trainer: Trainer, name: str = "optimization_stepper") -> None:
        if trainer.optim_steps_per_batch is not None or trainer.num_epochs != 1:
            raise UsageError(
                "each learner says how much it trains; give the Trainer "
                "optim_steps_per_batch=None and no num_epochs"
            )
        self._check_ties(getattr(trainer.collector, "quotas", ()))
        super().register(trainer, name)
        # The Trainer would keep every batch's figures for good, and count one step too many.
        trainer.auto_log_optim_steps = False
        trainer.register_op("batch_process", self._check)
        trainer.register_op("pre_steps_log", self._start_iteration)  # after all batch_process hooks
        trainer.register_op("pre_epoch", self._start_training)
        trainer.register_op("process_optim_batch", self._next_minibatch)

    def _check_ties(self, quotas: Sequence[Quota]) -> None:
        for groups in (list(cohort.learners) for cohort in self._cohorts):
            if sum(not set(quota.groups).isdisjoint(groups) for quota in quotas) > 1:
                raise UsageError(
                    f"groups {groups} {TIED}; keep batch.lockstep true, list them in "
                    "batch.together, or detach the link"
                )

    def _is_due(self, cohort: Cohort) -> bool:
        waiting = getattr(self._trainer.collector, "waiting", ())
        return cohort.first.loss.group not in waiting or is_ending(self._trainer)

    def _check(self, batch: TensorDictBase) -> TensorDictBase:
        env = getattr(self._trainer.collector, "env", None)
        check_finite(batch, getattr(env, "group_map", {}), self._trainer.collected_frames)
        self._progress = self._trainer.collected_frames / self._trainer.total_frames
        return batch

    def _start_iteration(self, batch: TensorDictBase) -> None:
        for learner in self.learners.values():
            learner._figures = {}
            learner._schedule_lr(self._progress)
        self._receive(batch)

    def _start_training(self, batch: TensorDictBase) -> TensorDictBase:
        self._due = self._updates()
        return batch

    def _next_minibatch(self, batch: TensorDictBase) -> TensorDictBase:
        minibatch, self._update = next(self._due)  # to the Trainer, StopIteration ends the epoch
        return minibatch

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss=self._update(sub_batch))

    def metrics(self) -> dict[str, float]:
        """Every learner's metrics, as `GROUP/NAME`."""
        return {
            f"{group}/{name}": value
            for group, learner in self.learners.items()
            for name, value in learner.metrics().items()
        }

    def state_dict(self) -> dict[str, Any]:
        """The optimisers and counters. The weights are those of `losses`."""
        learners = {group: each.state_dict() for group, each in self.learners.items()}
        return {"learners": learners, "room": [each.room.size for each in self._gradients.values()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, learner in self.learners.items():
            learner.load_state_dict(state_dict["learners"][group])
        for gradients, size in zip(self._gradients.values(), state_dict["room"], strict=True):
            gradients.room.size = size


def is_ending(trainer: Trainer) -> bool:
    """Whether this iteration is known to be the last."""
    return trainer._stop_training or trainer.collected_frames >= trainer.total_frames
