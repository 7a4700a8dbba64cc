"""Workers, ranks and resumed runs see what one unbroken process sees."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import weights
from pitfalls import Drift, Game, Map, Shift, Span, Stages, Tamper, Terrain, fit, lines, typed

from tdmarl import UsageError, make_env
from tdmarl.algorithms import HAPPO
from tdmarl.collectors import Collector, Replay, WorkerCollector
from tdmarl.data import reshared
from tdmarl.runs import check_saveable
from tdmarl.trainers import ReplayConfig, evaluate, load_run, resume
from tdmarl.transforms import DropAgents

PATCHES = """
import gymnasium
from gymnasium.envs.classic_control import cartpole
cartpole.SHORT = 2
def make():
    return gymnasium.make("CartPole-v1", max_episode_steps=cartpole.SHORT)
"""


def test_the_top_level_of_a_plug_in_runs_in_each_worker(tmp_path):
    (file := tmp_path / "patches.py").write_text(PATCHES)
    assert lines(fit(tmp_path / "run", f"{file}:make", workers=1))[-1]["length"] == 2
    env = make_env(f"{file}:make", workers=1)
    assert evaluate(env, None, 1)["length"] == 2
    env.close()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("directly", [False, True])
def test_a_curriculum_holds_from_the_first_episode_and_over_a_resume(directly, workers, tmp_path):
    hooks = [{"class_path": Stages, "init_args": {"directly": directly}}]
    fit(tmp_path, Game, env_kwargs={"length": 4}, hooks=hooks, workers=workers)
    resume(tmp_path, frames=96)
    assert [line["return"] / 8 for line in lines(tmp_path)] == [2, 2, 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hooks_attributes_reach_workers_checkpoints_and_the_saved_policy(workers, tmp_path):
    options = {"transforms": [Shift], "hooks": [Tamper], "comm": "graph", "workers": workers}
    fit(tmp_path, "vmas/navigation", comm_kwargs={"radius": 9.0}, **options)
    resume(tmp_path, frames=96)
    assert [line["seen"] for line in lines(tmp_path)] == [0, 50, 50]
    assert all(abs(line["agents/kl"]) < 1e-9 for line in lines(tmp_path))
    env, policy = load_run(tmp_path)
    assert (env.transform.by, policy.actors["agents"].links[0].channel.radius) == (50, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_keeps_the_numbers_in_its_attributes(workers, tmp_path):
    fit(tmp_path, "tdmarl/goal_swap", transforms=[Drift], workers=workers)
    resume(tmp_path, frames=96)
    env, policy = load_run(tmp_path)
    evaluate(env, policy, 1)
    assert env.transform.by == 96 / 8


def test_parameters_of_any_type_survive_a_checkpoint():
    first, second = (Collector(make_env(Game), frames_per_batch=1) for _ in range(2))
    value = [Map(Terrain.FLAT, (1,)), Span(1, 2), {Path("a")}, np.float32(2)]
    first.env.set_parameters(level=value)
    check_saveable(state := first.state_dict(), "it")
    second.load_state_dict(state)
    got = second.env.raw_envs[0].level
    assert (got, list(map(type, got))) == (value, list(map(type, value)))


def growing(num_envs, seed):
    env = make_env("tdmarl/coverage", num_envs=num_envs, seed=seed, max_steps=1)
    return env.append_transform(DropAgents(team_size=lambda steps: 1 + (steps >= 8)))


def test_a_curriculum_counts_the_steps_of_all_workers():
    collector = WorkerCollector(growing, workers=2, num_envs=4, frames_per_batch=16)
    sizes = next(iter(collector))["agents", "alive"].sum(-1)
    collector.shutdown()
    assert sizes.tolist() == [[1, 1, 2, 2]] * 4


@pytest.mark.slow
def test_options_keep_their_types_in_a_new_process(tmp_path):
    options = {"layout": Map(Terrain.STEEP, (2, 3)), "span": Span(0, 2), "scale": np.float32(0.5)}
    fit(tmp_path, typed, env_kwargs=options | {"prices": {Terrain.STEEP: 7}})
    command = [sys.executable, "-m", "tdmarl", "train", "--resume", tmp_path, "--frames", "96"]
    subprocess.run(command, check=True, capture_output=True)
    assert [line["return"] for line in lines(tmp_path)] == [2 * 3 * 7] * 3


def test_an_option_that_cant_be_stored_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"env_kwargs\.names"):
        fit(tmp_path / "run", Game, env_kwargs={"names": frozenset(["p_0"])})
    assert not (tmp_path / "run").exists()


ENV_FILE = """
from pathlib import Path
from pitfalls import Game
from {package} import LEVEL
def make():
    return Game(LEVEL * float(Path(__file__).with_name("factor.txt").read_text()))
"""


@pytest.mark.parametrize("edit", ["the file", "a file beside it", "deleted"])
def test_a_run_uses_its_own_copy_of_a_changed_plug_in(edit, tmp_path, capsys):
    beside = tmp_path / f"levels_{len(edit)}.py"
    (file := tmp_path / "source.py").write_text(ENV_FILE.format(package=beside.stem))
    beside.write_text("LEVEL = 2.0")
    (tmp_path / "factor.txt").write_text("3")
    run = fit(tmp_path / "run", f"{file}:make")
    if edit == "deleted":
        file.unlink()
    else:
        (file if edit == "the file" else beside).write_text("LEVEL = 0.0")
    sys.modules[beside.stem].LEVEL = 0.0
    run = run.rename(tmp_path / "moved")
    assert evaluate(*load_run(run), 2)["return"] == 36
    assert resume(run, frames=96, workers=1)["return"] == resume(run, frames=128)["return"] == 36
    assert f"env: {file}:make" in (run / "config.yaml").read_text()
    assert "uses its own copy" in capsys.readouterr().err


def test_two_versions_of_one_file_play_in_one_run(tmp_path):
    file, runs = tmp_path / "encoder.py", []
    for width in (3, 4):
        file.write_text(
            "import torch\nclass Wide(torch.nn.Linear):\n"
            f"    def __init__(self, spec):\n        super().__init__(1, {width})\n"
        )
        guests = {"p_1": {"policy": runs[0]}} if runs else {}
        runs.append(fit(tmp_path / str(width), Game, encoder=f"{file}:Wide", per_group=guests))
    file.unlink()
    runs[0].rename(tmp_path / "away")
    resume(runs[1], frames=96)
    policy = load_run(runs[1])[1]
    actors = policy.substitutes[0].policy, policy.actors["p"]
    assert [actor.features.width for actor in actors] == [3, 4]


@pytest.mark.parametrize("count", [1, 3])
def test_replays_are_shared_anew_without_losing_or_mixing_rows(count):
    states = []
    for rank, capacity in enumerate((20, 100)):  # the first has dropped its oldest rows
        env, replay = make_env("tdmarl/goal_swap", num_envs=2), Replay(capacity, alpha=0.5)
        for number, batch in enumerate(Collector(env, frames_per_batch=8, total_frames=32)):
            time = 4 * number + torch.arange(4)
            replay.extend(batch.set("id", 1000 * rank + 100 * torch.arange(2)[:, None] + time))
        replay.sample(1)
        states.append(replay.state_without_rows() | {"segments": [replay.rows_since(0)]})
    held = []
    for state in reshared(states, count):
        (replay := Replay(60, alpha=0.5)).load_state_dict(state)
        held += replay.buffer.storage[:]["id"].tolist()
        windows = replay.sample(64, n_steps=2)
        assert windows["id"].diff()[~windows["idle"][:, 1, 0]].unique().tolist() == [1]
    wanted = [(0, 6), (100, 6), (1000, 0), (1100, 0)]
    assert sorted(held) == [env + time for env, first in wanted for time in range(first, 16)]


def test_a_replay_takes_rows_with_entries_that_its_old_ones_lack():
    replay = Replay(100)
    first, second = (
        x.clone() for x in Collector(make_env(Game), frames_per_batch=4, total_frames=8)
    )
    replay.extend(first.exclude(("p", "action_mask")))
    replay.extend(second)
    assert (len(replay), bool(replay.sample(64)["p", "action_mask"].all())) == (8, True)


def test_happos_order_follows_the_seed():
    tied = HAPPO(make_env("tdmarl/goal_swap"), "agents").tied
    orders = [(torch.manual_seed(seed), tied.shuffled(9))[1] for seed in (0, 1, 0)]
    assert orders[0] == orders[2] != orders[1]


def test_a_restart_of_one_rank_resumes_its_own_run_only(tmp_path, monkeypatch):
    options = {"algo": "iql", "replay": ReplayConfig(warmup=0)}
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "first")
    before = weights(fit(tmp_path, "tdmarl/two_step", **options))
    assert torch.equal(weights(fit(tmp_path, "tdmarl/two_step", **options)), before)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "second")
    with pytest.raises(UsageError, match="already exists"):
        fit(tmp_path, "tdmarl/two_step", **options)
