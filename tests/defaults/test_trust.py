"""Someone else's run folder runs no code unasked."""

import json
from pathlib import Path

import pytest
from pitfalls import fit

from tdmarl import UsageError
from tdmarl.cli import main
from tdmarl.trainers import load_run

CODE = """
import torch
open({marker!r}, "a").close()
class Encoder(torch.nn.Identity):
    pass
"""


@pytest.fixture
def foreign(tmp_path, monkeypatch):
    """A run of another user's, and a file that its encoder's code writes when it is run."""
    file, marker = tmp_path / "theirs.py", tmp_path / "marker"
    file.write_text(CODE.format(marker=str(marker)))
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
        run = fit(tmp_path / "run", "tdmarl/two_step", encoder=f"{file}:Encoder")
    file.unlink()
    marker.unlink()
    return str(run), marker


def test_no_command_runs_it(foreign, tmp_path, capsys):
    (run, marker), out = foreign, str(tmp_path / "out")
    own = str(fit(tmp_path / "own", "tdmarl/two_step"))
    for command in (
        ["eval", run],
        ["eval", f"{run}/best"],
        ["eval", own, "--against", run],
        ["eval", own, "--policy", json.dumps({"agents": run})],
        ["crossplay", own, run],
        ["export", run, "--out", f"{out}.pt2"],
        ["plot", run, "--attention", "true", "--out", f"{out}.png"],
        ["train", "--resume", run, "--frames", "128"],
        ["train", "--config", f"{run}/config.yaml", "--out", out],
        ["plan", "tdmarl/two_step", "--per_group", json.dumps({"agent_0": {"policy": run}})],
    ):
        assert main(command) == 2
        message = capsys.readouterr().err
        assert "theirs.py:Encoder (encoder)" in message
        assert "--trust_code true" in message
    assert main(["report", run]) == 0
    assert not marker.exists()


@pytest.mark.parametrize("how", ["flag", "keyword", "variable"])
def test_it_is_asked_for_once_until_the_code_changes(how, foreign, monkeypatch):
    run, marker = foreign
    with monkeypatch.context() as patch:
        patch.setenv("TDMARL_TRUST_CODE", "1" if how == "variable" else "0")
        if how == "flag":
            assert main(["eval", run, "--trust_code", "true", "--episodes", "1"]) == 0
        else:
            load_run(run, trust_code=how == "keyword")
    assert marker.exists()
    assert list(load_run(run)[1].actors) == ["agents"]
    (copy,) = Path(run).rglob("theirs.py")
    copy.write_text(copy.read_text() + "import os\n")
    with pytest.raises(UsageError, match="trust_code"):
        load_run(run)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("env: tdmarl/two_step", "env: os:getcwd"),
        ("env: tdmarl/two_step", "env: gym/this:Zen-v0"),
        ("env: tdmarl/two_step", "env: torch:load"),
        ("algo: mappo", "algo: RUN/extra.py:MAPPO"),
        ("\nenv_kwargs: {}", "\nenv_kwargs: {x: {'!type': 'pathlib:Path', value: x}}"),
    ],
)
def test_an_edited_config_names_its_code(old, new, version, tmp_path):
    config = fit(tmp_path, "tdmarl/two_step") / "config.yaml"
    (tmp_path / "extra.py").write_text("raise SystemExit")
    (tmp_path / "run.json").write_text(json.dumps({"format_version": version}))
    config.write_text(config.read_text().replace(old, new.replace("RUN", str(tmp_path))))
    with pytest.raises(UsageError, match="trust_code"):
        load_run(tmp_path)


def test_a_run_of_built_in_parts_opens_for_anyone(tmp_path, monkeypatch):
    transforms = ["tdmarl.transforms:NormalizeObservation", "torchrl.envs:StepCounter"]
    fit(tmp_path / "run", "tdmarl/two_step", transforms=transforms)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert list(load_run(tmp_path / "run")[1].actors) == ["agents"]
