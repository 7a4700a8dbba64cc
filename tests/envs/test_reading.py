"""What a policy gets of bytes, images, positions and lists, and what an env gets of its actions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect, nudge
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Countdown, Scripted, populations

from tdmarl import UsageError, make_env
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.comm_models import Actor, Graph, SuperAgent
from tdmarl.envs import Reading
from tdmarl.trainers import Config, ReplayConfig, evaluate, export_run, load_run, train
from tdmarl.transforms import FrameStack

SMALL = {"num_envs": 2, "frames": 32, "batch": Budget(size=16), "progress": False, "hidden": [4]}
POINT = spaces.Box(-1, 1, (2,))


def features(space, value, **reading):
    """What the default encoder makes of one observation."""

    class Showing(Countdown):
        def _observe(self):
            return value

    env = make_env(lambda: Showing(space=space), reading=reading)
    torch.manual_seed(0)
    return Actor(env, "agents").observe(env.reset()["agents"])[0, 0]


@pytest.mark.parametrize(
    ("high", "reading", "expected"),
    [
        (1, {}, [1, 0]),
        (np.array([4, 0]), {}, [0.25, 0]),
        (255, {}, [1 / 255, 0]),
        (255, {"byte_max": 2}, [0.5, 0]),
        (1, {"version": 1}, [1 / 255, 0]),
    ],
)
def test_bytes_are_scaled_by_their_bounds(high, reading, expected):
    seen = features(spaces.Box(0, high, (2,), np.uint8), np.uint8([1, 0]), **reading)
    assert seen.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "reading", "channels"),
    [
        ((17, 9, 9), {}, 17),
        ((9, 9, 17), {}, 17),
        ((3, 10, 12), {}, 3),
        ((10, 12, 3), {}, 3),
        ((17, 9, 10), {"channels": "first"}, 17),
        ((17, 9, 9), {"channels": " Last"}, 9),
        ((17, 9, 9), {"version": 1}, 9),
    ],
)
def test_an_images_channels(shape, reading, channels):
    env = make_env(lambda: Countdown(space=spaces.Box(0, 1, shape)), reading=reading)
    first = next(m for m in Actor(env, "agents").modules() if isinstance(m, torch.nn.Conv2d))
    assert first.in_channels == channels


@pytest.mark.parametrize(
    ("source", "reading", "start"),
    [
        ("mpe2.simple_spread_v4:parallel_env", {}, 2),
        ("mpe2.simple_spread_v4:parallel_env", {"version": 1}, 2),
        ("vmas/simple_spread", {}, 0),
        ("vmas/simple_tag", {}, 2),
        ("vmas/simple_spread", {"position": 4}, 4),
    ],
)
def test_the_graph_channel_reads_the_position(source, reading, start):
    env = make_env(source, seed=0, reading=reading)
    group, channel = next(iter(env.group_map)), Graph(neighbours=1)
    Actor(env, group, channel=channel)
    agents = env.rollout(2)[:, 1][group]
    assert torch.equal(channel.place(agents), agents["observation"][..., start : start + 2])


def test_finding_the_position_leaves_a_scenario_as_it_was():
    envs = [make_env("vmas/navigation", 2, seed=0) for _ in range(2)]
    assert envs[0].position_start == 0
    still = envs[0].full_action_spec.zero()
    first, second = (env.rollout(3, lambda row: row.update(still)) for env in envs)
    assert (first == second).all()


def board():
    parts = {"board": spaces.Box(0, 1, (17, 9, 9), np.uint8), "text": spaces.Text(5)}
    return Countdown(space=spaces.Dict(parts))


@pytest.mark.parametrize("command", ["check", "plan"])
def test_what_was_assumed_is_printed(command, capsys):
    assert main([command, f"{__file__}:board"]) == 2
    assert "leave it out with reading.drop [text]" in capsys.readouterr().err
    main([command, f"{__file__}:board", "--reading.drop", "[text]"])
    printed = capsys.readouterr().out
    for said in ("board is divided by 1 ", "channels first"):
        assert said in printed
    assert ("no positions are known" in printed) == (command == "check")


def test_a_list_is_encoded_whatever_its_order_and_padding():
    space = spaces.Sequence(spaces.Dict({"at": POINT, "kind": spaces.Discrete(3, start=1)}))
    items = [{"at": np.float32([n / 4, -1]), "kind": n} for n in (1, 2, 3)]
    whole = features(space, items, max_entities=3)
    torch.testing.assert_close(features(space, items[::-1], max_entities=7), whole)
    assert not torch.allclose(features(space, items[:2], max_entities=3), whole)
    assert not features(space, [], max_entities=3).any()
    with pytest.raises(UsageError, match=r"3 entities, and room for 2; raise reading\.max_ent"):
        features(space, items, max_entities=2)


def test_a_graph_is_encoded_whatever_its_numbering():
    space = spaces.Graph(POINT, spaces.Discrete(2))
    nodes, edges = np.float32([[0, 1], [1, 0], [-1, 1]]), np.array([0, 1])

    def encoded(nodes, links, size):
        graph = spaces.GraphInstance(nodes, edges, np.array(links))
        return features(space, graph, max_entities=size)

    whole = encoded(nodes, [[0, 1], [1, 2]], 3)
    torch.testing.assert_close(encoded(nodes[::-1], [[2, 1], [1, 0]], 5), whole)
    assert not torch.allclose(encoded(nodes, [[1, 0], [1, 2]], 3), whole)


class Crowd(Countdown):
    """One step: 1 for saying whether any of up to four numbers is 1."""

    def __init__(self):
        super().__init__(1, spaces.Sequence(spaces.Discrete(2)))
        self.rng = np.random.default_rng(0)

    def _observe(self):
        self.last = tuple((self.rng.random(self.rng.integers(5)) < 0.3).astype(int))
        return self.last

    def step(self, action):
        right = action == any(self.last)
        seen, _, *rest = super().step(action)
        return seen, float(right), *rest


def test_a_list_is_learned_from_and_exported(tmp_path):
    options = {"frames": 512, "batch": Budget(size=64), "lr": 0.005, "hidden": [16]}
    train(Config(env=Crowd, reading=Reading(max_entities=4), **SMALL | options), tmp_path / "run")
    assert evaluate(*load_run(tmp_path / "run"), 40)["return"] == 1
    assert "agents.observation.entity_mask" in export_run(tmp_path / "run", tmp_path / "a.pt2")


def test_lists_can_be_stacked():
    env = make_env(Crowd, 2, reading={"max_entities": 4}).append_transform(FrameStack(2))
    assert collect(env, Actor(env, "agents"), 3)["agents", "action_log_prob"].isfinite().all()


def acting_in(dtype, low, high):
    return Countdown(action_space=spaces.Box(low, high, (2,), np.dtype(dtype).type))


@pytest.mark.parametrize(
    ("algo", "dtype", "low", "high"),
    [
        ("masac", "float32", 0, float(np.finfo(np.float32).max)),
        ("maddpg", "float32", float(np.finfo(np.float32).min), 0),
        ("mappo", "int64", 0, 5000),
        ("mappo", "int32", -(2**31), 2**31 - 1),
        ("mappo", "int64", 2**40, 2**41 + 1),
    ],
)
def test_wide_actions_train_within_their_bounds(algo, dtype, low, high, tmp_path):
    options = {"env_kwargs": {"dtype": dtype, "low": low, "high": high}, "minibatch": 8}
    options |= {} if algo == "mappo" else {"replay": ReplayConfig(warmup=8)}
    assert train(Config(env=acting_in, algo=algo, **SMALL, **options), tmp_path)["agents/updates"]


SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64])
LEAVES = st.one_of(
    st.builds(spaces.Box, st.integers(0, 2), st.integers(3, 200), SHAPES, DTYPES),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("xyz"), inner, min_size=1).map(spaces.Dict),
    ),
    max_leaves=4,
)


def parts(space, path=()):
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(path, space)]
    inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [pair for key, part in inner for pair in parts(part, (*path, key))]


def at(value, path):
    return at(value[path[0]], path[1:]) if path else value


class Drawn(Scripted):
    """Shows samples of a space, and asserts that each action is within its space and its mask."""

    def __init__(self, lives, sees, does):
        super().__init__(lives)
        self.sees, self.does, self.rng, self.shown = sees, does, np.random.default_rng(0), {}
        self.choices = [
            pair for pair in parts(does) if type(pair[1]) in (spaces.Discrete, spaces.MultiDiscrete)
        ]
        sees.seed(0)

    def observation_space(self, agent):
        return self.sees

    def action_space(self, agent):
        return self.does

    def _observe(self, agents):
        self.shown[self.t] = {agent: self.sees.sample() for agent in agents}
        return self.shown[self.t]

    def _infos(self, agents):
        sizes = [n for _, x in self.choices for n in np.ravel(x.nvec if x.shape else x.n)]
        self.only = {agent: self.rng.integers(sizes) for agent in agents} if sizes else {}
        return {
            agent: {
                "action_mask": np.hstack(
                    [np.arange(n) == i for n, i in zip(sizes, only, strict=True)]
                )
            }
            for agent, only in self.only.items()
        }

    def reset(self, seed=None, options=None):
        seen, _ = super().reset()
        return seen, self._infos(seen)

    def step(self, actions):
        for agent, action in actions.items() if self.choices else ():
            chosen = [np.ravel(at(action, path) - space.start) for path, space in self.choices]
            assert (np.hstack(chosen) == self.only[agent]).all()
        *outputs, _ = super().step(actions)
        return *outputs, self._infos(outputs[0])


@settings(max_examples=30)
@given(populations(), SPACES, SPACES)
def test_the_policy_sees_what_the_env_gave_and_does_what_it_allows(lives, sees, does):
    raw = Drawn(lives, sees, does)
    env = make_env(lambda: raw)
    policy = SuperAgent(Actor(env, group, hidden=[4]) for group in env.group_map)
    nudge(policy, 1)
    length = lives[0][2]
    batch = env.rollout(length, policy)[0]
    assert len(raw.received) == length
    for group, names in env.group_map.items():
        for agent, born, left, _ in (life for life in lives if life[0] in names):
            own = batch[group][:, names.index(agent)]
            assert own["mask"].tolist() == [born <= t < left for t in range(length)]
            for t in range(born, left):
                for key, space, value in (
                    ("observation", sees, raw.shown[t][agent]),
                    ("action", does, raw.received[t][agent]),
                ):
                    for path, leaf in parts(space):
                        ours = own[t][key, *map(str, path)].numpy() + getattr(leaf, "start", 0)
                        np.testing.assert_allclose(ours, at(value, path), rtol=1e-3)
