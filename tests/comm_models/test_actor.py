import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect
from torch import distributions
from torchrl.envs import ExplorationType, set_exploration_type
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.algorithms import MAPPO, MAT
from tdmarl.comm_models import Actor, DeterministicActor, SuperAgent
from tdmarl.comm_models._distributions import Choices, SquashedNormal
from tdmarl.comm_models._mlp import ACTIVATIONS, MLP
from tdmarl.errors import UsageError
from tdmarl.trainers import evaluate
from tdmarl.transforms import AddAgentIndex


def env_with(space):
    return make_env(Scripted, num_envs=2, action_spaces={"a_0": space, "a_1": space})


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 7]]),
        spaces.MultiBinary(3),
        spaces.Box(np.array([-0.1, 2.0]), np.array([0.1, 7.0]), dtype=np.float64),
        spaces.Box(0, np.inf, (2, 2)),
        spaces.Box(-1, 1, ()),
        spaces.Box(-2, 3, (2,), np.int32),
        spaces.Dict(move=spaces.Box(-1, 1, (2,)), say=spaces.Discrete(3, start=1)),
        spaces.Tuple([spaces.MultiBinary(2), spaces.Dict(x=spaces.MultiDiscrete([2, 3]))]),
    ],
    ids=str,
)
def test_actions_are_valid_with_one_log_probability_per_agent(space):
    env = env_with(space)  # it checks the actions that it receives
    actor = Actor(env, "a")
    batch = collect(env, actor, 20)
    assert batch["a", "action_log_prob"].shape == (2, 20, 2)
    again = actor.get_dist(batch).log_prob(batch[actor.sample_key])
    torch.testing.assert_close(again, batch["a", "action_log_prob"])


@pytest.mark.parametrize("share_params", [True, False])
@pytest.mark.parametrize("kind", [MAPPO, MAT])
def test_continuous_actions_start_with_the_given_spread(kind, share_params):
    env = env_with(spaces.Dict(move=spaces.Box(-1, 1, (2,)), say=spaces.Discrete(4)))
    actor = kind(env, "a", initial_std=0.3, share_params=share_params).actor
    move, say = actor.get_dist(actor(env.reset())).parts
    near = {"atol": 0.03, "rtol": 0}
    torch.testing.assert_close(move.scale, torch.full((2, 2, 2), 0.3), **near)
    torch.testing.assert_close(move.loc, torch.zeros(2, 2, 2), **near)
    torch.testing.assert_close(say.logits.exp(), torch.full((2, 2, 4), 0.25), **near)


def test_a_spread_that_cannot_be_had_is_refused():
    env = env_with(spaces.Box(-1, 1, (2,)))
    with pytest.raises(UsageError, match="initial_std"):
        Actor(env, "a", initial_std=0)
    with pytest.raises(UsageError, match="give exploration"):
        DeterministicActor(env, "a", initial_std=0.3)


def test_a_saturated_action_scores_a_ratio_of_one():
    env = env_with(spaces.Box(-1, 1, (2,)))
    actor = Actor(env, "a")
    actor.net.layers[-1].bias.data[:2] = 20
    batch = collect(env, actor, 3)
    assert (batch["a", "action"] == 1).all()
    ratio = (
        actor.get_dist(batch).log_prob(batch[actor.sample_key]) - batch["a", "action_log_prob"]
    ).exp()
    ratio.sum().backward()
    torch.testing.assert_close(ratio, torch.ones_like(ratio))
    assert all(parameter.grad.isfinite().all() for parameter in actor.parameters())


def test_the_squashed_density_is_that_of_torch():
    loc, scale, sample = torch.randn(5, 2), torch.rand(5, 2) + 0.1, torch.randn(5, 2)
    half_range = torch.tensor([0.5, 3.0])
    squash = [distributions.TanhTransform(), distributions.AffineTransform(0, half_range)]
    reference = distributions.TransformedDistribution(distributions.Normal(loc, scale), squash)
    torch.testing.assert_close(
        SquashedNormal(loc, scale, half_range, torch.Size([2])).log_prob(sample),
        reference.log_prob(half_range * sample.tanh()).sum(-1),
        atol=1e-4,
        rtol=1e-4,
    )


def test_choices_are_drawn_with_their_probabilities():
    probabilities = torch.tensor([0.1, 0.2, 0.7])
    counts = Choices(probabilities.log(), torch.Size()).sample((20_000,)).bincount()
    torch.testing.assert_close(counts / 20_000, probabilities, atol=0.01, rtol=0)


def test_an_illegal_action_is_never_chosen_and_the_likeliest_is_on_request():
    env = env_with(spaces.Discrete(3))
    actor, row = Actor(env, "a"), env.reset().expand(100, 2).clone()
    row["a", "action_mask"] = torch.tensor([True, False, True]).expand(100, 2, 2, 3)
    assert actor(row)["a", "action"].unique().tolist() == [0, 2]
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert len(actor(row)["a", "action"].unique(dim=0)) == 1


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("slots", [None, 3])
def test_the_network_equals_plain_layers(activation, slots):
    net, inputs = MLP(4, 2, [8, 5], activation, slots=slots), torch.randn(6, 3, 4)
    x = inputs
    for layer in net.layers:
        layer.bias.data.normal_()
        x = (layer.weight @ x.unsqueeze(-1)).squeeze(-1) + layer.bias
        x = x if layer is net.layers[-1] else ACTIVATIONS[activation](x)
    torch.testing.assert_close(net(inputs), x, atol=1e-5, rtol=1e-5)


def test_an_encoder_is_built_from_one_agents_spec_and_gets_nested_rows():
    class Nested(torch.nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.shapes = {key: tuple(leaf.shape) for key, leaf in spec.items()}
            self.dropout = torch.nn.Dropout()

        def forward(self, seen):
            self.seen = seen
            return self.dropout(torch.cat([seen["observation"][:, None], seen["agent_index"]], -1))

    env = make_env("toy_envs:Matching", 3).append_transform(AddAgentIndex())
    actor = Actor(env, "small", encoder=Nested)
    actor(env.reset())
    encoder = actor.features.module
    assert (encoder.shapes, encoder.seen.shape) == ({"observation": (), "agent_index": (2,)}, (6,))
    policy, modes = SuperAgent([actor, Actor(env, "large")]), set()
    encoder.register_forward_hook(lambda module, *_: modes.add(module.dropout.training))
    evaluate(env, policy, 3)
    policy.train()(env.reset())
    assert (modes, actor.training) == ({False}, True)
