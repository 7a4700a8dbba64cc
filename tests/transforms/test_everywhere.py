"""Each transform, on tdmarl's envs and on TorchRL's own."""

import pytest
import torch
from helpers import collect
from mpe2 import simple_spread_v4
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import PettingZooWrapper, RewardSum, VmasEnv, check_env_specs
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")

NAMES = ["agent_0", "agent_1", "agent_2"]
LIVES = [("agent_0", 0, 4, "truncated"), ("agent_1", 0, 2, "both"), ("agent_2", 0, 1, "terminated")]
ONE_GROUP = {"agents": NAMES}


class Lenient(Scripted):
    def step(self, actions):  # the stock wrapper acts for the dead too
        return super().step({agent: actions[agent] for agent in self.agents})


def stock_with_deaths():
    return PettingZooWrapper(Lenient(LIVES), group_map=ONE_GROUP, use_mask=True, done_on_any=False)


ENVS = {
    "vmas": lambda: make_env("vmas/balance", 2, seed=0, max_steps=3),
    "deaths": lambda: make_env(Scripted, 2, lives=LIVES, groups=ONE_GROUP),
    "stock vmas": lambda: VmasEnv("balance", num_envs=2, seed=0, max_steps=3),
    "stock pettingzoo": lambda: PettingZooWrapper(
        simple_spread_v4.parallel_env(max_cycles=3), group_map=ONE_GROUP, seed=0
    ),
    "stock deaths": stock_with_deaths,
}
ON_DATA = {
    "Regroup": lambda: T.Regroup({"x": NAMES[:0:-1], "agents": NAMES[:1]}, ONE_GROUP),
    "MergeGroups": lambda: T.MergeGroups(into="all"),
    "SplitGroup": lambda: T.SplitGroup("agents", {"x": [2, 0], "y": [1]}),
    "AddAgentIndex": T.AddAgentIndex,
    "AsSuperAgent": lambda: T.AsSuperAgent("agents"),
    "DeriveMasks": T.DeriveMasks,
    "BlankEmptySlots": T.BlankEmptySlots,
    "ShareReward": T.ShareReward,
    "ClipReward": T.ClipReward,
}
TRANSFORMS = ON_DATA | {
    "DropAgents": lambda: T.DropAgents(p=0.3, p_step=0.3),
    "ActEvery": lambda: T.ActEvery("agents", 2),
    "FrameStack": lambda: T.FrameStack(2),
    "EpisodeReturns": T.EpisodeReturns,
    "NormalizeObservation": T.NormalizeObservation,
    "NormalizeReward": T.NormalizeReward,
}


def test_no_transform_is_left_out():
    assert sorted([*TRANSFORMS, "ShapeReward"]) == T.__all__  # it needs an info: see test_jax.py


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_specs_are_right(env, transform):
    env = ENVS[env]().append_transform(TRANSFORMS[transform]())
    check_env_specs(env)
    rows = env.rollout(9, break_when_any_done=False)
    for row in rows.unbind(-1):
        assert env.observation_spec.is_in(row["next"].select(*env.observation_keys))
    for group, names in env.group_map.items():
        assert rows[group].shape[-1] == len(names)


@pytest.mark.parametrize("env", ["deaths", "stock vmas", "stock deaths"])
def test_they_stack_with_each_other_and_with_torchrls(env):
    env = ENVS[env]().append_transform(T.DeriveMasks())
    inner = RewardSum([("agents", "reward")], [("agents", "sum")], reset_keys=["_reset"])
    for transform in (
        inner,
        T.DropAgents(p=0.2),
        T.ShareReward(),
        T.SplitGroup("agents", {"x": [2, 0], "y": [1]}),
        T.ActEvery("x", 2),
        T.AddAgentIndex("y"),
        T.MergeGroups(),
        T.NormalizeObservation(),
        T.EpisodeReturns(),
    ):
        env.append_transform(transform)
    check_env_specs(env)
    assert env.group_map == {"agents": ["agent_2", "agent_0", "agent_1"]}
    assert env.rollout(9, break_when_any_done=False)["next", "done"].any()


@pytest.mark.parametrize("env", ["deaths", "stock deaths"])
@pytest.mark.parametrize("transform", [*ON_DATA, "EpisodeReturns"])
def test_a_batch_is_transformed_as_the_env_would_have(env, transform):
    make = TRANSFORMS[transform]
    expected = ENVS[env]().append_transform(make()).rollout(4)["next"]
    following = make()(ENVS[env]().rollout(4))["next"]
    expected = expected.exclude(("agents", "action_mask"))  # which only an env's specs can give
    assert (following.exclude(("agents", "action_mask")) == expected).all()


@pytest.mark.parametrize("transform", [*ON_DATA, "NormalizeObservation", "NormalizeReward"])
def test_a_replay_buffer_transforms_its_samples_and_keeps_its_store(transform):
    rows = collect(ENVS["deaths"](), None, 4).reshape(-1)
    buffer = ReplayBuffer(storage=LazyTensorStorage(8), transform=TRANSFORMS[transform]())
    buffer.extend(rows.clone())
    expected = TRANSFORMS[transform]()(rows.clone())
    for _ in range(2):
        assert (buffer[torch.arange(8)] == expected).all()


@pytest.mark.parametrize("transform", ["DropAgents", "ActEvery", "EpisodeReturns", "FrameStack"])
def test_a_transform_that_needs_an_env_or_time_says_so(transform):
    rows = collect(ENVS["deaths"](), None, 4).reshape(-1)
    with pytest.raises(ValueError, match="append it to the env"):
        TRANSFORMS[transform]()(rows)


def test_an_unknown_group_is_named():
    with pytest.raises(ValueError, match="unknown group 'agent'; did you mean 'agents'"):
        ENVS["vmas"]().append_transform(T.ShareReward(groups="agent")).reset()
