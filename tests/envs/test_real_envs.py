"""Public envs, against a raw copy that gets the same seed and actions."""

import importlib

import gymnasium
import numpy as np
import pytest
from pettingzoo import AECEnv
from torchrl.envs import check_env_specs

from tdmarl import make_env
from tdmarl.collectors import Budget
from tdmarl.envs._sources import resolve
from tdmarl.trainers import Config, train

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

KAZ = "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies"
# Source, options, and how many steps to compare.
ENVS = {
    "spread": ("mpe2.simple_spread_v4:parallel_env", {}, 30),
    "adversary": ("mpe2.simple_adversary_v3:parallel_env", {}, 30),
    "speaker_listener": ("mpe2.simple_speaker_listener_v4:parallel_env", {}, 30),
    "spread_aec": ("mpe2.simple_spread_v4:env", {}, 80),
    "kaz": ("pettingzoo/butterfly/knights_archers_zombies-v11", {"spawn_delay": 4}, 200),
    "kaz_aec": (f"{KAZ}:env", {"spawn_delay": 4}, 800),
    "multiwalker": ("pettingzoo/sisl/multiwalker-v10", {"terminate_on_fall": False}, 200),
    "tictactoe": ("pettingzoo/classic/tictactoe-v3", {}, 9),
    "connect_four": ("pettingzoo/classic/connect_four-v3", {}, 42),
    "rps": ("pettingzoo/classic/rps-v2", {}, 15),
    "pistonball": ("pettingzoo/butterfly/pistonball-v6", {"n_pistons": 4}, 4),
    "battle": ("magent2.environments.battle_v4:parallel_env", {"map_size": 20, "max_cycles": 9}, 9),
    "gather": ("magent2.environments.gather_v5:parallel_env", {}, 3),
    "rware": ("gym/rware:rware-tiny-2ag-v2", {"max_steps": 20}, 20),
    "lbforaging": ("gym/lbforaging:Foraging-8x8-2p-2f-v3", {}, 50),
    "cartpole": ("gym/CartPole-v1", {}, 100),
}
WITH_DEATHS = {"kaz", "kaz_aec", "multiwalker"}


def raw_steps(raw, seed):
    """A coroutine from actions to `(observations, rewards, terminations, truncations)`."""
    if isinstance(raw, AECEnv):
        raw.reset(seed=seed)
        outputs = {agent: raw.observe(agent) for agent in raw.agents}, {}, {}, {}
        while True:
            actions = yield outputs
            while raw.last(observe=False)[2:4] != (False, False):
                raw.step(None)
            assert list(actions) == [raw.agent_selection]
            raw.step(actions[raw.agent_selection])
            seen = {agent: raw.observe(agent) for agent in raw.agents}
            outputs = seen, raw.rewards, raw.terminations, raw.truncations
    elif isinstance(raw, gymnasium.Env):
        team = isinstance(raw.action_space, gymnasium.spaces.Tuple)
        names = [f"agent_{i}" for i in range(len(raw.action_space) if team else 1)]

        def named(values):
            return dict(zip(names, values if team else [values], strict=True))

        outputs = named(raw.reset(seed=seed)[0]), {}, {}, {}
        while True:
            actions = tuple((yield outputs).values())
            seen, rewards, *ends, _ = raw.step(actions if team else actions[0])
            outputs = named(seen), named(rewards), *(dict.fromkeys(names, end) for end in ends)
    else:
        outputs = raw.reset(seed=seed)[0], {}, {}, {}
        while True:
            outputs = raw.step((yield outputs))[:4]


def agents_of(env, row, flag):
    for group, names in env.group_map.items():
        for slot in row[group, flag].nonzero().flatten().tolist():
            yield names[slot], row[group][slot]


def assert_same(env, row, observations, rewards, terminations, truncations):
    present = dict(agents_of(env, row, "alive"))
    assert set(present) == set(observations)
    for name, agent in present.items():
        raw = observations[name]
        for key, value in (raw if isinstance(raw, dict) else {(): raw}).items():
            seen = agent["observation"] if key == () else agent["observation", key]
            np.testing.assert_allclose(seen.numpy(), value, rtol=1e-6)
        if rewards:
            assert agent["reward"].item() == pytest.approx(rewards[name], rel=1e-6)
            assert agent["terminated"].item() == terminations[name]
            assert agent["truncated"].item() == truncations[name]


@pytest.mark.parametrize("name", ENVS)
def test_an_env_gives_its_raw_data_and_meets_its_specs(name):
    source, options, steps = ENVS[name]
    env = make_env(source, seed=3, **options)
    rows = env.rollout(steps)[0]
    raw = raw_steps(resolve(source)(**options), seed=3)
    assert_same(env, rows[0], *next(raw))
    for row in rows:
        actions = {name: agent["action"].numpy()[()] for name, agent in agents_of(env, row, "mask")}
        assert_same(env, row["next"], *raw.send(actions))
    if name in WITH_DEATHS:
        assert not all(rows[group, "alive"].all() for group in env.group_map)
    check_env_specs(env)


@pytest.mark.parametrize("name", ENVS)
def test_an_env_trains(name, tmp_path):
    source, options, steps = ENVS[name]
    size = min(steps, 32)
    schedule = {"frames": size, "batch": Budget(size=size), "epochs": 1, "num_envs": 1}
    last = train(Config(env=source, env_kwargs=options, progress=False, **schedule), tmp_path)
    norms = [value for key, value in last.items() if key.endswith("/grad_norm")]
    assert norms
    assert all(norm > 0 for norm in norms)


GENERATED = "pettingzoo.test.example_envs.generated_agents_"
VARIANTS = [
    "parallel_v0:parallel_env",
    "parallel_cust_agentid_v0:parallel_env",
    "env_v0:env",
    "env_cust_agentid_v0:env",
    "env_action_mask_info_v0:env",
    "env_action_mask_obs_v0:env",
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_generated_agents_are_refused_for_changing_their_spaces(variant):
    with pytest.raises(ValueError, match=r"breaks its contract: .* keep a kind's spaces the same"):
        make_env(GENERATED + variant, num_envs=4, seed=0, max_agents=50)


def steady(variant):
    """Generated agents with their faults mended: three kinds, whose spaces never change."""
    module = importlib.import_module(GENERATED + variant)

    class Steady(module.parallel_env if "parallel" in variant else module.raw_env):
        def add_type(self):
            if len(self.types) == 3:
                return self.types[0]
            stream, self.np_random = self.np_random, np.random.default_rng(len(self.types))
            kind, self.np_random = super().add_type(), stream
            return kind

    return Steady(max_cycles=40)


@pytest.mark.parametrize("variant", ["parallel_v0", "env_v0"])
def test_generated_agents_with_steady_spaces_are_born_and_train(variant, tmp_path):
    options = {"max_agents": dict.fromkeys(["type0", "type1", "type2"], 30)}
    env = make_env(steady, seed=1, variant=variant, **options)
    raw = steady(variant)
    raw.reset(seed=1)
    row, births = env.reset(), 0
    for _ in range(150 if variant == "env_v0" else 39):  # the Parallel one never ends
        row = env.step(env.rand_action(row))["next"]
        if variant == "env_v0":
            while any(raw.last(observe=False)[2:4]):
                raw.step(None)
            raw.step(0)
            rewards = raw.rewards
        else:
            rewards = raw.step(dict.fromkeys(raw.agents, 0))[1]
        for group, ids in env.agent_ids(0).items():
            assert row[group, "reward"].flatten().tolist() == [rewards.get(a, 0) for a in ids]
            births += row[group, "is_init"].sum()
    assert births > 0
    check_env_specs(env)
    options |= {"env_kwargs": {"variant": variant}, "num_envs": 2, "frames": 200, "progress": False}
    assert train(Config(env=f"{__file__}:steady", **options), tmp_path)["type1/updates"] > 0
