import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect, gradients
from torchrl.envs import check_env_specs
from toy_envs import Matching, Scripted

from tdmarl import make_env
from tdmarl.collectors import Budget
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers import Config, evaluate, load_run, train
from tdmarl.transforms import AddAgentIndex, AsSuperAgent, MergeGroups, Regroup, SplitGroup


def joined(small, large):
    action_spaces = {"a_0": small, "a_1": large}
    return make_env(Scripted, 32, groups={"a": ["a_0", "a_1"]}, action_spaces=action_spaces)


@pytest.mark.parametrize("learner", [True, False])
def test_the_padding_of_joined_choices_is_never_sampled(learner):
    env = joined(spaces.Discrete(3), spaces.Discrete(5))
    check_env_specs(env)
    actions = env.rollout(2, Actor(env, "a") if learner else None)["a", "action"]
    assert actions[..., 0].unique().tolist() == [0, 1, 2]
    assert actions[..., 1].unique().tolist() == [0, 1, 2, 3, 4]


def test_the_padding_of_joined_boxes_is_zero_and_has_no_probability():
    env = joined(spaces.Box(2, 3, (1,)), spaces.Box(-1, 1, (2,)))
    actor = Actor(env, "a")
    batch = collect(env, actor, 2)  # the env checks the actions that it receives
    assert not batch["a", "action"][..., 0, 1].any()
    moved = batch["a", "raw_action"] + torch.tensor([[0, 5], [0, 0]])
    assert torch.equal(actor.get_dist(batch).log_prob(moved), batch["a", "action_log_prob"])


def test_a_joined_group_learns(tmp_path):
    options = {"frames": 3072, "batch": Budget(size=256), "minibatch": 64, "progress": False}
    train(
        Config(env="toy_envs:Matching", groups={"all": list(Matching.SIZES)}, **options), tmp_path
    )
    assert evaluate(*load_run(tmp_path))["all/return"] == 3


def test_merged_observations_are_padded_at_the_end():
    plain = make_env("vmas/simple_tag", seed=0).reset()
    env = make_env("vmas/simple_tag", seed=0).append_transform(MergeGroups(["agents", "adversary"]))
    merged = env.reset()["agents", "observation"]
    assert env.group_map["agents"][:2] == ["agent_0", "adversary_0"]
    assert torch.equal(merged[:, 1:], plain["adversary", "observation"])
    assert torch.equal(merged[:, :1, :14], plain["agents", "observation"])
    assert not merged[:, :1, 14:].any()


def test_actions_find_their_way_back_to_their_agents():
    lives = [(f"a_{i}", 0, 9, "truncated") for i in range(3)]
    action_spaces = {life[0]: spaces.Discrete(9) for life in lives}
    env = make_env(Scripted, lives=lives, action_spaces=action_spaces)
    env = env.append_transform(Regroup({"a": ["a_2"], "b": ["a_1", "a_0"]}))
    row = (
        env.reset()
        .set(("a", "action"), torch.tensor([[7]]))
        .set(("b", "action"), torch.tensor([[5, 3]]))
    )
    row = env.step(row)
    assert env.raw_envs[0].received == [{"a_0": 3, "a_1": 5, "a_2": 7}]
    assert row["next", "b", "reward"].flatten().tolist() == [11, 10]
    assert row["a", "action"].tolist() == [[7]]


def test_what_cannot_be_regrouped_is_named():
    with pytest.raises(ValueError, match="differ in type or number of dimensions"):
        joined(spaces.Discrete(3), spaces.Box(-1, 1, (2,))).rollout(2)
    with pytest.raises(ValueError, match="list each slot once"):
        make_env(Scripted).append_transform(SplitGroup("a", {"x": [0], "y": [0]}))


def test_the_index_is_zero_in_an_empty_slot_and_nests_beside_other_spaces():
    rows = make_env(Scripted).append_transform(AddAgentIndex(size=3)).rollout(4)[0]
    assert rows["next", "a", "observation"][1:3, 1].tolist() == [[2, 1, 0, 1, 0], [0] * 5]
    env = make_env(Matching).append_transform(AddAgentIndex("small"))
    check_env_specs(env)
    assert np.array_equal(env.reset()["small", "observation", "agent_index"][0], np.eye(2))


def test_a_super_agent_lives_while_any_member_does_and_earns_the_sum():
    env = make_env(Scripted).append_transform(AsSuperAgent("a"))
    actor = Actor(env, "a")
    batch = collect(env, actor, 4)
    assert batch["a", "observation"][0, 1].tolist() == [[1, 0, 1, 1]]
    assert batch["next", "a", "reward"].flatten().tolist() == [21, 41, 30, 40]
    assert not batch["next", "a", "terminated"].any()
    assert batch["next", "a", "truncated"].flatten().tolist() == [False, False, False, True]
    loss = MAPPOLoss(actor, Critic(env, "a"), "a")
    rows = loss.compute_advantages(batch)[0, 2:]  # the second member has left
    _, before = gradients(loss, rows)
    rows["a", "action"][..., 1] ^= 1
    assert torch.equal(gradients(loss, rows)[1], before)
