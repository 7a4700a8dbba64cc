"""The sections of a run's options: stopping, the replay, evaluation and self-play."""

from dataclasses import dataclass, field
from typing import Literal

from tdmarl._utils import JSON, Count, check_types
from tdmarl.config._group_config import player_name
from tdmarl.errors import check_range


@dataclass(frozen=True, kw_only=True)
class StopConfig:
    """Reasons to stop before frames. Each is checked once per batch.

    Attributes:
        agent_steps: Stop after this many valid agent steps, summed over groups.
        episodes: Stop after this many episodes.
        seconds: Stop after this much wall-clock time.
        target_return: Stop when the mean return over the window is at least this. With opponents,
            this and cutoff look at the learner's return.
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
        check_types(self, "stop.")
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
        beta: How far importance weights make up for priorities, from 0 to 1, at the start.
        beta_end: The same at the end of the run; null keeps beta.
        storage: Keep the rows on the run's device, in main memory, or in files in the run folder.
    """

    size: Count = 100_000
    warmup: Count = 1000
    alpha: float = 0.0
    beta: float = 0.4
    beta_end: float | None = 1.0
    storage: Literal["device", "cpu", "memmap"] = "device"

    def __post_init__(self) -> None:
        check_types(self, "replay.")
        check_range("replay.size", self.size, 1)
        check_range("replay.warmup", self.warmup, 0)
        check_range("replay.alpha", self.alpha, 0)
        check_range("replay.beta", self.beta, 0, 1)
        check_range("replay.beta_end", self.beta_end, 0, 1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """Evaluation during training, on an env and a random stream of its own.

    Attributes:
        every: Evaluate after every so many env steps, and at the end. By default never.
        episodes: How many to play each time.
        steps: End an episode after this many env steps, for an env that has no end.
        sample: Draw actions, instead of taking the likeliest.
        env_kwargs: Env options that differ from training's, as JSON. They hold for tdmarl eval too.
        against: Also play each of these from every seat: random, a run folder, or FILE.py:NAME.
    """

    every: Count | None = None
    episodes: Count = 64
    steps: Count | None = None
    sample: bool = False
    env_kwargs: JSON = field(default_factory=dict)
    against: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if isinstance(self.against, list | tuple):
            vars(self)["against"] = list(map(player_name, self.against))
        check_types(self, "eval.")
        check_range("eval.every", self.every, 1)
        check_range("eval.episodes", self.episodes, 1)
        check_range("eval.steps", self.steps, 1)


@dataclass(frozen=True, kw_only=True)
class SelfPlayConfig:
    """Training against past selves, one of which plays all sides but the learner's.

    Attributes:
        pool: The most past selves to keep, spread over the run. 0 turns this off.
        every: Add one after every so many env steps. By default, twice as often as fills the pool.
        sampling: Play the latest, any, or (pfsp) more often those that the learner loses to.
    """

    pool: Count = 0
    every: Count | None = None
    sampling: Literal["latest", "uniform", "pfsp"] = "uniform"

    def __post_init__(self) -> None:
        check_types(self, "self_play.")
        check_range("self_play.pool", self.pool, 0)
        check_range("self_play.every", self.every, 1)
