import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import collect, gradients
from torchrl.envs import check_env_specs
from toy_envs import Countdown

from tdmarl import make_env
from tdmarl.collectors import Budget, EpisodeTracker
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers import Config, evaluate, load_run, train


def two_and_three(mode="NextStep", wrap=False):
    makers = [lambda: Countdown(2), lambda: Countdown(3, ends="truncated")]
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    return VectorWrapper(env) if wrap else env


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_gives_only_real_transitions(mode):
    env = make_env(two_and_three, mode=mode, info_keys=["step"])
    batch = collect(env, None, 6)
    steps = [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]
    assert (batch["agents", "observation"].view(2, 6) + 1).tolist() == steps
    for key in ("observation", "reward", ("info", "step")):
        assert batch["next", "agents", key].view(2, 6).tolist() == steps
    assert batch["agents", "mask"].all()
    assert batch["next", "terminated"].sum((1, 2)).tolist() == [3, 0]
    assert batch["next", "agents", "truncated"].sum((1, 2, 3)).tolist() == [0, 2]
    check_env_specs(env)


def test_a_reset_that_takes_a_step_is_an_idle_row_and_counts_for_nothing(tmp_path):
    batch = collect(make_env(two_and_three, wrap=True), None, 7)
    # The batch grew until it had its 14 env steps: 9 steps hold 13, and the next adds 2.
    assert (~batch["idle"]).sum((1, 2)).tolist() == [7, 8]
    batch = batch[:, :7]
    assert batch["idle"][0, :, 0].int().tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert torch.equal(batch["agents", "mask"], ~batch["idle"])
    assert torch.equal(
        batch["agents", "is_init"][..., 0],
        batch["agents", "mask"] & (batch["agents", "observation"][..., 0] == 0),
    )
    assert EpisodeTracker(["agents"])(batch)["length"].tolist() == [2, 3, 2, 3]
    config = Config(
        env=f"{__file__}:two_and_three", env_kwargs={"wrap": True}, frames=40, progress=False
    )
    last = train(config, tmp_path)
    assert last["env_steps"] == last["agents/agent_steps"] >= 40
    assert evaluate(*load_run(tmp_path, num_envs=1), episodes=4)["length"] == 2.5


def test_a_native_vector_env_gives_the_raw_envs_steps():
    env = make_env(lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs), 3, seed=0)
    batch = collect(env, None, 60)
    raw = gymnasium.make_vec("CartPole-v1", 3)
    raw.reset(seed=0)
    for row in batch.unbind(1):
        observation, reward, terminated, *_ = raw.step(row["agents", "action"][:, 0].numpy())
        assert np.array_equal(row["next", "agents", "observation"][:, 0], observation)
        assert np.array_equal(row["next", "agents", "reward"].flatten(), reward)
        assert np.array_equal(row["next", "terminated"].flatten(), terminated)
    assert batch["idle"].any()


def test_a_vector_env_of_another_size_is_refused():
    with pytest.raises(ValueError, match="built 2 envs, but num_envs is 5"):
        make_env(two_and_three, num_envs=5)


SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 7]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(0, 1, (3,), bool),
    spaces.Box(-5, 5, (2,), np.int16),
    spaces.Box(0, 255, (20, 12, 3), np.uint8),
    spaces.Box(0, 255, (4, 70, 70), np.uint8),
    spaces.Box(0, 255, (9, 9), np.uint8),
    spaces.Tuple(
        [spaces.Discrete(2), spaces.Dict(x=spaces.Box(-1, 1, (2,)), y=spaces.MultiBinary(2))]
    ),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: " ".join(str(space).split())[:40])
def test_every_fixed_size_space_is_observed_and_learnt_from(space):
    nested = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
    env = make_env(Countdown, seed=0, space=space, action_space=nested)
    assert env.group_map == {"agents": ["agent_0"]}  # one reward, so tuple spaces are no team
    check_env_specs(env)
    seen, raw = env.reset()["agents", "observation"][0, 0], env.raw_envs[0].last
    if isinstance(space, spaces.Tuple):
        seen, raw = seen["1", "x"], raw[1]["x"]
    np.testing.assert_allclose(seen.numpy() + getattr(space, "start", 0), raw, rtol=1e-6)
    actor = Actor(env, "agents", normalize_observation=True)
    loss = MAPPOLoss(actor, Critic(env, "agents"), "agents")
    terms, gradient = gradients(loss, loss.compute_advantages(collect(env, actor, 5)))
    assert terms["kl"] == pytest.approx(0, abs=1e-6)
    assert gradient.isfinite().all()
    has_cnn = any(isinstance(module, torch.nn.Conv2d) for module in actor.modules())
    assert has_cnn == (space.dtype == np.uint8)


@pytest.mark.parametrize(
    "space", [spaces.Text(5), spaces.Dict(x=spaces.Sequence(spaces.Discrete(2)))], ids=str
)
def test_other_spaces_are_refused(space):
    with pytest.raises(ValueError, match=r"space, whose values have no fixed size; (use|pad it)"):
        make_env(Countdown, space=space)


class Team(gymnasium.Env):
    observation_space = spaces.Tuple([spaces.Discrete(9)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return (0, 0), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        return (self.t, self.t), [1, 2], (self.t >= 1, False), self.t >= 3, {}


def test_tuple_ends_are_each_agents_own():
    rows = make_env(Team).rollout(9)[0]["next"]
    assert rows["agents", "reward"][..., 0].tolist() == [[1, 2], [0, 2], [0, 2]]
    assert rows["agents", "terminated"][..., 0].int().tolist() == [[1, 0], [0, 0], [0, 0]]
    assert rows["truncated"].flatten().tolist() == [False, False, True]


class Spot(gymnasium.Env):
    """Says which half of an image holds the bright cell."""

    observation_space, action_space = spaces.Box(0, 255, (10, 10, 1), np.uint8), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.image = np.zeros((10, 10, 1), np.uint8)
        self.place = self.np_random.integers(10, size=2)
        self.image[tuple(self.place)] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == (self.place[0] >= 5)), True, False, {}


def test_a_policy_learns_from_images(tmp_path):
    options = {"frames": 6000, "batch": Budget(size=512), "minibatch": 128, "epochs": 4}
    train(Config(env=f"{__file__}:Spot", progress=False, **options), tmp_path)
    assert evaluate(*load_run(tmp_path), episodes=200)["return"] > 0.95
