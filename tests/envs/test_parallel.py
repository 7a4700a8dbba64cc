import numpy as np
import pytest
from gymnasium import spaces
from helpers import collect
from mpe2 import simple_speaker_listener_v4
from torchrl.envs import check_env_specs
from toy_envs import Scripted

from tdmarl import make_env


@pytest.mark.parametrize("continuous", [False, True])
def test_env_i_plays_the_raw_episode_of_seed_plus_i(continuous):
    options = {"max_cycles": 4, "continuous_actions": continuous}
    env = make_env(simple_speaker_listener_v4.parallel_env, num_envs=2, seed=5, **options)
    assert env.group_map == {"speaker": ["speaker_0"], "listener": ["listener_0"]}
    data = env.rollout(10)
    assert data.shape == (2, 4)
    for i, rows in enumerate(data):
        raw = simple_speaker_listener_v4.parallel_env(**options)
        observations, _ = raw.reset(seed=5 + i)
        for row in rows:
            for group in env.group_map:
                assert np.array_equal(row[group, "observation"][0], observations[f"{group}_0"])
            assert np.array_equal(row["state"], raw.state())
            actions = {f"{group}_0": row[group, "action"][0].numpy() for group in env.group_map}
            observations, rewards, *_ = raw.step(actions)
            assert row["next", "listener", "reward"].item() == pytest.approx(rewards["listener_0"])
    assert data["next", "truncated"][:, -1].all()
    assert not data["next", "terminated"].any()
    check_env_specs(env)


def test_set_seed_repeats_the_first_episode():
    env = make_env(simple_speaker_listener_v4.parallel_env, num_envs=2, seed=5)
    first = env.reset()
    assert not (env.reset() == first).all()
    env.set_seed(5)
    assert (env.reset() == first).all()


def test_a_death_empties_the_slot_and_the_episode_goes_on():
    rows = collect(make_env(Scripted), None, 5)[0]
    assert rows["a", "mask"].int().tolist() == [[1, 1], [1, 1], [1, 0], [1, 0], [1, 1]]
    assert rows["next", "a", "reward"][:, 1, 0].tolist() == [11, 21, 0, 0, 11]
    assert rows["next", "a", "observation"][:, 1].tolist() == [
        [1, 1], [2, 1], [0, 0], [0, 0], [1, 1],
    ]  # fmt: skip
    assert rows["next", "a", "terminated"][:, 1, 0].int().tolist() == [0, 1, 0, 0, 0]
    assert rows["next", "truncated"][:, 0].int().tolist() == [0, 0, 0, 1, 0]
    assert rows["collector", "traj_ids"].tolist() == [0, 0, 0, 0, 1]


def test_the_env_receives_actions_with_its_own_offset():
    space = spaces.Discrete(3, start=-1)
    env = make_env(Scripted, action_spaces={"a_0": space, "a_1": space})
    batch = collect(env, None, 40)
    received = [actions["a_0"] for actions in env.raw_envs[0].received]
    assert received == (batch["a", "action"][0, :, 0] - 1).tolist()
    assert set(received) == {-1, 0, 1}
