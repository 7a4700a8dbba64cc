import pytest
from own_parts import Encoder, Repeat, Schedule

from tdmarl._compile import code
from tdmarl.cli import main
from tdmarl.runs import RunFolder
from tdmarl.trainers import Config, _compiling, plan, resume, train

LONG = {"env": "tdmarl/goal_swap", "frames": 1_500_000}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "compiled, as the run is long enough to gain"),
        ({"env": "vmas/simple"}, "compiled, as"),
        ({"frames": 300_000}, "eager, as the run is too short"),
        ({"frames": 300_000, "num_envs": 4}, "compiled, as"),
        ({"env": "vmas/discovery"}, "eager, as the env isn't"),
        ({"env": Repeat}, "eager, as the env isn't"),
        ({"encoder": Encoder}, "eager, as the run has parts or hooks of your own"),
        ({"hooks": [Schedule]}, "eager, as the run has parts or hooks of your own"),
        ({"hooks": [Schedule], "compile": True}, "one by one, which is slower, if a hook"),
        ({"compile": False}, "eager, as compile is false"),
    ],
)
def test_the_plan_says_what_auto_chose_and_why(options, words):
    assert words in plan(Config(**LONG | options)).path


def test_without_a_compiler_auto_is_eager(monkeypatch):
    monkeypatch.setattr(code, "compiler_names", lambda: ["no-such-g++"])
    assert plan(Config(**LONG)).path == "eager, as no C++ compiler is installed"


@pytest.mark.parametrize("is_long", [False, True])
def test_a_run_stores_the_choice_and_keeps_it(is_long, interpreted, tmp_path, monkeypatch):
    monkeypatch.setattr(_compiling, "_CALLS", 1 if is_long else 10**9)
    train(Config(env="tdmarl/two_step", frames=512, epochs=1, progress=False), tmp_path)
    monkeypatch.setattr(_compiling, "_CALLS", 10**9 if is_long else 1)
    resume(tmp_path, frames=1024, compile="auto")
    assert RunFolder(tmp_path).read_config().compile is is_long
    assert bool(code.compile_count()) is is_long


@pytest.mark.parametrize(
    ("word", "path"), [("auto", "too short"), ("True", "compiled;"), ("false", "is false")]
)
def test_the_flag_takes_auto_and_both_truth_values(word, path, capsys):
    assert main(["plan", "tdmarl/two_step", "--compile", word]) == 0
    assert path in capsys.readouterr().out
