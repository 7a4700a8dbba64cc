"""Epochs of minibatches on fresh data."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from tdmarl import keys
from tdmarl._compile import Speed
from tdmarl._utils import pack, unpack
from tdmarl.comm_models import Actor, distributions
from tdmarl.data import MinibatchSampler, join, take, with_gaps
from tdmarl.masks import acting, groups_in
from tdmarl.trainers._advantages import Advantages
from tdmarl.trainers._cohort import Cohort
from tdmarl.trainers._gradients import Terms
from tdmarl.trainers._learner import Learner
from tdmarl.trainers._stepper import Stepper, Update, is_ending


class PPOStepper(Stepper):
    """Runs each group's epochs of minibatches on the batches that a `Trainer` collects.

    Give it to a `Trainer` with `optim_steps_per_batch=None` and `loss_module=stepper.losses`.
    A group that doesn't train on a batch, out of lockstep or under `TrainEvery`, keeps it for its
    next turn. Groups tied by shared parameters or a differentiable link share their minibatches.

    Args:
        learners: one for each group that learns.
        compile: run the advantages, and each update's gradients, as compiled graphs. The losses may
            then depend on no Python value that changes.
        precision: `"fp32"`, or `"bf16"` for the networks' matrix products.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> from tdmarl.comm_models import Critic
        >>> from tdmarl.losses import MAPPOLoss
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

    def __init__(
        self, learners: Sequence[Learner], *, compile: bool = False, precision: str = "fp32"
    ) -> None:
        super().__init__(learners, speed := Speed(compile, precision))
        self._advantages = {c: Advantages(c, speed) for c in self._cohorts}
        for cohort in self._cohorts:
            for option in ("epochs", "minibatch", "unit", "remainder"):
                cohort.agreed(option)
        self._kept: dict[Cohort, list[TensorDictBase]] = {cohort: [] for cohort in self._cohorts}

    def register(self, trainer: Trainer, name: str = "optimization_stepper") -> None:
        super().register(trainer, name)
        trainer.register_op("post_steps", self._keep)

    def _receive(self, batch: TensorDictBase) -> None:
        for batches in self._kept.values():
            batches.append(batch)

    def _keep(self) -> None:
        """Copy the latest batch if a group still needs it, before the collector overwrites it."""
        if unused := [batches for batches in self._kept.values() if batches]:
            copy = unused[0][-1].clone()
            for batches in unused:
                batches[-1] = copy

    def state_dict(self) -> dict[str, Any]:
        steps = [each.room.size for each in self._advantages.values()]
        return super().state_dict() | {"kept": pack(list(self._kept.values())), "steps": steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        kept = unpack(state_dict["kept"], next(self.losses.parameters()).device)
        self._kept = dict(zip(self._cohorts, kept, strict=True))
        for advantages, size in zip(self._advantages.values(), state_dict["steps"], strict=True):
            advantages.room.size = size

    def _updates(self) -> Iterator[Update]:
        for cohort, batches in self._kept.items():
            if self._is_due(cohort):
                batch = join(batches)
                batches.clear()
                yield from self._train(cohort, batch)

    def _train(self, cohort: Cohort, batch: TensorDictBase) -> Iterator[Update]:
        learners, first = cohort.learners, cohort.first
        may_grow, gradients = not is_ending(self._trainer), self._gradients[cohort]
        self._advantages[cohort](batch, may_grow)
        rows = _without_needless_entries(batch, keep_masks=self._speed.compile)
        deck = MinibatchSampler(rows, list(learners), cohort.sequence_length)
        for _ in range(first.epochs):
            hands = deck.epoch(first.minibatch, first.unit, first.remainder)
            before = {group: len(each._figures.get("kl", ())) for group, each in learners.items()}
            for group, learner in learners.items():
                learner.dropped_steps += deck.acting[group] - sum(h.acting[group] for h in hands)
            if may_grow and self._speed.compile:
                sizes = [len(hand.items) for hand in hands]
                gradients.room.fit(max(sizes), varies=first.unit == "agent_steps")
            for hand in hands:
                if any(hand.acting.values()):
                    update = functools.partial(gradients.update, hand.acting, hand.present)
                    yield take(deck.items, hand.items), update
            if any(_moved_too_far(each, before[group]) for group, each in learners.items()):
                break
        cohort.update_normalization(deck.items)

    def _terms(self, losses: Mapping[str, Any], rows: TensorDictBase, *options: Any) -> Terms:
        actors = [loss.actor_network for loss in losses.values()]
        if len(actors) > 1 and all(isinstance(actor, Actor) for actor in actors):
            dists = distributions(actors, rows)
            return {group: loss(rows, dists[group]) for group, loss in losses.items()}
        return {group: loss(rows) for group, loss in losses.items()}


def _moved_too_far(learner: Learner, since: int) -> bool:
    kl = learner._figures.get("kl", [])[since:]
    return bool(learner.target_kl is not None and kl and torch.stack(kl).mean() > learner.target_kl)


def _without_needless_entries(batch: TensorDictBase, *, keep_masks: bool) -> TensorDictBase:
    """Drops what follows a step, and the masks of groups that are always complete."""
    groups = groups_in(batch)
    gaps = groups if keep_masks else with_gaps((g, acting(batch.get(g))) for g in groups)
    needless = [(g, key) for g in groups if g not in gaps for key in (keys.ALIVE, keys.MASK)]
    return batch.exclude(
        keys.NEXT, "collector", *needless, *((g, keys.NEXT_MEMORY) for g in groups)
    )
