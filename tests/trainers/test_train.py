import json
import os
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchrl.envs import Compose
from toy_envs import Matching, Scripted

from tdmarl import make_env
from tdmarl.collectors import Budget
from tdmarl.trainers import Config, evaluate, load_run, train
from tdmarl.transforms import DropAgents, NormalizeObservation


def run(out, env="toy_envs:Scripted", batch=32, **options):
    options = {"num_envs": 4, "frames": 3 * batch, "epochs": 2, "minibatch": 16} | options
    train(Config(env=env, batch=Budget(size=batch), progress=False, **options), out)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


@pytest.mark.parametrize("options", [{}, {"algo": "ippo"}, {"share_params": False}], ids=str)
def test_two_unequal_groups_learn(tmp_path, options):
    run(tmp_path, "toy_envs:Matching", 256, frames=2048, epochs=4, minibatch=64, **options)
    assert evaluate(*load_run(tmp_path))["return"] == 3


@pytest.mark.learning
def test_a_vmas_team_learns_continuous_control(tmp_path):
    options = {"env_kwargs": {"n_agents": 2, "max_steps": 50}, "num_envs": 128, "minibatch": 256}
    run(tmp_path, "vmas/navigation", 2048, frames=30_000, epochs=6, **options)
    env, policy = load_run(tmp_path)
    assert evaluate(env, policy, 128)["return"] > evaluate(env, None, 128)["return"] + 2


def test_every_count_has_its_unit(tmp_path):
    last = run(tmp_path)[-1]
    # An episode has 4 env steps, and 4 + 2 agent steps.
    assert (last["env_steps"], last["episodes"], last["a/agent_steps"]) == (96, 24, 144)
    assert (last["a/trained_steps"], last["a/updates"]) == (2 * 144, 3 * 2 * 2)
    assert (last["return"], last["length"]) == (100 + 32, 4)
    assert last["seconds"] > 0


def test_a_batch_in_which_no_episode_ends_has_no_return(tmp_path):
    assert [line["return"] for line in run(tmp_path, batch=8)] == [None, 132, None]


def test_each_group_has_its_own_settings(tmp_path):
    own = {"large": {"epochs": 1, "lr": 0.01, "lr_schedule": "constant", "hidden": [3]}}
    lines = run(tmp_path, "toy_envs:Matching", per_group=own, lr=0.003)
    assert [line["small/lr"] for line in lines] == pytest.approx([0.003, 0.002, 0.001])
    assert [line["large/lr"] for line in lines] == [0.01] * 3
    assert (lines[-1]["small/updates"], lines[-1]["large/updates"]) == (12, 6)
    assert evaluate(*load_run(tmp_path), episodes=3)["episodes"] == 3


def test_the_kl_stop_skips_the_remaining_epochs(tmp_path):
    assert run(tmp_path, epochs=10, target_kl=1e-12)[-1]["a/updates"] == 3 * 2


def test_a_group_with_no_agent_takes_no_optimiser_step(tmp_path):
    lives = [("a_0", 0, 99, "truncated"), ("b_1", 0, 2, "terminated")]
    lines = run(tmp_path, env_kwargs={"lives": lives}, minibatch=32)
    assert [line["b/updates"] for line in lines] == [2, 2, 2]
    assert lines[-1]["a/updates"] == 6


def test_a_seed_repeats_its_run(tmp_path):
    def weights(name, seed):
        run(tmp_path / name, "vmas/balance", seed=seed)
        return torch.nn.utils.parameters_to_vector(load_run(tmp_path / name)[1].parameters())

    first = weights("first", 0)
    assert torch.equal(first, weights("again", 0))
    assert not torch.equal(first, weights("other", 1))


def test_a_run_folder_is_never_overwritten(tmp_path):
    before = run(tmp_path)
    with pytest.raises(ValueError, match="never overwrites"):
        run(tmp_path)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == len(before)


def test_a_newer_format_is_refused(tmp_path):
    run(tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 3
    (tmp_path / "run.json").write_text('{"format_version": 999}')
    with pytest.raises(ValueError, match=r"format version 999.*upgrade tdmarl"):
        load_run(tmp_path)


def test_the_tensorboard_logger_gets_the_metrics(tmp_path):
    run(tmp_path, logger="tensorboard")
    events = EventAccumulator(str(tmp_path / "logs" / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("return")] == [(n, 132) for n in (32, 64, 96)]


def test_the_csv_logger_keeps_a_group_name_from_becoming_a_path(tmp_path):
    run(tmp_path / "run", logger="csv", groups={"../../../../x": ["a_0", "a_1"]})
    (file,) = tmp_path.rglob("agent_steps.csv")
    assert file.is_relative_to(tmp_path / "run" / "logs" / "csv" / "scalars")
    assert file.read_text().split() == ["32,48.0", "64,96.0", "96,144.0"]


def test_a_signal_ends_the_run_with_a_checkpoint(tmp_path, monkeypatch):
    step = Scripted.step

    def interrupted(self, actions):
        if len(self.received) == 250:  # after the plan's trial has ended
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, actions)

    monkeypatch.setattr(Scripted, "step", interrupted)
    assert run(tmp_path, num_envs=1, batch=8, frames=800)[-1]["env_steps"] == 256
    assert evaluate(*load_run(tmp_path), episodes=1)["return"] == 132


def test_evaluation_does_not_favour_short_episodes():
    lengths = iter([1, 9])
    env = make_env(lambda: Scripted([("a_0", 0, next(lengths), "terminated")]), num_envs=2)
    assert evaluate(env, None, episodes=4)["length"] == 5


def test_evaluation_sums_over_agents():
    result = evaluate(make_env(Matching, num_envs=8, seed=0), None, episodes=1000)
    assert result["small/return"] == pytest.approx(2 / 2, abs=0.08)
    assert result["return"] == pytest.approx(2 / 2 + 1 / 4, abs=0.08)


def test_reward_options_change_what_is_learnt_but_not_the_logged_return(tmp_path):
    settings = [{}, {"shared_reward": "sum"}, {"clip_reward": 1.0}, {"normalize_reward": True}]
    lines = [
        run(tmp_path / str(i), normalize_value=False, **options)[0]
        for i, options in enumerate(settings)
    ]
    assert {line["return"] for line in lines} == {132}
    plain, shared, clipped, scaled = (line["a/loss_critic"] for line in lines)
    assert shared > plain > 10 * max(clipped, scaled)


def test_observation_statistics_are_saved_with_the_policy(tmp_path):
    run(tmp_path, normalize_observation=True)
    env, policy = load_run(tmp_path)
    evaluate(env, policy)
    (mean,) = (value for key, value in policy.state_dict().items() if key.endswith(".mean"))
    # a_0 is there at steps 0 to 3, and a_1 at steps 0 to 2.
    assert mean.tolist() == pytest.approx([9 / 7, 3 / 7])


def with_transforms(num_envs, seed):
    env = make_env("vmas/simple_spread", num_envs, seed, max_steps=4)
    return env.append_transform(Compose(DropAgents(team_size=2), NormalizeObservation()))


def test_a_source_may_return_an_env_with_transforms(tmp_path):
    assert run(tmp_path, f"{__file__}:with_transforms")[-1]["agents/agent_steps"] == 2 * 96
    env, _ = load_run(tmp_path, num_envs=2)
    assert (env.batch_size[0], env.transform[0].env_steps) == (2, 96)
