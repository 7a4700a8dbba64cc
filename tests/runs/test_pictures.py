import ctypes.util
import json

import imageio.v3 as imageio
import numpy as np
import pytest

from tdmarl import make_env
from tdmarl.analysis._curves import curves
from tdmarl.analysis._plots import mean_attention
from tdmarl.cli import main
from tdmarl.envs._sources import TASKS
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import Config, load_run

QUICK = ["--frames", "8", "--batch.size", "8", "--num_envs", "2", "--epochs", "1"]
needs_opengl = pytest.mark.skipif(
    not all(map(ctypes.util.find_library, ("EGL", "GLU"))), reason="no EGL or GLU"
)


def logged_run(path, returns, **options):
    (run := RunFolder(path)).create(Config(env="tdmarl/levers", **options))
    lines = (
        {"env_steps": 10 * i, "a/agent_steps": 20 * i, "b/agent_steps": 5 * i, "return": value}
        for i, value in enumerate(returns, 1)
    )
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_curve_is_the_interquartile_mean_of_runs_that_differ_in_their_seed(tmp_path):
    for seed, end in enumerate([0, 2, 4, 100]):
        logged_run(tmp_path / f"$slow$/seed_{seed}", [1, None, end], seed=seed)
    logged_run(tmp_path / "_fast", [5, 6], lr=1)
    folders = [str(tmp_path / "$slow$"), str(tmp_path / "_fast")]
    slow, fast = curves(folders, "agent_steps", "return")
    assert (slow.label, slow.runs, fast.label, fast.runs) == ("$slow$", 4, "_fast", 1)
    assert (slow.x.tolist(), slow.y.tolist()) == ([25, 75], [1, 3])
    assert 0 <= slow.low[-1] < 3 < slow.high[-1] <= 100
    assert main(["plot", *folders, "--out", str(tmp_path / "curves.svg")]) == 0
    assert "$slow$ (4 runs)" in (tmp_path / "curves.svg").read_text()
    assert main(["plot", *folders, "--y", "retrun", "--out", str(tmp_path / "other.png")]) == 2


def test_attention_is_drawn_by_receiver_and_sender(tmp_path):
    run, picture = str(tmp_path / "run"), str(tmp_path / "attention.png")
    assert main(["train", "tdmarl/goal_swap", "--comm", "attention", *QUICK, "--out", run]) == 0
    (weights,) = mean_attention(*load_run(run), episodes=2).values()
    assert weights.sum(-1).tolist() == pytest.approx([1, 1, 1])
    assert not weights.diagonal().any()
    assert main(["plot", run, "--attention", "true", "--episodes", "2", "--out", picture]) == 0
    assert imageio.imread(picture).std() > 10


@pytest.mark.parametrize(
    ("source", "limit", "name"),
    [
        ("tdmarl/traffic_junction", "max_steps", "video.gif"),
        ("mpe2.simple_spread_v4:parallel_env", "max_cycles", "video.mp4"),
        pytest.param("vmas/balance", "max_steps", "video.gif", marks=needs_opengl),
    ],
)
def test_a_video_shows_each_step_of_an_episode(source, limit, name, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run, options = str(tmp_path / "run"), ["--env_kwargs", json.dumps({limit: 4})]
    assert main(["train", source, *options, *QUICK, "--out", run]) == 0
    assert main(["eval", run, "--episodes", "1", "--video", str(tmp_path / name)]) == 0
    frames = imageio.imread(tmp_path / name)
    assert len(frames) == 5
    assert np.any(frames[0] != frames[-1])


@pytest.mark.parametrize("task", TASKS)
def test_each_task_draws_itself(task):
    env = make_env(f"tdmarl/{task}", seed=0)
    row = env.reset()
    first = env.render()
    env.rand_step(row)
    assert first.dtype == np.uint8
    assert np.any(first != env.render())
