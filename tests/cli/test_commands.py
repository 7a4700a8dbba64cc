import json
import subprocess
import sys

import pytest
import yaml

from tdmarl.cli import main

QUICK = ["--frames", "16", "--batch.size", "16", "--num_envs", "2", "--epochs", "1"]


def test_train_then_eval_as_a_user_does(tmp_path):
    def tdmarl(*arguments):
        command = [sys.executable, "-m", "tdmarl", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    options = ["--env_kwargs", '{"n_agents": 2, "max_steps": 4}', "--out", "my run"]
    trained = tdmarl("train", "vmas/navigation", *QUICK, *options)
    assert "steps/s" in trained.stderr
    assert "return" in trained.stderr
    assert "tdmarl eval 'my run'" in trained.stdout
    result = json.loads(tdmarl("eval", "my run", "--episodes", "3", "--json").stdout)
    assert (result["episodes"], result["length"]) == (3, 4)
    assert result["return"] == result["agents/return"]


def test_eval_repeats_by_seed_and_takes_other_env_options(tmp_path, capsys):
    assert main(["train", "vmas/simple_spread", *QUICK, "--out", str(tmp_path)]) == 0

    def evaluated(*options):
        capsys.readouterr()
        limit = ["--env_kwargs", '{"max_steps": 3}']
        assert main(["eval", str(tmp_path), "--episodes", "4", "--json", *limit, *options]) == 0
        return json.loads(capsys.readouterr().out)

    assert evaluated() == evaluated() != evaluated("--seed", "1")
    assert evaluated()["length"] == 3
    assert main(["eval", str(tmp_path), "--env_kwargs", '{"n_agents": 5}']) == 2
    assert "doesn't fit group 'agents'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vmas/navigaton"], "'vmas/navigaton'; did you mean 'vmas/navigation'"),
        (["vmas/simple", "--epoch", "3"], "'--epoch'; did you mean '--epochs'"),
        (["vmas/simple", "--batch.sise=3"], "'--batch.sise'; did you mean '--batch.size'"),
        (["vmas/simple", "--algo", "mapo"], "'mapo'; did you mean 'mappo'"),
        (["vmas/simple", "--frames", "1.5"], "frames must be a whole number"),
        (["vmas/simple", "--lr", "fast"], "lr must be a number"),
        (["vmas/simple", "--lr", "nan"], "lr must be"),
        (["vmas/simple", "--gamma", "2"], "gamma must be between 0 and 1"),
        (["vmas/simple", "--hidden", "[0]"], "hidden size must be at least 1"),
        (["vmas/simple", "--env_kwargs", "{n: 3"], "env_kwargs must be a JSON object"),
        (["vmas/balance", "--env_kwargs", '{"n_agent": 3}'], "did you mean 'n_agents'"),
        (["vmas/simple", "--per_group", '{"agent": {"lr": 1}}'], "did you mean 'agents'"),
        (["vmas/simple", "--per_group", '{"agents": {"gama": 1}}'], "did you mean 'gamma'"),
        (["vmas/simple", "--config", "missing.yaml"], "missing.yaml"),
        ([], "no env given"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(arguments, message, tmp_path, capsys):
    assert main(["train", *arguments, "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_an_unknown_command_or_folder_is_named(tmp_path, capsys):
    assert main(["trian"]) == main(["eval", str(tmp_path)]) == 2
    command, folder = capsys.readouterr().err.splitlines()
    assert "did you mean 'train'" in command
    assert "no run.json" in folder


CLEAN = """env: toy_envs:Scripted
frames: 20
num_envs: 10
hidden: [20]
lr: 0.0003
batch:
  size: 10
"""


def saved_config(text, tmp_path, name):
    (tmp_path / name).write_bytes(text)
    out = tmp_path / f"{name}.run"
    assert main(["train", "--config", str(tmp_path / name), "--out", str(out)]) == 0
    return (out / "config.yaml").read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("20", "2e1").replace("0.0003", "3e-4").replace("10", "1_0").encode(),
        json.dumps(yaml.safe_load(CLEAN), indent="\t").encode("utf-8-sig"),
    ],
    ids=["bom and crlf", "number forms", "json"],
)
def test_a_config_as_people_save_it_gives_the_same_run(text, tmp_path):
    assert saved_config(text, tmp_path, "saved") == saved_config(CLEAN.encode(), tmp_path, "clean")


def test_a_runs_config_repeats_the_run(tmp_path):
    first = saved_config(CLEAN.encode(), tmp_path, "first")
    assert saved_config(first, tmp_path, "second") == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"frame: 3", "'frame'; did you mean 'frames'"),
        (b"batch: {sise: 3}", "'batch.sise'; did you mean 'batch.size'"),
        (b"frames: [3", "line 1"),
        (b"- frames", "mapping"),
        (b"frames: 3\nlr:", "lr has no value"),
        (b"lr:", "lr has no value"),
        (b"per_group:\n  agents:\nlr: 1", "per_group.agents must hold options"),
        (b"lr: 1\nbatch:\n  size: 1\n  size: 2", "line 4"),
        (b"tau: 2", "tau must be between 0 and 1"),
        (b"eval: {every: 0}", "eval.every must be at least 1"),
        (b"replay: {size: }", "replay.size has no value"),
        (b"per_group: {agent: {clip_epsilon: }}", "clip_epsilon has no value"),
        ("# caf\xe9\nframes: 3".encode("latin-1"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_faulty_config_gets_one_line(text, message, tmp_path, capsys):
    (tmp_path / "config.yaml").write_bytes(text)
    options = ["--config", str(tmp_path / "config.yaml"), "--out", str(tmp_path / "run")]
    assert main(["train", "vmas/simple", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_flags_after_a_config_override_it_and_print_config_shows_the_result(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(CLEAN)
    with pytest.raises(SystemExit):
        main(
            [
                "train",
                "--config",
                str(tmp_path / "config.yaml"),
                "--frames",
                "1e6",
                "--print_config",
            ]
        )
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["env"], printed["frames"], printed["lr"]) == ("toy_envs:Scripted", 10**6, 3e-4)


def test_help_needs_no_torch():
    code = "import sys, tdmarl.cli; tdmarl.cli.main(['--help']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "crossplay Play every run" in done.stdout
