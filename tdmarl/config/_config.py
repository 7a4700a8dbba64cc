"""The options of a run. Flags, config files and `--help` all come from these classes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from tdmarl._utils import JSON, Count
from tdmarl.collectors import Budget, Workers
from tdmarl.config._group_config import AMOUNTS, GROUP_OPTIONS, ON_POLICY, GroupConfig
from tdmarl.envs import MAX_SEED
from tdmarl.errors import UsageError, check_choice, check_range

_OFF_POLICY_BATCH = 256
_ENV_OPTIONS = "source", "num_envs", "seed", "device", "groups", "max_agents", "compile", "workers"


@dataclass(frozen=True, kw_only=True)
class StopConfig:
    """Reasons to stop before frames. Each is checked once per batch.

    Attributes:
        agent_steps: Stop after this many valid agent steps, summed over groups.
        episodes: Stop after this many episodes.
        seconds: Stop after this much wall-clock time.
        target_return: Stop when the mean return over the window is at least this.
        cutoff: Stop when the mean absolute change between successive returns in the window is at
            most this. A policy that is bad and stays the same satisfies it too.
        window: How many of the latest episodes target_return and cutoff look at.
    """

    agent_steps: Count | None = None
    episodes: Count | None = None
    seconds: float | None = None
    target_return: float | None = None
    cutoff: float | None = None
    window: Count = 100

    def __post_init__(self) -> None:
        for name in ("agent_steps", "episodes", "seconds", "cutoff"):
            check_range(f"stop.{name}", getattr(self, name), 0)
        check_range("stop.window", self.window, 1 if self.cutoff is None else 2)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """The replay of the off-policy algorithms, which all groups share.

    Attributes:
        size: The latest env steps to keep.
        warmup: The env steps to collect before any batch earns updates.
        alpha: 0 draws rows uniformly; 0.6 is usual for prioritised replay.
        beta: How far importance weights make up for priorities, from 0 to 1.
        storage: Keep the rows on the run's device, in main memory, or in files in the run folder.
    """

    size: Count = 100_000
    warmup: Count = 1000
    alpha: float = 0.0
    beta: float = 0.4
    storage: Literal["device", "cpu", "memmap"] = "device"

    def __post_init__(self) -> None:
        check_range("replay.size", self.size, 1)
        check_range("replay.warmup", self.warmup, 0)
        check_range("replay.alpha", self.alpha, 0)
        check_range("replay.beta", self.beta, 0, 1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """Evaluation during training, on an env and a random stream of its own.

    Attributes:
        every: Evaluate after every so many env steps, and at the end. By default never.
        episodes: How many to play each time.
        sample: Draw actions, instead of taking the likeliest.
    """

    every: Count | None = None
    episodes: Count = 64
    sample: bool = False

    def __post_init__(self) -> None:
        check_range("eval.every", self.every, 1)
        check_range("eval.episodes", self.episodes, 1)


@dataclass(frozen=True, kw_only=True)
class Config(Workers, GroupConfig):
    """A training run.

    Attributes:
        env: Where the env comes from, such as vmas/navigation or FILE.py:CALLABLE.
        env_kwargs: The env's own options, as JSON.
        num_envs: Envs in all, which workers share. By default 256 for VMAS and tasks, and else 16.
        groups: The agents of each group, as JSON. By default they follow names and spaces.
        max_agents: The slots of each group, or as JSON by group, for agents that come and go.
        shared_reward: Give each agent the sum or the mean of its team's rewards.
        team: The team, for shared rewards and credit after exit: all agents, or each group.
        credit_after_exit: An agent that has left still gets the team's later rewards.
        clip_reward: Clip rewards to plus or minus this, after any sharing.
        normalize_reward: Divide rewards by the spread of the discounted returns.
        per_group: Model and learning options for single groups, as JSON, such as
            {"speaker": {"lr": 0.001}}.
        frames: Env steps to train for, unless a rule in stop ends the run sooner.
        train_every: Train after every so many batches, on all of them.
        checkpoint_seconds: The time between checkpoints; 0 writes one after every iteration.
        init_from: Start from the weights of this run folder or checkpoint.
        seed: Seeds the envs, the weights and the exploration.
        device: Where envs, models and data live: cpu, cuda or cuda:N.
        compile: Compile the env's step, the policy's, the advantages and the updates.
        precision: Run the networks' matrix products in bf16. All else stays in fp32.
        logger: Also send the metrics to this TorchRL logger.
        progress: Show a progress bar.
    """

    env: str
    env_kwargs: JSON = field(default_factory=dict)
    num_envs: Count | None = None
    groups: JSON | None = None
    max_agents: Count | dict[str, Count] | None = None
    shared_reward: Literal["none", "sum", "mean"] = "none"
    team: Literal["all", "group"] = "all"
    credit_after_exit: bool = False
    clip_reward: float | None = None
    normalize_reward: bool = False
    per_group: JSON = field(default_factory=dict)
    frames: Count = 300_000
    batch: Budget = field(default_factory=Budget)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    train_every: Count = 1
    stop: StopConfig = field(default_factory=StopConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint_seconds: float = 300.0
    init_from: str | None = None
    seed: int = 0
    device: str = "cpu"
    compile: bool = False
    precision: Literal["fp32", "bf16"] = "fp32"
    logger: Literal["none", "tensorboard", "csv", "wandb"] = "none"
    progress: bool = True

    def __post_init__(self) -> None:
        GroupConfig.__post_init__(self)
        Workers.__post_init__(self)
        check_range("frames", self.frames, 1)
        check_range("train_every", self.train_every, 1)
        check_range("num_envs", self.num_envs, 1)
        check_range("seed", self.seed, 0, MAX_SEED)
        check_range("checkpoint_seconds", self.checkpoint_seconds, 0)
        check_range("clip_reward", self.clip_reward, 0)
        for name in _ENV_OPTIONS:
            if name in self.env_kwargs:
                raise UsageError(f"{name} can't be set in env_kwargs; use its own option")
        for group, options in self.per_group.items():
            for name in options:
                check_choice(f"option of group {group!r}:", name, GROUP_OPTIONS)
            if (self._for_group(group).algo in ON_POLICY) != (self.algo in ON_POLICY):
                raise UsageError(
                    f"a run is on-policy or off-policy as a whole; give group {group!r} an algo "
                    f"of the same kind as {self.algo}"
                )

    def _for_group(self, group: str | None) -> Any:
        """The group's `GroupConfig`, with no option left open."""
        own = self.per_group.get(group, {}) if group is not None else {}
        common = {name: getattr(self, name) for name in GROUP_OPTIONS}
        if not own.keys().isdisjoint(AMOUNTS):
            common |= dict.fromkeys(AMOUNTS)
        options = GroupConfig(**common | own)
        return dataclasses.replace(options, **options._defaults())

    def _settled(self) -> "Config":
        """With the defaults that depend on the algorithm filled in."""
        batch = self.batch
        is_open = batch.size is batch.min_per_group is None and batch.unit != "episodes"
        if is_open and self.algo not in ON_POLICY:
            batch = dataclasses.replace(batch, size=_OFF_POLICY_BATCH)
        return dataclasses.replace(self, batch=batch, **self._defaults())
