import gymnasium
import pytest
from gymnasium import spaces
from toy_envs import Scripted

from tdmarl import make_env


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("vmas/navigaton", {}, "unknown env 'vmas/navigaton'; did you mean 'vmas/navigation'"),
        ("navigation", {}, "did you mean 'vmas/navigation'"),
        ("pettingzoo/sisl/multiwaker-v10", {}, "did you mean 'pettingzoo/sisl/multiwalker-v10'"),
        ("mpe2.simple_sprad_v4:parallel_env", {}, "did you mean 'mpe2.simple_spread_v4'"),
        ("mpe2.simple_spread_v4:paralel_env", {}, "did you mean 'parallel_env'"),
        ("no_such_package:make", {}, "no module named 'no_such_package'; install it"),
        ("no/such/file.py:make", {}, "doesn't exist"),
        ("vmas/navigation", {"n_agent": 3}, "'n_agent'; did you mean 'n_agents'"),
        ("mpe2.simple_spread_v4:parallel_env", {"max_cycle": 3}, "did you mean 'max_cycles'"),
        ("vmas/navigation", {"num_envs": 0}, "num_envs must be at least 1"),
        ("vmas/navigation", {"max_steps": "ten"}, "max_steps must be a number"),
        ("vmas/navigation", {"device": "gpu"}, "device 'gpu' can't be used"),
        (Scripted, {"groups": {"a": ["a_0"]}}, "'a_1' is listed 0 times"),
        (Scripted, {"groups": {"a": ["a_0", "a_2"]}}, "unknown agent 'a_2'"),
        (Scripted, {"groups": {"state": ["a_0", "a_1"]}}, "'state' can't name a group"),
        (Scripted(), {}, "a function that returns a new env"),
        (dict, {}, "the source returned a dict"),
    ],
)
def test_bad_input_gets_one_line_with_the_way_out(source, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        make_env(source, **options)
    assert "\n" not in str(caught.value)


def test_one_env_object_cannot_stand_for_two():
    env = Scripted()
    with pytest.raises(ValueError, match="the same env twice"):
        make_env(lambda: env, num_envs=2)


def test_a_file_is_a_source_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_env.py").write_text("LIVES = [('car_7', 0, 2, 'terminated')]")
    (tmp_path / "my env.py").write_text(
        "from neighbour_of_env import LIVES\n"
        "from toy_envs import Scripted\n"
        "def make(): return Scripted(LIVES)\n"
    )
    assert make_env(f"{tmp_path}/my env.py:make").group_map == {"car": ["car_7"]}


def test_agents_with_unequal_spaces_get_a_group_each():
    action_spaces = {"a_0": spaces.Discrete(3), "a_1": spaces.Discrete(5)}
    env = make_env(Scripted, action_spaces=action_spaces)
    assert env.group_map == {"a_0": ["a_0"], "a_1": ["a_1"]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_parameter_reaches_every_raw_env(workers):
    env = make_env("toy_envs:Matching", 4, seed=0, workers=workers)
    env.set_parameters(reward=5.0)
    rewards = env.rollout(20, break_when_any_done=False)["next", "small", "reward"]
    assert rewards.flatten(1).amax(1).tolist() == [5] * 4
    with pytest.raises(ValueError, match="env parameter 'rewrd'; did you mean 'reward'"):
        env.set_parameters(rewrd=1)
    env.close(raise_if_closed=False)


def test_a_parameter_reaches_the_envs_of_a_vector_env():
    env = make_env(lambda: gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync"))
    env.set_parameters(gravity=1.0)
    assert [each.unwrapped.gravity for each in env.raw_env.envs] == [1, 1]
