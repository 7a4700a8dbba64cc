import uuid

import hypothesis.strategies as st
import numpy as np
import pytest
from gymnasium import spaces
from helpers import collect
from hypothesis import given
from torchrl.collectors import Collector as StockCollector
from torchrl.envs import check_env_specs
from toy_envs import Scripted, Turns, number, tampered

from tdmarl import make_env
from tdmarl.collectors import EpisodeTracker


@st.composite
def schedules(draw):
    """Lives of two kinds of agent, some of whom return. `a_0` keeps the episode going."""
    length = draw(st.integers(1, 10))
    how = st.sampled_from(["terminated", "truncated", "both", "vanished"])
    lives = [("a_0", 0, length, draw(how)), ("b_9", 0, 1, draw(how))]
    for agent in ["a_1", "a_2", "a_3", "b_4", "b_5"]:
        steps = sorted(draw(st.sets(st.integers(0, length), max_size=4)))
        lives += [(agent, *span, draw(how)) for span in zip(steps[::2], steps[1::2], strict=False)]
    return lives


@given(schedules(), st.sampled_from(["roster", "pooled", "no roster"]))
def test_any_schedule_of_births_and_deaths_gives_the_raw_envs_data(lives, mode):
    length = lives[0][2]
    peaks = {
        group: max(
            sum(a[0] == group and born <= t <= left for a, born, left, _ in lives)
            for t in range(length + 1)
        )
        for group in "ab"
    }
    options = {"max_agents": None if mode == "roster" else peaks, "roster": mode != "no roster"}
    env = make_env(Scripted, num_envs=2, lives=lives, **options)
    batch = collect(env, None, 2 * length)
    for rows in batch.reshape(4, length):
        slots = {}
        for t, row in enumerate([rows[0], *rows["next"]]):
            assert row["done"].item() == (t == length)
            here = {a: life for a, *life in lives if life[0] <= t <= life[1]}
            for group in "ab":
                agents = row[group]
                assert not agents.exclude("action")[~agents["alive"]].any()
                seated = {
                    f"{group}_{int(agents['observation'][slot, 1])}": slot
                    for slot in agents["alive"].nonzero().flatten().tolist()
                }
                assert set(seated) == {a for a in here if a[0] == group}
                for name, slot in seated.items():
                    agent, (born, left, how) = agents[slot], here[name]
                    assert slots.setdefault((name, born), slot) == slot
                    assert agent["observation"][0] == t
                    assert (agent["is_init"], agent["mask"]) == (t == born, t < left)
                    assert agent["terminated"] == (t == left and how != "truncated")
                    assert agent["truncated"] == (t == left and how in ("truncated", "both"))
                    assert t == 0 or agent["reward"] == 10 * t + number(name)
    total = sum(
        10 * t + number(a) for a, born, left, _ in lives for t in range(max(born, 1), left + 1)
    )
    assert EpisodeTracker("ab")(batch)["return"].tolist() == [total] * 4


RELAY = [("car_0", 0, 6, "truncated"), ("car_1", 0, 3, "terminated"), ("car_2", 4, 6, "truncated")]


def test_a_slot_freed_at_step_3_is_taken_at_step_4():
    env = make_env(Scripted, max_agents=2, lives=RELAY, roster=False)
    check_env_specs(env)
    assert env.rollout(4)["next", "car", "observation"][0, :, 1, 1].tolist() == [1, 1, 1, 2]
    assert env.agent_ids(0) == {"car": ["car_0", "car_2"]}


def test_too_many_agents_is_an_error():
    env = make_env(Scripted, max_agents=2, lives=[*RELAY, ("car_3", 3, 5, "both")], roster=False)
    message = (
        "group 'car' has 2 slots, but 3 agents are present at step 3 of env 0; raise max_agents"
    )
    with pytest.raises(ValueError, match=message):
        env.rollout(9)


@pytest.mark.parametrize(
    "name",
    [
        lambda i: i,
        lambda i: ("car", i),
        lambda i: str(uuid.UUID(int=7**44 * (i + 1))),
        "flow.{}".format,
    ],
    ids=["int", "tuple", "uuid", "dotted"],
)
def test_ids_of_any_form_share_a_group(name, monkeypatch):
    monkeypatch.setattr("toy_envs.number", lambda agent: 0)
    lives = [(name(i), *life[1:]) for i, life in enumerate(RELAY)]
    env = make_env(Scripted, max_agents=2, lives=lives, roster=False)
    (group,) = env.group_map
    assert env.rollout(9)[group, "mask"].sum() == 6 + 3 + 2


def test_a_kind_that_comes_later_is_named_in_max_agents():
    options = {"lives": [*RELAY, ("bus_5", 2, 4, "both")], "roster": False}
    options["action_spaces"] = {"bus_0": spaces.Discrete(4), "bus_5": spaces.Discrete(4)}
    with pytest.raises(ValueError, match="give max_agents by group, with an entry for 'bus'"):
        make_env(Scripted, max_agents=2, **options).rollout(9)
    rows = make_env(Scripted, max_agents={"car": 2, "bus": 1}, **options).rollout(9)
    assert rows["bus", "mask"].flatten().int().tolist() == [0, 0, 1, 1, 0, 0]


def test_an_env_without_a_roster_needs_max_agents():
    with pytest.raises(ValueError, match="no possible_agents; set max_agents"):
        make_env(Scripted, roster=False)


def test_the_stock_collector_returns_whole_episodes_despite_deaths():
    env = make_env(Scripted, num_envs=2, lives=RELAY)
    collector = StockCollector(env, frames_per_batch=8, total_frames=48, trajs_per_batch=3)
    batch = next(iter(collector))
    assert batch["next", "done"][..., 0].int().tolist() == [[0, 0, 0, 0, 0, 1]] * 3
    assert batch["car", "observation"][:, :, 0, 0].tolist() == [[0, 1, 2, 3, 4, 5]] * 3


def test_in_turns_one_agent_acts_and_all_are_rewarded():
    env = make_env(Turns, order=["a_0", "a_1", "a_2", "a_0", "a_2"], deaths={3: "a_1"})
    rows = env.rollout(9)[0]
    assert rows["a", "mask"].int().argmax(-1).tolist() == [0, 1, 2, 0, 2]
    assert rows["a", "mask"].sum() == 5
    assert rows["next", "a", "reward"][:, 1, 0].tolist() == [100, 1, 100, 0, 0]
    assert rows["next", "a", "terminated"][:, 1, 0].int().tolist() == [0, 0, 1, 0, 0]
    check_env_specs(env)


def test_a_parallel_agent_without_an_observation_waits():
    def every_fifth(t, outputs):
        if t % 5:
            del outputs[0]["a_1"]

    class Slow(type(tampered(every_fifth))):
        def step(self, actions):
            assert ("a_1" in actions) == (self.t % 5 == 0)
            return super().step({"a_1": 0} | actions)

    rows = make_env(Slow, lives=[(a, 0, 10, "truncated") for a in ("a_0", "a_1")]).rollout(99)[0]
    assert (len(rows), rows["a", "mask"].sum()) == (10, 12)
    assert rows["a", "observation"][:, 1, 0].tolist() == [0] * 5 + [5] * 5
    assert rows["a", "alive"].all()


def test_chosen_info_keys_are_kept_and_others_ignored():
    def inform(t, outputs):
        outputs[4].update(common={"x": 1}, a_0={"text": "hi", "deep": {"odd": t} if t % 2 else {}})
        outputs[4]["a_0"]["position"] = [t, -t]
        outputs[0]["common"] = "not an agent"

    env = make_env(lambda: tampered(inform), info_keys={"deep.odd": [], "position": [2]})
    info = env.rollout(9)["next", "a", "info"][0, :, 0]
    assert info["deep", "odd"].tolist() == [1, 0, 3, 0]
    assert info["position"][-1].tolist() == [4, -4]
    check_env_specs(env)
    with pytest.raises(ValueError, match="the info 'text' of 'a_0' at step 1 of env 0 is 'hi'"):
        make_env(lambda: tampered(inform), info_keys=["text"]).rollout(2)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (0, np.zeros(3), r"observation of 'a_1' at step 1 of env 0 has shape \(3,\)"),
        (0, "text", "observation of 'a_1' at step 1 of env 0 doesn't fit"),
        (1, "text", "reward of 'a_1' at step 1 of env 0 is"),
    ],
)
def test_a_broken_contract_is_named(part, value, message):
    env = make_env(lambda: tampered(lambda t, outputs: outputs[part].update(a_1=value)))
    with pytest.raises(ValueError, match=f"breaks its contract: the {message}"):
        env.rollout(2)


class MaskInInfo(Scripted):
    def __init__(self, later, first=(0, 1), **options):
        super().__init__(**options)
        self.first, self.later = first, later

    def reset(self, seed=None, options=None):
        return super().reset()[0], {agent: {"action_mask": self.first} for agent in self.agents}

    def step(self, actions):
        *outputs, infos = super().step(actions)
        return *outputs, {agent: {"action_mask": self.later} for agent in infos}


def test_an_acting_agent_with_no_legal_action_is_named():
    with pytest.raises(ValueError, match="'a_0' at step 1 of env 0 must act, but its action mask"):
        make_env(MaskInInfo, later=[0, 0]).rollout(2)


def test_random_actions_respect_a_multidiscrete_mask():
    space, mask = spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1]))
    action_spaces = {"a_0": space, "a_1": space}
    env = make_env(MaskInInfo, 8, first=mask, later=np.hstack(mask), action_spaces=action_spaces)
    assert env.rollout(4)["a", "action"][:, :, 0].flatten(0, 1).unique(dim=0).tolist() == [
        [1, 0],
        [1, 2],
    ]
