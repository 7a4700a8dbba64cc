"""Epochs of minibatches on fresh data."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.trainers import Trainer

from tdmarl import keys
from tdmarl._masks import acting, groups_in
from tdmarl._saved import pack, unpack
from tdmarl.collectors._counts import with_gaps
from tdmarl.collectors._joining import join
from tdmarl.collectors._minibatches import Deck, Hand, take
from tdmarl.comm_models import Actor
from tdmarl.comm_models._actor import distributions
from tdmarl.trainers._cohort import Cohort
from tdmarl.trainers._learner import Learner
from tdmarl.trainers._stepper import Stepper, Update


class PPOStepper(Stepper):
    """Runs each group's epochs of minibatches on the batches that a `Trainer` collects.

    Give it to a `Trainer` with `optim_steps_per_batch=None` and `loss_module=stepper.losses`.
    A group that doesn't train on a batch, out of lockstep or under `TrainEvery`, keeps it for its
    next turn. Groups tied by shared parameters or a differentiable link share their minibatches.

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

    def __init__(self, learners: Sequence[Learner]) -> None:
        super().__init__(learners)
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
        return super().state_dict() | {"kept": pack(list(self._kept.values()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        kept = unpack(state_dict["kept"], next(self.losses.parameters()).device)
        self._kept = dict(zip(self._cohorts, kept, strict=True))

    def _updates(self) -> Iterator[Update]:
        for cohort, batches in self._kept.items():
            if self._is_due(cohort):
                batch = join(batches)
                batches.clear()
                yield from self._train(cohort, batch)

    def _train(self, cohort: Cohort, batch: TensorDictBase) -> Iterator[Update]:
        learners, first = cohort.learners, cohort.first
        for learner in learners.values():
            learner.loss.compute_advantages(batch)
        deck = Deck(_without_needless_entries(batch), list(learners), cohort.sequence_length)
        for _ in range(first.epochs):
            hands = deck.epoch(first.minibatch, first.unit, first.remainder)
            before = {group: len(each._figures.get("kl", ())) for group, each in learners.items()}
            for group, learner in learners.items():
                learner.dropped_steps += deck.acting[group] - sum(h.acting[group] for h in hands)
            for hand in hands:
                if any(hand.acting.values()):
                    yield take(deck.items, hand.items), functools.partial(_update, cohort, hand)
            if any(_moved_too_far(each, before[group]) for group, each in learners.items()):
                break
        cohort.update_normalization(deck.items)


def _update(cohort: Cohort, hand: Hand, minibatch: TensorDictBase) -> Tensor:
    losses = {group: each.loss for group, each in cohort.learners.items() if hand.acting[group]}
    actors = [loss.actor_network for loss in losses.values()]
    if len(actors) > 1 and all(isinstance(actor, Actor) for actor in actors):
        dists = distributions(actors, minibatch)
        terms = {group: loss(minibatch, dists[group]) for group, loss in losses.items()}
    else:
        terms = {group: loss(minibatch) for group, loss in losses.items()}
    return cohort.update(terms, hand.acting, hand.present)


def _moved_too_far(learner: Learner, since: int) -> bool:
    kl = learner._figures.get("kl", [])[since:]
    return bool(learner.target_kl is not None and kl and torch.stack(kl).mean() > learner.target_kl)


def _without_needless_entries(batch: TensorDictBase) -> TensorDictBase:
    """Drops what follows a step, and the masks of groups that are always complete."""
    groups = groups_in(batch)
    gaps = with_gaps((g, acting(batch.get(g))) for g in groups)
    needless = [(g, key) for g in groups if g not in gaps for key in (keys.ALIVE, keys.MASK)]
    return batch.exclude(
        keys.NEXT, "collector", *needless, *((g, keys.NEXT_MEMORY) for g in groups)
    )
