"""What a config checks, what it warns of, and what a run reports."""

import dataclasses
import json
import random
import typing
import warnings

import numpy as np
import pytest
import torch
from helpers import logged
from toy_envs import tampered

from tdmarl import make_env
from tdmarl.algorithms import BUILT_IN
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import (
    Config,
    EvalConfig,
    ReplayConfig,
    evaluate,
    load_run,
    plan,
    resume,
    train,
)
from tdmarl.transforms import DropAgents

SMALL = {"num_envs": 4, "frames": 64, "batch": Budget(size=32), "progress": False, "hidden": [4]}


def choices(kind):
    literals = (x for x in (kind, *typing.get_args(kind)) if typing.get_origin(x) is typing.Literal)
    return next(literals, None)


CHOICES = [
    (section, field.name)
    for section in (Config, Budget, ReplayConfig)
    for field in dataclasses.fields(section)
    if choices(field.type) or field.name in ("algo", "comm")
]


@pytest.mark.parametrize(("section", "name"), CHOICES)
def test_every_choice_is_checked_from_python(section, name):
    with pytest.raises(ValueError, match=f"{name} 'al'; (did you mean|use one of)"):
        section(**{name: "al"}, **{"env": "vmas/simple"} if section is Config else {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_group": {"a": {"memory": "rnn"}}}, "unknown memory 'rnn'"),
        ({"share_params": "no"}, "share_params must be true or false"),
        ({"frames": 1.5}, "frames must be a whole number"),
        ({"hidden": 64}, "hidden must be a list"),
        ({"stop": {"episodes": 3}}, "stop must be a StopConfig"),
    ],
)
def test_so_is_every_type(options, message):
    with pytest.raises(ValueError, match=message):
        Config(env="vmas/simple", **options)


def test_values_as_python_users_write_them_give_a_run_that_loads(tmp_path):
    options = {"frames": 6.4e1, "hidden": (4,), "share_params": 0, "seed": np.int64(1)}
    train(Config(env="tdmarl/two_step", **SMALL | options, device=torch.device("cpu")), tmp_path)
    assert evaluate(*load_run(tmp_path), 1)["length"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "qmix", "clip_epsilon": 0.9}, "clip_epsilon has no effect on qmix"),
        ({"algo": "iql", "critic_memory": "gru"}, "critic_memory has no effect on iql"),
        ({"algo": "masac", "exploration_end": 0.2}, "exploration_end has no effect on masac"),
        ({"algo": "ippo", "critic_input": "pool"}, "critic_input has no effect on ippo"),
        ({"n_steps": 3}, "n_steps has no effect on mappo"),
        ({"per_group": {"large": {"tau": 0.5}}}, "tau of group 'large' has no effect on mappo"),
        ({"replay": ReplayConfig(alpha=0.6)}, "replay.alpha has no effect without an off-policy"),
        ({"rounds": 2}, "rounds has no effect without a channel"),
        ({"replay_ratio": 2}, None),
        ({"algo": "vdn", "epochs": 2}, None),
        ({"tau": 0.5, "clip_epsilon": 0.1, "per_group": {"large": {"algo": "iql"}}}, None),
    ],
    ids=str,
)
def test_an_option_that_nothing_reads_gets_a_warning(options, message):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        plan(Config(env="toy_envs:Matching", **SMALL | options))
    said = [str(each.message) for each in seen if "no effect" in str(each.message)]
    assert [message in line for line in said] == [True] * bool(message)


@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.parametrize("algo", ["mappo", "iql"])
def test_a_runs_own_config_gets_none(algo, tmp_path):
    train(
        Config(env="toy_envs:Matching", algo=algo, per_group={"large": {"algo": "masac"}}, **SMALL),
        tmp_path,
    )
    assert main(["plan", "--config", str(tmp_path / "config.yaml")]) == 0


def test_help_groups_the_options_by_algorithm(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help", "all"])
    sections = dict(
        part.split(":", 1) for part in capsys.readouterr().out.split("\nOptions of ")[1:]
    )
    for title, text in sections.items():
        algos = list(BUILT_IN) if title == "every algorithm" else title.split(", ")
        for name in ("lr", "clip_epsilon", "tau", "dueling", "alpha", "policy_delay"):
            having = [algo for algo, kind in BUILT_IN.items() if name in kind.options()]
            assert (f"  --{name} " in text) == (algos == having)
    assert len(sections) > 5


def test_on_and_off_policy_groups_share_a_run_and_both_learn(tmp_path):
    own = {"large": {"algo": "iql", "minibatch": 64}, "small": {"epochs": 4, "minibatch": 64}}
    options = {"per_group": own, "replay": ReplayConfig(warmup=64), "lr": 0.005, "frames": 1024}
    config = Config(env="toy_envs:Matching", batch=Budget(size=128), progress=False, **options)
    train(config, tmp_path)
    last = resume(tmp_path, frames=2048)
    assert evaluate(*load_run(tmp_path))["return"] == 3
    planned = plan(dataclasses.replace(config, frames=2048)).groups
    assert all(last[f"{group}/updates"] == planned[group].updates for group in own)
    stored = RunFolder(tmp_path).read_config()
    assert [stored.for_group(group).activation for group in own] == ["relu", "tanh"]


def test_training_leaves_the_callers_random_state(tmp_path):
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    train(Config(env="vmas/simple", **SMALL, eval=EvalConfig(every=32, episodes=1)), tmp_path)
    resume(tmp_path, frames=96)
    load_run(tmp_path)
    assert state() == before


def winning(who=("a_0", "a_1")):
    """Wins, as far as `who` is told, at the last of four steps."""

    def tell(t, outputs):
        for agent in set(who) & set(outputs[4]):
            outputs[4][agent] = {"won": t == 4, "stats": {"step": t}}

    return tampered(
        tell,
        lives=[
            ("a_0", 0, 4, "truncated"),
            ("a_1", 0, 4, "terminated"),
            ("a_2", 0, 2, "terminated"),
        ],
    )


@pytest.mark.parametrize("who", [["a_0", "a_1", "a_2"], ["a_1"]])
def test_an_info_is_averaged_over_those_who_have_it_at_the_last_step(who, tmp_path, capsys):
    options = {"env_kwargs": {"who": who}, "info_metrics": ["won", "stats.step"]}
    last = train(Config(env=winning, **SMALL, **options), tmp_path)
    assert (last["info/won"], last["info/stats.step"]) == (1, 4)
    assert main(["eval", str(tmp_path), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["info/won"] == 1


def test_an_info_that_never_comes_is_named():
    env = make_env(winning, info_metrics=["wno"])
    with pytest.warns(match="no episode so far has ended with the info 'wno'"):
        assert "info/wno" not in evaluate(env, None, 1)


def test_a_vmas_info_is_the_mean_over_agents():
    env = make_env("vmas/navigation", 1, 0, max_steps=3, info_metrics=["pos_rew"])
    torch.manual_seed(5)
    env.set_seed(5)
    last = env.rollout(3)[0, -1]["next", "agents", "info", "pos_rew"]
    assert evaluate(env, None, 1, seed=5)["info/pos_rew"] == pytest.approx(last.mean().item())


@pytest.mark.parametrize(("mode", "steps"), [("max", 400), ("min", 1200)])
def test_the_best_policy_follows_the_chosen_metric(mode, steps, tmp_path):
    options = {"algo": "own_parts:Predicting", "hooks": ["own_parts:Schedule"], "epochs": 1}
    options |= {"num_envs": 100, "batch": Budget(size=400), "frames": 1200}
    options |= {"info_metrics": ["prize"], "best_metric": "info/prize", "best_mode": mode}
    train(Config(env="own_parts:Repeat", **SMALL | options), tmp_path)
    assert RunFolder.holding(tmp_path / "best").chosen.name.endswith(f"0{steps}")


def growing(num_envs, seed):
    env = make_env("vmas/simple_spread", num_envs, seed, max_steps=2)
    return env.append_transform(DropAgents(team_size=lambda env_steps: 1 + env_steps // 48))


def test_evaluation_plays_the_last_stage_of_a_transforms_curriculum(tmp_path):
    options = {"frames": 96, "lr": 0, "eval": EvalConfig(every=32, episodes=4)}
    train(Config(env=growing, **SMALL | options), tmp_path)
    lines = logged(tmp_path)
    assert lines[0]["agents/agent_steps"] == 32
    assert len({line["eval_return"] for line in lines}) == 1
    first = RunFolder(tmp_path).checkpoints.all()[0]
    assert load_run(first)[0].reset()["agents", "alive"].all()
