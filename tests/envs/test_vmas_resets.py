import random
import warnings

import pytest
import torch
import vmas
from scipy import stats
from tensordict import TensorDict
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

from tdmarl import make_env
from tdmarl.envs._vmas import SCENARIOS


def reset(env, *rows):
    chosen = torch.zeros(*env.batch_size, 1, dtype=torch.bool)
    chosen[list(rows)] = True
    return env.reset(TensorDict({"_reset": chosen}, env.batch_size))


def positions(env):
    return torch.stack([entity.state.pos for entity in env.raw_env.world.entities], 1)


class Drift(BaseScenario):
    """One agent that starts at a uniform place within `radius`, and a per-env step count."""

    def make_world(self, batch_dim, device, **kwargs):
        self.radius = 1.0
        self.age = torch.zeros(batch_dim, device=device)
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        return world

    def reset_world_at(self, env_index=None):
        rows = self.world.batch_dim if env_index is None else 1
        self.world.agents[0].set_pos(self.start(rows), batch_index=env_index)
        self.age[slice(None) if env_index is None else env_index] = 0

    def start(self, rows):
        return torch.empty(rows, 2).uniform_(-self.radius, self.radius)

    def reward(self, agent):
        self.age += 1
        return self.age.clone()

    def observation(self, agent):
        return torch.cat([agent.state.pos, self.age[:, None]], -1)


class OneDrawForAll(Drift):
    def start(self, rows):
        return torch.full((rows, 2), random.random())


class CountsItsResets(Drift):
    resets = 0

    def start(self, rows):
        self.resets += 1
        return super().start(rows)


@pytest.mark.filterwarnings("ignore:VMAS scenario .* is reset one env at a time")
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow
def test_a_reset_leaves_the_other_envs_as_they_were(name):
    env = make_env(f"vmas/{name}", num_envs=3, seed=0)
    env.rollout(2, break_when_any_done=False)
    before, steps = positions(env), env.raw_env.steps.clone()
    fresh = reset(env, 0)
    assert torch.equal(positions(env)[1:], before[1:])
    assert env.raw_env.steps.tolist() == [0, *steps[1:].tolist()]
    for group in env.group_map:
        assert fresh[group, "is_init"][0].all()


@pytest.mark.parametrize("name", ["navigation", "balance", "waterfall", "buzz_wire", "transport"])
def test_the_other_envs_play_on_as_if_nothing_had_happened(name):
    def play(interrupt):
        env = make_env(f"vmas/{name}", num_envs=3, seed=0)
        torch.manual_seed(0)
        actions = [env.full_action_spec.rand() for _ in range(6)]
        env.reset()
        rows = []
        for step, action in enumerate(actions):
            if interrupt and step == 3:
                reset(env, 0)
            rows.append(env.step(action)["next"][1:])
        assert env.reset_fallback is None
        return torch.stack(rows)

    assert (play(interrupt=True) == play(interrupt=False)).all()


def test_a_batched_reset_gives_a_state_that_plays_like_a_fresh_one():
    env = make_env("vmas/navigation", num_envs=4, seed=0, n_agents=2)
    env.rollout(5)
    reset(env, 2)
    # The shaping reward is the distance gained, which needs the scenario's own memory reset too.
    agent = env.raw_env.agents[0]
    distance = (agent.state.pos - agent.goal.state.pos).norm(dim=-1)
    assert agent.pos_shaping[2] == pytest.approx(distance[2].item())
    assert not agent.state.vel[2].any()


def test_starts_are_never_reused_and_keep_their_distribution(monkeypatch):
    env = make_env("vmas/navigation", num_envs=32, seed=0, n_agents=2)
    env.reset()
    monkeypatch.setattr(type(env.raw_env), "reset_at", None)  # no loop over envs
    starts = []
    for _ in range(60):
        rows = torch.randperm(32)[:10].tolist()
        reset(env, *rows)
        starts.append(positions(env)[rows].flatten(1))
    starts = torch.cat(starts)
    assert len(starts.unique(dim=0)) == len(starts)
    raw = vmas.make_env("navigation", 600, seed=1, n_agents=2)
    expected = torch.stack([entity.state.pos for entity in raw.world.entities], 1).flatten(1)
    for ours, theirs in zip(starts.T, expected.T, strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 0.001


def test_a_users_scenario_is_batched_and_follows_a_curriculum():
    env = make_env(Drift, num_envs=4, seed=0)
    env.rollout(3)
    reset(env, 0)
    env.raw_env.scenario.radius = 0.001  # starts drawn before this must not be used
    observation = reset(env, 1)["agents", "observation"][1, 0]
    assert env.reset_fallback is None
    assert observation.abs().max() <= 0.001
    assert env.raw_env.scenario.age.tolist() == [0, 0, 3, 3]


@pytest.mark.parametrize(
    ("scenario", "reason"), [(OneDrawForAll, "one random draw"), (CountsItsResets, "resets")]
)
def test_an_unsafe_scenario_falls_back_and_says_so_once(scenario, reason):
    env = make_env(scenario, num_envs=4, seed=0)
    env.rollout(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reset(env, 0, 1)
        reset(env, 2)
    assert len(caught) == 1
    assert reason in str(caught[0].message)
    assert len(positions(env)[:3].unique(dim=0)) == 3
