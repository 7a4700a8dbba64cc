import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import weights
from toy_envs import Countdown

from tdmarl import UsageError
from tdmarl.analysis._curves import curves
from tdmarl.cli import main
from tdmarl.config import config_with, settings_of
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import Config, StopConfig, sweep, train
from tdmarl.trainers._sweep import _folder_name

SMALL = {"num_envs": 1, "frames": 120, "batch": {"size": 60}, "hidden": [4], "epochs": 1}
SMALL |= {"progress": False}


class Moody(Countdown):
    """While the file `flag` exists, it raises or dies at a step that a plan doesn't reach."""

    def __init__(self, fault="", flag=""):
        super().__init__()
        self.fault, self.flag, self.steps = fault, flag, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 90 and self.fault and Path(self.flag).exists():
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the simulator broke")
        return super().step(action)


def test_a_grid_is_the_product_of_its_lists():
    grids = [{"lr": [1, 2], "batch.size": [3, 4]}, {"algo": ["iql"]}]
    assert settings_of(grids, None, 0) == [
        *({"lr": lr, "batch.size": size} for lr in (1, 2) for size in (3, 4)),
        {"algo": "iql"},
    ]
    shared = {"env": "vmas/simple", "stop": StopConfig(episodes=5), "env_kwargs": {"a": 1}}
    config = config_with(shared, {"stop.window": 7, "env_kwargs.b.c": 2})
    assert (config.stop, config.env_kwargs) == (
        StopConfig(episodes=5, window=7),
        {"a": 1, "b": {"c": 2}},
    )
    assert shared["env_kwargs"] == {"a": 1}


def test_draws_fill_their_ranges_and_repeat():
    grid = {"lr": {"low": 1e-4, "high": 1.0, "log": True}, "epochs": {"low": 1, "high": 3}}
    drawn = settings_of(grid, 400, 0)
    assert {each["epochs"] for each in drawn} == {1, 2, 3}
    assert 160 < sum(1e-4 <= each["lr"] < 1e-2 for each in drawn) < 240
    assert settings_of(grid, 5, 0) == drawn[:5] != settings_of(grid, 5, 1)


def test_each_setting_has_a_plain_folder_of_its_own():
    values = ["../up", "a b", "ab", "AB", "x" * 300, "x" * 301, "$(ls)", [1, 2]]
    names = [_folder_name({"env_kwargs.a": value}) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(len(name) < 140 and set(name).isdisjoint("/ $") for name in names)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"lr": [0.1, -1]}, "with lr=-1: lr must be at least 0"),
        ({"lrr": [1]}, "did you mean 'lr'"),
        ({"batch.sise": [1]}, "did you mean 'batch.size'"),
        ({"lr.x": [1], "epochs.x": [1]}, "epochs holds no options"),
        ({"algo": ["mappo", "maddpg"]}, "with algo=maddpg: DDPG needs continuous"),
        ({"lr": 0.1}, "give a list"),
        ({"lr": {"low": 0, "high": 1}}, "say how many to draw"),
        ({"seed": [1]}, "list the seeds in seeds"),
        ({name: list(range(100)) for name in "abcd"}, "its limit is 100,000"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_trains(grid, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        sweep(grid, tmp_path / "out", env=Moody, **SMALL)
    assert not list(tmp_path.iterdir())


def test_failed_runs_spare_the_rest_and_a_second_call_finishes_them(tmp_path):
    (flag := tmp_path / "flag").touch()
    grid, out = {"env_kwargs.fault": ["die", "raise", ""]}, tmp_path / "out"
    options = SMALL | {"env": Moody, "env_kwargs": {"flag": str(flag)}, "jobs": 1}
    died, raised, fine = sweep(grid, out, **options)
    assert "exit code -9" in died.error
    assert raised.error == "ZeroDivisionError: the simulator broke"
    assert Path(__file__).name in (raised.folder / "output.txt").read_text()
    assert (fine.finished, raised.finished) == (True, False)
    flag.unlink()
    history = (fine.folder / "metrics.jsonl").read_text()
    assert [run.finished for run in sweep(grid, out, seeds=[0, 1], **options)] == [True] * 6
    assert (fine.folder / "metrics.jsonl").read_text() == history
    with pytest.raises(UsageError, match="began with epochs 1; give that again"):
        sweep(grid, out, **options | {"epochs": 2})


def test_a_signal_pauses_the_runs_and_starts_no_more(tmp_path):
    def interrupt():
        while not list(tmp_path.glob("*/*/metrics.jsonl")):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt, daemon=True).start()
    first, second = sweep(
        {}, tmp_path, seeds=[0, 1], jobs=1, env=Moody, **SMALL | {"frames": 10**9}
    )
    assert int(RunFolder(first.folder).checkpoint().name[-12:]) == first.metrics["env_steps"]
    assert (first.finished, second.metrics, second.error) == (False, {}, None)


def test_the_command_gives_ordinary_runs_a_table_and_a_plot(tmp_path, capsys):
    out, small = str(tmp_path / "out"), ["--frames", "64", "--num_envs", "8", "--hidden", "[4]"]
    grid = ["--grid", '{"comm": ["none", "CommNet"]}', "--seeds", "[0,1]"]
    assert main(["sweep", "tdmarl/two_step", *grid, *small, "--out", out]) == 0
    assert "| tdmarl/two_step | comm=commnet | 2 |" in capsys.readouterr().out
    assert (tmp_path / "out/curves.png").exists()
    drawn = curves([out], "env_steps", "return")
    assert sorted((each.label, each.runs) for each in drawn) == [
        ("comm=commnet", 2),
        ("comm=none", 2),
    ]
    assert main(["eval", out, "--episodes", "2", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["runs"]) == 4
    alone = Config(env="tdmarl/two_step", frames=64, num_envs=8, hidden=[4], seed=1, progress=False)
    train(alone, tmp_path / "alone")
    torch.testing.assert_close(weights(tmp_path / "alone"), weights(f"{out}/comm=none/seed_1"))
