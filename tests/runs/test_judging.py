"""What a run and its evaluation say beside the usual figure."""

import json

import pytest
from own_parts import Repeat

from tdmarl.analysis import decline
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.runs import RunFolder
from tdmarl.trainers import Config, EvalConfig, train

SMALL = {"env": Repeat, "num_envs": 16, "batch": Budget(size=48), "progress": False, "epochs": 1}


@pytest.mark.parametrize("algo", ["mappo", "pqn"])
def test_a_stochastic_policy_is_evaluated_both_ways(algo, tmp_path, capsys):
    last = train(Config(**SMALL, algo=algo, frames=96, eval=EvalConfig(every=96)), tmp_path)
    results = []
    for more in ([], ["--sample", "true"]):
        assert main(["eval", str(tmp_path), "--json", *more]) == 0
        results.append(json.loads(capsys.readouterr().out))
    both, sampled = results
    assert both.get("agents/sampled_return") == (sampled["return"] if algo == "mappo" else None)
    assert ("eval_sampled_return" in last) == (algo == "mappo")
    assert "sampled_return" not in sampled
    main(["eval", str(tmp_path)])
    assert ("With sampled ones: return" in capsys.readouterr().out) == (algo == "mappo")


@pytest.mark.parametrize(
    ("returns", "fallen"),
    [
        ([100 - i / 10 for i in range(50)], (99.8, 95.3)),
        ([5, -5] * 20 + [2, -8] * 5, None),
        ([0.1] * 50, None),
        ([9, 8, 7, 1], None),
    ],
)
def test_a_fall_counts_if_it_is_large_beside_the_noise(returns, fallen, tmp_path):
    lines = (json.dumps({"env_steps": i, "return": x}) + "\n" for i, x in enumerate(returns))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    assert decline(RunFolder(tmp_path)) == (fallen and pytest.approx(fallen))


def test_a_run_that_has_fallen_says_so(tmp_path):
    options = {"algo": "own_parts:Predicting", "hooks": ["own_parts:Schedule"], "lr": 0}
    with pytest.warns(UserWarning, match="has fallen from"):
        train(Config(**SMALL | options, frames=48 * 12, env_kwargs={"prize": 0.5}), tmp_path)


def test_a_report_shows_published_figures_as_text(tmp_path, capsys):
    train(Config(**SMALL | {"env": "tdmarl/two_step"}, frames=48), tmp_path)
    published = json.dumps({"tdmarl/two_step": {"mappo": "=8 | 7%", "qmix": 8}})
    for form, cell in {"markdown": r"| =8 \| 7% |", "csv": "'=8 | 7%", "latex": r"7\%"}.items():
        assert main(["report", str(tmp_path), "--published", published, "--format", form]) == 0
        assert cell in capsys.readouterr().out
