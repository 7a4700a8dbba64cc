"""JAX envs give the rows of the raw envs, and all that other envs have."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import collect
from torchrl.envs import check_env_specs

from tdmarl import make_env
from tdmarl.analysis import check
from tdmarl.collectors import Budget, Collector
from tdmarl.comm_models import Actor
from tdmarl.config import SelfPlayConfig
from tdmarl.errors import UsageError
from tdmarl.trainers import Config, load_run, resume, train
from tdmarl.transforms import ShapeReward

RELAY = f"{Path(__file__).parents[1] / 'jax_relay.py'}:Relay"

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


def keys_of(seed):
    """Those of an env's resets and steps, in the order of their use."""
    import jax

    key = jax.random.PRNGKey(seed)
    while True:
        key, use = jax.random.split(key)
        yield use


def same(ours, theirs):
    np.testing.assert_allclose(ours.numpy().squeeze(), np.squeeze(theirs), atol=1e-5)


@pytest.mark.slow
def test_smax_gives_the_rows_of_the_raw_env():
    env = make_env("jaxmarl/smax/3m", num_envs=2, seed=7, max_steps=30)
    rows, raw, keys = collect(env, None, 70)[1], env.raw_env, keys_of(8)
    seen, state = raw.reset(next(keys))
    living, deaths = np.ones(3, bool), 0
    for row in rows:
        ours, after = row["ally"], row["next", "ally"]
        legal = np.stack([raw.get_avail_actions(state)[agent] for agent in raw.agents])
        same(ours["mask"], living)
        same(ours["observation"], [seen[agent] for agent in raw.agents] * living[:, None])
        same(ours["action_mask"][living], legal[living])
        same(ours["position"][living], state.state.unit_positions[:3][living])
        actions = np.where(living, ours["action"], 4).astype(np.int32)
        actions = dict(zip(raw.agents, actions, strict=True))
        seen, state, rewards, dones, _ = raw.step_env(next(keys), state, actions)
        over, left = bool(dones["__all__"]), np.array([dones[agent] for agent in raw.agents])
        same(after["observation"][living], np.stack([seen[agent] for agent in raw.agents])[living])
        same(after["reward"], rewards["ally_0"] * living)
        same(after["terminated"], living & (left | over))
        same(after["info", "won"], (rewards["ally_0"] >= 1) * living)
        same(row["next", "state"], seen["world_state"])
        assert (row["next", "terminated"], row["next", "truncated"]) == (over, False)
        deaths, living = deaths + (living & left).sum() * (not over), (living & ~left) | over
        if over:
            seen, state = raw.reset(next(keys))
    assert deaths
    assert rows["next", "done"].sum() > 1
    assert (list(env.info_metrics), env.reading.team_reward) == (["won"], True)
    assert env.render().shape == (500, 500, 4)


@pytest.mark.slow
def test_jumanji_gives_the_rows_of_the_raw_env():
    import jax

    sizes = {"grid_size": 5, "fov": 5, "num_agents": 2, "num_food": 1}
    env = make_env("jumanji/LevelBasedForaging-v0", 2, seed=0, generator=sizes, time_limit=12)
    rows, keys = collect(env, None, 200)[0], keys_of(0)
    reset, step = jax.jit(env.raw_env.reset), jax.jit(env.raw_env.step)
    state, shown = reset(next(keys))
    for row in rows:
        same(row["agents", "observation"], shown.observation.agents_view)
        same(row["agents", "action_mask"], shown.observation.action_mask)
        same(row["agents", "position"], state.agents.position)
        (state, shown), _ = step(state, row["agents", "action"].int().numpy()), next(keys)
        same(row["next", "agents", "observation"], shown.observation.agents_view)
        same(row["next", "agents", "reward"], shown.reward)
        same(row["next", "agents", "terminated"], shown.discount == 0)
        same(row["next", "truncated"], shown.last() & shown.discount.all())
        if shown.last():
            state, shown = reset(next(keys))
    assert rows["next", "terminated"].any()
    assert rows["next", "truncated"].any()


def test_pgx_gives_the_rows_of_the_raw_env():
    import jax

    env = make_env("pgx/tic_tac_toe", num_envs=3, seed=0)
    rows, keys = collect(env, None, 40)[2], keys_of(2)
    init, step = jax.jit(env.raw_env.init), jax.jit(env.raw_env.step)
    state = init(next(keys))
    for row in rows:
        mover = row["player"][int(state.current_player)]
        same(row["player", "mask"], np.arange(2) == state.current_player)
        same(mover["observation"], state.observation)
        same(mover["action_mask"], state.legal_action_mask)
        state = step(state, np.int32(mover["action"]), next(keys))
        same(row["next", "player", "reward"], state.rewards)
        same(row["next", "player", "terminated"], [state.terminated] * 2)
        state = init(next(keys)) if state.terminated else state
    assert rows["next", "player", "reward"].any()
    assert env.render().ndim == 3


def test_a_users_own_env_has_exits_truncations_masks_and_infos():
    env = make_env(RELAY, num_envs=16, seed=0, info_keys=["bonus"])
    rows = collect(env, None, 20)
    now, after = rows["agents"], rows["next", "agents"]
    acts, (places, steps) = now["mask"], after["observation"].unbind(-1)
    assert torch.equal(after["reward"][..., 0][acts], now["action"][acts].float())
    assert torch.equal(
        after["terminated"][..., 0][acts & (steps < 5)], (places >= 4)[acts & (steps < 5)]
    )
    assert (steps[after["truncated"][..., 0]] == 5).all()
    assert (now["action"][acts & (steps % 2 == 0)] < 2).all()
    assert (after["info", "bonus"][acts] == 10).all()
    assert rows["next", "terminated"].any()
    assert rows["next", "truncated"].any()
    assert not now["alive"].all()

    env.set_parameters(goal=0)
    assert collect(env, None, 2)["next", "terminated"].all()
    with pytest.raises(UsageError, match="runners changes the spaces"):
        env.set_parameters(runners=3)


@pytest.mark.usefixtures("interpreted", "eager_draws")
def test_a_compiled_collector_gives_the_eager_rows_and_fades_the_shaping():
    def batches(compile):
        torch.manual_seed(0)
        env = make_env(RELAY, num_envs=4, seed=0, compile=compile, info_keys=["bonus"])
        env = env.append_transform(ShapeReward("bonus", weight=0.5, steps=40))
        options = {"frames_per_batch": 24, "total_frames": 48, "compile": compile}
        collector = Collector(env, Actor(env, "agents"), **options)
        rows = torch.cat(list(collector), 1)
        assert collector.is_finite == compile  # which only a rollout knows
        return rows

    eager = batches(False)
    torch.testing.assert_close(batches(True).to_dict(), eager.to_dict())
    check_env_specs(make_env(RELAY, 4, info_keys=["bonus"]).append_transform(ShapeReward("bonus")))
    after, acts = eager["next", "agents"], eager["agents", "mask"]
    extra = 5 * (1 - torch.arange(12) / 10).clamp(min=0)[:, None] * acts
    torch.testing.assert_close((after["reward"] - after["env_reward"])[..., 0], extra)


def test_an_agent_with_no_legal_action_is_named():
    env = make_env(RELAY, has_way=False)
    with pytest.raises(UsageError, match="'agent_0' must act, but its action mask allows nothing"):
        collect(env, None, 2)


@pytest.mark.slow
def test_self_play_on_a_jax_env_passes_the_check_and_resumes_exactly(tmp_path):
    options = {"env": "pgx/tic_tac_toe", "num_envs": 8, "batch": Budget(size=40), "epochs": 1}
    options |= {
        "lr_schedule": "constant",
        "self_play": SelfPlayConfig(pool=2, every=40),
        "progress": False,
    }
    assert not check(Config(env="pgx/tic_tac_toe"), 30).faults
    train(Config(**options, frames=160), tmp_path / "whole")
    train(Config(**options, frames=80), tmp_path / "parts")
    resume(tmp_path / "parts", frames=160)
    whole, parts = (load_run(tmp_path / x, num_envs=8)[1].state_dict() for x in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("jaxmarl/smax/2s3x", "did you mean 'jaxmarl/smax/2s3z'"),
        ("smax/3m", "did you mean 'jaxmarl/smax/3m'"),
        ("jaxmarl/ant_4x2", "is deprecated by JaxMARL"),
        ("jumanji/Snake-v1", "has one agent; use a multi-agent env, such as jumanji/Cleaner-v0"),
        ("pgx/2048", "has one agent"),
        ("pgx/connect4", "did you mean 'pgx/connect_four'"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(UsageError, match=message):
        make_env(source)


def test_without_the_extra_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install 'tdmarl\[jax\]'"):
        make_env("pgx/hex")


@pytest.mark.slow
def test_importing_jaxmarl_prints_nothing():
    code = "from tdmarl.envs import resolve; resolve('jaxmarl/hanabi'); print('ours')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "ours\n"
