import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import collect
from torch import nn
from torchrl.collectors import Collector as StockCollector
from torchrl.envs import ExplorationType
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.collectors import Collector
from tdmarl.comm_models import DIAL, Actor, Attention, CommNet, Concat, Graph, IC3Net, SuperAgent

LIVES = [
    ("a_0", 0, 6, "truncated"),
    ("a_1", 0, 2, "terminated"),
    ("a_2", 1, 6, "truncated"),
    ("b_3", 0, 6, "truncated"),
    ("b_4", 3, 5, "terminated"),
]


def two_groups(**options):
    box = dict.fromkeys(["b_3", "b_4"], spaces.Box(-1, 1, (2,)))
    env = make_env(Scripted, lives=LIVES, action_spaces=box)
    a, b = Actor(env, "a", hidden=[8], **options), Actor(env, "b", hidden=[16, 12], **options)
    for actor in (a, b):
        nn.init.normal_(actor.net.layers[-1].weight, std=0.3)
    return env, a, b


def reaches(actor, batch, module):
    score = actor.get_dist(batch).log_prob(batch[actor.sample_key]).sum()
    parts = torch.autograd.grad(score, list(module.parameters()), materialize_grads=True)
    return any(part.any() for part in parts)


@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize("delay", [True, False])
def test_only_a_differentiable_link_trains_the_sender(differentiable, delay):
    env, a, b = two_groups()
    b.listen_to(a, Attention(), differentiable=differentiable, delay=delay)
    batch = collect(env, SuperAgent([a, b]), 8)
    assert reaches(b, batch, a.net) == differentiable
    assert reaches(b, batch, b.links)
    assert not reaches(a, batch, b)


def test_a_detached_link_repeats_what_was_heard_after_the_sender_has_learned():
    env, a, b = two_groups()
    b.listen_to(a, CommNet(), differentiable=False)
    batch = collect(env, SuperAgent([a, b]), 8)
    nn.init.normal_(a.net.layers[0].weight)
    again = b.get_dist(batch).log_prob(batch["b", "raw_action"])
    torch.testing.assert_close(again, batch["b", "action_log_prob"])


def test_gradients_pass_through_a_frozen_group():
    env, a, b = two_groups()
    b.listen_to(a, CommNet())
    b.requires_grad_(False)
    assert reaches(b, collect(env, SuperAgent([a, b]), 8), a.net)


def test_all_groups_are_encoded_once_in_one_pass():
    env, a, b = two_groups()
    a.listen_to(b, CommNet(), rounds=2)
    b.listen_to(a, Attention(), rounds=2)
    team, calls = SuperAgent([a, b]), []
    batch = collect(env, team, 8)
    for actor in (a, b):
        actor.features.register_forward_hook(lambda *_, g=actor.group: calls.append(g))
    for group, dist in team.get_dists(batch).items():
        again = dist.log_prob(batch[team.actors[group].sample_key])
        torch.testing.assert_close(again, batch[group, "action_log_prob"])
    assert calls == ["a", "b"]


def test_an_actor_that_hears_another_group_cannot_act_alone():
    env, a, b = two_groups()
    b.listen_to(a, CommNet())
    with pytest.raises(ValueError, match="SuperAgent"):
        b(env.reset())
    with pytest.raises(ValueError, match="add that actor too"):
        SuperAgent([b])


@pytest.mark.parametrize("collector", [Collector, StockCollector])
def test_the_env_gets_a_message_that_is_no_part_of_the_actions_probability(collector):
    space = spaces.Dict(move=spaces.Discrete(4), say=spaces.Box(0, 2, (3,)))
    env = make_env(Scripted, action_spaces=dict.fromkeys(["a_0", "a_1"], space))
    actor = Actor(env, "a", channel=CommNet(3), message_action="say")
    batch = next(iter(collector(env, actor, frames_per_batch=2)))
    said = 1 + batch["a", "message", "a"][0, -1, 1].tanh()
    np.testing.assert_allclose(env.raw_envs[0].received[-1]["a_1"]["say"], said, atol=1e-6)
    assert batch["a", "action_log_prob"].exp().mean() == pytest.approx(1 / 4, abs=0.02)


def deliver(sent):
    inboxes = {"a": {}, "b": {}}
    for (group, slot), messages in sent.items():
        for receivers, message in messages.items():
            inboxes[receivers].setdefault(group, {})[slot] = message
    return inboxes


@pytest.mark.parametrize("channel", [Concat, CommNet, IC3Net, Attention, DIAL, Graph])
@pytest.mark.parametrize("timing", [{"rounds": 1}, {"rounds": 3}, {"delay": True}], ids=str)
@pytest.mark.parametrize("options", [{}, {"agent_index": True, "share_params": False}], ids=str)
def test_agents_on_their_own_give_the_joint_passs_actions(channel, timing, options):
    env, a, b = two_groups(memory="lstm", **options)
    for receiver, sender in ((a, a), (a, b), (b, a), (b, b)):
        receiver.listen_to(
            sender, Graph(radius=2, start=0) if channel is Graph else channel(), **timing
        )
    team = SuperAgent([a, b])
    mode = ExplorationType.DETERMINISTIC
    (batch,) = Collector(env, team, frames_per_batch=9, total_frames=9, exploration_type=mode)
    agents = {(g, slot): team.local(g, slot) for g in "ab" for slot in range(team.actors[g].slots)}
    states, sent = {}, {}
    for row in batch[0]:
        seen = {(g, i): row[g][i] for g, i in agents if row[g, "alive"][i]}
        old = [me for me in seen if not seen[me]["is_init"]]
        inboxes = deliver({me: sent[me] for me in old})
        sent = {}
        for me, view in seen.items():
            own = view.select("observation", "mask", "alive")
            state = states[me] if me in old else None
            sent[me], states[me] = agents[me].send(own, state, inboxes[me[0]])
        for _ in range(timing.get("rounds", 1) - 1):
            inboxes = deliver(sent)
            for me in seen:
                sent[me], states[me] = agents[me].relay(inboxes[me[0]], states[me])
        for me, view in seen.items():
            action, states[me] = agents[me].act(deliver(sent)[me[0]], states[me])
            torch.testing.assert_close(action, view["action"], atol=1e-5, rtol=1e-4)
