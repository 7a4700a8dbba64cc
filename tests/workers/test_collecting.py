import functools
import os
import signal

import pytest
import torch
from helpers import collect, nudge
from toy_envs import Countdown, Fragile, Scripted, tampered

from tdmarl import keys, make_env
from tdmarl.collectors import Budget, Collector, EpisodeTracker, WorkerCollector
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss
from tdmarl.transforms import NormalizeObservation

LIVES = [("a_0", 0, 6, "truncated"), ("a_1", 0, 2, "terminated"), ("b_2", 3, 5, "terminated")]
SCRIPTED = functools.partial(make_env, lambda: Scripted(LIVES))
BUDGETS = {
    "steps": Budget(size=20),
    "agent steps": Budget(size=41, unit="agent_steps"),
    "minimum": Budget(min_per_group={"b": 9}),
    "episodes": Budget(size=7, unit="episodes"),
    "own batches": Budget(size=16, unit="agent_steps", lockstep=False),
    "until the end": Budget(size=20, until_episode_end=True),
}
both_modes = pytest.mark.parametrize("sync", [True, False], ids=["sync", "async"])


def batches(collector):
    try:
        return [(batch.clone(), collector.waiting) for batch in collector]
    finally:
        collector.shutdown()


def counts(batch):
    acting = (int(batch[group, "mask"].sum()) for group in "ab")
    return int(batch["next", "done"].sum()), *acting


@pytest.mark.parametrize("name", BUDGETS)
def test_in_sync_a_batch_holds_what_it_does_in_one_process(name):
    options = {"budget": BUDGETS[name], "total_frames": 110}
    alone = batches(Collector(SCRIPTED(num_envs=5), **options))
    shared = batches(WorkerCollector(SCRIPTED, workers=2, num_envs=5, **options))
    assert [(counts(b), w) for b, w in shared] == [(counts(b), w) for b, w in alone]
    if name != "episodes":
        for (ours, _), (theirs, _) in zip(shared, alone, strict=True):
            wanted = theirs.exclude(("a", "action"), ("b", "action"))
            assert (ours.select(*wanted.keys(True, True)) == wanted).all()


@pytest.mark.parametrize("name", BUDGETS)
def test_without_sync_each_batch_meets_the_budget(name):
    options = {"num_envs": 4, "budget": BUDGETS[name], "total_frames": 200}
    got = batches(WorkerCollector(SCRIPTED, workers=2, sync=False, **options))
    track, since_b = EpisodeTracker(), 0
    for batch, waiting in got[:-1]:
        episodes, a, b = counts(batch)
        since_b += b
        assert track(batch)["length"].tolist() == [6] * episodes
        assert {
            "steps": batch.numel() == 20,
            "agent steps": 41 <= a + b < 41 + 2 * 2,
            "minimum": 9 <= b < 9 + 2,
            "episodes": episodes == 7,
            "own batches": ("b" in waiting) == (since_b < 16),
            "until the end": not batch["next", "done"][:, :-1].any(),
        }[name]
        since_b *= "b" in waiting
    assert name == "episodes" or sum(batch.numel() for batch, _ in got) == 200


@both_modes
def test_a_batch_is_played_by_the_weights_of_its_version_with_unbroken_memory(sync):
    create = functools.partial(make_env, "tdmarl/goal_swap")
    actor, versions = Actor(create(), "agents", hidden=[8], memory="gru"), []
    workers = {"workers": 2, "sync": sync}
    collector = WorkerCollector(create, actor, **workers, num_envs=4, frames_per_batch=16)
    old, ends = Actor(create(), "agents", hidden=[8], memory="gru"), {}
    for number, batch in zip(range(6), collector, strict=False):
        versions.append({key: x.clone() for key, x in actor.state_dict().items()})
        (version,) = batch[keys.POLICY_VERSION].unique().tolist()
        assert version == number - (0 if sync else batch[keys.POLICY_LAG][0, 0])
        old.load_state_dict(versions[version])
        log_prob = old.get_dist(batch.copy()).log_prob(batch["agents", "action"])
        torch.testing.assert_close(log_prob, batch["agents", "action_log_prob"])
        env = int(batch["collector", "env_ids"][0, 0])
        if env in ends:
            goes_on = ~batch["agents", "is_init"][:, 0, 0, 0]
            assert (batch["agents", "memory"][:, 0][goes_on] == ends[env][goes_on]).all()
        ends[env] = batch["agents", "next_memory"][:, -1]
        nudge(actor, 0.5)
    collector.shutdown()
    first, *_, last = batch["agents", "observation"]
    assert not torch.equal(first, last)


def test_a_worker_lost_in_a_later_round_leaves_no_row_behind(tmp_path):
    def die_once(step, outputs):
        if step == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)

    create = functools.partial(make_env, lambda: tampered(die_once, lives=LIVES))
    options = {"budget": BUDGETS["minimum"], "total_frames": 60, "num_envs": 3}
    with pytest.warns(match="a new one takes its place"):
        got = batches(WorkerCollector(create, workers=1, **options))
    options["create_env"] = SCRIPTED
    wanted = batches(WorkerCollector(workers=1, **options))
    assert [counts(batch) for batch, _ in got] == [counts(batch) for batch, _ in wanted]
    assert got[0][0]["collector", "env_ids"][:, 0].tolist() == [3, 4, 5]


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_a_slow_worker_keeps_the_lag_within_its_limit(limit, tmp_path):
    create = functools.partial(make_env, lambda: Fragile(tmp_path, "slow", pause=0.002))
    workers = {"workers": 3, "sync": False, "max_lag": limit}
    got = batches(WorkerCollector(create, **workers, frames_per_batch=4, total_frames=80))
    assert max(int(batch[keys.POLICY_LAG].max()) for batch, _ in got) == limit
    assert {int(batch["collector", "env_ids"][0, 0]) for batch, _ in got} == {0, 1, 2}


@both_modes
def test_the_learners_normaliser_has_all_workers_observations(sync):
    def create(num_envs, seed):
        return make_env(lambda: Countdown(99), num_envs).append_transform(NormalizeObservation())

    workers = {"workers": 2, "sync": sync}
    options = {"num_envs": 3, "frames_per_batch": 6, "total_frames": 36}
    collector = WorkerCollector(create, **workers, **options)
    ids = torch.cat([batch["collector", "env_ids"].flatten() for batch, _ in batches(collector)])
    seen = torch.cat([torch.arange(steps + 1.0) for steps in ids.bincount() if steps])
    (moments,) = collector.env.transform.moments.values()
    assert moments.count == len(seen)
    torch.testing.assert_close(moments.mean[0], seen.mean())
    torch.testing.assert_close(moments.variance[0], seen.var(correction=0))


@pytest.mark.parametrize("lmbda", [1, 0.9])
def test_a_batch_with_a_lag_gets_vtrace_which_is_gae_if_the_weights_are_the_same(lmbda):
    env = make_env("tdmarl/traffic_junction", num_envs=4, seed=0)
    actor = Actor(env, "car", memory="gru")
    critic = Critic(env, "car", normalize=False)
    loss = MAPPOLoss(actor, critic, "car", lmbda=lmbda, normalize_advantage="none")
    batch = collect(env, actor, 25)
    late = batch.clone().set(keys.POLICY_LAG, torch.ones(batch.shape, dtype=torch.long))
    plain = loss.compute_advantages(batch)["car", "advantage"]
    torch.testing.assert_close(loss.compute_advantages(late.clone())["car", "advantage"], plain)
    nudge(actor)
    acts = batch["car", "mask"][:, -1]
    log_prob = actor.get_dist(batch.copy()).log_prob(batch["car", "action"])
    weight = (log_prob - batch["car", "action_log_prob"]).exp().clamp(max=4)[:, -1][acts]
    last = loss.compute_advantages(late)["car", "advantage"][:, -1, :, 0][acts]
    torch.testing.assert_close(last, weight * plain[:, -1, :, 0][acts])
    assert weight.min() < 0.99 < 1.01 < weight.max()
    assert loss(late)["kl"] < 1e-6


@pytest.mark.parametrize("centre", ["agent", "group"])
@pytest.mark.parametrize("offset", [0, 50, -50])
def test_an_error_of_the_critic_does_not_steer_a_batch_with_a_lag(centre, offset):
    """Two actions were even, and now have 0.8 and 0.2. They pay 3 and 1, so 2.6 on average."""
    env = make_env("tdmarl/two_step", num_envs=2, seed=0)
    actor, critic = Actor(env, "agents"), Critic(env, "agents", normalize=False)
    actor.net.layers[-1].weight.data.zero_()
    actor.net.layers[-1].bias.data.copy_(torch.tensor([0.8, 0.2]).log())
    batch = collect(env, actor, 1).set(keys.POLICY_LAG, torch.ones(2, 1, dtype=torch.long))
    batch["agents", "action"][:] = torch.tensor([0, 1]).view(2, 1, 1)
    batch["agents", "action_log_prob"][:] = torch.tensor(0.5).log()
    batch["next", "agents", "reward"][:] = torch.tensor([3.0, 1.0]).view(2, 1, 1, 1) + offset
    options = {"gamma": 0, "value_start": False, "normalize_advantage": centre}
    for parameter in critic.parameters():
        parameter.data.zero_()
    MAPPOLoss(actor, critic, "agents", **options).compute_advantages(batch)
    expected = torch.tensor([1.6 * (3 - 2.6), 0.4 * (1 - 2.6)]).view(2, 1, 1, 1).expand(2, 1, 2, 1)
    torch.testing.assert_close(batch["agents", "advantage"], expected, atol=1e-4, rtol=0)
