import json

import pytest
import torch
from tensordict import TensorDict
from torchrl.trainers import Trainer
from toy_envs import Countdown

from tdmarl import make_env
from tdmarl.cli import main
from tdmarl.collectors import Budget, Collector
from tdmarl.trainers import (
    Config,
    StopAfter,
    StopAtReturn,
    StopOnConvergence,
    TrainEvery,
    load_run,
    train,
)


class Paying(Countdown):
    """Episodes of one step, with the given returns."""

    def __init__(self, returns):
        super().__init__(length=1)
        self.returns = iter(returns)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, next(self.returns), *rest


class CountingLoss(torch.nn.Linear):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return TensorDict(loss=self.weight.sum())


def stock_trainer(hook, returns):
    env, loss = make_env(Paying, returns=returns), CountingLoss(1, 1)
    trainer = Trainer(
        collector=Collector(env, frames_per_batch=1),
        total_frames=len(returns),
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.1),
        progress_bar=False,
    )
    hook.register(trainer)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("hook", "steps"),
    [
        (StopOnConvergence(1.0, window=4), 4),
        (StopOnConvergence(0.99, window=4), 7),
        (StopAtReturn(11.5, window=2), 3),
        (StopAtReturn(10, window=3), 3),
        (StopAfter(env_steps=5, episodes=6), 5),
        (StopAfter(agent_steps=2), 2),
        (StopAfter(seconds=0), 1),
    ],
)
def test_a_rule_stops_a_stock_trainer(hook, steps):
    assert stock_trainer(hook, [10, 12, 11, 11, 50, 0, 50]).collected_frames == steps


def test_a_stock_trainer_trains_on_every_kth_batch():
    assert stock_trainer(TrainEvery(3), [0] * 9).loss_module.calls == 3


def test_batches_between_updates_are_kept(tmp_path):
    options = {"env": "vmas/balance", "num_envs": 4, "frames": 64, "progress": False}
    train(Config(**options, batch=Budget(size=16), train_every=4), tmp_path / "kept")
    train(Config(**options, batch=Budget(size=64), lr=0.0005), tmp_path / "whole")
    kept, whole = (load_run(tmp_path / name)[1].state_dict() for name in ("kept", "whole"))
    torch.testing.assert_close(kept, whole)  # the schedule has reached a quarter of 0.002


@pytest.mark.parametrize(
    ("flags", "reason", "steps"),
    [
        ("", "env_steps", 40),
        ("--stop.episodes 3", "episodes", 16),
        ("--stop.agent_steps 13", "agent_steps", 16),
        ("--stop.seconds 0", "seconds", 8),
        ("--stop.target_return 132 --stop.window 5", "target_return", 24),
        ("--stop.cutoff 0 --stop.window 2", "convergence", 8),
        ("--batch.unit episodes --stop.episodes 8", "episodes", 32),
    ],
)
def test_the_run_records_why_it_stopped(tmp_path, flags, reason, steps):
    sizes = "--num_envs 2 --batch.size 8 --frames 40 --epochs 1"
    assert main(["train", "toy_envs:Scripted", *f"{sizes} {flags} --out {tmp_path}".split()]) == 0
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["stop_reason"], last["env_steps"]) == (reason, steps)
    assert last["a/trained_steps"] == last["a/agent_steps"]
    assert main(["eval", str(tmp_path), "--episodes", "1"]) == 0
