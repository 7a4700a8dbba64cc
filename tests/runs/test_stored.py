"""Run folders that released versions wrote. Add to `stored`, and never change what is there."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import logged

from tdmarl.runs._folder import FORMAT_VERSION, RunFolder
from tdmarl.trainers import evaluate, load_run, resume

STORED = Path(__file__).parent / "stored"
RETURNS = json.loads((STORED / "returns.json").read_text())


def test_the_present_format_has_a_stored_run():
    assert any(name.startswith(f"{FORMAT_VERSION}/") for name in RETURNS)


@pytest.mark.parametrize("name", RETURNS)
def test_a_stored_run_plays_and_resumes(name, tmp_path, capsys):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    result = evaluate(*load_run(run), episodes=4, seed=0)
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
