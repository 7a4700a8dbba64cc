"""The policy of one group."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch.distributions import Distribution
from torchrl.envs import EnvBase, ExplorationType, exploration_type

from tdmarl import keys
from tdmarl._masks import present
from tdmarl.comm_models._features import Features, group_spec
from tdmarl.comm_models._heads import make_head
from tdmarl.comm_models._mlp import MLP


class Actor(TensorDictModuleBase):
    """Chooses the actions of all agents of a group in one pass, each from its own observation.

    Writes `action` and `action_log_prob` in the group, and `raw_action` if actions are continuous
    or nested.
    It samples, unless TorchRL's exploration type asks for anything else. For several groups,
    put their actors in a `TensorDictSequential`.

    Args:
        env: a tdmarl env, or a TorchRL env with groups. Only its specs and device are used.
        group: the group's name.
        hidden: the sizes of the hidden layers.
        activation: `"tanh"`, `"relu"`, `"elu"`, `"gelu"` or `"silu"`.
        share_params: one network for all agents, or one for each slot.
        normalize_observation: standardise float observations, by the batches given to
            `update_normalization`. The statistics are part of the `state_dict`.

    Attributes:
        sample_key: the entry that the distribution of `get_dist` scores.

    Examples:
        >>> from tdmarl import make_env
        >>> env = make_env("vmas/balance", num_envs=4, n_agents=3)
        >>> env.rollout(2, Actor(env, "agents"))["agents", "action_log_prob"].shape
        torch.Size([4, 2, 3])
    """

    ignores_empty_slots = True

    def __init__(
        self,
        env: EnvBase,
        group: str,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        share_params: bool = True,
        normalize_observation: bool = False,
    ) -> None:
        super().__init__()
        spec = group_spec(env, group)
        self.group = group
        self.features = Features(spec, keys.OBSERVATION, normalize=normalize_observation)
        self.head = make_head(env.full_action_spec[group, keys.ACTION], spec.ndim, group)
        self.net = MLP(
            self.features.width,
            self.head.width,
            hidden,
            activation,
            slots=None if share_params else spec.shape[-1],
            output_gain=0.01,
        )
        self.sample_key = (group, self.head.sample_key)
        self.in_keys = [(group, keys.OBSERVATION)]
        self.out_keys = list(
            dict.fromkeys([(group, keys.ACTION), self.sample_key, (group, keys.LOG_PROB)])
        )
        self.to(env.device)

    def update_normalization(self, batch: TensorDictBase) -> None:
        """Call this after training on `batch`, so that training sees what acting saw."""
        self.features.update(batch.get(self.group), present(batch.get(self.group)))

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        """The distribution of `sample_key`, with one log-probability per agent."""
        agents = tensordict.get(self.group)
        features = self.features(agents, present(agents))
        return self.head(self.net(features), agents.get(keys.ACTION_MASK, None))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        dist = self.get_dist(tensordict)
        explore = exploration_type() in (None, ExplorationType.RANDOM)
        sample = dist.sample() if explore else dist.mode
        agents = tensordict.get(self.group)
        agents.set(self.head.sample_key, sample)
        agents.set(keys.ACTION, self.head.action(sample))
        agents.set(keys.LOG_PROB, dist.log_prob(sample))
        return tensordict
