import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tensordict import TensorDict
from toy_envs import Recall, Scripted, Turns

from tdmarl import make_env
from tdmarl.collectors import Budget, Collector, Replay
from tdmarl.comm_models import QActor, burn_in
from tdmarl.data._priorities import SumTree


def numbered(start, steps, envs=2):
    """Rows of two agents that observe `100 * env + step`. The second agent isn't there."""
    number = 100 * torch.arange(envs)[:, None] + torch.arange(start, start + steps)
    agents = {
        "observation": number[..., None].expand(envs, steps, 2),
        "image": torch.zeros(envs, steps, 2, 4, 4, 3, dtype=torch.uint8),
        "alive": torch.tensor([True, False]).expand(envs, steps, 2),
    }
    row = TensorDict({"a": TensorDict(agents, [envs, steps, 2])}, [envs, steps])
    return row.set("next", row.copy())


def seen(windows):
    return windows["a", "observation"][..., 0]


def filled(env, policy, frames, **options):
    replay = Replay(1000, **options)
    for batch in Collector(env, policy, frames_per_batch=8, total_frames=frames):
        replay.extend(batch)
    return replay


@pytest.mark.parametrize("on_disk", [False, True])
def test_windows_follow_one_env_across_batches_and_round_the_buffer(on_disk, tmp_path, capfd):
    replay = Replay(14, directory=tmp_path if on_disk else None)
    for start in range(0, 12, 3):
        replay.extend(numbered(start, 3))
    windows = replay.sample(400, n_steps=3)
    assert set(seen(windows)[:, 0].tolist()) == {e + t for e in (0, 100) for t in range(5, 12)}
    ahead = seen(windows)[:, :1] + torch.arange(3)
    real = ~windows["idle"].squeeze(-1)
    assert real.equal(ahead % 100 < 12)
    assert seen(windows)[real].equal(ahead[real])
    assert windows["priority_weight"].squeeze(-1).unique(dim=0).tolist() == [[1, 0, 0]]
    assert windows["a", "image"].dtype == torch.uint8
    assert any(tmp_path.rglob("*.memmap")) == on_disk
    assert capfd.readouterr() == ("", "")


def test_a_batch_larger_than_the_buffer_leaves_its_end():
    replay = Replay(4)
    replay.extend(numbered(0, 9))
    assert set(seen(replay.sample(100)).flatten().tolist()) == {7, 8, 107, 108}


def test_a_sample_in_agent_steps_counts_those_that_act():
    replay = filled(make_env(Scripted, num_envs=2), None, 64)
    assert replay.totals(["a"]) == (len(replay), 1.5 * len(replay))
    assert replay.sample(50, unit="agent_steps")["a", "mask"].sum() in (50, 51)


def test_idle_rows_are_never_trained_on():
    replay, env = Replay(100), make_env(Scripted, num_envs=4)
    replay.extend(next(iter(Collector(env, budget=Budget(size=1, unit="episodes")))))
    windows = replay.sample(64)
    assert windows.shape == (64, 1)
    assert windows["a", "mask"].any(-1).all()


def test_a_window_reaches_the_next_turn():
    env = make_env(Turns, order=("a_0", "a_1", "a_1", "a_1", "a_0", "a_1"))
    assert filled(env, None, 16).sample(5).shape == (5, 4)


def test_burn_in_gives_the_memory_that_acting_had():
    env = make_env(Recall, num_envs=2, seed=0)
    actor = QActor(env, "agents", memory="lstm")
    windows = filled(env, actor, 64).sample(60, sequence_length=3, burn_in=2)
    stored = windows["agents", "memory", "actor"][:, 2].clone()
    windows["agents", "memory", "actor"][:, 1:] = 9
    rest = burn_in([actor], windows, 2)
    goes_on = ~rest["agents", "is_init"][:, 0, 0, 0]
    assert rest.shape[1] == 3
    assert stored[goes_on].any()
    torch.testing.assert_close(rest["agents", "memory", "actor"][goes_on, 0], stored[goes_on])


def prioritised():
    """Row `t` has the error `t + 1`, and garbage in its empty slot."""
    replay = Replay(8, alpha=0.5, beta=0.4)
    replay.extend(numbered(0, 6, envs=1))
    windows = replay.sample(200)
    error = torch.stack([seen(windows) + 1.0, torch.full((200, 1), torch.nan)], -1)
    windows["a", "td_error"] = error[..., None]
    replay.update_priority(windows)
    return replay


def test_draws_match_their_probabilities():
    windows = prioritised().sample(60_000)
    priorities = np.arange(1, 7) ** 0.5
    expected = 60_000 * priorities / priorities.sum()
    assert chisquare(seen(windows).flatten().bincount(), expected).pvalue > 0.01
    weights = (seen(windows) + 1.0) ** (-0.5 * 0.4)
    torch.testing.assert_close(windows["priority_weight"][..., 0], weights, atol=1e-4, rtol=0)


def test_a_new_row_gets_the_highest_priority():
    replay = prioritised()
    replay.extend(numbered(6, 3, envs=1))  # the last replaces row 0
    counts = seen(replay.sample(60_000)).flatten().bincount()
    priorities = np.array([2, 3, 4, 5, 6, 6, 6, 6]) ** 0.5
    assert counts[0] == 0
    assert chisquare(counts[1:], 60_000 * priorities / priorities.sum()).pvalue > 0.01


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_the_tree_equals_a_running_sum(size, seed):
    rng, tree, weights = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for _ in range(3):
        index = rng.permutation(size)[:40]
        weights[index] = rng.integers(1, 9, len(index))
        tree.set(index, weights[index])
    shares = np.append(rng.random(50), [0, np.nextafter(1, 0)])
    expected = np.searchsorted(weights.cumsum() / weights.sum(), shares, side="right")
    assert tree.find(shares).tolist() == expected.tolist()


def test_misuse_is_named():
    replay = Replay(10, alpha=0.6)
    with pytest.raises(ValueError, match="empty; extend it first"):
        replay.sample(1)
    replay.extend(numbered(0, 2))
    with pytest.raises(ValueError, match="doesn't follow"):
        replay.extend(numbered(2, 2, envs=3))
    with pytest.raises(ValueError, match="call the loss on it first"):
        replay.update_priority(replay.sample(1))
