import pytest
import torch
from helpers import collect, gradients
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector as StockCollector
from toy_envs import Scripted, Turns

from tdmarl import make_env
from tdmarl.collectors import minibatches
from tdmarl.comm_models import DIAL, Actor, Attention, CommNet, Critic
from tdmarl.losses import MAPPOLoss

MODELS = {
    "gru": lambda: {"memory": "gru"},
    "lstm_then_channel": lambda: {"memory": "lstm", "channel": Attention(), "rounds": 2},
    "channel_then_lstm": lambda: {"memory": "lstm", "channel": DIAL(2), "delay": True},
    "delay_alone": lambda: {"channel": CommNet(), "delay": True, "message_loss": 0.3},
}


def lively(env, group, **options):
    actor = Actor(env, group, **options)
    nn.init.normal_(actor.net.layers[-1].weight)
    return actor


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("task", ["traffic_junction", "switch_riddle"])
@pytest.mark.parametrize("length", [1, 7, 45])
def test_stepping_row_by_row_equals_the_sequence_pass(model, task, length):
    env = make_env(f"tdmarl/{task}", num_envs=3, seed=0)
    (group,) = env.group_map
    actor = lively(env, group, **MODELS[model]())
    seen = 0
    for part in minibatches(collect(env, actor, 45), 50, sequence_length=length):
        agents = part[group]
        again = actor.get_dist(part).log_prob(agents["action"])
        mask = agents["mask"]
        torch.testing.assert_close(again[mask], agents["action_log_prob"][mask], atol=1e-4, rtol=0)
        seen += mask.sum()
    assert seen >= 3 * 45


def test_memory_works_in_the_stock_collector():
    env = make_env("tdmarl/traffic_junction", num_envs=3, seed=0)
    actor = lively(env, "car", memory="lstm", channel=CommNet())
    *_, batch = StockCollector(env, actor, frames_per_batch=3 * 13, total_frames=6 * 13)
    again = actor.get_dist(batch).log_prob(batch["car", "action"])
    torch.testing.assert_close(again, batch["car", "action_log_prob"], atol=1e-4, rtol=0)
    assert batch["car", "memory", "actor"][:, 0].any()


def influence(actor, batch, group, at):
    """`[envs, time, slots]`: which observations the action at `at` depends on."""
    seen = batch[group, "observation"].requires_grad_()
    chosen = actor.get_dist(batch).log_prob(batch[group, "action"])[at]
    return torch.autograd.grad(chosen, seen)[0].any(-1)


def test_nothing_crosses_between_two_lives_in_a_slot():
    lives = [("a_0", 0, 9, "truncated"), ("a_1", 0, 3, "terminated"), ("a_2", 4, 9, "truncated")]
    env = make_env(Scripted, lives=lives, roster=False, max_agents=2)
    actor = lively(env, "a", memory="gru")
    reach = influence(actor, collect(env, actor, 7), "a", (0, 6, 1))
    assert reach[0, :, 1].tolist() == [False] * 4 + [True] * 3
    assert not reach[0, :, 0].any()


def test_only_the_env_that_resets_restarts_its_memory():
    ends = iter([2, 9])

    def make():
        end = next(ends)
        return Scripted([(f"a_{i}", 0, end, "truncated") for i in range(3)])

    env = make_env(make, num_envs=2)
    states = collect(env, lively(env, "a", memory="lstm"), 4)["a", "next_memory", "actor"]
    torch.testing.assert_close(states[0, 2:], states[0, :2])
    torch.testing.assert_close(states[1, :2], states[0, :2])
    assert not torch.allclose(states[1, 2], states[1, 0])


def test_a_waiting_agent_holds_its_state():
    env = make_env(Turns, order=("a_0", "a_1", "a_1", "a_0"))
    actor = lively(env, "a", memory="gru")
    batch = collect(env, actor, 4)
    states = batch["a", "next_memory", "actor"][0, :, 0]
    assert torch.equal(states[0], states[2])
    assert influence(actor, batch, "a", (0, 3, 0))[0, :, 0].tolist() == [True, False, False, True]


def test_a_delayed_message_arrives_at_the_next_step():
    env = make_env("vmas/simple_spread", n_agents=2)
    actor = lively(env, "agents", channel=CommNet(), delay=True)
    batch = collect(env, actor, 4)
    batch["agents", "action"] = batch["agents", "raw_action"]
    reach = influence(actor, batch, "agents", (0, 2, 0))[0]
    assert reach[:, 1].tolist() == [False, True, False, False]


@pytest.mark.parametrize("inputs", ["team", "pool", "attention", "local"])
def test_a_critic_has_its_own_state_and_ignores_empty_slots(inputs):
    env = make_env("tdmarl/traffic_junction", num_envs=2, seed=0)
    actor = Actor(env, "car", memory="gru", channel=Attention())
    critic = Critic(env, "car", inputs=inputs, memory="lstm")
    loss = MAPPOLoss(actor, critic, "car")
    loss.start_values(collect(env, TensorDictSequential(actor, critic), 25))
    batch = collect(env, TensorDictSequential(actor, critic), 25)
    mask, stepped = batch["car", "mask"], batch["car", "state_value"].clone()
    loss.compute_advantages(batch)
    torch.testing.assert_close(batch["car", "state_value"][mask], stepped[mask])
    spoilt = batch.clone()
    for key in ("observation", ("memory", "actor"), ("memory", "critic")):
        spoilt["car"][key][~batch["car", "alive"]] = torch.nan
    (_, clean), (_, dirty) = gradients(loss, batch), gradients(loss, spoilt)
    torch.testing.assert_close(dirty, clean)


def test_a_critic_with_memory_must_be_in_the_collectors_policy():
    env = make_env(Scripted)
    loss = MAPPOLoss(Actor(env, "a"), Critic(env, "a", memory="gru"), "a")
    with pytest.raises(ValueError, match="must see each step"):
        loss.compute_advantages(collect(env, loss.actor_network, 3))


@pytest.mark.parametrize("inputs", ["pool", "attention"])
def test_a_pooling_critic_takes_any_team_and_sees_other_groups(inputs):
    critic = Critic(make_env("vmas/simple_tag"), "adversary", inputs=inputs)
    row = make_env("vmas/simple_tag", num_envs=2).reset()
    value = critic(row.copy())["adversary", "state_value"]
    order = torch.tensor([2, 0, 1, 1, 1])
    larger = row.exclude("adversary").set("adversary", row["adversary"][:, order].clone())
    larger["adversary", "alive"][:, 3:] = False
    torch.testing.assert_close(
        critic(larger)["adversary", "state_value"][:, :3], value[:, order[:3]]
    )
    row["agents", "observation"] += 1
    assert (critic(row)["adversary", "state_value"] != value).all()
