"""A new critic starts where its mean TD error is 0."""

import pytest
import torch
from helpers import collect, nudge
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MultiAgentMLP

from tdmarl import make_env
from tdmarl.algorithms import MAPPO
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss

VALUE = "agents", "state_value"


def stock(env, shared):
    inputs = env.observation_spec["agents", "observation"].shape[-1]
    net = MultiAgentMLP(inputs, 1, 3, centralized=True, share_params=shared, depth=1)
    return TensorDictModule(net, [("agents", "observation")], [VALUE])


CRITICS = {
    "normalised": lambda env: Critic(env, "agents"),
    "plain": lambda env: Critic(env, "agents", normalize=False),
    "local": lambda env: Critic(env, "agents", inputs="local", share_params=False),
    "attention": lambda env: Critic(env, "agents", inputs="attention"),
    "recurrent": lambda env: Critic(env, "agents", memory="lstm"),
    "stock": lambda env: stock(env, shared=True),
    "stock, separate": lambda env: stock(env, shared=False),
}


@pytest.mark.parametrize("critic", CRITICS)
@pytest.mark.parametrize("max_steps", [3, 99])
def test_every_kind_of_critic_moves_as_a_whole_until_the_error_is_gone(critic, max_steps):
    env = make_env("vmas/simple_spread", 4, seed=0, max_steps=max_steps)
    actor, critic = Actor(env, "agents"), CRITICS[critic](env)
    loss = MAPPOLoss(actor, critic, "agents", gamma=0.9, lmbda=0)
    nudge(critic)
    batch = collect(env, TensorDictSequential(actor, critic), 6)
    before = loss.estimate_advantages(batch.clone())
    loss.start_values(batch)
    after = loss.compute_advantages(batch)
    level = before["agents", "advantage"].mean() / (1 - 0.9)  # with lmbda 0, the TD errors
    torch.testing.assert_close(after[VALUE], before[VALUE] + level)
    assert after["agents", "advantage"].mean().abs() < 1e-4 < 1 < level.abs()


@pytest.mark.parametrize(("terminations", "level"), [(0, -2 / 0.1), (2, -2 / (0.1 + 0.9 * 2 / 12))])
def test_terminations_lower_the_level_and_only_the_first_batch_counts(terminations, level):
    env = make_env("vmas/simple", 2, seed=0)
    actor = Actor(env, "agents")
    loss, batch = (
        MAPPOLoss(actor, Critic(env, "agents"), "agents", gamma=0.9),
        collect(env, actor, 6),
    )
    batch["next", "agents", "reward"][0], batch["next", "agents", "reward"][1] = -1, -3
    batch["next", "agents", "terminated"][:terminations, 2] = True
    wanted = torch.full((2, 6, 1, 1), level)
    torch.testing.assert_close(loss.compute_advantages(batch)[VALUE], wanted, atol=0.02, rtol=0)
    batch["next", "agents", "reward"] *= 10
    other = MAPPOLoss(actor, Critic(env, "agents"), "agents", gamma=0.9)
    other.load_state_dict(loss.state_dict())
    for each in (loss, other):
        torch.testing.assert_close(each.compute_advantages(batch)[VALUE], wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_team_critic_starts_at_the_teams_level(normalize):
    env = make_env("vmas/simple_spread", 4, seed=0)
    actor, team = Actor(env, "agents"), Critic(env, "agents", team=True, normalize=normalize)
    loss = MAPPOLoss(actor, Critic(env, "agents"), "agents", gamma=0.9, lmbda=0, team_critic=team)
    batch = collect(env, actor, 6)
    batch["next", "agents", "reward"][:] = torch.tensor([[-1.0], [-2], [-6]])
    value = team(loss.compute_advantages(batch))["agents", "team_value"].mean().item()
    assert batch["agents", "team_value_target"].mean().item() == pytest.approx(value, abs=1e-3)
    assert value == pytest.approx(-3 / 0.1, abs=2)


def test_empty_slots_and_an_endless_undiscounted_return_move_nothing():
    env = make_env(
        "toy_envs:Scripted", lives=[("a_0", 0, 99, "truncated"), ("a_1", 0, 1, "truncated")]
    )
    actor = Actor(env, "a")
    batch = collect(env, actor, 6)
    batch["next", "a", "reward"][:] = -1
    batch["next", "a", "reward"][0, 2:, 1] = torch.nan
    for gamma, level in ((0.5, -2), (1, 0)):
        loss = MAPPOLoss(actor, Critic(env, "a"), "a", gamma=gamma)
        value = loss.compute_advantages(batch)["a", "state_value"][0, :, 0]
        torch.testing.assert_close(value, torch.full_like(value, level), atol=0.02, rtol=0)


def test_bf16_keeps_the_small_differences_between_large_values():
    env = make_env("vmas/simple_spread", 8, seed=0)
    critic, row = Critic(env, "agents", normalize=False), env.reset()
    critic.net.layers[-1].bias.data -= 1000
    with torch.autocast("cpu", torch.bfloat16):
        rough = critic(row.copy())[VALUE]
    torch.testing.assert_close(rough, critic(row)[VALUE], atol=0.05, rtol=0)


def test_the_spread_of_large_values_is_measured_well():
    norm = Critic(make_env("vmas/simple"), "agents").value_norm
    norm.update(10_000 + torch.tensor([[-0.5], [0.5]]))
    assert norm.scale().item() == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("value_start", [True, False])
def test_it_can_be_turned_off(value_start):
    env = make_env("vmas/simple_spread", 4, seed=0)
    mappo = MAPPO(env, "agents", value_start=value_start)
    mappo.compute_advantages(batch := collect(env, mappo.actor, 6))
    assert (batch[VALUE].mean() < -100) if value_start else (batch[VALUE].abs().max() < 1)
