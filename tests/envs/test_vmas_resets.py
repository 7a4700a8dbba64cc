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
from tdmarl.envs._vmas import SCENARIOS, scenario_class

WITH_SHARED_DRAWS = [
    "ball_passage",
    "ball_trajectory",
    "het_mass",
    "simple_crypto",
    "simple_reference",
]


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


class KeepsAList(Drift):
    def make_world(self, batch_dim, device, **kwargs):
        self.starts = [None] * batch_dim
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        for row in range(self.world.batch_dim) if env_index is None else [env_index]:
            self.starts[row] = self.world.agents[0].state.pos[row, 0].item()


class SharesAGoalTensor(Drift):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is None:
            self.goal = torch.randint(2, ())


class CountsInAGlobal(Drift):
    def start(self, rows):
        RESETS[0] += 1
        return super().start(rows)


RESETS = [0]


@pytest.mark.filterwarnings("error:VMAS scenario")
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


@pytest.mark.parametrize(
    "name", ["navigation", "balance", "waterfall", "buzz_wire", "transport", *WITH_SHARED_DRAWS]
)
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


@pytest.mark.filterwarnings("error:VMAS scenario")
def test_one_draw_for_all_envs_gives_each_env_new_starts_of_that_distribution():
    env = make_env(OneDrawForAll, num_envs=4, seed=0)
    env.reset()
    starts = [reset(env, 0)["agents", "observation"][0, 0, 0].item() for _ in range(200)]
    assert len(set(starts)) == len(starts)
    assert stats.kstest(starts, "uniform").pvalue > 0.001


@pytest.mark.filterwarnings("error:VMAS scenario")
@pytest.mark.parametrize("built", [False, True])
def test_starts_from_reset_at_are_never_reused_and_keep_their_distribution(built):
    source = (lambda: vmas.make_env("simple", 6)) if built else "vmas/simple_adversary"
    env = make_env(source, num_envs=6, seed=0)
    env.reset()
    starts = []
    for _ in range(60):
        rows = torch.randperm(6)[:3].tolist()
        reset(env, *rows)
        starts.append(positions(env)[rows, 0, 0])
    starts = torch.cat(starts)
    assert len(starts.unique()) == len(starts)
    assert stats.kstest(starts, stats.uniform(-1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("source", "shared"),
    [
        (scenario_class("simple_adversary"), lambda s: s.world.agents[0].goal.name),
        (scenario_class("het_mass"), lambda s: s.blue_agent.mass),
        (SharesAGoalTensor, lambda s: s.goal.item()),
    ],
)
def test_what_the_envs_share_is_drawn_anew_only_when_all_end(source, shared):
    env, seen = make_env(source, num_envs=3, seed=0), set()
    for _ in range(12):
        env.reset()
        seen.add(value := shared(env.raw_env.scenario))
        reset(env, 0, 2)
        assert shared(env.raw_env.scenario) == value
    assert len(seen) > 1


@pytest.mark.filterwarnings("error:VMAS scenario")
def test_python_state_that_resets_carry_on_is_kept():
    counting, listing = (make_env(x, num_envs=4, seed=0) for x in (CountsItsResets, KeepsAList))
    for env in (counting, listing):
        env.rollout(2)
    before = counting.raw_env.scenario.resets
    for env in (counting, listing):
        reset(env, 0, 1)
        reset(env, 2)
        assert env.raw_env.scenario.age.tolist() == [0, 0, 0, 2]
    assert counting.raw_env.scenario.resets == before + 3
    assert listing.raw_env.scenario.starts[:3] == positions(listing)[:3, 0, 0].tolist()


def test_a_scenario_with_hidden_state_falls_back_and_says_so_once():
    env = make_env(CountsInAGlobal, num_envs=4, seed=0)
    env.rollout(2)
    before = RESETS[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reset(env, 0, 1)
        reset(env, 2)
    assert len(caught) == 1
    assert env.reset_fallback in str(caught[0].message)
    assert "outside its scenario" in env.reset_fallback
    assert RESETS[0] == before + 3
    assert len(positions(env)[:3].unique(dim=0)) == 3


@pytest.mark.parametrize("name", ["navigation", "simple_reference", "ball_passage"])
def test_a_loaded_env_goes_on_with_the_same_starts(name):
    first, second = (make_env(f"vmas/{name}", num_envs=3, seed=seed) for seed in (0, 1))
    first.rollout(2)
    reset(first, 0)
    assert second.load_episode_state(first.episode_state())
    for rows in ([1], [0, 1], [0, 1, 2], [2]):
        assert (reset(first, *rows) == reset(second, *rows)).all()
