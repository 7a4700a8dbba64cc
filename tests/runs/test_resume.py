import dataclasses
import json
import signal

import pytest
import torch
from helpers import interrupt_at, logged, weights

from tdmarl import make_env
from tdmarl.cli import main
from tdmarl.collectors import Budget, Collector
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import Config, EvalConfig, ReplayConfig, resume, train

SMALL = {"hidden": [8], "num_envs": 4, "frames": 192, "minibatch": 16, "progress": False}
NAVIGATION = {"env": "vmas/navigation", "env_kwargs": {"n_agents": 2, "max_steps": 7}}
BATCH, REPLAY = Budget(size=32), ReplayConfig(size=80, warmup=32, alpha=0.6)
RUNS = {
    "mappo": NAVIGATION
    | {"memory": "gru", "comm": "attention", "epochs": 2, "normalize_reward": True}
    | {"link": {"range": 1, "bits": 8, "loss": 0.2, "burst": 2, "delay": [1, 2]}},
    "kept batches": {"env": "tdmarl/traffic_junction", "train_every": 2, "epochs": 1},
    "qmix": {"env": "tdmarl/goal_swap", "algo": "qmix", "replay": REPLAY, "replay_ratio": 1.3},
    "masac": NAVIGATION
    | {"algo": "masac", "replay_ratio": 1, "replay": ReplayConfig(warmup=32, storage="memmap")},
}


def config(**options):
    return Config(**{"batch": BATCH, **SMALL, **options})


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_and_resumed_run_equals_one_left_alone(name, tmp_path, monkeypatch):
    train(config(**RUNS[name]), tmp_path / "alone")
    interrupt_at(64, monkeypatch, signal.SIGTERM if name == "qmix" else signal.SIGINT)
    last = train(config(**RUNS[name]), tmp_path / "stopped")
    assert (last["env_steps"], last["stop_reason"][:12]) == (96, "received SIG")
    torch.manual_seed(99)
    assert resume(tmp_path / "stopped")["env_steps"] == 192
    assert torch.equal(weights(tmp_path / "stopped"), weights(tmp_path / "alone"))
    assert logged(tmp_path / "stopped") == logged(tmp_path / "alone")


def test_evaluation_leaves_the_weights_alone_and_picks_the_best_policy(tmp_path):
    options = config(**RUNS["mappo"], checkpoint_seconds=0)
    train(options, tmp_path / "off")
    train(dataclasses.replace(options, eval=EvalConfig(every=64, episodes=4)), tmp_path / "on")
    assert torch.equal(weights(tmp_path / "on"), weights(tmp_path / "off"))
    lines = [line for line in logged(tmp_path / "on") if "eval_return" in line]
    assert [line["env_steps"] for line in lines] == [64, 128, 192]
    assert all(x["eval_return_low"] <= x["eval_return"] <= x["eval_return_high"] for x in lines)
    best = max(lines, key=lambda line: line["eval_return"])
    assert RunFolder.holding(tmp_path / "on/best").chosen.name.endswith(f"0{best['env_steps']}")


def test_an_env_that_cant_be_saved_restarts_its_episodes_and_says_so(tmp_path, capsys):
    train(config(env="toy_envs:Scripted", frames=12, batch=Budget(size=12)), tmp_path)
    assert main(["train", "--resume", str(tmp_path), "--frames", "28"]) == 0
    assert "start anew" in capsys.readouterr().err
    # Three steps of four were lost, and count towards no episode.
    assert [line["length"] for line in logged(tmp_path)] == [None, None, 4]


def test_resuming_changes_only_what_may_change(tmp_path, capsys):
    train(config(env="tdmarl/two_step", frames=32), tmp_path)
    before = weights(tmp_path)
    assert main(["train", "--resume", str(tmp_path)]) == 0
    assert "has finished" in capsys.readouterr().err
    assert main(["train", "--resume", str(tmp_path), "--frames", "64", "--lr", "1"]) == 2
    assert "lr can't change" in capsys.readouterr().err
    assert torch.equal(weights(tmp_path), before)


def test_weights_start_a_run_with_another_team_size(tmp_path, capsys):
    options = {"env": "tdmarl/goal_swap", "comm": "attention", "frames": 32}
    train(config(**options), tmp_path / "three")
    larger = config(**options, env_kwargs={"n_agents": 5}, init_from=str(tmp_path / "three"), lr=0)
    train(larger, tmp_path / "five")
    assert torch.equal(weights(tmp_path / "five", "policy"), weights(tmp_path / "three", "policy"))
    assert "gets a new critic" in capsys.readouterr().err


def test_one_command_trains_several_seeds(tmp_path):
    options = ["tdmarl/two_step", "--frames", "16", "--batch.size", "16", "--epochs", "1"]
    assert main(["train", *options, "--seeds", "[3,4]", "--out", str(tmp_path / "all")]) == 0
    assert main(["train", *options, "--seed", "4", "--out", str(tmp_path / "one")]) == 0
    assert torch.equal(weights(tmp_path / "all/seed_4"), weights(tmp_path / "one"))
    assert not torch.equal(weights(tmp_path / "all/seed_3"), weights(tmp_path / "one"))
    assert main(["train", "--resume", str(tmp_path / "all"), "--frames", "32"]) == 0
    last = (tmp_path / "all/seed_3/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["env_steps"] == 32


@pytest.mark.filterwarnings("ignore:VMAS scenario")
@pytest.mark.parametrize("scenario", ["simple_adversary", "dispersion", "wind_flocking"])
def test_a_collector_goes_on_in_another_copy_of_a_scenario(scenario):
    def collector(seed):
        env = make_env(f"vmas/{scenario}", num_envs=3, seed=seed, max_steps=5)
        return Collector(env, frames_per_batch=3 * 7)

    def next_batch(collector):
        torch.manual_seed(0)
        return next(iter(collector))

    first, second = collector(0), collector(5)
    next_batch(first)
    second.load_state_dict(first.state_dict())
    assert (next_batch(first) == next_batch(second)).all()
