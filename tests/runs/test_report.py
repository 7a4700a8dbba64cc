import csv
import io
import json

import numpy as np
import pytest

from tdmarl.analysis import report
from tdmarl.analysis._statistics import interquartile_mean, probability_of_improvement
from tdmarl.cli import main
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import Config, EvalConfig

# Runs by tasks.
X = np.array(
    [[0.1, 0.9, 0.35], [0.4, 0.7, 0.2], [0.3, 0.95, 0.5], [0.8, 0.6, 0.45], [0.25, 0.85, 0.05]]
)
Y = np.array([[0.1, 0.5, 0.3], [0.2, 0.7, 0.6], [0.05, 0.4, 0.15], [0.35, 0.65, 0.25]])


def test_the_statistics_are_rliables():
    """The figures are from rliable 1.2.0, with 20,000 and 2,000 resamples, which are random."""
    mean, chance = interquartile_mean(X.T), probability_of_improvement(X.T, Y.T)
    assert (mean.value, chance.value) == pytest.approx((0.48333333, 0.71666667))
    assert mean[1:] == pytest.approx((0.36666667, 0.60555556), abs=0.01)
    assert chance[1:] == pytest.approx((0.5, 0.90833333), abs=0.03)


def logged(path, returns, *, end="env_steps", metric="return", **options):
    RunFolder(path).create(Config(**{"env": "vmas/simple"} | options).settled())
    lines = [{"env_steps": 10 * n, metric: x} for n, x in enumerate(returns, 1)]
    lines[-1]["stop_reason"] = end
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def printed(capsys, runs, *options):
    assert main(["report", *map(str, runs), *options]) == 0
    return capsys.readouterr().out


def test_training_scores_are_means_over_tenths_and_evaluations_single_points(tmp_path):
    values = [0] * 14 + [9, 5, 1, 1, 2, 4]
    (score,) = report([logged(tmp_path / "a", values)]).scores
    assert (score.final, score.best) == ((3, None, None), (7, None, None))
    run = logged(tmp_path / "b", values, metric="eval_return", eval=EvalConfig(every=10))
    (score,) = report([run]).scores
    assert (score.final.value, score.best.value) == (4, 9)
    assert report([run], mode="min").scores[0].best.value == 0


def test_tasks_are_normalised_and_settings_named_by_what_differs(tmp_path, capsys):
    ends = {("mappo", 2): [0, 2], ("iql", 2): [1, 4], ("mappo", 3): [10, 20], ("iql", 3): [30, 50]}
    runs = [
        logged(tmp_path / f"{algo}{n}{seed}", [x], algo=algo, env_kwargs={"n": n}, seed=seed)
        for (algo, n), own in ends.items()
        for seed, x in enumerate(own)
    ]
    paused = logged(tmp_path / "paused", [99], end="received SIGINT", seed=7)
    found = report(runs)
    assert [x.failed for x in report([*runs, paused]).scores if not x.runs] == [1]
    assert [(x.task, x.setting, x.runs, x.final.value) for x in found.scores] == [
        ("vmas/simple n=2", "algo=mappo", 2, 1),
        ("vmas/simple n=2", "algo=iql", 2, 2.5),
        ("vmas/simple n=3", "algo=mappo", 2, 15),
        ("vmas/simple n=3", "algo=iql", 2, 40),
        ("all, normalised", "algo=mappo", 4, 0.125),  # of 0, 0.5, 0 and 0.25
        ("all, normalised", "algo=iql", 4, 0.75),  # of 0.25, 1, 0.5 and 1
    ]
    (pair,) = json.loads(printed(capsys, runs, "--format", "json"))["comparisons"]
    assert (pair["setting"], pair["probability"]["value"]) == ("algo=iql", (3 / 4 + 1) / 2)
    theirs = json.loads(printed(capsys, runs, "--format", "marl-eval"))["tdmarl"]
    assert theirs["vmas/simple n=3"]["algo=iql"]["seed_1"] == {
        "step_1": {"step_count": 10, "return": [50]},
        "absolute_metrics": {"return": [50]},
    }


def test_names_stay_text(tmp_path, capsys):
    runs = [logged(tmp_path / "run", [1.5], env="=a_b|5%\\x:_c")]
    assert "| =a_b\\|5%\\\\x:\\_c | algo=mappo | 1 | 1.500 |" in printed(capsys, runs)
    latex = printed(capsys, runs, "--format", "LaTeX")
    assert r"=a\_b\textbar{}5\%\textbackslash{}x:\_c & algo=mappo & 1 & 1.500" in latex
    final, _ = csv.DictReader(io.StringIO(printed(capsys, runs, "--format", "csv")))
    assert (final["task"], final["value"]) == ("'=a_b|5%\\x:_c", "1.5")
