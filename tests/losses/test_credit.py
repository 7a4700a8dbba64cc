"""Whose decision a reward is credited to."""

import pytest
import torch
from helpers import collect, gradients
from tensordict.nn import TensorDictModule
from toy_envs import Scripted, Turns, tampered

from tdmarl import make_env
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss


def constant(value, key="state_value", group="a"):
    def estimate(observation):
        return torch.full_like(observation[..., :1], value)

    return TensorDictModule(estimate, [(group, "observation")], [(group, key)])


def targets(env, steps, value=0.0, group="a", **options):
    actor = Actor(env, group)
    loss = MAPPOLoss(
        actor, constant(value, group=group), group, **{"gamma": 0.9, "lmbda": 1} | options
    )
    return loss.compute_advantages(collect(env, None, steps))[group, "value_target"][0, ..., 0]


def late_reward(stayer="a_0", how="terminated"):
    """`a_1` last acts at step 2. The only reward is 10, at step 7."""

    def pay(t, outputs):
        outputs[1].update(dict.fromkeys(outputs[1], 10.0 * (t == 8)))

    lives = [(stayer, 0, 8, "terminated"), ("a_1", 0, 3, how)]
    return make_env(lambda: tampered(pay, lives=lives))


@pytest.mark.parametrize("stayer", ["a_0", "b_0"])
def test_an_agent_that_left_gets_the_teams_later_reward(stayer):
    credited = targets(late_reward(stayer), 12, team_critic=constant(3.0, "team_value"))[:, -1]
    assert credited[:4].tolist() == pytest.approx([10 * 0.9**7, 10 * 0.9**6, 5.9049, 0])
    assert targets(late_reward(stayer), 12)[2, -1] == 0


def test_another_teams_reward_is_not_credited():
    options = {"team_critic": constant(3.0, "team_value"), "team": ["a"]}
    assert targets(late_reward("b_0"), 8, **options)[2, -1] == 0


def test_a_batch_that_ends_first_bootstraps_from_the_teams_value():
    credited = targets(late_reward(), 5, value=100, team_critic=constant(3.0, "team_value"))
    assert credited[2, 1].item() == pytest.approx(3 * 0.9**3)


def test_a_truncated_agent_bootstraps_from_its_own_value_alone():
    options = {"value": 100, "team_critic": constant(3.0, "team_value")}
    assert targets(late_reward(how="truncated"), 8, **options)[2, 1].item() == pytest.approx(90)


def test_the_team_critic_learns_the_teams_value_and_adds_no_samples():
    env = late_reward()
    actor, team = Actor(env, "a"), Critic(env, "a", team=True)
    loss = MAPPOLoss(actor, Critic(env, "a"), "a", gamma=0.9, lmbda=1, team_critic=team)
    batch = collect(env, actor, 8)
    mask = batch["a", "mask"].clone()
    loss.compute_advantages(batch)
    assert torch.equal(batch["a", "advantage"][..., 0] != 0, mask)
    optimizer = torch.optim.Adam(team.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        loss(batch)["loss_critic"].backward()
        optimizer.step()
    expected = 10 * 0.9 ** torch.arange(7, -1, -1.0)
    torch.testing.assert_close(
        team(batch)["a", "team_value"][0, :, 1, 0], expected, atol=0.3, rtol=0
    )


def test_nothing_crosses_between_two_lives_in_one_slot():
    lives = [("a_0", 0, 6, "terminated"), ("a_1", 0, 3, "terminated"), ("a_2", 4, 6, "terminated")]
    found = targets(make_env(Scripted, max_agents=2, lives=lives), 6, value=1000, gamma=1)
    assert found[:, 1].tolist() == [11 + 21 + 31, 21 + 31, 31, 0, 52 + 62, 62]


def test_rewards_between_turns_go_to_the_last_decision_discounted_by_the_step():
    found = targets(make_env(Turns), 4, value=7, gamma=0.5, lmbda=0)
    assert found[:, 0].tolist() == [1 + 0.5 * 100 + 0.25 * 7, 0, 1 + 0.5 * 100, 0]


def test_the_losers_penalty_goes_to_its_last_move():
    env = make_env("pettingzoo/classic/tictactoe-v3")
    actor, moves = Actor(env, "player"), iter([0, 3, 1, 4, 2])
    batch = collect(
        env, lambda row: actor(row).set(("player", "action"), torch.full((1, 2), next(moves))), 5
    )
    loss = MAPPOLoss(actor, Critic(env, "player"), "player", gamma=1, lmbda=0)
    found = loss.compute_advantages(batch)["player", "value_target"][0, ..., 0]
    assert found[3:].tolist() == [[0, -1], [1, 0]]

    # The waiting player's action mask is all false. Nothing about its step gives a gradient.
    waiting = ~batch["player", "mask"]
    assert not batch["player", "action_mask"][waiting].any()
    _, before = gradients(loss, batch)
    for key in ("advantage", "value_target", "action_log_prob"):
        batch["player", key][waiting] = torch.nan
    assert torch.equal(gradients(loss, batch)[1], before)
