import shutil
import threading

import pytest
import torch
from helpers import collect, weights

from tdmarl import UsageError, make_env
from tdmarl.data import Replay
from tdmarl.runs._segments import Segments
from tdmarl.trainers import Config, ReplayConfig, resume, train

OPTIONS = {"env": "tdmarl/lifeboat", "algo": "iql", "num_envs": 8, "checkpoint_seconds": 0}
OPTIONS |= {"replay": ReplayConfig(size=1000, warmup=0), "replay_ratio": 1, "progress": False}


@pytest.mark.parametrize("batches", [1, 3, 4, 11])
def test_segments_make_the_same_replay(batches):
    env, replay, segments = make_env("tdmarl/lifeboat", num_envs=3), Replay(50, alpha=0.5), []
    for _ in range(batches):
        before = replay.written
        replay.extend(collect(env, None, 5))
        segments.append(replay.rows_since(before))
    (copy := Replay(50, alpha=0.5)).load_state_dict(
        replay.state_without_rows() | {"segments": segments}
    )
    more, samples = collect(env, None, 2), []
    for each in (replay, copy):
        each.extend(more)
        torch.manual_seed(0)
        samples.append(each.sample(200, n_steps=4, burn_in=3))
    assert (samples[0] == samples[1]).all()


def test_a_checkpoint_writes_only_the_new_rows_and_beside_the_training(tmp_path, monkeypatch):
    write, written = Segments.write, []

    def noting(self, files):
        (rows,) = files.values()
        written.append(
            (rows["rows"]["shape"], threading.current_thread() is threading.main_thread())
        )
        write(self, files)

    monkeypatch.setattr(Segments, "write", noting)
    train(Config(frames=2560, **OPTIONS), tmp_path)
    assert written == [([256], True), *[([256], False)] * 8, ([256], True)]
    assert (
        len(list((tmp_path / "replay").iterdir())) == 5
    )  # four fill it, for each of two checkpoints


def test_the_earlier_checkpoint_keeps_its_rows_and_damage_is_named(tmp_path):
    train(Config(frames=2560, **OPTIONS), tmp_path)
    whole = weights(tmp_path)
    (last := max((tmp_path / "replay").iterdir())).write_bytes(b"")
    with pytest.raises(UsageError, match=f"{last.name} is damaged"):
        resume(tmp_path, frames=5000)
    resume(min((tmp_path / "checkpoints").iterdir()))
    assert torch.equal(weights(tmp_path), whole)


def test_a_checkpoint_that_was_set_aside_can_be_put_back(tmp_path):
    train(Config(frames=2560, **OPTIONS), tmp_path)
    whole, (earlier, latest) = weights(tmp_path), sorted((tmp_path / "checkpoints").iterdir())
    resume(earlier, frames=4096)
    for later in latest.parent.glob("checkpoint-*"):
        shutil.rmtree(later)
    latest.with_name(f"set-aside-0-{latest.name}").rename(latest)
    shutil.copytree(latest / "replay", tmp_path / "replay", dirs_exist_ok=True)
    assert torch.equal(weights(tmp_path), whole)
    assert resume(tmp_path, frames=2816)["env_steps"] == 2816
