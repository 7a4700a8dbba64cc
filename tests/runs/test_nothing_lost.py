"""A run keeps its options and its history, whatever its env or its user does."""

import dataclasses
import errno
import shutil
import signal
from pathlib import Path

import pytest
from helpers import interrupt_at, logged
from toy_envs import Countdown

from tdmarl import UsageError
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import Config, EvalConfig, _loggers, load_run, plan, resume, train

STORED = Path(__file__).parent / "stored"


class Failing(Countdown):
    """Raises at its step number `at`, for as long as the file `flag` is there."""

    def __init__(self, at=None, flag="", **kept):
        super().__init__()
        self.at, self.flag, self.kept, self.steps = at, flag, kept, 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.at and Path(self.flag).exists():
            raise OSError(errno.ENOSPC, "the env's own disk is full")
        return super().step(action)


def config(**options):
    small = {"num_envs": 1, "frames": 60, "batch": Budget(size=20), "hidden": [4], "epochs": 1}
    return Config(env=Failing, progress=False, **small | options)


def edit(run, old, new):
    text = (run / "config.yaml").read_text()
    assert old in text
    (run / "config.yaml").write_text(text.replace(old, new))


def test_env_options_come_back_as_they_were(tmp_path):
    kept = {"by": {0: (1, [2.0]), (1, 2): None, "0": 1e-5}, "big": 1e30, "inf": float("inf")}
    kept["texts"] = ["1e3", "1.0e3", "1_000", "no", "2020-01-02", "1:30", "", "null", "300.000"]
    train(config(env_kwargs=kept), tmp_path)
    assert main(["train", "--resume", str(tmp_path), "--frames", "80"]) == 0
    assert repr(load_run(tmp_path)[0].raw_envs[0].kept) == repr(kept)


@pytest.mark.parametrize(
    ("old", "new"),
    [("lr: 0.001", "lr: 0.1"), ("size: 20", "size: 10"), ("algo: mappo", "algo: ippo")],
)
def test_an_edit_that_cant_apply_is_refused(old, new, tmp_path):
    train(config(lr=0.001), tmp_path)
    edit(tmp_path, old, new)
    name, value = old.split(": ")
    with pytest.raises(UsageError, match=f"{name} was edited .* back to '?{value}"):
        resume(tmp_path, frames=80)


def test_an_edit_that_can_is_applied(tmp_path):
    train(config(), run := tmp_path / "run")
    edit(run, "frames: 60", "frames: 80")
    edit(run, f"{Path(__file__).resolve()}:", f"{shutil.copy(__file__, tmp_path)}:")
    assert resume(run)["env_steps"] == 80


def test_an_edit_to_a_run_of_format_1(tmp_path):
    run = shutil.copytree(STORED / "1/mappo", tmp_path / "run")
    lr = RunFolder(run).read_config().lr
    edit(run, f"\nlr: {lr}", "\nlr: 0.5")
    with pytest.raises(UsageError, match=f"set it back to {lr}"):
        resume(run, frames=10**6)


def test_a_run_of_format_1_keeps_its_reading_and_hands_it_on(tmp_path):
    run = shutil.copytree(STORED / "1/mappo", tmp_path / "run")
    before = RunFolder(run).read_config()
    assert main(["train", "--resume", str(run), "--frames", str(before.frames + 1)]) == 0
    fresh = dataclasses.replace(before, reading=type(before.reading)(), init_from=str(run))
    train(fresh, tmp_path / "next")
    assert [RunFolder(x).read_config().reading.version for x in (run, tmp_path / "next")] == [1, 1]


def test_resuming_without_checkpoints_erases_nothing(tmp_path):
    train(config(), tmp_path)
    before = logged(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UsageError, match="has metrics but no checkpoint"):
        resume(tmp_path, frames=80)
    assert logged(tmp_path) == before


@pytest.mark.parametrize("where", ["training", "evaluation"])
def test_an_envs_exception_is_its_own_and_keeps_the_iterations(where, tmp_path):
    (flag := tmp_path / "flag").touch()
    failing = {"flag": str(flag), "at": 70 if where == "training" else 2}
    options = {"env_kwargs": failing}
    options = options if where == "training" else {"eval": EvalConfig(every=60, **options)}
    with pytest.raises(OSError, match="the env's own disk"):
        train(config(frames=100, **options), run := tmp_path / "run")
    assert RunFolder(run).checkpoint().name.endswith("060")
    flag.unlink()
    resume(run)
    assert [line["env_steps"] for line in logged(run)] == [20, 40, 60, 80, 100]


def test_a_hangup_leaves_a_checkpoint_even_if_it_comes_twice(tmp_path, monkeypatch):
    for _ in range(2):
        interrupt_at(20, monkeypatch, signal.SIGHUP)
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert train(config(), tmp_path)["stop_reason"] == "received SIGHUP"
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert RunFolder(tmp_path).checkpoint().name.endswith("040")


@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
def test_a_logger_has_each_step_once(logger, tmp_path):
    train(config(logger=logger), tmp_path)
    resume(RunFolder(tmp_path).checkpoints.all()[0])
    if logger == "csv":
        lines = (tmp_path / "logs/csv/scalars/episodes.csv").read_text().split()
        steps = [int(line.split(",")[0]) for line in lines]
    else:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(tmp_path / "logs/tensorboard")).Reload()
        steps = [event.step for event in events.Scalars("episodes")]
    assert steps == [20, 40, 60]


def test_wandb_gets_its_latest_run_again(tmp_path):
    assert _loggers._wandb_id(tmp_path) is None
    for name in ("run-20260102_030405-old", "offline-run-20260102_030406-my-id", "latest-run"):
        (tmp_path / "wandb" / name).mkdir(parents=True)
    assert _loggers._wandb_id(tmp_path) == "my-id"


def test_a_run_that_ends_in_its_warm_up_says_so(tmp_path):
    assert "Group agents gets no update" in str(plan(config(algo="iql")))
    with pytest.warns(match=r"'agents' got no update in 60 env steps.*replay\.warmup"):
        train(config(algo="iql"), tmp_path)


@pytest.mark.parametrize("is_there", [False, True])
def test_a_folder_of_seeds_is_created_whole_or_not_at_all(is_there, tmp_path, monkeypatch, capsys):
    write = Path.write_text

    def filling_up(path, text, **options):
        if "seed_1" in path.parts and path.name.endswith("run.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, text, **options)

    monkeypatch.setattr(Path, "write_text", filling_up)
    out = tmp_path if is_there else tmp_path / "new"
    assert main(["train", "tdmarl/two_step", "--seeds", "[0,1]", "--out", str(out)]) == 2
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [["eval"], ["train", "--resume"]])
def test_a_folder_that_cant_be_read_gets_one_line(command, tmp_path, capsys):
    (tmp_path / "run.json").mkdir()
    assert main([*command, str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "check its path and permissions" in line
