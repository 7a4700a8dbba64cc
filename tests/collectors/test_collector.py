import pytest
import torch
from tensordict import TensorDict
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.collectors import Collector, EpisodeTracker, minibatches
from tdmarl.comm_models import Actor


def test_batches_join_up_to_torchrls_own_rollout():
    def setup():
        torch.manual_seed(0)
        env = make_env("vmas/navigation", num_envs=3, seed=0, max_steps=4)
        return env, Actor(env, "agents")

    batches = [b.clone() for b in Collector(*setup(), frames_per_batch=9, total_frames=30)]
    env, actor = setup()
    with torch.no_grad():
        expected = env.rollout(10, actor, break_when_any_done=False)
    assert [batch.shape[1] for batch in batches] == [3, 3, 3, 1]
    joined = torch.cat(batches, 1)
    assert (joined.exclude("collector") == expected).all()
    assert joined["collector", "traj_ids"][1].tolist() == [1] * 4 + [4] * 4 + [7] * 2


def test_a_batch_stays_as_it_is_when_the_next_one_comes():
    collector = Collector(make_env(Scripted, 2), frames_per_batch=6, total_frames=18)
    pairs = [(batch, batch.clone()) for batch in collector]
    assert [(batch == copy).all() for batch, copy in pairs] == [True] * 3


def test_each_episode_has_one_return_for_each_group():
    lives = [
        ("a_0", 0, 3, "truncated"),
        ("a_1", 0, 1, "terminated"),
        ("b_2", 0, 1, "terminated"),
        ("b_3", 0, 2, "terminated"),
    ]
    env = make_env(Scripted, num_envs=2, lives=lives)
    track = EpisodeTracker(env.group_map)
    episodes = torch.cat([track(b) for b in Collector(env, frames_per_batch=4, total_frames=14)])
    assert episodes["length"].tolist() == [3] * 4
    assert episodes["group_return", "a"].tolist() == [10 + 20 + 30 + 11] * 4
    assert episodes["group_return", "b"].tolist() == [12 + 13 + 23] * 4
    assert episodes["return"].tolist() == [71 + 48] * 4


@pytest.mark.parametrize(("size", "sizes"), [(4, [4, 4, 4]), (5, [6, 6]), (100, [12])])
def test_each_epoch_visits_every_whole_row_once(size, sizes):
    ids = torch.arange(12).view(3, 4)
    agents = TensorDict(id=ids[..., None].expand(3, 4, 2), batch_size=[3, 4, 2])
    served = list(minibatches(TensorDict(id=ids, g=agents, batch_size=[3, 4]), size, epochs=2))
    assert [len(minibatch) for minibatch in served] == sizes * 2
    rows = torch.cat(served)
    assert rows["id"].view(2, 12).sort().values.tolist() == [list(range(12))] * 2
    assert (rows["g", "id"] == rows["id"][:, None]).all()
