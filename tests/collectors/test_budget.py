import pytest
import torch
from helpers import HostReads
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Countdown, Scripted, populations, team

from tdmarl import make_env
from tdmarl.collectors import Budget, Collector, EpisodeTracker
from tdmarl.transforms import ActEvery


def batches(env, frames, **budget):
    return [b.clone() for b in Collector(env, budget=Budget(**budget), total_frames=frames)]


def test_an_agent_that_waits_is_not_counted():
    env = make_env(Scripted, lives=team(a=1, b=1)).append_transform(ActEvery("b", 5))
    first, _ = batches(env, 20, size=12, unit="agent_steps")
    assert first.numel() == 10
    assert (first["a", "mask"].sum(), first["b", "mask"].sum()) == (10, 2)


def test_in_lockstep_collection_goes_on_until_every_group_has_its_minimum():
    (batch,) = batches(make_env(Scripted, 4, lives=team(a=4, b=1)), 1000, min_per_group=1000)
    assert (batch["a", "mask"].sum(), batch["b", "mask"].sum()) == (4000, 1000)


def test_out_of_lockstep_each_group_fills_its_own_batch():
    env = make_env(Scripted, lives=team(a=2, b=1, c=1))
    budget = Budget(min_per_group={"a": 4, "b": 3, "c": 5}, lockstep=False, together=[["b", "c"]])
    collector = Collector(env, budget=budget, total_frames=7)
    seen = [(batch.numel(), collector.waiting) for batch in collector]
    assert seen == [(2, ["b", "c"]), (2, ["b", "c"]), (1, ["a"]), (1, ["b", "c"]), (1, [])]


@settings(max_examples=25)
@given(populations(), st.integers(1, 3), st.integers(1, 60), st.none() | st.integers(1, 20))
def test_a_budget_overshoots_by_less_than_a_step_and_loses_nothing(lives, envs, size, minimum):
    env = make_env(Scripted, envs, lives=lives)
    parts = batches(env, 90, size=size, unit="agent_steps", min_per_group=minimum)

    def is_enough(rows):
        counts = [int(rows[group, "mask"].sum()) for group in env.group_map]
        return sum(counts) >= size and min(counts) >= (minimum or 0)

    assert all(is_enough(part) for part in parts[:-1])
    assert not any(is_enough(part[:, :-1]) for part in parts)
    (whole,) = batches(make_env(Scripted, envs, lives=lives), 90, size=90)
    assert torch.equal(torch.cat(parts, 1)["a", "observation"], whole["a", "observation"])


@pytest.mark.parametrize(("size", "lengths"), [(1, [9]), (2, [1, 9]), (4, [1, 1, 1, 9])])
def test_every_episode_that_starts_is_played_to_its_end(size, lengths):
    made = []

    def make():
        made.append(Scripted([("a_0", 0, 1 if made else 9, "terminated")]))
        return made[-1]

    track = EpisodeTracker(["a"])
    parts = batches(make_env(make, 2), 2 * sum(lengths), size=size, unit="episodes")
    assert [sorted(track(part)["length"].tolist()) for part in parts] == [lengths] * 2
    assert [part["a", "mask"].sum() for part in parts] == [sum(lengths)] * 2
    assert sum(len(raw.received) for raw in made) == 2 * sum(lengths)  # no step is wasted


def test_whole_episodes_do_not_favour_short_ones():
    # At random, a prisoner announces with the chance 1/2 each day, for up to 6 days.
    env, track = make_env("tdmarl/switch_riddle", 64, seed=0), EpisodeTracker(["agents"])
    episodes = [track(part) for part in batches(env, 12_000, size=100, unit="episodes")]
    assert {len(part) for part in episodes} == {100}
    assert torch.cat(episodes)["length"].double().mean() == pytest.approx(2 - 2**-5, abs=0.05)


def test_a_batch_can_go_early_when_an_episode_ends():
    parts = batches(make_env(Countdown, length=7), 14, size=3, until_episode_end=True)
    assert [part.numel() for part in parts] == [3, 3, 1, 3, 3, 1]


def test_a_group_that_never_acts_hits_the_limit():
    env = make_env(Scripted, lives=[("a_0", 0, 5000, "truncated"), ("b_1", 4000, 5000, "both")])
    with pytest.raises(ValueError, match="group 'b' has 0 of its 5 agent steps after 1,000 env"):
        batches(env, -1, min_per_group=5)


def test_an_episode_that_never_ends_hits_the_limit():
    with pytest.raises(ValueError, match=r"hasn't ended after 50 env steps.*time limit"):
        batches(make_env(Countdown, length=99), -1, unit="episodes", max_env_steps=50)


def test_counting_agent_steps_reads_the_device_a_few_times_per_batch():
    env = make_env("tdmarl/traffic_junction", 8, seed=0)
    with HostReads() as reads:
        batch = next(iter(Collector(env, budget=Budget(size=4000, unit="agent_steps"))))
    assert 0 < reads.seen.count("tolist") < 15 < batch.shape[1] / 5


def test_a_misspelt_group_is_named():
    with pytest.raises(ValueError, match="'cars'; did you mean 'car'"):
        batches(make_env("tdmarl/traffic_junction"), 1, min_per_group={"cars": 3})
