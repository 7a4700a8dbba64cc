"""The options of a run. Flags, config files and `--help` all come from these classes."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tdmarl._errors import UsageError, check_choice, check_range
from tdmarl.envs._options import MAX_SEED

# The parser reads these two its own way; the values are a plain int and a plain dict.
if TYPE_CHECKING:
    Count = int
    JSON = dict[str, Any]
else:

    class Count(int):
        """A whole number, which may be written as `1e6`."""

    class JSON(dict):
        """A mapping that is passed on as it is: text in it stays text."""


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """How much is collected between two rounds of updates.

    Attributes:
        size: The size of a batch, rounded up to a whole step of all envs.
        unit: What the sizes of batches and minibatches count.
    """

    size: Count = 4096
    unit: Literal["env_steps"] = "env_steps"

    def __post_init__(self) -> None:
        check_range("batch.size", self.size, 1)


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """The options that each group can set for itself.

    Attributes:
        algo: mappo has a central critic, ippo one that sees only the agent's own observation.
        hidden: The sizes of the hidden layers of actor and critic.
        activation: The activation function.
        share_params: One network for all agents of a group, or one each.
        critic_input: What a central critic sees: the env's global state, the observations of all
            agents, or (auto) the state if there is one.
        lr: Adam's learning rate.
        lr_schedule: Keep the learning rate, or let it decay to 0 over the run.
        epochs: Passes over each batch.
        minibatch: The size of an update, in batch.unit. Steps left over are spread evenly.
        gamma: The discount per env step.
        lmbda: GAE's trace decay.
        clip_epsilon: PPO's limit on the probability ratio.
        clip_value: The same limit on a value, in normalised units if values are normalised.
        entropy_coeff: The weight of the entropy bonus.
        critic_coeff: The weight of the critic's loss.
        normalize_observation: Standardise float observations, by the agents that are there.
        normalize_value: The critic learns standardised values (PopArt).
        normalize_advantage: Standardise advantages for each agent slot, over the group, or not.
        max_grad_norm: The norm to which a group's gradients are clipped.
        target_kl: Skip a batch's remaining epochs once an epoch's mean KL exceeds this.
    """

    algo: Literal["mappo", "ippo"] = "mappo"
    hidden: list[int] = field(default_factory=lambda: [64, 64])
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = "tanh"
    share_params: bool = True
    critic_input: Literal["auto", "state", "team"] = "auto"
    lr: float = 2e-3
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    epochs: int = 8
    minibatch: Count = 512
    gamma: float = 0.99
    lmbda: float = 0.9
    clip_epsilon: float = 0.2
    clip_value: float | None = None
    entropy_coeff: float = 0.003
    critic_coeff: float = 1.0
    normalize_observation: bool = False
    normalize_value: bool = True
    normalize_advantage: Literal["agent", "group", "none"] = "agent"
    max_grad_norm: float | None = 1.0
    target_kl: float | None = None

    def __post_init__(self) -> None:
        # The parts check their own ranges too, but only once the env is built.
        for name in ("epochs", "minibatch"):
            check_range(name, getattr(self, name), 1)
        for name in ("gamma", "lmbda"):
            check_range(name, getattr(self, name), 0, 1)
        check_range("lr", self.lr, 0)
        check_choice("algo", self.algo, ("mappo", "ippo"))


GROUP_OPTIONS = [option.name for option in dataclasses.fields(GroupConfig)]


@dataclass(frozen=True, kw_only=True)
class Config(GroupConfig):
    """A training run.

    Attributes:
        env: Where the env comes from, such as vmas/navigation or FILE.py:CALLABLE.
        env_kwargs: The env's own options, as JSON.
        num_envs: Envs that step together. By default 256 for VMAS and tasks, and else 16.
        groups: The agents of each group, as JSON. By default they follow names and spaces.
        max_agents: The slots of each group, or as JSON by group, for agents that come and go.
        shared_reward: Give each agent the sum or the mean of its team's rewards.
        team: The team, for shared rewards and credit after exit: all agents, or each group.
        credit_after_exit: An agent that has left still gets the team's later rewards.
        clip_reward: Clip rewards to plus or minus this, after any sharing.
        normalize_reward: Divide rewards by the spread of the discounted returns.
        per_group: Model and learning options for single groups, as JSON, such as
            {"speaker": {"lr": 0.001}}.
        frames: Env steps to train for.
        seed: Seeds the envs, the weights and the exploration.
        device: Where envs, models and data live: cpu, cuda or cuda:N.
        logger: Also send the metrics to this TorchRL logger.
        progress: Show a progress bar.
    """

    env: str
    env_kwargs: JSON = field(default_factory=dict)
    num_envs: int | None = None
    groups: JSON | None = None
    max_agents: int | dict[str, int] | None = None
    shared_reward: Literal["none", "sum", "mean"] = "none"
    team: Literal["all", "group"] = "all"
    credit_after_exit: bool = False
    clip_reward: float | None = None
    normalize_reward: bool = False
    per_group: dict[str, dict[str, Any]] = field(default_factory=dict)
    frames: Count = 300_000
    batch: BatchConfig = field(default_factory=BatchConfig)
    seed: int = 0
    device: str = "cpu"
    logger: Literal["none", "tensorboard", "csv", "wandb"] = "none"
    progress: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("frames", self.frames, 1)
        check_range("num_envs", self.num_envs, 1)
        check_range("seed", self.seed, 0, MAX_SEED)
        check_range("clip_reward", self.clip_reward, 0)
        for name in ("source", "num_envs", "seed", "device", "groups", "max_agents"):
            if name in self.env_kwargs:
                raise UsageError(f"{name} can't be set in env_kwargs; use its own option")
        for group, options in self.per_group.items():
            for name in options:
                check_choice(f"option of group {group!r}:", name, GROUP_OPTIONS)
            self._for_group(group)

    def _for_group(self, group: str) -> GroupConfig:
        common = {name: getattr(self, name) for name in GROUP_OPTIONS}
        return GroupConfig(**common | self.per_group.get(group, {}))
