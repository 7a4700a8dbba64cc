"""Behaviour cloning, demonstrations in PPO and in the replay, and the critic's warm-up."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect, interrupt_at, logged, nudge, weights
from toy_envs import Recall, Scripted, Turns, Whisper

from tdmarl import UsageError, make_env
from tdmarl.algorithms import BC, QMIX
from tdmarl.analysis import evaluate
from tdmarl.collectors import Budget
from tdmarl.comm_models import Actor
from tdmarl.config import Config, ReplayConfig
from tdmarl.data import Demonstrations, Replay, read_episodes
from tdmarl.losses import cloning_loss
from tdmarl.runs import RunFolder, load_run
from tdmarl.trainers import create_seeds, plan, resume, train, train_seeds

SMALL = {"num_envs": 4, "batch": Budget(size=32), "minibatch": 16, "hidden": [8], "epochs": 1}
SMALL |= {"progress": False, "compile": False}
STORED = Path(__file__).parents[1] / "runs/stored"
AT_ONCE = {"replay": ReplayConfig(warmup=0)}


def demos_of(env, out, policy=None, episodes=8):
    evaluate(env, policy, episodes, record=out, seed=0, sample=True)
    return Demonstrations(read_episodes(out, env))


@pytest.fixture(scope="module")
def cars(tmp_path_factory):
    """Random play with births and deaths."""
    out = tmp_path_factory.mktemp("cars")
    evaluate(make_env("tdmarl/traffic_junction", 4), None, 20, record=out, seed=0)
    return {"env": "tdmarl/traffic_junction", "demos": out}


def test_the_cloning_loss_is_that_of_a_plain_loop():
    space = spaces.Dict(go=spaces.Box(0, 4, (2,)), pick=spaces.Box(-1, 1, (), np.int64))
    env = make_env(lambda: Scripted(action_spaces={"a_0": space, "a_1": space}), 1)
    nudge(actor := Actor(env, "a"))
    rows = collect(env, None, 4)[0]
    rows["a", "action", "go"][0, 0] = torch.tensor([0.0, 4.0])  # at its bounds
    floats, choices = actor.get_dist(rows).parts
    terms = []
    for t, i in rows["a", "mask"].nonzero().tolist():
        log_probs = choices.logits[t, i]
        term = 0.9 * log_probs[rows["a", "action", "pick"][t, i] + 1] + 0.1 * log_probs.mean()
        for k, action in enumerate(rows["a", "action", "go"][t, i].tolist()):
            x = math.atanh(min(max(action / 2 - 1, -0.995), 0.995))
            mean, std = floats.loc[t, i, k], floats.scale[t, i, k]
            term -= ((x - mean) ** 2 + 0.2**2) / (2 * std**2) + (std * math.sqrt(2 * math.pi)).log()
            term -= sum(math.log(2 * (1 - math.tanh(x + n) ** 2)) for n in (-0.2, 0.2)) / 2
        terms.append(term)
    rows["a", "action", "go"][~rows["a", "mask"]] = torch.nan
    rows["a", "action", "pick"][~rows["a", "mask"]] = 99
    found = cloning_loss(actor, rows, label_smoothing=0.1, action_noise=0.2)
    expected = -torch.stack(terms).mean()
    torch.testing.assert_close(found, expected)
    parameters = list(actor.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters) for x in (found, expected)))


def test_a_clone_repeats_actions_of_every_kind(tmp_path):
    space = spaces.Dict(
        bits=spaces.MultiBinary(2),
        bounded=spaces.Box(-2, 6, (2,)),
        free=spaces.Box(-np.inf, np.inf, (1,)),
        index=spaces.Discrete(3, start=-1),
        many=spaces.MultiDiscrete([2, 4]),
        whole=spaces.Box(3, 9, (1,), np.int64),
    )
    wanted = {"bits": [True, False], "bounded": [6.0, 1.0], "free": [1.5], "index": 0}
    wanted |= {"many": [1, 3], "whole": [7]}
    env = make_env(lambda: Scripted(action_spaces={"a_0": space, "a_1": space}), 2)

    def script(row):
        for name, value in wanted.items():
            value = torch.tensor(value)
            row["a", "action", name] = value.expand(2, 2, *value.shape)
        return row

    clone = BC(env, "a", hidden=[8], lr=0.03, epochs=150)
    clone.learn_from(demos_of(env, tmp_path, script, 4))
    clone.update(batch := collect(env, clone.actor, 4))
    action = clone.actor.head.action(clone.actor.get_dist(batch).mode)[0, 0, 0]
    for name, value in wanted.items():
        torch.testing.assert_close(action[name], torch.tensor(value), atol=0.2, rtol=0)


def test_a_clone_learns_to_remember_and_to_talk(tmp_path):
    def recall(row):
        seen = row["agents", "observation"]
        bits.copy_(bits.where(seen == 2, seen))
        return row.set(("agents", "action"), bits.clone())

    def repeat(row):
        row["speaker", "action"] = torch.zeros_like(row["speaker", "observation"])
        return row.set(("listener", "action"), row["speaker", "observation"].clone())

    bits = torch.zeros(4, 1, dtype=torch.long)
    for env, script, options in (
        (Recall, recall, {"memory": "gru", "sequence_length": 2}),
        (Whisper, repeat, {"comm": "commnet"}),
    ):
        demos, run = tmp_path / env.__name__, tmp_path / script.__name__
        evaluate(make_env(env, 4), script, 40, record=demos, seed=0)
        options = SMALL | options | {"lr": 0.03, "epochs": 15, "minibatch": 32}
        last = train(Config(env=env, algo="bc", demos=demos, frames=96, **options), run)
        assert evaluate(*load_run(run), 20)["return"] == 1
        assert max(x for name, x in last.items() if name.endswith("held_out_loss")) < 0.3


def test_held_out_episodes_are_not_trained_on(tmp_path):
    env = make_env("toy_envs:Countdown", 1, length=1, space=spaces.Box(-9, 9, (1,)))
    demos = demos_of(env, tmp_path, episodes=20)
    demos.rows["agents", "observation"] = torch.arange(20.0).view(20, 1, 1)
    clone = BC(env, "agents", held_out=0.25, epochs=1)
    clone.learn_from(demos)
    batch = collect(env, clone.actor, 2)
    trained = set(clone.demos_like(batch.expand(500, 2))["agents", "observation"].unique().tolist())
    rest = demos.rows[sorted(set(range(20)) - set(map(int, trained)))]
    assert len(rest) == 5
    assert clone.update(batch)["held_out_loss"] == pytest.approx(clone.cloning(rest).item())


@pytest.mark.parametrize("options", [{"memory": "lstm"}, {"memory": "gru", "agent_index": True}])
def test_recorded_steps_get_the_memory_that_the_policy_would_have_had(options, tmp_path):
    env = make_env("tdmarl/traffic_junction", 1)
    clone = BC(env, "car", held_out=0, **options)
    nudge(clone.actor)
    clone.learn_from(demos := demos_of(env, tmp_path, episodes=3))
    row, expected = None, []
    for step in demos.rows.exclude("next").unsqueeze(1).unbind(0):
        if row is not None:
            step["car", "next_memory"] = row["car", "next_memory"]
        expected.append(clone.actor.get_dist(row := clone.actor(step)).logits)
    rows, acts = demos.select(np.arange(3), clone.demo_memory).rows, demos.rows["car", "mask"]
    torch.testing.assert_close(clone.actor.get_dist(rows).logits[acts], torch.cat(expected)[acts])


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_a_replay_draws_its_share_of_whole_windows_from_demonstrations(alpha, tmp_path):
    order = ["a_0", "a_1", "a_1", "a_1", "a_0"]
    demos = demos_of(make_env(lambda: Turns(order)), tmp_path, episodes=2)
    demos.rows["next", "a", "reward"] = -torch.ones(10, 2, 1)
    replay = Replay(100, alpha=alpha)
    replay.extend(collect(make_env(Turns, 2), None, 8))
    replay.mix(demos, 0.25)
    windows, agents = replay.sample_and_count(40, n_steps=2)
    recorded = windows[windows["next", "a", "reward"][:, 0, 0, 0] < 0]
    assert (len(windows), len(recorded), agents.acting) == (40, 10, {"a": 40})
    assert windows.shape[1] == 2 + 3  # a_0 waits for three steps in the demonstrations
    steps = recorded["a", "observation"][..., 0].where(recorded["a", "mask"], 0).sum(-1)
    assert torch.equal(steps, (steps[:, :1] + torch.arange(5)) % 5)
    before = alpha and replay._priorities.tree(("a",)).weights.copy()
    recorded["a", "td_error"] = torch.full((10, 5, 2, 1), 50.0)
    replay.update_priority(recorded)
    assert not alpha or np.array_equal(before, replay._priorities.tree(("a",)).weights)


def test_q_learning_finds_in_demonstrations_what_it_never_plays(tmp_path):
    def always(action):
        return lambda row: row.set(("agents", "action"), torch.full((4, 2), action))

    env = make_env("tdmarl/two_step", 4)
    qmix = QMIX(env, "agents", minibatch=16, updates_per_batch=60, lr=0.01, hidden=[8], tau=0.2)
    qmix.learn_from(demos_of(env, tmp_path, always(1)))
    qmix.update(collect(env, always(0), 4))
    assert evaluate(env, qmix.actor, 1)["return"] == evaluate(env, always(1), 1)["return"]


class Checking(QMIX):
    def loss(self, minibatch):
        reward = minibatch["next", "agents", "reward"]
        return super().loss(minibatch).set("spread", reward.std(-2).max()).set("most", reward.max())


def test_the_runs_reward_options_apply_to_demonstrations(tmp_path):
    demos = demos_of(make_env("tdmarl/goal_swap", 4), tmp_path / "demos", episodes=20)
    assert demos.rows["next", "agents", "reward"].std(-2).max() > 0
    options = SMALL | AT_ONCE | {"shared_reward": "sum", "clip_reward": 0.25, "demo_share": 0.9}
    config = Config(
        env="tdmarl/goal_swap", algo=Checking, demos=tmp_path / "demos", frames=64, **options
    )
    last = train(config, tmp_path / "run")
    assert (last["agents/spread"], last["agents/most"] <= 0.25) == (0, True)


def test_ppos_cloning_loss_fades(cars, tmp_path):
    train(Config(frames=160, demo_weight=2, demo_fade=0.4, **cars, **SMALL), tmp_path)
    lines = logged(tmp_path)
    assert [line["car/cloning_weight"] for line in lines] == [2, 1, 0, 0, 0]
    assert ["car/loss_cloning" in line for line in lines] == [True, True, False, False, False]
    assert lines[0]["car/loss_cloning"] == pytest.approx(2 * math.log(2), rel=0.05)


METHODS = {
    "bc": {"algo": "bc", "memory": "gru", "comm": "commnet", "normalize_observation": True},
    "mappo": {"demo_fade": 0.7},
    "qmix": {"algo": "qmix", "memory": "gru", "normalize_reward": True, **AT_ONCE},
}


@pytest.mark.parametrize("name", METHODS)
def test_a_run_with_demonstrations_resumes_exactly(name, cars, tmp_path, monkeypatch):
    demos = shutil.copytree(cars["demos"], tmp_path / "demos")
    config = Config(frames=128, **cars | {"demos": demos}, **SMALL | METHODS[name])
    train(config, tmp_path / "whole")
    with monkeypatch.context() as patch:
        interrupt_at(32, patch)
        assert train(config, tmp_path / "parts")["env_steps"] == 64
    evaluate(make_env(cars["env"], 4), None, 2, record=tmp_path / "other", seed=1)
    with pytest.raises(UsageError, match="aren't those that the run began with"):
        resume(tmp_path / "parts", demos=tmp_path / "other")
    resume(tmp_path / "parts", demos=demos.rename(tmp_path / "moved"))
    assert torch.equal(weights(tmp_path / "whole"), weights(tmp_path / "parts"))
    assert logged(tmp_path / "whole") == logged(tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*isn't compiled")
@pytest.mark.parametrize("name", METHODS)
def test_traced_seeds_learn_as_eager_runs_do(name, cars, tmp_path, eager_draws):
    config = Config(frames=96, **cars, **SMALL | METHODS[name] | {"memory": "none"})
    train(config, tmp_path / "eager")
    create_seeds(config, tmp_path / "seeds", [0, 1])
    train_seeds(tmp_path / "seeds")
    pair = (weights(tmp_path / run, "policy") for run in ("eager", "seeds/seed_0"))
    torch.testing.assert_close(*pair, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"algo": "masac", "activation": "tanh", **AT_ONCE}])
def test_a_new_critic_trains_before_the_actor_moves(options, cars, tmp_path, monkeypatch):
    def actor(run):
        state = RunFolder(tmp_path / run).read("policy")["policy"]["actors"]["car"]
        return torch.cat([x.flatten() for name, x in state.items() if name.startswith("net.")])

    train(Config(algo="bc", frames=32, **cars, **SMALL), tmp_path / "clone")
    options = SMALL | options | {"env": cars["env"], "critic_warmup": 6}
    with monkeypatch.context() as patch:
        interrupt_at(32, patch)
        train(Config(frames=160, init_from=tmp_path / "clone", **options), tmp_path / "run")
    assert torch.equal(actor("clone"), actor("run"))
    resume(tmp_path / "run")
    assert not torch.equal(actor("clone"), actor("run"))
    lines = logged(tmp_path / "run")
    assert [line["car/warming_up"] for line in lines] == [1, 1, 1, 0, 0]
    assert all(line["car/grad_norm"] > 0 for line in lines)
    assert all(("car/loss_anchor" in line) == ("algo" in options) for line in lines)
    last = train(Config(frames=32, init_from=tmp_path / "run", **options), tmp_path / "more")
    assert not {"car/warming_up", "car/loss_anchor"} & last.keys()


def test_a_run_from_before_the_warm_up_gets_none(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "1/qmix", tmp_path / "run"))
    assert run.read_config().critic_warmup == Config(env="any").critic_warmup  # as its sweep has
    text = run.config.read_text().replace("init_from: null", "init_from: /earlier")
    run.config.write_text(text)
    assert run.read_config().critic_warmup == 0


def test_what_would_be_silently_wrong_is_refused(cars, tmp_path):
    train(Config(algo="bc", frames=32, **cars, **SMALL), tmp_path / "clone")
    evaluate(make_env("tdmarl/two_step", with_state=False), None, 2, record=tmp_path / "plain")
    for options, cause in [
        ({"algo": "bc", "demos": None}, "bc learns from recorded episodes"),
        ({"algo": "pqn"}, "PQN can't learn from demonstrations"),
        ({"env": "tdmarl/goal_swap"}, "is no agent of this env|has no column"),
        ({"algo": "masac", "init_from": tmp_path / "clone"}, "set activation to tanh"),
        ({"algo": "qmix", "init_from": tmp_path / "clone"}, "has no Q-values"),
        ({"transforms": ["tdmarl.transforms:NormalizeObservation"]}, "use normalize_observation"),
    ]:
        with pytest.raises(UsageError, match=cause):
            plan(Config(**cars | SMALL | options))
    with pytest.warns(UserWarning, match="demo_weight has no effect without demos"):
        plan(Config(env=cars["env"], demo_weight=3, **SMALL))


def test_demonstrations_from_other_env_options_get_a_warning(tmp_path):
    origin = {"env": "tdmarl/goal_swap", "env_kwargs": {"n_agents": 2}}
    env = make_env("tdmarl/goal_swap", n_agents=2)
    evaluate(env, None, 2, record=tmp_path, origin=origin)
    with pytest.warns(UserWarning, match="recorded with the env_kwargs {'n_agents': 2}"):
        plan(Config(env="tdmarl/goal_swap", demos=tmp_path, **SMALL))
