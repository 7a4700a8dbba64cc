"""Run folders that released versions wrote. Add to `stored`, and never change what is there."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import logged, weights
from pitfalls import Game, Shift, fit

from tdmarl import UsageError
from tdmarl.algorithms import IQL
from tdmarl.config import SelfPlayConfig, build_algorithms, build_env, build_policy
from tdmarl.losses import QLoss
from tdmarl.runs._folder import FORMAT_VERSION, RunFolder
from tdmarl.runs._migrations import as_begun
from tdmarl.trainers import Config, evaluate, load_run, resume, train

STORED = Path(__file__).parent / "stored"
RETURNS = json.loads((STORED / "returns.json").read_text())


def test_the_present_format_has_a_stored_run():
    assert any(name.startswith(f"{FORMAT_VERSION}/") for name in RETURNS)


@pytest.mark.parametrize("name", RETURNS)
def test_a_stored_run_plays_and_resumes(name, tmp_path, capsys):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    is_someone_elses = (run / "plugins").exists()
    result = evaluate(*load_run(run, trust_code=is_someone_elses), episodes=4, seed=0)
    assert result["return"] == pytest.approx(RETURNS[name], abs=1e-3)
    assert evaluate(*load_run(run / "best"), episodes=1)["episodes"] == 1
    before = logged(run)
    last = resume(run, frames=2 * before[-1]["env_steps"])
    assert logged(run)[: len(before)] == before
    assert last["agents/updates"] > before[-1]["agents/updates"]
    assert "start anew" not in capsys.readouterr().err


def test_a_stored_run_keeps_the_ways_from_before_an_option(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "1/qmix", tmp_path / "run"))
    resume(run.path, frames=2 * logged(run.path)[-1]["env_steps"])
    config = run.read_config()
    assert not any((config.standardize_reward, config.clip_separately, config.replay.beta_end))
    assert (config.td_lambda, config.layer_norm) == (1, False)
    text = (STORED / "1/qmix/config.yaml").read_text().replace("algo: qmix", "algo: masac")
    run.config.write_text(text.replace("critic_memory: none", "critic_memory: gru"))
    assert run.read_config().critic_memory == "none"  # which masac then ignored


def as_format_2(run, **changes):
    """A new run's config, without what format 3 has added."""
    options = yaml.safe_load((run / "config.yaml").read_text()) | changes
    for own in (options, *options["per_group"].values()):
        for name in ("defaults_version", "saved_as", "process_per_env"):
            own.pop(name, None)
    (run / "config.yaml").write_text(yaml.safe_dump(options))
    (run / "run.json").write_text('{"format_version": 2}')
    return run


class OwnQ(IQL):
    def build_loss(self):
        return QLoss(self.actor)


def test_an_older_run_keeps_its_defaults_but_for_the_credit_of_rivals(tmp_path):
    run = as_format_2(
        fit(tmp_path, Game), algo=f"{__file__}:OwnQ", comm_credit="listener", comm="graph"
    )
    config = RunFolder(run).read_config().changed({"epochs": None})
    policy = build_policy(env := build_env(config, 0), config)
    (algorithm,) = build_algorithms(env, policy, config)
    assert (config.comm_credit, policy.actors["p"].links[0].channel.start) == ("auto", 0)
    assert (algorithm.loss_module.tau, QLoss(algorithm.actor).tau) == (0.01, 0.02)


def test_an_older_runs_opponent_gets_its_transforms_back(tmp_path):
    shift = {"class_path": Shift, "init_args": {"by": 5.0}}
    first = fit(tmp_path / "first", "vmas/balance", transforms=[shift])
    run = fit(tmp_path / "run", "vmas/balance", per_group={"agent_0": {"policy": first}})
    wanted = evaluate(*load_run(run), 2, seed=0, steps=3)
    assert evaluate(*load_run(as_format_2(run)), 2, seed=0, steps=3) == wanted


def rewrite_checkpoint(run, remove):
    """Let `remove` take entries from the latest checkpoint, which then says it is of format 2."""
    checkpoints = RunFolder(run).checkpoints
    parts = copy.deepcopy(checkpoints.read(latest := checkpoints.all()[-1]))
    training = parts["training"]
    training["config"] = training["config"].replace("\ndefaults_version: 3", "")
    remove(parts)
    shutil.rmtree(latest)
    checkpoints.write(training["env_steps"], parts)


def without_positions(parts):
    (task, *_), row = parts["training"]["hooks"]["collector"]["under_way"]
    del task[1]["car", "position"], row["of"]["car"]["of"]["position"]


def without_the_retired_member(parts):
    state = parts["training"]["hooks"]["self_play"]
    del state["every"], state["standings"]["retired"], state["weights"]["serials"]
    state["weights"] = {n: x for n, x in state["weights"].items() if not n.startswith("retired.")}


@pytest.mark.parametrize(
    ("env", "options", "remove"),
    [
        ("tdmarl/traffic_junction", {}, without_positions),
        (Game, {"self_play": SelfPlayConfig(pool=8, every=32)}, without_the_retired_member),
    ],
    ids=["positions", "self-play"],
)
def test_an_older_checkpoint_resumes_like_a_whole_one(env, options, remove, tmp_path):
    whole = fit(tmp_path / "whole", env, **options)
    rewrite_checkpoint(older := shutil.copytree(whole, tmp_path / "older"), remove)
    for run in (whole, older):
        resume(run, frames=128)
    assert logged(older) == logged(whole)
    assert torch.equal(weights(older, "policy"), weights(whole, "policy"))


def test_a_format_1_checkpoint_needs_no_statistics_of_a_critics_encoder(tmp_path):
    def without_statistics(parts):
        losses = parts["losses"]["agents"]
        names = [name for name in losses if name.startswith("critic") and ".moments." in name]
        assert names
        for name in (*names, "_extra_state"):
            del losses[name]
        del parts["training"]["config"]

    run = fit(tmp_path, "vmas/simple", encoder=Flat, normalize_observation=True)
    rewrite_checkpoint(run, without_statistics)
    assert resume(run, frames=128)["agents/updates"] > logged(run)[1]["agents/updates"]


class Flat(torch.nn.Flatten):
    def __init__(self, spec):
        super().__init__()


def test_an_older_run_with_added_code_asks_for_trust(tmp_path):
    (file := tmp_path / "added.py").write_text("raise SystemExit")
    config = shutil.copytree(STORED / "2/mixed", tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("encoder: null", f"encoder: {file}:Encoder"))
    with pytest.raises(UsageError, match=r"added\.py:Encoder.*trust_code"):
        load_run(config.parent)


def test_a_sweep_takes_a_released_run_with_the_former_defaults_for_its_own():
    former = {"entropy_coeff": 0.003, "credit_after_exit": False, "trace_tolerance": 0.0}
    former |= {"saturation_cost": 0.0, "lmbda": 0.9}
    stored = Config(env="tdmarl/two_step", defaults_version=2, **former)
    assert as_begun(Config(env="tdmarl/two_step"), stored) == stored
    assert as_begun(Config(env="tdmarl/two_step", entropy_coeff=0.1), stored).entropy_coeff == 0.1


def test_attention_keeps_the_heads_with_which_its_run_began(tmp_path):
    def heads(run):
        return load_run(run)[1].actors["agents"].links[0].channel.heads

    options = {"env": "tdmarl/goal_swap", "comm": "attention", "num_envs": 2, "frames": 16}
    options |= {"hidden": [8], "epochs": 1, "progress": False}
    cases = {"new": {}, "old": {"defaults_version": 2}, "small": {"message_size": 2}}
    for name, more in cases.items():
        train(Config(**options, **more), tmp_path / name)
    assert [heads(tmp_path / name) for name in cases] == [4, 2, 2]
    with pytest.raises(UsageError, match='give "heads": 2 in comm_kwargs'):
        train(Config(**options, init_from=tmp_path / "old"), tmp_path / "refused")
    train(Config(**options, init_from=tmp_path / "old", comm_kwargs={"heads": 2}), tmp_path / "on")
    assert heads(tmp_path / "on") == 2
