import pytest
import torch
from helpers import collect
from torchrl.envs import check_env_specs
from toy_envs import Fragile, Scripted

from tdmarl import make_env
from tdmarl.collectors import Budget, Collector, WorkerError
from tdmarl.errors import UsageError

BIRTHS = [("a_0", 0, 5, "truncated"), ("a_1", 1, 3, "terminated"), ("a_2", 2, 4, "terminated")]
ENVS = {
    "mpe2.simple_speaker_listener_v4:parallel_env": {"max_cycles": 7},
    "pettingzoo/classic/tictactoe-v3": {},
    "gym/CartPole-v1": {},
    "toy_envs:Countdown": {"info_keys": ["step"]},
    "toy_envs:Scripted": {"lives": BIRTHS, "roster": False, "max_agents": 3},
}


@pytest.mark.parametrize("source", ENVS)
def test_workers_give_the_same_data(source):
    data = []
    for workers in (0, 2):
        env = make_env(source, num_envs=5, seed=3, workers=workers, **ENVS[source])
        torch.manual_seed(0)
        steps = collect(env, None, 30)
        env.set_seed(8)
        episodes = next(iter(Collector(env, budget=Budget(size=7, unit="episodes"))))
        data.append((steps, episodes, env.agent_ids(4)))
        if workers and "tictactoe" not in source:
            check_env_specs(env)
        env.close()
    for serial, parallel in zip(*data, strict=True):
        same = serial == parallel
        assert same is True or same.all()


def test_an_envs_exception_comes_with_its_traceback(tmp_path):
    env = make_env(lambda: Fragile(tmp_path, "raise", at=2), num_envs=2, workers=2)
    with pytest.raises(WorkerError, match=r"(?s)toy_envs.py.*ZeroDivisionError: the simulator"):
        env.rollout(3)


def test_a_dead_worker_is_an_error(tmp_path):
    env = make_env(lambda: Fragile(tmp_path, "die"), num_envs=2, workers=2)
    with pytest.raises(WorkerError, match="exit code -9"):
        env.rollout(3)


def test_a_usage_error_stays_one():
    env = make_env(lambda: Scripted(BIRTHS), num_envs=3, workers=2, max_agents=2)
    with pytest.raises(UsageError, match="raise max_agents"):
        env.rollout(5)


@pytest.mark.parametrize("source", ["vmas/simple", "tdmarl/two_step"])
def test_a_batched_env_refuses_workers(source):
    with pytest.raises(UsageError, match="steps its own batch"):
        make_env(source, num_envs=2, workers=2)
