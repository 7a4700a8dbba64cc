import random

import numpy as np
import pytest
import torch
import vmas
from helpers import collect
from torchrl.envs import check_env_specs

from tdmarl import make_env
from tdmarl.envs._vmas import SCENARIOS, scenario_class


def test_all_41_scenarios_are_listed():
    assert len(set(SCENARIOS)) == 41


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow
def test_every_scenario_meets_its_specs(name, continuous):
    env = make_env(f"vmas/{name}", seed=0, continuous_actions=continuous, max_steps=2)
    data = env.rollout(3, break_when_any_done=False)
    assert env.observation_spec.is_in(data[:, 0].select(*env.observation_keys))
    assert set(data.keys(True, True)) == set(env.fake_tensordict().keys(True, True))
    assert data["next", "done"].any()
    assert env.reset_fallback is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"continuous_actions": False},
        {"continuous_actions": False, "multidiscrete_actions": True},
    ],
)
def test_steps_equal_those_of_the_raw_env(options):
    env = make_env("vmas/navigation", num_envs=5, seed=3, n_agents=3, **options)
    data = env.rollout(6)
    raw = vmas.make_env("navigation", 5, n_agents=3, terminated_truncated=True, **options)
    assert torch.equal(torch.stack(raw.reset(seed=3), 1), data["agents", "observation"][:, 0])
    for row in data.unbind(1):
        actions = [action.clone() for action in row["agents", "action"].unbind(1)]
        observations, rewards, terminated, _, _ = raw.step(actions)
        assert torch.equal(torch.stack(observations, 1), row["next", "agents", "observation"])
        assert torch.equal(torch.stack(rewards, 1), row["next", "agents", "reward"][..., 0])
        assert torch.equal(terminated, row["next", "terminated"][:, 0])
    check_env_specs(env)


def test_the_default_time_limit_is_a_truncation():
    last = make_env("vmas/simple_spread", num_envs=2).rollout(500)[:, -1]["next"]
    assert last["truncated"].all()
    assert last["agents", "truncated"].all()
    assert not last["terminated"].any()
    assert make_env("vmas/simple").rollout(500).shape == (1, 100)


def test_groups_follow_names_and_spaces_or_the_user():
    assert {g: len(a) for g, a in make_env("vmas/simple_tag").group_map.items()} == {
        "adversary": 3,
        "agents": 1,
    }
    groups = {"left": ["agent_2"], "right": ["agent_1", "agent_0"]}
    plain = make_env("vmas/navigation", seed=0, n_agents=3).reset()["agents", "observation"]
    split = make_env("vmas/navigation", seed=0, n_agents=3, groups=groups).reset()
    assert torch.equal(split["left", "observation"], plain[:, [2]])
    assert torch.equal(split["right", "observation"], plain[:, [1, 0]])


@pytest.mark.parametrize("form", ["class", "instance", "env"])
def test_a_scenario_comes_in_any_form(form):
    kind = scenario_class("balance")
    source = {"class": kind, "instance": kind(), "env": lambda: vmas.make_env("balance", 3)}[form]
    env = make_env(source, num_envs=3, seed=1)
    expected = make_env("vmas/balance", num_envs=3, seed=1).reset()
    assert torch.equal(env.reset()["agents", "observation"], expected["agents", "observation"])


def test_each_env_has_its_own_random_stream():
    def starts(disturb):
        env = make_env("vmas/navigation", num_envs=3, seed=0, max_steps=2)
        seen = []
        for _ in range(3):
            seen.append(env.reset()["agents", "observation"])
            disturb()
        return torch.stack(seen)

    other = make_env("vmas/navigation", num_envs=3, seed=0)
    quiet = starts(lambda: None)
    assert torch.equal(quiet, starts(lambda: (other.reset(), torch.rand(5))))
    assert not torch.equal(quiet[0], quiet[1])


def test_the_callers_random_state_survives_even_an_exception():
    env = make_env("vmas/navigation", num_envs=2, seed=0)
    row = env.rand_action(env.reset())
    row["agents", "action"] += 100
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with pytest.raises(AssertionError):
        env.step(row)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()


def test_a_life_starts_and_ends_once_per_episode():
    batch = collect(make_env("vmas/simple_spread", num_envs=2, max_steps=3), None, 6)
    assert batch["agents", "is_init"][0, :, 0, 0].tolist() == [True, False, False] * 2
    assert batch["next", "agents", "truncated"][0, :, 0, 0].tolist() == [False, False, True] * 2
    assert batch["agents", "mask"].all()


def test_chosen_info_keys_are_kept():
    env = make_env("vmas/navigation", 2, seed=0, n_agents=2, info_keys=["pos_rew", "final_rew"])
    agents = env.rollout(3)["next", "agents"]
    assert agents["info", "pos_rew"].abs().sum() > 0
    total = agents["info", "pos_rew"] + agents["info", "final_rew"]
    torch.testing.assert_close(total.view_as(agents["reward"]), agents["reward"])
    with pytest.raises(ValueError, match="unknown info key 'pos'; did you mean 'pos_rew'"):
        make_env("vmas/navigation", info_keys=["pos"])
