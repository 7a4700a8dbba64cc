"""The options of a run. Flags, config files and `--help` all come from these classes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from tdmarl._errors import UsageError, check_choice, check_range
from tdmarl._types import JSON, Count
from tdmarl.collectors import Budget
from tdmarl.envs._options import MAX_SEED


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
class GroupConfig:
    """The options that each group can set for itself.

    Attributes:
        algo: mappo has a central critic, ippo one that sees only the agent's own observation.
        hidden: The sizes of the hidden layers of actor and critic.
        activation: The activation function.
        share_params: One network for all agents of a group, or one each.
        agent_index: Tell each agent its slot. This fixes the team's size.
        memory: Each agent's recurrent state.
        comm: The channel on which the group hears messages.
        comm_kwargs: The channel's own options, as JSON, such as {"radius": 0.5} for graph.
        message_size: The numbers in a message. By default the channel's own.
        message_loss: The chance that an agent's message reaches nobody.
        rounds: Rounds of messages in a step.
        comm_delay: Messages arrive a step later, and feed the memory. By default only for dial
            with memory.
        hears: The groups that this one hears. All by default.
        detach: The groups that it hears without training them.
        frozen: Keep the policy's weights as they are. Gradients still pass through to senders.
        critic_input: What a central critic sees: the env's global state, the observations of all
            agents, or (auto) the state if there is one. Pool and attention take any team size.
        critic_memory: The critic's own recurrent state.
        lr: Adam's learning rate.
        lr_schedule: Keep the learning rate, or let it decay to 0 over the run.
        epochs: Passes over each batch.
        minibatch: The size of an update, in batch.unit; in env steps if that is episodes.
        remainder: What becomes of the steps that don't fill a minibatch.
        sequence_length: With memory, the most steps that gradients flow back through.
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
    agent_index: bool = False
    memory: Literal["none", "gru", "lstm"] = "none"
    comm: Literal["none", "concat", "commnet", "ic3net", "attention", "graph", "dial"] = "none"
    comm_kwargs: JSON = field(default_factory=dict)
    message_size: int | None = None
    message_loss: float = 0.0
    rounds: int = 1
    comm_delay: bool | None = None
    hears: list[str] | None = None
    detach: list[str] = field(default_factory=list)
    frozen: bool = False
    critic_input: Literal["auto", "state", "team", "pool", "attention"] = "auto"
    critic_memory: Literal["none", "gru", "lstm"] = "none"
    lr: float = 2e-3
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    epochs: int = 8
    minibatch: Count = 512
    remainder: Literal["spread", "keep", "drop", "refuse"] = "spread"
    sequence_length: int = 16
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
        for name in ("epochs", "minibatch", "sequence_length", "rounds", "message_size"):
            check_range(name, getattr(self, name), 1)
        for name in ("gamma", "lmbda", "message_loss"):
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
        frames: Env steps to train for, unless a rule in stop ends the run sooner.
        train_every: Train after every so many batches, on all of them.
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
    batch: Budget = field(default_factory=Budget)
    train_every: int = 1
    stop: StopConfig = field(default_factory=StopConfig)
    seed: int = 0
    device: str = "cpu"
    logger: Literal["none", "tensorboard", "csv", "wandb"] = "none"
    progress: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("frames", self.frames, 1)
        check_range("train_every", self.train_every, 1)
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
