"""Stock transforms in a run, and the frame stack."""

import pytest
import torch
from helpers import interrupt_at, logged, weights
from torchrl.envs import StepCounter
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.collectors import Budget
from tdmarl.trainers import Config, EvalConfig, evaluate, export_run, load_run, resume, train
from tdmarl.transforms import FrameStack

SEEN = {"in_keys": [["agents", "observation"]]}
TRANSFORMS = {
    "torchrl.envs:CatFrames": {"N": 3, "dim": -1, **SEEN},
    "torchrl.envs:StepCounter": {"max_steps": 3},
    "torchrl.envs:VecNormV2": SEEN,
    "torchrl.envs:InitTracker": {},
    "tdmarl.transforms:FrameStack": {"frames": 2},
}


def config(names, **options):
    transforms = [{"class_path": name, "init_args": TRANSFORMS[name]} for name in names]
    small = {"num_envs": 4, "frames": 80, "batch": Budget(size=20), "epochs": 1, "hidden": [4]}
    options = small | {"eval": EvalConfig(every=40, episodes=2), "progress": False} | options
    return Config(env="tdmarl/goal_swap", transforms=transforms, **options)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_run_with_a_transform_resumes_exactly_and_opens(name, tmp_path, monkeypatch):
    train(config([name]), tmp_path / "alone")
    interrupt_at(20, monkeypatch)
    train(config([name]), tmp_path / "stopped")
    resume(tmp_path / "stopped")
    assert torch.equal(weights(tmp_path / "stopped"), weights(tmp_path / "alone"))
    assert logged(tmp_path / "stopped") == logged(tmp_path / "alone")
    result = evaluate(*load_run(tmp_path / "alone", num_envs=3), 3)
    assert result["length"] == (3 if "StepCounter" in name else 9)
    assert export_run(tmp_path / "alone", tmp_path / "policy.pt2")


def test_stock_statistics_come_back_from_the_workers(tmp_path):
    train(config(TRANSFORMS, workers=2, frames=40), tmp_path)
    assert resume(tmp_path, frames=60)["eval_length"] == 3
    assert load_run(tmp_path)[0].transform[2].loc["agents", "observation"].any()


def test_a_step_counter_truncates_the_living_alone():
    lives = [("a_0", 0, 9, "truncated"), ("a_1", 0, 1, "terminated"), ("a_2", 0, 3, "terminated")]
    env = make_env(Scripted, lives=lives).append_transform(StepCounter(3))
    last = env.rollout(5)[0, -1]["next", "a"]
    assert last["truncated"].flatten().tolist() == [True, False, False]
    assert last["terminated"].flatten().tolist() == [False, False, True]
    assert not last["mask"].any()


def test_a_frame_stack_restarts_with_each_life():
    lives = [("a_0", 0, 6, "truncated"), ("a_1", 0, 2, "terminated"), ("a_2", 3, 6, "truncated")]
    env = make_env(Scripted, lives=lives, roster=False, max_agents=2).append_transform(
        FrameStack(3)
    )
    rows = env.rollout(8, break_when_any_done=False)[0]
    steps = rows["a", "observation"][..., ::2].tolist()  # each frame is [step, agent]
    assert [row[0] for row in steps[:4]] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert [row[1] for row in steps[3:]] == [[3, 3, 3], [3, 3, 4], [3, 4, 5], [0, 0, 0], [0, 0, 1]]
    assert rows["next", "a", "observation"][1, 1].tolist() == [0, 1, 1, 1, 2, 1]  # its last


def test_only_the_env_that_resets_restarts_its_stack():
    lengths = iter([2, 9])
    env = make_env(lambda: Scripted([("a_0", 0, next(lengths), "truncated")]), num_envs=2)
    rows = env.append_transform(FrameStack(2)).rollout(4, break_when_any_done=False)
    assert rows["a", "observation"][:, 2:, 0, ::2].tolist() == [[[0, 0], [0, 1]], [[1, 2], [2, 3]]]


def test_indices_get_a_dimension_of_frames():
    env = make_env("toy_envs:Matching", 2).append_transform(FrameStack(3, "large"))
    row = env.reset()
    assert [row[group, "observation"].shape for group in ("small", "large")] == [(2, 2), (2, 1, 3)]
    assert env.observation_spec.is_in(row.select(*env.observation_keys))
