"""Scores mean what they say, and options belong to their algorithm."""

import json

import pytest
import torch
from pitfalls import Game, HighCard, Namesakes, fit, lines

from tdmarl import UsageError, make_env
from tdmarl._utils import ram
from tdmarl.analysis import FORMATS, report
from tdmarl.cli import main
from tdmarl.collectors import Collector
from tdmarl.comm_models import Actor, SuperAgent
from tdmarl.league import Lineup, OpponentPool
from tdmarl.trainers import Config, EvalConfig, StopConfig, create_seeds, evaluate, plan, resume


def lowest(agents):
    return torch.zeros(agents.shape)


def test_with_opponents_everything_follows_the_learner(tmp_path, capsys):
    stop = StopConfig(target_return=1, window=8)
    run = fit(tmp_path / "seed_0", HighCard, per_group={"p_1": {"policy": lowest}}, stop=stop)
    (last,) = lines(run)
    assert (last["return"], last["stop_reason"]) == (0, "target_return")
    found = report([run])
    assert (found.metric, found.scores[0].final.value) == ("learner_return", last["learner_return"])
    assert main(["eval", str(tmp_path), "--episodes", "2"]) == 0
    assert "learner_return" in capsys.readouterr().out


class Breaks(Game):
    def pay(self, actions):
        self.paid = getattr(self, "paid", 0) + 1
        return {} if self.paid < 300 else 1 / (self.level - 2) and {}


def test_failed_runs_are_counted_in_every_format(tmp_path):
    good = fit(tmp_path / "good", Breaks)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "bad", Breaks, env_kwargs={"level": 2}, num_envs=1, frames=320)
    found = report([good, tmp_path / "bad"])
    assert [(x.runs, x.failed) for x in found.scores] == [(1, 0), (0, 1)]
    for name in ("markdown", "latex", "csv", "json"):
        assert "failed" in FORMATS[name](found)


@pytest.mark.parametrize("other", [{"env_kwargs": {"level": 3.0}}, {"steps": 1}])
def test_runs_that_were_evaluated_differently_are_not_pooled(other, tmp_path):
    runs = [
        fit(tmp_path / str(seed), Game, seed=seed, eval=EvalConfig(every=64, episodes=1, **own))
        for seed, own in enumerate(({}, other))
    ]
    assert [x.runs for x in report(runs).scores if x.task != "all, normalised"] == [1, 1]
    assert [x.runs for x in report(runs, "return").scores] == [2]


def test_a_reports_means_are_over_episodes(tmp_path):
    fit(tmp_path, Game)
    ends = [(10, 5, 0), (995, 6, 0), (1000, 15, 10)]
    rows = [{"env_steps": n, "episodes": count, "return": x} for n, count, x in ends]
    rows[-1]["stop_reason"] = "env_steps"
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert report([tmp_path]).scores[0].final.value == 9


class Sometimes(Game):
    episodes = 0

    def info(self):
        self.episodes += self.time == 0
        return {"lap": 4.0} if self.episodes % 2 else {}


def test_an_infos_mean_is_over_the_episodes_that_have_it(tmp_path):
    assert evaluate(make_env(Sometimes, info_metrics=["lap"]), None, 4)["info/lap"] == 4
    run = fit(tmp_path, Sometimes, num_envs=1, info_metrics=["lap"], best_metric="info/lap")
    assert [(x["info/lap"], x["info/lap_episodes"]) for x in lines(run)] == [(4, 5), (4, 6)]


def test_a_dropped_member_finishes_its_game_however_many_follow():
    env = make_env(HighCard, length=6)
    actor = Actor(env, "p")

    def play_only(action):
        actor.net.layers[-1].bias.data.copy_(99 * torch.eye(3)[action])

    play_only(0)
    pool, actions = OpponentPool(env, SuperAgent([actor]), size=1), []
    collector = Collector(env, Lineup(env, [actor], [pool]), frames_per_batch=2, total_frames=12)
    for number, batch in enumerate(collector, 1):
        actions += batch["p", "action"][batch["p", "fixed"]].tolist()
        pool.record(batch)
        play_only(1 + number % 2)
        pool.add(number)
    assert actions == [0] * 6 + [2] * 6


def test_an_own_option_may_share_a_built_in_name(tmp_path, capsys):
    command = ["train", "tdmarl/two_step", "--algo", "pitfalls:Namesakes", "--frames", "256"]
    assert main([*command, "--alpha", "-0.5", "--heads", "several", "--out", str(tmp_path)]) == 0
    last = resume(tmp_path, frames=512)
    assert (last["agents/alpha"], last["agents/letters"]) == (-0.5, 7)
    with pytest.raises(UsageError, match="alpha must be between -2 and 0"):
        plan(Config(env="tdmarl/two_step", algo=Namesakes, alpha=0.1))


@pytest.mark.parametrize("grid", ['{"lr": [0.1,', "lr=0.1", "3", '{"lr": 0.1}', ""])
def test_a_malformed_grid_gets_a_plain_message(grid, tmp_path, capsys):
    assert main(["sweep", "tdmarl/two_step", "--grid", grid, "--out", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tdmarl: error: the grid ")


def test_seeds_that_dont_fit_in_memory_together_are_refused(tmp_path, monkeypatch):
    config = Config(env="tdmarl/two_step", progress=False)
    room = 3 * plan(config).memory_bytes
    monkeypatch.setattr(ram, "free_memory", lambda device: room)
    with pytest.raises(UsageError, match=r"4 seeds needs about .* fewer seeds"):
        create_seeds(config, tmp_path / "all", range(4), vectorize=True)
    create_seeds(config, tmp_path / "all", range(4))
