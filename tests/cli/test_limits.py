"""Options as people type them, and sizes past all reason."""

import pytest

from tdmarl import errors
from tdmarl.cli import main

LAUGHS = "env_kwargs:\n  a0: &a0 [1]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.fixture
def planned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        (tmp_path / "c.yaml").write_text(f"env: tdmarl/two_step\n{text}\n")
        return main(["plan", "--config", "c.yaml", *flags]), *capsys.readouterr()

    return run


def test_choices_ignore_case_and_spaces(planned):
    clean = planned("algo: qmix\nmemory: gru\nbatch: {unit: agent_steps}")
    assert clean[0] == 0
    assert planned("algo: QMix\nmemory: ' GRU '\nbatch: {unit: Agent_Steps}") == clean
    assert planned("", "--algo", "QMIX", "--memory=Gru", "--batch.unit", "AGENT_STEPS") == clean
    own = "per_group: {agents: {algo: QMIX, memory: GRU}}\nbatch: {unit: agent_steps}"
    assert planned(own)[0] == 0


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("batch: 64", [], "batch is a section"),
        ("", ["--stop", "5"], "stop is a section"),
        ("eval: [1]", [], "eval in c.yaml holds no options"),
        ("batch:\n\tsize: 64", [], "line 3 of c.yaml has a tab"),
        ("config: c.yaml", [], "c.yaml includes itself"),
        ("env_kwargs: " + "{a: " * 2000 + "1" + "}" * 2000, [], "over 100 levels deep"),
        ("env_kwargs: &me {a: *me}", [], "over 100 levels deep"),
        ("", ["--env_kwargs", '{"a":' * 2000 + "1" + "}" * 2000], "over 100 levels deep"),
        (LAUGHS, [], "over 1,000,000 values"),
        ("frames: 300.000", [], "ambiguous; write 300000 or 300"),
        ("", ["--replay.size", "50.000"], "ambiguous; write 50000 or 50"),
        ("algo: xyz", [], "unknown algo 'xyz'; use one of"),
        ("num_envs: 1e9", [], "num_envs is 1,000,000,000, and its limit is 100,000,000"),
        ("rounds: 1e9", [], "its limit is 1,000;"),
        ("critics: 1e9", [], "its limit is 1,000;"),
        ("max_agents: {a: 1e9}", [], "its limit is 100,000;"),
        ("message_size: 1e9", [], "its limit is 100,000;"),
        ("n_steps: 1e9", [], "its limit is 10,000;"),
        ("stop: {window: 1e30}", [], "its limit is 100,000,000;"),
        ("minibatch: 1e30", [], "its limit is"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_it_gets_one_line(text, flags, message, planned):
    status, _, said = planned(text, *flags)
    (line,) = said.splitlines()
    assert status == 2
    assert message in line


def test_a_config_may_include_another(planned, tmp_path):
    (tmp_path / "base.yaml").write_text("frames: 1024\nnum_envs: 2")
    assert planned("config: base.yaml\nnum_envs: 4")[1].startswith("1,024 env steps in 4 envs")


def test_the_manual_has_every_limit(pytestconfig):
    page = (pytestconfig.rootpath / "docs/limits.md").read_text(encoding="utf-8")
    rows = {line.split("|")[1].strip(): line for line in page.splitlines() if line[:2] == "| "}
    for name, limit in errors._LIMITS.items():
        assert name in rows["none" if limit == float("inf") else f"{limit:,}"]
