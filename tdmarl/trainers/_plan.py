"""What a run will collect and update, worked out before it starts."""

import math
from dataclasses import dataclass

from tdmarl._errors import UsageError
from tdmarl._ram import check_fits, readable
from tdmarl.collectors._budget import Quota, quotas
from tdmarl.collectors._minibatches import even_length
from tdmarl.collectors._split import even_sizes, minibatch_count
from tdmarl.envs._options import checked_device
from tdmarl.trainers._cohort import Cohort
from tdmarl.trainers._config import Config
from tdmarl.trainers._trial import Trial, run_trial

_COPIES_OF_A_BATCH = 3  # the collector's, the one cut into rows, and advantages and their inputs
_FATE = {
    "spread": "spread evenly",
    "keep": "in a small one",
    "drop": "dropped",
    "refuse": "refused",
}


@dataclass(frozen=True)
class GroupPlan:
    """One group's figures. `minibatch`, `remainder` and `even_sizes` are in `unit`."""

    env_steps_per_batch: int
    agent_steps_per_batch: int
    batches: int
    unit: str
    minibatch: int
    minibatches: int
    remainder: int
    remainder_is: str
    even_sizes: list[int]
    updates_per_batch: int
    updates: int
    uses_per_sample: int

    def __str__(self) -> str:
        unit = self.unit.replace("_", " ")
        over = f"{self.remainder:,} left over, {self.remainder_is}"
        if self.even_sizes:
            over += f"; {' or '.join(f'{n:,}' for n in self.even_sizes)} would divide evenly"
        return (
            f"  batch        {self.env_steps_per_batch:,} env steps, "
            f"{self.agent_steps_per_batch:,} agent steps; {self.batches:,} in all\n"
            f"  minibatches  {self.minibatches:,} of {self.minibatch:,} {unit}; "
            f"{over if self.remainder else 'none left over'}\n"
            f"  updates      {self.updates_per_batch:,} per batch, {self.updates:,} in all; "
            f"each sample is used {self.uses_per_sample} times"
        )


@dataclass(frozen=True)
class Plan:
    """`str` gives the summary. Counts are exact unless `estimate` is set."""

    envs: int
    env_steps: int
    groups: dict[str, GroupPlan]
    memory_bytes: int
    estimate: bool
    notes: list[str]

    def __str__(self) -> str:
        lines = [f"{self.env_steps:,} env steps in {self.envs:,} envs"]
        lines += [f"group {group}:\n{figures}" for group, figures in self.groups.items()]
        lines.append(f"memory: about {readable(self.memory_bytes)} for data and models")
        return "\n".join([*lines, *self.notes])


def plan(config: Config) -> Plan:
    """What `train` would do. Plays a few envs for a short time, and refuses what can't work.

    Examples:
        >>> figures = plan(Config(env="vmas/balance", frames=8192)).groups["agents"]
        >>> figures.agent_steps_per_batch, figures.updates
        (12288, 128)
    """
    trial = run_trial(config)
    shares = quotas(config.batch, trial.slots, trial.envs)
    trial.stepper._check_ties(shares)
    steps = -(-config.frames // trial.envs)
    groups: dict[str, GroupPlan] = {}
    for cohort in trial.stepper._cohorts:
        quota = next(q for q in shares if cohort.first.loss.group in q.groups)
        per_batch = _steps_per_batch(quota, trial) * config.train_every
        if config.batch.unit == "episodes":  # the last batch is whole too
            steps = max(steps, per_batch // config.train_every)
        groups |= _plan_cohort(cohort, trial, min(per_batch, steps), steps)
    rows = max(figures.env_steps_per_batch for figures in groups.values())
    memory = trial.weight_bytes + _COPIES_OF_A_BATCH * rows * trial.row_bytes
    memory += max(
        trial.activations[g] * f.env_steps_per_batch / f.minibatches for g, f in groups.items()
    )
    way_out = "lower batch.size, minibatch or num_envs"
    check_fits(memory, checked_device(config.device), "the run", way_out)
    doubts = _doubts(config, trial)
    notes = [f"These counts are an estimate: {'; '.join(doubts)}."] if doubts else []
    if any(config._for_group(group).target_kl is not None for group in groups):
        notes.append("target_kl may skip epochs.")
    if config.stop != type(config.stop)(window=config.stop.window):
        notes.append("A rule in stop may end the run sooner.")
    return Plan(trial.envs, steps * trial.envs, groups, int(memory), bool(doubts), notes)


def _steps_per_batch(quota: Quota, trial: Trial) -> int:
    """Of all envs together."""
    # A group that didn't act in the trial may yet do so once.
    steps = quota.steps_left({g: max(n, 1 / trial.steps) for g, n in trial.acting.items()})
    if quota.unit == "episodes":
        per_round = math.ceil(quota.size * trial.episode_length / trial.envs)
        return per_round * max(1, math.ceil(steps / per_round))
    limit = math.ceil(quota.limit / trial.envs)
    if trial.fixed and steps > limit:
        raise UsageError(
            f"a batch needs {steps * trial.envs:,} env steps, and its limit is {quota.limit:,}; "
            "raise batch.max_env_steps"
        )
    return min(steps, limit)


def _plan_cohort(cohort: Cohort, trial: Trial, per_batch: int, steps: int) -> dict[str, GroupPlan]:
    first = cohort.first
    per_row = sum(trial.acting[g] for g in cohort.learners) if first.unit == "agent_steps" else 1

    def minibatches(steps: int) -> int:
        length = even_length(steps, cohort.sequence_length or 1)
        total, items = round(steps * trial.envs * per_row), trial.envs * -(-steps // length)
        # Only a remainder that is certain is refused now.
        remainder = first.remainder if trial.fixed or first.remainder == "keep" else "spread"
        return min(items, minibatch_count(total, first.minibatch, remainder, first.unit))

    full, last = divmod(steps, per_batch)
    total = round(per_batch * trial.envs * per_row)
    return {
        group: GroupPlan(
            env_steps_per_batch=per_batch * trial.envs,
            agent_steps_per_batch=round(per_batch * trial.envs * trial.acting[group]),
            batches=full + bool(last),
            unit=first.unit,
            minibatch=min(first.minibatch, total),
            minibatches=minibatches(per_batch),
            remainder=total % first.minibatch if total > first.minibatch else 0,
            remainder_is=_FATE[first.remainder],
            even_sizes=even_sizes(total, first.minibatch),
            updates_per_batch=first.epochs * minibatches(per_batch),
            updates=first.epochs * (full * minibatches(per_batch) + (last and minibatches(last))),
            uses_per_sample=first.epochs,
        )
        for group in cohort.learners
    }


def _doubts(config: Config, trial: Trial) -> list[str]:
    measured = f"measured over {trial.steps:,} env steps of the untrained policy"
    doubts = {
        f"the agents that act vary, as {measured}": not trial.fixed,
        f"episodes last about {trial.episode_length:,.0f} steps, as {measured}": (
            config.batch.unit == "episodes"
        ),
        "the end of an episode cuts a batch short": config.batch.until_episode_end,
        "train_every counts the batches of all groups": (
            config.train_every > 1 and not config.batch.lockstep
        ),
    }
    return [doubt for doubt, holds in doubts.items() if holds]
