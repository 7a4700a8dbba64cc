"""On a GPU, each read of a tensor by the host is a wait. These tests count them on a CPU."""

import pytest
import torch
from helpers import HostReads, collect
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.collectors import Budget, Collector, Replay
from tdmarl.comm_models import Actor, QActor, QCritic, QMix
from tdmarl.envs._vmas import adapter, resets
from tdmarl.losses import QLoss, SACLoss
from tdmarl.trainers import Config, train


def test_the_counter_sees_each_kind_of_read():
    x = torch.ones(1)
    with HostReads() as reads:
        bool(x), x.item(), x.tolist(), x.numpy(), x[x > 0], x.nonzero()
    assert len(reads.seen) == 6


@pytest.mark.parametrize("continuous", [True, False])
def test_collecting_from_vmas_reads_once_per_step(continuous, monkeypatch):
    env = make_env("vmas/navigation", num_envs=4, max_steps=5, continuous_actions=continuous)
    batches = iter(Collector(env, Actor(env, "agents"), frames_per_batch=4 * 12))
    next(batches)
    env.raw_env.steps += torch.arange(4)  # so that the envs end at different steps
    reads, unseeded = HostReads(), adapter.unseeded

    def uncounted(name):  # what VMAS itself reads isn't ours
        def call(*args, **kwargs):
            count = len(reads.seen)
            result = unseeded(name)(*args, **kwargs)
            del reads.seen[count:]
            return result

        return call

    for module in (adapter, resets):
        monkeypatch.setattr(module, "unseeded", uncounted)
    with reads:
        batch = next(batches)
    assert 0 < batch["next", "done"].sum(0).max() < 4
    assert len(reads.seen) == 12


def test_collecting_from_pettingzoo_reads_once_per_step():
    env = make_env(Scripted, num_envs=3)
    batches = iter(Collector(env, Actor(env, "a"), frames_per_batch=3 * 12))
    next(batches)
    with HostReads() as reads:
        next(batches)
    assert len(reads.seen) == 12


@pytest.mark.parametrize("source", ["vmas/simple_spread", "toy_envs:Scripted"])
def test_more_minibatches_add_no_reads(source, tmp_path):
    counts = []
    for minibatch in (32, 2):
        options = {"num_envs": 4, "frames": 32, "batch": Budget(size=32), "progress": False}
        config = Config(env=source, epochs=3, minibatch=minibatch, target_kl=9.0, **options)
        with HostReads() as reads:
            train(config, tmp_path / str(minibatch))
        counts.append(len(reads.seen))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("algo", ["iql", "qmix", "masac"])
def test_an_off_policy_loss_reads_nothing(algo):
    env, replay = make_env(Scripted, num_envs=4), Replay(100)
    replay.extend(collect(env, None, 12))
    if algo == "masac":
        loss = SACLoss(Actor(env, "a"), [QCritic(env, "a", inputs="local")], n_steps=2)
    else:
        loss = QLoss(QActor(env, "a"), QMix(env, "a") if algo == "qmix" else None, n_steps=2)
    sample = replay.sample(8, n_steps=2)
    with HostReads() as reads:
        loss(sample)["loss_qvalue"].backward()
        loss.update_targets()
    assert not reads.seen
