"""One group's part of a plan. `steps` and `per_batch` count steps of all envs together."""

import math
from dataclasses import dataclass

from tdmarl._optimization import TiedGroups
from tdmarl.data import even_length, even_sizes, minibatch_count
from tdmarl.errors import check_range
from tdmarl.trainers._trial import Trial

_FATE = {
    "spread": "spread evenly",
    "keep": "in a small one",
    "drop": "dropped",
    "refuse": "refused",
}


@dataclass(frozen=True)
class GroupPlan:
    """One group's counts. `minibatch`, `remainder` and `even_sizes` are in `unit`."""

    env_steps_per_batch: int
    agent_steps_per_batch: int
    batches: int
    rows_per_update: int
    unit: str
    minibatch: int
    updates_per_batch: float
    updates: int
    uses_per_sample: float

    def __str__(self) -> str:
        return (
            f"  batch        {self.env_steps_per_batch:,} env steps, "
            f"{self.agent_steps_per_batch:,} agent steps; {self.batches:,} in all"
        )


@dataclass(frozen=True)
class EpochPlan(GroupPlan):
    minibatches: int
    remainder: int
    remainder_is: str
    even_sizes: list[int]

    def __str__(self) -> str:
        unit = self.unit.replace("_", " ")
        over = f"{self.remainder:,} left over, {self.remainder_is}"
        if self.even_sizes:
            over += f"; {' or '.join(f'{n:,}' for n in self.even_sizes)} would divide evenly"
        return (
            f"{super().__str__()}\n"
            f"  minibatches  {self.minibatches:,} of {self.minibatch:,} {unit}; "
            f"{over if self.remainder else 'none left over'}\n"
            f"  updates      {self.updates_per_batch:,} per batch, {self.updates:,} in all; "
            f"each sample is used {self.uses_per_sample} times"
        )


def plan_batches(
    tied: TiedGroups, trial: Trial, per_batch: int, steps: int
) -> dict[str, GroupPlan]:
    """For an algorithm whose update isn't known, as if it took one step on each batch."""
    rows, batches = per_batch * trial.envs, -(-steps // per_batch)
    return {
        group: GroupPlan(
            env_steps_per_batch=rows,
            agent_steps_per_batch=round(rows * trial.acting[group]),
            batches=batches,
            rows_per_update=rows,
            unit="env_steps",
            minibatch=rows,
            updates_per_batch=1,
            updates=batches,
            uses_per_sample=1,
        )
        for group in tied.groups
    }


def plan_epochs(tied: TiedGroups, trial: Trial, per_batch: int, steps: int) -> dict[str, EpochPlan]:
    first = tied.first
    per_row = sum(trial.acting[g] for g in tied.groups) if first.unit == "agent_steps" else 1

    def minibatches(steps: int) -> int:
        length = even_length(steps, tied.sequence_length or 1)
        total, items = round(steps * trial.envs * per_row), trial.envs * -(-steps // length)
        # Only a remainder that is certain is refused now.
        remainder = first.remainder if trial.fixed or first.remainder == "keep" else "spread"
        return min(items, minibatch_count(total, first.minibatch, remainder, first.unit))

    full, last = divmod(steps, per_batch)
    total = round(per_batch * trial.envs * per_row)
    return {
        group: EpochPlan(
            env_steps_per_batch=per_batch * trial.envs,
            agent_steps_per_batch=round(per_batch * trial.envs * trial.acting[group]),
            batches=full + bool(last),
            rows_per_update=per_batch * trial.envs // minibatches(per_batch),
            unit=first.unit,
            minibatch=min(first.minibatch, total),
            minibatches=minibatches(per_batch),
            remainder=total % first.minibatch if total > first.minibatch else 0,
            remainder_is=_FATE[first.remainder],
            even_sizes=even_sizes(total, first.minibatch),
            updates_per_batch=first.passes() * minibatches(per_batch),
            updates=first.passes() * (full * minibatches(per_batch) + (last and minibatches(last))),
            uses_per_sample=first.passes(),
        )
        for group in tied.groups
    }


@dataclass(frozen=True)
class ReplayPlan(GroupPlan):
    env_steps_per_update: float

    def __str__(self) -> str:
        every, uses = self.env_steps_per_update, self.uses_per_sample
        size = f"{self.minibatch:,} {self.unit.replace('_', ' ')}"
        rate = f": one update of {size} per {_rounded(every)} env steps" if uses else ""
        return (
            f"{super().__str__()}\n"
            f"  replay       each collected step is trained on about {_rounded(uses)} times{rate}\n"
            f"  updates      {_rounded(self.updates_per_batch)} per batch after the warm-up, "
            f"{self.updates:,} in all"
        )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def plan_replay(
    tied: TiedGroups, trial: Trial, per_batch: int, steps: int, warmup: int
) -> dict[str, ReplayPlan]:
    first, batch = tied.first, per_batch * trial.envs
    check_range("off-policy sequence_length", tied.sequence_length, 1)
    per_row = sum(trial.acting[g] for g in tied.groups) if first.unit == "agent_steps" else 1
    rows = math.ceil(first.minibatch / max(per_row, 1 / trial.steps))
    batches, idle_batches = -(-steps // per_batch), -(-warmup // batch)
    if first.updates_per_batch is not None:
        ratio = first.updates_per_batch * rows / batch
        updates = first.updates_per_batch * max(0, batches - idle_batches)
    else:
        ratio = first.replay_ratio
        owed = ratio * max(0, steps * trial.envs - idle_batches * batch)
        # An update is made once `minibatch` is owed, and pays for its whole rows.
        updates = max(
            0, math.floor((owed - first.minibatch / max(per_row, 1e-9)) / rows + 1e-9) + 1
        )
    return {
        group: ReplayPlan(
            env_steps_per_batch=batch,
            agent_steps_per_batch=round(batch * trial.acting[group]),
            batches=batches,
            rows_per_update=rows,
            unit=first.unit,
            minibatch=first.minibatch,
            updates_per_batch=ratio * batch / rows,
            updates=updates,
            uses_per_sample=ratio,
            env_steps_per_update=rows / ratio if ratio else 0,
        )
        for group in tied.groups
    }
