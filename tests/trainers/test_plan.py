import json
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import populations, team

from tdmarl._utils import peak_bytes
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.trainers import Config, plan, train


def config_for(lives, **options):
    options = {"hidden": [2], "epochs": 2, "progress": False} | options
    return Config(env="toy_envs:Scripted", env_kwargs={"lives": lives}, **options)


budgets = st.builds(
    Budget,
    size=st.integers(5, 60),
    unit=st.sampled_from(["env_steps", "agent_steps"]),
    min_per_group=st.none() | st.integers(1, 40),
    lockstep=st.booleans(),
)
settings_of_a_run = st.fixed_dictionaries(
    {
        "batch": budgets,
        "num_envs": st.integers(1, 3),
        "frames": st.integers(1, 70),
        "minibatch": st.integers(4, 40),
        "remainder": st.sampled_from(["spread", "keep", "drop"]),
        "comm": st.sampled_from(["none", "commnet"]),
        "memory": st.sampled_from(["none", "gru"]),
        "sequence_length": st.integers(2, 5),
        "train_every": st.integers(1, 2),
    }
).filter(lambda o: o["batch"].lockstep or (o["comm"], o["train_every"]) == ("none", 1))


@settings(max_examples=25)
@given(st.integers(1, 4), st.integers(1, 3), settings_of_a_run)
@pytest.mark.slow
def test_the_plan_is_what_train_does_with_a_fixed_team(a, b, options):
    config = config_for(team(a=a, b=b), **options)
    expected = plan(config)
    with tempfile.TemporaryDirectory() as out:
        last = train(config, out)
    assert not expected.estimate
    assert last["env_steps"] == expected.env_steps
    for group, figures in expected.groups.items():
        assert last[f"{group}/updates"] == figures.updates
        used = last[f"{group}/trained_steps"] + last[f"{group}/dropped_steps"]
        assert used == figures.uses_per_sample * last[f"{group}/agent_steps"]


@settings(max_examples=25)
@given(populations(), settings_of_a_run)
def test_the_counters_equal_a_plain_recount(lives, options):
    with tempfile.TemporaryDirectory() as out:
        last = train(config_for(lives, **options), out)
    envs, length = options["num_envs"], lives[0][2]
    steps = -(-options["frames"] // envs)
    assert (last["env_steps"], last["episodes"]) == (steps * envs, steps // length * envs)
    for group in {name[0] for name, *_ in lives}:
        own = [life for life in lives if life[0][0] == group]
        acted = envs * sum(
            born <= t % length < end for t in range(steps) for _, born, end, _ in own
        )
        assert last[f"{group}/agent_steps"] == acted
        assert last[f"{group}/trained_steps"] + last[f"{group}/dropped_steps"] == 2 * acted


def test_groups_of_10_and_1_count_their_own_steps(tmp_path):
    last = train(config_for(team(a=10, b=1), num_envs=1, frames=10), tmp_path)
    assert (last["env_steps"], last["a/agent_steps"], last["b/agent_steps"]) == (10, 100, 10)


@pytest.mark.parametrize(("lockstep", "updates"), [(True, (2, 2)), (False, (8, 2))])
def test_a_group_with_80_percent_of_the_steps_trains_4_times_as_often(tmp_path, lockstep, updates):
    budget = Budget(min_per_group=1000, lockstep=lockstep)
    options = {"num_envs": 10, "frames": 2000, "epochs": 1, "minibatch": 9999}
    last = train(config_for(team(a=4, b=1), batch=budget, **options), tmp_path)
    assert (last["a/updates"], last["b/updates"]) == updates
    # The ratio is 1 in the first epoch: all data is from the group's current policy.
    for line in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()):
        assert max(line.get("a/kl", 0), line.get("b/kl", 0)) < 1e-9


def test_tied_groups_cannot_leave_lockstep():
    with pytest.raises(ValueError, match=r"\['a', 'b'\] are tied.*update together"):
        plan(config_for(team(a=1, b=1), comm="commnet", batch=Budget(lockstep=False)))
    together = Budget(min_per_group=8, lockstep=False, together=[["a", "b"]])
    tied = {"a": {"comm": "commnet", "hears": ["b"]}}
    groups = plan(
        config_for(team(a=4, b=1, c=2), per_group=tied, batch=together, num_envs=1)
    ).groups
    assert [groups[g].env_steps_per_batch for g in "abc"] == [8, 8, 4]


def test_the_plan_names_the_remainder_and_sizes_that_divide(capsys):
    flags = "--num_envs 8 --frames 16384 --batch.unit agent_steps --batch.size 1638400"
    env = ["tdmarl/goal_swap", "--env_kwargs", '{"n_agents": 100}']
    assert main(["plan", *env, *flags.split(), "--minibatch", "64000"]) == 0
    printed = capsys.readouterr().out
    assert "16,384 env steps, 1,638,400 agent steps" in printed
    assert "25 of 64,000 agent steps; 38,400 left over, spread evenly; 51,200 or 65,536" in printed
    assert "estimate" not in printed


def test_a_changing_population_gets_an_estimate(tmp_path):
    config = Config(
        env="tdmarl/traffic_junction", frames=5120, num_envs=16, epochs=1, progress=False
    )
    expected = plan(config)
    assert "estimate" in str(expected)
    share = expected.groups["car"].agent_steps_per_batch / 4096
    assert train(config, tmp_path)["car/agent_steps"] / 5120 == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": Budget(size=10**12), "frames": 10**12},
        {"num_envs": 10**8},
        {"hidden": [10**6, 10**6]},
    ],
    ids=str,
)
def test_a_run_that_cannot_fit_is_refused_before_it_starts(tmp_path, options):
    with pytest.raises(ValueError, match=r"needs about .* GiB of memory"):
        train(Config(env="vmas/balance", **options), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_peak_counts_tensors_while_they_live_and_no_weights():
    weight = torch.ones(5, 7)

    def run():
        first = torch.ones(100)  # 400 bytes
        for _ in range(3):
            (2 * first).view(10, 10).add_(1)
        return torch.cat([weight, weight]), 2 * weight.T

    assert peak_bytes(run, [weight]) == 800


def test_a_large_team_with_a_range_stays_eager_and_needs_more_memory():
    def planned(agents):
        options = {"comm": "commnet", "link": {"range": 0.1}, "algo": "ippo", "hidden": [4]}
        team = {"env_kwargs": {"n_agents": agents}, "num_envs": 1, "frames": 10**7}
        return plan(Config(env="tdmarl/goal_swap", **options, **team, message_size=1))

    small, large = planned(130), planned(260)
    assert "eager" in large.path
    assert 1.7 < large.memory_bytes / small.memory_bytes < 3


def test_a_remainder_is_refused_before_the_run_starts():
    with pytest.raises(ValueError, match="leave 96, and remainder is 'refuse'"):
        plan(Config(env="tdmarl/goal_swap", minibatch=1000, remainder="refuse"))
