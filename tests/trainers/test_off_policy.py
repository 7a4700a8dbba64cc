import json

import pytest
from toy_envs import team

from tdmarl.collectors import Budget
from tdmarl.trainers import Config, ReplayConfig, evaluate, load_run, plan, train

DEATHS = [["a_0", 0, 9, "truncated"], ["a_1", 0, 2, "terminated"], ["b_0", 3, 5, "terminated"]]


def config(env="toy_envs:Scripted", batch=32, unit="env_steps", replay=None, **options):
    options = {"algo": "iql", "num_envs": 4, "minibatch": 32, "progress": False} | options
    replay = ReplayConfig(**{"warmup": 64} | (replay or {}))
    return Config(env=env, batch=Budget(size=batch, unit=unit), replay=replay, **options)


def scripted(lives, **options):
    return config(env_kwargs={"lives": [list(life) for life in lives]}, hidden=[4], **options)


@pytest.mark.parametrize("lives", [team(a=10, b=1), DEATHS], ids=["ten to one", "deaths"])
@pytest.mark.parametrize(
    ("ratio", "frames", "minibatch"), [(0.25, 4000, 7), (1, 1200, 7), (8, 500, 24), (256, 128, 100)]
)
@pytest.mark.slow
def test_the_measured_ratio_is_the_one_asked_for(lives, ratio, frames, minibatch, tmp_path):
    last = train(scripted(lives, replay_ratio=ratio, frames=frames, minibatch=minibatch), tmp_path)
    warm = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])
    assert (warm["env_steps"], warm["a/updates"]) == (64, 0)
    for g in "ab":
        collected = last[f"{g}/agent_steps"] - warm[f"{g}/agent_steps"]
        assert last[f"{g}/trained_steps"] / collected == last[f"{g}/replay_ratio"]
        assert last[f"{g}/replay_ratio"] == pytest.approx(ratio, rel=0.01)
        assert last[f"{g}/replay_ratio_asked"] == ratio


@pytest.mark.parametrize(
    "options",
    [
        {"unit": "agent_steps"},
        {"unit": "episodes", "batch": 3},
        {"memory": "gru", "sequence_length": 4, "n_steps": 2, "replay": {"alpha": 0.6}},
        {"train_every": 3, "replay": {"storage": "memmap", "size": 100}},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_ratio_holds_however_batches_are_made(options, tmp_path):
    own = {"b": {"replay_ratio": 6}}
    last = train(scripted(DEATHS, replay_ratio=4, per_group=own, frames=2000, **options), tmp_path)
    assert [last[f"{g}/replay_ratio"] for g in "ab"] == pytest.approx([4, 6], rel=0.01)
    assert not (tmp_path / "scratch").exists()


@pytest.mark.parametrize(("ratio", "frames", "updates"), [(256, 20, 20), (8, 96, 3)])
def test_one_agent_and_one_step_at_a_time(ratio, frames, updates, tmp_path):
    options = {"num_envs": 1, "minibatch": 256, "replay_ratio": ratio, "frames": frames}
    run = config("gym/CartPole-v1", 1, replay={"warmup": 0}, **options)
    assert train(run, tmp_path)["agents/updates"] == plan(run).groups["agents"].updates == updates
    words = f"about {ratio} times: one update of 256 env steps per {256 // ratio} env steps"
    assert f"each collected step is trained on {words}" in str(plan(run))


@pytest.mark.parametrize(
    "options",
    [{"replay_ratio": 0.7}, {"updates_per_batch": 3}, {"replay_ratio": 2, "unit": "agent_steps"}],
    ids=str,
)
def test_the_plan_gives_the_updates_that_are_made(options, tmp_path):
    run = scripted(team(a=3, b=1), frames=500, **options)
    last = train(run, tmp_path)
    for group, figures in plan(run).groups.items():
        assert figures.updates == last[f"{group}/updates"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"replay_ratio": 8, "updates_per_batch": 8},
            "replay_ratio 8 and updates_per_batch 8 conf",
        ),
        ({"replay_ratio": 8, "epochs": 4}, "epochs 4 and replay_ratio 8 conflict"),
        ({"algo": "mappo", "replay_ratio": 0.5}, "a whole number of times"),
        (
            {
                "env": "toy_envs:Whisper",
                "comm": "commnet",
                "per_group": {"speaker": {"algo": "ippo"}},
            },
            "update in different ways.*detach the link",
        ),
        ({"algo": "maddpg"}, "DDPG needs continuous actions"),
        ({"replay": {"size": 10**13}, "frames": 10**13}, "replay.size"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(config(**options), tmp_path)
    assert not any(tmp_path.iterdir())


def test_exploration_follows_its_schedule(tmp_path):
    train(config(frames=160, exploration_end=0.2, exploration_share=0.8), tmp_path)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [line["a/exploration"] for line in lines] == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.2])


def learnt(out, env, **options):
    options = {"num_envs": 16, "frames": 2500, "lr": 0.005, "minibatch": 64} | options
    train(config(env, 64, **options), out)
    return evaluate(*load_run(out), 200)["return"]


@pytest.mark.parametrize(("algo", "best"), [("qmix", 8), ("vdn", 7)])
@pytest.mark.learning
def test_only_qmix_can_represent_the_two_step_optimum(algo, best, tmp_path):
    assert learnt(tmp_path, "tdmarl/two_step", algo=algo, exploration_end=1.0, frames=6000) == best


@pytest.mark.parametrize("algo", ["iql", "qmix", "masac"])
@pytest.mark.learning
def test_a_listener_learns_to_understand_a_speaker(algo, tmp_path):
    own = {"listener": {"comm": "commnet", "hears": ["speaker"]}}
    assert learnt(tmp_path, "toy_envs:Whisper", algo=algo, per_group=own) == 1


@pytest.mark.parametrize("algo", ["iql", "vdn"])
@pytest.mark.learning
def test_memory_is_learnt_from_sequences(algo, tmp_path):
    options = {"memory": "gru", "sequence_length": 4, "burn_in": 2, "replay": {"alpha": 0.6}}
    assert learnt(tmp_path, "toy_envs:Recall", algo=algo, **options) == 1


@pytest.mark.parametrize(
    "options",
    [{"algo": "masac"}, {"algo": "maddpg", "critics": 2, "policy_delay": 2, "smoothing": 0.2}],
    ids=str,
)
@pytest.mark.learning
def test_continuous_control_is_learnt(options, tmp_path):
    options |= {"env_kwargs": {"max_steps": 15}, "frames": 4000, "gamma": 0.9}
    trained = learnt(tmp_path, "vmas/simple", **options)

    def to_the_goal(row):
        velocity, offset = row["agents", "observation"].chunk(2, -1)
        return row.set(("agents", "action"), (10 * offset - 3 * velocity).clamp(-1, 1))

    env = load_run(tmp_path)[0]
    random, scripted = (evaluate(env, p, 1000)["return"] for p in (None, to_the_goal))
    assert trained > random + 0.7 * (scripted - random)


@pytest.mark.learning
def test_credit_after_exit_makes_the_heavy_agent_jump(tmp_path):
    assert learnt(tmp_path, "tdmarl/lifeboat", credit_after_exit=True, frames=6000) > 20
