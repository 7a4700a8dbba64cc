import pytest
import torch
from helpers import collect

from tdmarl import make_env
from tdmarl.algorithms import MAPPO
from tdmarl.config import build_algorithms, build_env, build_policy
from tdmarl.trainers import Config, SelfPlayConfig

POOL = {"self_play": SelfPlayConfig(pool=2)}


@pytest.mark.parametrize(
    ("options", "first", "late"),
    [
        ({}, 0.003, 0.003),
        ({"comm": "commnet"}, 0.1, 0.025),
        ({"comm": "commnet", "entropy_coeff": 0.02}, 0.02, 0.02),
        ({"comm": "commnet", "entropy_schedule": "constant"}, 0.1, 0.1),
        ({"entropy_coeff": 0.02, "entropy_schedule": "linear"}, 0.02, 0.005),
        (POOL, 0.3, 0.3),
        (POOL | {"env": "vmas/balance", "comm": "commnet"}, 0.003, 0.003),
    ],
)
def test_the_entropy_bonus_follows_the_group_unless_it_is_given(options, first, late):
    config = Config(**{"env": "tdmarl/goal_swap", "num_envs": 2} | options).settled()
    env = build_env(config, 0)
    (mappo,) = build_algorithms(env, build_policy(env, config), config)
    mappo.compute_advantages(batch := collect(env, mappo.actor, 2))
    for progress, weight in ((0, first), (0.75, late)):
        mappo.set_progress(progress)
        terms = mappo.loss(batch.reshape(-1))
        torch.testing.assert_close(terms["loss_entropy"], -weight * terms["entropy"])


@pytest.mark.parametrize(
    ("options", "lmbda"),
    [
        ({}, 0.9),
        ({"comm": "commnet"}, 0.7),
        ({"comm": "commnet", "lmbda": 0.0}, 0.0),
        ({"env": "vmas/balance", "comm": "commnet"}, 0.9),
    ],
)
def test_the_trace_decay_follows_the_group_unless_it_is_given(options, lmbda):
    config = Config(**{"env": "tdmarl/goal_swap", "num_envs": 2} | options).settled()
    env = build_env(config, 0)
    (mappo,) = build_algorithms(env, build_policy(env, config), config)
    assert mappo.loss_module.lmbda == lmbda


def test_advantages_of_the_batch_keep_their_size_in_any_minibatch():
    env = make_env("tdmarl/traffic_junction", 8, seed=0)
    mappo = MAPPO(env, "car", normalize_advantage="batch")
    mappo.compute_advantages(batch := collect(env, mappo.actor, 12))
    advantage, mask = batch["car", "advantage"][..., 0], batch["car", "mask"]
    assert (advantage[mask].mean(), advantage[mask].std()) == pytest.approx((0, 1), abs=1e-4)
    wanted = -advantage[0][mask[0]].mean().item()  # each ratio is 1
    assert mappo.loss(batch[0])["loss_objective"].item() == pytest.approx(wanted, abs=1e-4)
