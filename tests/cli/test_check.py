import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Scripted, tampered

from tdmarl.cli import main


def faulty(fault):
    def change(t, outputs):
        if t == 2:
            part, value = {
                "shape": (0, np.zeros(5)),
                "nan": (0, [0, np.nan]),
                "reward": (1, np.inf),
                "bounds": (0, [0, 70]),
                "seed": (1, np.random.random()),
            }[fault]
            outputs[part]["a_1"] = value

    env = tampered(change)
    env.observation_space = lambda agent: spaces.Box(0, 9, (2,))
    return env


def forgetful():
    class Counts(Scripted):
        episodes = 0

        def reset(self, seed=None, options=None):
            self.episodes += 1
            observations, infos = super().reset()
            return {agent: value + self.episodes for agent, value in observations.items()}, infos

    return Counts()


def test_a_sound_env_is_described(capsys):
    assert main(["check", "pettingzoo/classic/tictactoe-v3", "--steps", "30"]) == 0
    out = capsys.readouterr().out
    for text in ("group player: 2 slots", "Discrete(9), with a mask", "1.0 act", "no faults"):
        assert text in out


@pytest.mark.parametrize("env", ["vmas/balance", "tdmarl/traffic_junction", "gym/CartPole-v1"])
def test_every_backend_can_be_checked(env, capsys):
    assert main(["check", env, "--steps", "30"]) == 0
    assert "no faults" in capsys.readouterr().out


def test_the_slots_that_an_env_without_a_roster_needs_are_measured(capsys):
    lives = '[["c_0", 0, 5, "both"], ["c_1", 0, 2, "both"], ["c_2", 2, 3, "both"]]'
    options = ["--env_kwargs", f'{{"roster": false, "lives": {lives}}}', "--steps", "10"]
    assert main(["check", "toy_envs:Scripted", *options]) == 0
    out = capsys.readouterr().out
    assert "needs --max_agents 3" in out
    assert "2 arrivals, 4 exits" in out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "observation of 'a_1' at step 2 of env 0 has shape (5,)"),
        ("nan", "'observation') of agent 'a_1' is nan at step 1"),
        ("reward", "'reward') of agent 'a_1' is inf at step 1"),
        ("bounds", "observation of agent 'a_1' holds 70 at step 2, outside its space"),
        ("seed", "seeding doesn't repeat"),
    ],
)
def test_each_fault_is_named(fault, message, capsys):
    options = ["--env_kwargs", f'{{"fault": "{fault}"}}', "--steps", "10"]
    assert main(["check", f"{__file__}:faulty", *options]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("fault")]
    assert message in line


def test_a_reset_that_depends_on_earlier_episodes_is_named(capsys):
    assert main(["check", f"{__file__}:forgetful", "--steps", "10"]) == 1
    assert "the same env, reset again, differs" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["nan", "reward"])
def test_training_stops_before_it_learns_from_a_non_finite_value(fault, tmp_path, capsys):
    options = [
        "--env_kwargs",
        f'{{"fault": "{fault}"}}',
        "--shared_reward",
        "sum",
        "--frames",
        "64",
    ]
    assert main(["train", f"{__file__}:faulty", *options, "--out", str(tmp_path)]) == 2
    assert "of agent 'a_1' is" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "metrics.jsonl").exists()
