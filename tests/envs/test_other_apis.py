"""The ways in which other people's envs give their agents, masks, states and rewards."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from helpers import collect
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from toy_envs import Countdown, Scripted, Turns, tampered

from tdmarl import UsageError, make_env
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.envs import Reading
from tdmarl.trainers import Config, EvalConfig, evaluate, load_run, train

SMALL = {"num_envs": 2, "frames": 32, "batch": Budget(size=16), "progress": False, "hidden": [4]}


class Battle(gymnasium.Env):
    """SMAClite's API: masks and state by methods, one reward of 1 for the team, and no end."""

    n_agents = 3
    observation_space = spaces.Tuple([spaces.Box(0, 1, (2,))] * 3)
    action_space = spaces.Tuple([spaces.Discrete(4)] * 3)

    def __init__(self, length=None):
        self.length = length

    def get_avail_actions(self):
        return [np.eye(4)[(self.t + i) % 4] for i in range(3)]

    def get_state(self):
        return np.float32([self.t])

    def reset(self, seed=None, options=None):
        self.t = 0
        return (np.zeros(2, np.float32),) * 3, {}

    def step(self, actions):
        assert list(actions) == [(self.t + i) % 4 for i in range(3)]
        self.t += 1
        over = self.t == self.length
        return (np.zeros(2, np.float32),) * 3, 1.0, over, False, {"battle_won": over}


def test_a_team_with_methods_trains_and_its_reward_is_reported_once(tmp_path):
    options = {"env_kwargs": {"length": 4}, "info_metrics": ["battle_won"]}
    options |= {"reading": Reading(team_reward=True), "best_metric": "return_once"}
    last = train(Config(env=Battle, **SMALL, **options), tmp_path)
    env, policy = load_run(tmp_path / "best")
    for result in (last, evaluate(env, policy, 2)):
        assert (result["return"], result["return_once"], result["info/battle_won"]) == (12, 4, 1)
    assert env.rollout(3)["state"][0].flatten().tolist() == [0, 1, 2]


def test_an_env_with_no_end_is_evaluated_for_some_steps(tmp_path, capsys):
    how = EvalConfig(every=32, episodes=3, steps=5)
    assert train(Config(env=Battle, eval=how, **SMALL), tmp_path)["eval_return"] == 15
    assert main(["eval", str(tmp_path), "--episodes", "3", "--steps", "2"]) == 0
    assert "3 episodes of 2.0 env steps" in capsys.readouterr().out
    assert evaluate(make_env(Battle, 2, length=3), None, 3, steps=5)["length"] == 3


class Keyed(gymnasium.Env):
    """mobile-env's API: Dicts by number. Agent `i` earns `i`, and has it in its info."""

    observation_space = action_space = spaces.Dict({i: spaces.Discrete(2) for i in (1, 2)})

    def reset(self, seed=None, options=None):
        return {1: 0, 2: 1}, {}

    def step(self, actions):
        assert set(actions) == {1, 2}
        infos = {1: {"n": 1}, 2: {"n": 2}}
        return {1: 0, 2: 1}, {1: 1, 2: np.float32([2])}, False, True, infos


def test_a_team_keyed_by_a_dict():
    agents = make_env(Keyed, info_keys=["n"]).rollout(1)["next", "agents"]
    assert agents["reward"].flatten().tolist() == agents["info", "n"].flatten().tolist() == [1, 2]
    assert make_env(Keyed, reading={"team": False}).group_map == {"agents": ["agent_0"]}


class Late(Scripted):
    """From its first step on, only action 0 is legal. It pays for each other one."""

    def step(self, actions):
        seen, _, ended, cut, _ = super().step(actions)
        rewards = {agent: float(self.t > 1 and action) for agent, action in actions.items()}
        return seen, rewards, ended, cut, {agent: {"action_mask": [1, 0]} for agent in seen}


def test_a_mask_that_comes_late_is_obeyed(tmp_path):
    assert train(Config(env=Late, **SMALL), tmp_path)["return"] == 0
    assert evaluate(*load_run(tmp_path), 8, sample=True)["return"] == 0
    assert evaluate(make_env(Late, num_envs=8), None, 32)["return"] == 0


def test_a_mask_from_a_method_of_one_agent():
    class Masked(Countdown):
        def action_masks(self):
            return [False, True]

    assert (make_env(Masked).rollout(3)["agents", "action"] == 1).all()


@pytest.mark.parametrize("kind", [Scripted, Turns, Countdown])
def test_reset_options_reach_each_env(kind):
    got = []

    class Listening(kind):
        def reset(self, seed=None, options=None):
            got.append(options)
            return super().reset(seed, options)

    env = make_env(Listening, 2)
    env.reset(options={"level": 3})
    env.reset()
    assert got[-4:] == [{"level": 3}] * 2 + [None] * 2


def test_the_parallel_view_of_a_turn_based_game_has_one_mover():
    env = make_env(
        lambda: turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/tictactoe-v3"))
    )
    assert env.rollout(3)["player", "mask"][0].long().tolist() == [[1, 0], [0, 1], [1, 0]]


def test_a_waiting_agent_needs_no_view():
    class Private(Turns):
        def observe(self, agent):
            return {self.agent_selection: super().observe(agent)}[agent]

    agents = make_env(Private).rollout(4)["a"]
    assert agents["observation"][agents["mask"]].tolist() == [[0, 0], [1, 1], [2, 0], [3, 1]]


def test_the_parallel_api_without_its_base_class():
    methods = {name: x for name, x in vars(Scripted).items() if callable(x) and name != "__init__"}
    plain = type("Plain", (), methods)()
    vars(plain).update(vars(Scripted()))
    assert evaluate(make_env(lambda: plain), None, 1) == evaluate(make_env(Scripted), None, 1)


def test_a_callable_behind_an_attribute():
    assert make_env("toy_envs.gymnasium:make", id="CartPole-v1").reset().shape == (1,)


def test_vector_rewards_take_weights():
    def source():
        return tampered(lambda t, out: out[1].update(dict.fromkeys(out[1], np.array([1, t]))))

    rewards = make_env(source, reading={"reward_weights": [2, 10]}).rollout(2)[
        "next", "a", "reward"
    ]
    assert rewards[0, :, 0, 0].tolist() == [12, 22]
    with pytest.raises(UsageError, match="reward_weights a weight for each of its 2 numbers"):
        make_env(source).rollout(1)


def test_a_vector_env_without_shared_memory_has_no_false_step():
    makers = [lambda: Countdown(2), lambda: Countdown(3)]
    env = make_env(
        lambda: gymnasium.vector.AsyncVectorEnv(makers, shared_memory=False, context="fork")
    )
    batch = collect(env, None, 8)
    env.close()
    real = batch[batch["agents", "mask"][..., 0]]
    assert len(real) > 8
    assert torch.equal(real["next", "agents", "reward"], real["agents", "observation"] + 1)


def test_a_supersuit_vector_env_is_sent_back():
    kind = type("Flat", (), {"__module__": "supersuit.vector.markov_vector_wrapper"})
    with pytest.raises(UsageError, match="return the PettingZoo env beneath it"):
        make_env(lambda: kind())


def test_vmas_keeps_gradients_off():
    env = make_env("vmas/simple", grad_enabled=True)
    row = env.rand_action(env.reset())
    row["agents", "action"].requires_grad_()
    with torch.no_grad():
        assert not env.step(row)["next", "agents", "observation"].requires_grad
