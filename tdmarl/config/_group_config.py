"""The model and learning options, which each group can set for itself."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from tdmarl._utils import JSON, Count
from tdmarl.errors import UsageError, check_choice, check_range

ON_POLICY, Q_LEARNING = ("mappo", "ippo"), ("iql", "vdn", "qmix")
AMOUNTS = ("epochs", "replay_ratio", "updates_per_batch")  # three ways to say how much to train
# On-policy, and off-policy.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "activation": ("tanh", "relu"),
    "minibatch": (512, 256),
}
_USES_OF_A_SAMPLE = 8
# The parts check their own ranges too, but only once the env is built, and only if they are used.
_RANGES = {
    (1, math.inf): "epochs minibatch sequence_length rounds message_size critics n_steps "
    "target_every policy_delay",
    (0, 1): "gamma lmbda message_loss tau exploration_share",
    (0, math.inf): "lr replay_ratio updates_per_batch clip_epsilon clip_value entropy_coeff "
    "critic_coeff max_grad_norm target_kl burn_in exploration_start exploration_end smoothing",
    (1e-12, math.inf): "alpha",
}


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """The options that each group can set for itself.

    Attributes:
        algo: On-policy: mappo has a central critic, and ippo a local one. Off-policy: iql, vdn and
            qmix for discrete actions, maddpg for continuous ones, and masac for both.
        hidden: The sizes of the hidden layers of actor and critic.
        activation: The activation function. By default tanh, or off-policy relu.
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
        epochs: Passes over each batch; 8 by default. Off-policy, the same as replay_ratio.
        replay_ratio: Valid agent steps trained on for each one collected after the warm-up; 8 by
            default. On-policy, the same as epochs.
        updates_per_batch: Off-policy: a fixed number of updates, in place of replay_ratio.
        minibatch: The size of an update, in batch.unit; in env steps if that is episodes. By
            default 512, or off-policy 256.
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
        n_steps: Off-policy: the steps of reward in a target; 3 for iql and maddpg, or else 1.
        burn_in: Off-policy: the steps that refresh memory before a sequence is trained on.
        tau: Off-policy: how far each update moves the target networks.
        target_every: Off-policy: copy the networks at every so many updates, in place of tau.
        double: Q-learning: the network picks the next action, and its target values it.
        dueling: Q-learning: learn the state's value apart from the actions' advantages.
        exploration_start: The first chance of a random action, or maddpg's noise.
        exploration_end: The last.
        exploration_share: The share of the run in which it goes from one to the other.
        critics: masac and maddpg: how many; by default 2 for masac, and 1 for maddpg.
        alpha: masac: the first weight of the entropy, which is then learned.
        target_entropy: masac: the entropy that each agent is to keep.
        policy_delay: maddpg: critic updates for each update of the policy.
        smoothing: maddpg: the noise on next actions, in halves of their range.
    """

    algo: Literal["mappo", "ippo", "iql", "vdn", "qmix", "masac", "maddpg"] = "mappo"
    hidden: list[Count] = field(default_factory=lambda: [64, 64])
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] | None = None
    share_params: bool = True
    agent_index: bool = False
    memory: Literal["none", "gru", "lstm"] = "none"
    comm: Literal["none", "concat", "commnet", "ic3net", "attention", "graph", "dial"] = "none"
    comm_kwargs: JSON = field(default_factory=dict)
    message_size: Count | None = None
    message_loss: float = 0.0
    rounds: Count = 1
    comm_delay: bool | None = None
    hears: list[str] | None = None
    detach: list[str] = field(default_factory=list)
    frozen: bool = False
    critic_input: Literal["auto", "state", "team", "pool", "attention", "local"] = "auto"
    critic_memory: Literal["none", "gru", "lstm"] = "none"
    lr: float = 2e-3
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    epochs: Count | None = None
    replay_ratio: float | None = None
    updates_per_batch: Count | None = None
    minibatch: Count | None = None
    remainder: Literal["spread", "keep", "drop", "refuse"] = "spread"
    sequence_length: Count = 16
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
    n_steps: Count | None = None
    burn_in: Count = 4
    tau: float = 0.05
    target_every: Count | None = None
    double: bool = True
    dueling: bool = True
    exploration_start: float = 1.0
    exploration_end: float = 0.05
    exploration_share: float = 0.2
    critics: Count | None = None
    alpha: float = 0.1
    target_entropy: float | None = None
    policy_delay: Count = 1
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        for (low, high), names in _RANGES.items():
            for name in names.split():
                check_range(name, getattr(self, name), low, high)
        for width in self.hidden:
            check_range("each hidden size", width, 1)
        check_choice("algo", self.algo, (*ON_POLICY, *Q_LEARNING, "masac", "maddpg"))
        given = {name: value for name in AMOUNTS if (value := getattr(self, name)) is not None}
        if len(set(given.values())) > 1 or ("updates_per_batch" in given and len(given) > 1):
            named = " and ".join(f"{name} {value:g}" for name, value in given.items())
            raise UsageError(f"{named} conflict, as each says how much to train; give one")
        if self.algo not in ON_POLICY:
            if self.critic_memory != "none":
                raise UsageError(f"{self.algo} has no critic with memory; leave critic_memory out")
        elif "updates_per_batch" in given or not all(n >= 1 and n % 1 == 0 for n in given.values()):
            raise UsageError(
                f"{self.algo} passes over each batch a whole number of times; give epochs, or "
                "choose an off-policy algo"
            )

    def _defaults(self) -> dict[str, Any]:
        """The options that are left open, as they are for this kind of algorithm."""
        off_policy = self.algo not in ON_POLICY
        chosen = {k: pair[off_policy] for k, pair in _DEFAULTS.items() if getattr(self, k) is None}
        if self.n_steps is None:
            chosen["n_steps"] = 3 if self.algo in ("iql", "maddpg") else 1
        if self.updates_per_batch is None:
            uses = next(
                n for n in (self.epochs, self.replay_ratio, _USES_OF_A_SAMPLE) if n is not None
            )
            chosen |= {"epochs": None, "replay_ratio": None}
            chosen |= {"replay_ratio": float(uses)} if off_policy else {"epochs": int(uses)}
        return chosen


GROUP_OPTIONS = [option.name for option in dataclasses.fields(GroupConfig)]
