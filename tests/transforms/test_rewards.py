import pytest
import torch
from helpers import collect
from tensordict import TensorDict
from torchrl.envs import Compose
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.trainers import evaluate
from tdmarl.transforms import (
    ClipReward,
    EpisodeReturns,
    NormalizeObservation,
    NormalizeReward,
    ShareReward,
)

RELAY = [("a_0", 0, 4, "truncated"), ("a_1", 0, 1, "terminated"), ("a_2", 2, 4, "truncated")]


def group(rewards, alive):
    return TensorDict(reward=torch.tensor(rewards)[:, None], alive=alive, batch_size=[len(alive)])


@pytest.mark.parametrize("garbage", [3.0, torch.nan])
@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ({"reduction": "sum", "across_groups": False}, [3, 3, 0], [9]),
        ({"reduction": "mean", "across_groups": False}, [1.5, 1.5, 0], [9]),
        ({"reduction": "sum"}, [12, 12, 0], [12]),
        ({"reduction": "mean", "own_weight": 0.25}, [3.25, 3.5, 0], [5.25]),
        ({"reduction": "sum", "groups": "a"}, [3, 3, 0], [9]),
    ],
)
def test_only_agents_that_are_there_share(options, a, b, garbage):
    groups = {"a": group([1, 2, garbage], [True, True, False]), "b": group([9.0], [True])}
    following = ShareReward(**options)(TensorDict(next=groups))["next"]
    assert following["a", "reward"].flatten().tolist() == a
    assert following["b", "reward"].flatten().tolist() == b


def test_returns_are_of_the_envs_own_rewards_and_never_cross_lives():
    chain = Compose(ShareReward(), ClipReward(-25, 25), EpisodeReturns())
    env = make_env(Scripted, max_agents=2, lives=RELAY).append_transform(chain)
    following = collect(env, None, 5)["next"][0]
    assert following["a", "reward"][:, 0, 0].tolist() == [21, 25, 25, 25, 21]
    assert following["a", "episode_return"][:, 1, 0].tolist() == [11, 22, 54, 96, 11]
    assert following["team_return"].flatten().tolist() == [21, 63, 125, 207, 21]
    assert evaluate(env, None, 2)["return"] == 207


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 1e9])
def test_observations_are_standardised_over_the_agents_that_are_there(garbage):
    batch = collect(make_env(Scripted, 2, lives=RELAY), None, 6)
    there = batch["a", "alive"]
    seen = batch["a", "observation"][there]
    batch["a", "observation"][~there] = garbage
    normalize = NormalizeObservation()
    for part in batch.split(2, 1):
        normalize.update(part)
    result = normalize(batch)["a", "observation"]
    torch.testing.assert_close(result[there], (seen - seen.mean(0)) / seen.std(0, correction=0))
    assert not result[~there].any()


def test_rewards_are_scaled_by_the_spread_of_each_lifes_discounted_return():
    batch = collect(make_env(Scripted, max_agents=2, lives=RELAY), None, 4)
    normalize = NormalizeReward(gamma=0.5)
    normalize.update(batch)
    spread = torch.tensor([10, 25, 42.5, 61.25, 11, 22, 43, 63.5]).std(correction=0)
    following = normalize(batch)["next", "a"]
    torch.testing.assert_close(following["reward"], following["env_reward"] / spread)


def test_statistics_are_saved_and_stay_as_they_are_during_evaluation(tmp_path):
    def normalised():
        return make_env(Scripted).append_transform(
            Compose(NormalizeObservation(), NormalizeReward())
        )

    env, other = normalised(), normalised()
    env.rollout(3)
    torch.save(env.state_dict(), tmp_path / "env.pt")
    evaluate(env, None, 3)
    other.load_state_dict(torch.load(tmp_path / "env.pt", weights_only=True))
    ours, theirs = (e.rollout(4)["next"] for e in (env, other))
    assert (ours == theirs).all()
    assert not (ours == normalised().rollout(4)["next"]).all()
