import contextlib

import pytest
import torch
from direct_env import Carts
from helpers import collect
from torchrl.envs import check_env_specs

from tdmarl import make_env
from tdmarl.analysis import check
from tdmarl.collectors import Budget
from tdmarl.config import EvalConfig
from tdmarl.errors import UsageError
from tdmarl.trainers import Config, create_seeds, train


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("options", [{}, {"has_final_obs": False}, {"compile": True}])
def test_rows_hold_the_last_observation_and_then_the_next_episodes_first(options):
    env = make_env(Carts, num_envs=8, seed=0, info_metrics=["log.crashed"], **options)
    with contextlib.closing(env):
        rows = collect(env, None, 12)
        check_env_specs(env)
    place, time = rows["cart", "observation"][:, :, 0].unbind(-1)
    moved = place + rows["cart", "action"][:, :, 0, 0].clamp(-1, 1)
    after, crashed = rows["next"], moved.abs() > 1.5
    torch.testing.assert_close(after["state"], torch.stack([moved, time + 1], -1))
    torch.testing.assert_close(after["switch", "observation"][:, :, 0], -after["state"])
    torch.testing.assert_close(after["cart", "reward"].squeeze(), -moved.abs())
    assert torch.equal(after["switch", "terminated"].squeeze(), crashed)
    assert torch.equal(after["cart", "info", "log", "crashed"].squeeze(), crashed.float())
    assert torch.equal(after["truncated"].squeeze(), (time == 3) & ~crashed)
    assert torch.equal(time[:, 1:] == 0, after["done"][:, :-1, 0])
    assert torch.equal(rows["cart", "is_init"].squeeze(), time == 0)
    assert rows["cart", "mask"].all()
    assert rows["cart", "action"].abs().max() > 1  # the env has clamped only its own copy
    assert crashed.any()
    assert not Carts.is_open


def test_a_run_checks_learns_and_evaluates_with_one_simulator(tmp_path):
    options = {"num_envs": 32, "batch": Budget(size=192), "frames": 1920, "progress": False}
    config = Config(env=Carts, eval=EvalConfig(every=960), epochs=4, lr=0.01, **options)
    assert not check(config, 20).faults
    last = train(config, tmp_path)
    assert last["switch/eval_return"] == 0
    assert last["length"] <= 4  # no episode has gone on across an evaluation
    assert not Carts.is_open


def test_seeds_that_would_share_the_simulator_are_refused(tmp_path):
    with pytest.raises(UsageError, match="only one simulator of this kind"):
        create_seeds(Config(env=Carts), tmp_path, [0, 1], vectorize=True)


def test_two_envs_of_one_simulator_take_turns():
    with contextlib.closing(make_env(Carts, 2)) as first:
        row = first.reset()
        with pytest.raises(UsageError, match="only one such simulator"):
            make_env(Carts, 2, limit=9)
        with contextlib.closing(make_env(Carts, 2)) as second:
            second.reset()
        with pytest.raises(UsageError, match="another env has used this simulator"):
            first.rand_step(row)
        assert len(first.rollout(2)) == 2
