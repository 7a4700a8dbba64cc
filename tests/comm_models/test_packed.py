import pytest
import torch
from helpers import collect
from torch import nn

from tdmarl import make_env
from tdmarl.comm_models import Actor, Attention, CommNet, Critic, Graph, LinkConfig, _packed, _pass

CASES = {
    "silent": dict,
    "commnet": lambda: {"channel": CommNet()},
    "attention in a range": lambda: {"channel": Attention(8), "link": LinkConfig(range=4)},
    "nearest": lambda: {"channel": Graph(8, neighbours=2, self_edge=True)},
    "relative": lambda: {"channel": Graph(8, radius=3, relative=True), "rounds": 2},
    "few bits": lambda: {"channel": CommNet(4), "link": LinkConfig(bits=8)},
}


@pytest.fixture(scope="module")
def env():
    return make_env("tdmarl/traffic_junction", 4, 0, level="medium", length=8, max_cars=16)


@pytest.mark.parametrize("messages", ["on", "mute"])
@pytest.mark.parametrize("case", CASES)
def test_leaving_out_the_empty_slots_changes_nothing(env, case, messages, monkeypatch):
    actor = Actor(env, "car", **CASES[case]())
    critic = Critic(env, "car", inputs="channel" if actor.links else "local", actor=actor)
    nn.init.normal_(actor.net.layers[-1].weight)
    for link in actor.links:
        link.messages = messages
    rows, calls = collect(env, None, 8), []
    alive = rows["car", "alive"]
    rows["car", "observation"][~alive] = torch.nan

    def results():
        outputs = (
            actor.get_dist(rows).logits[alive],
            critic(rows.copy())["car", "state_value"][alive],
        )
        parameters = [*actor.parameters(), *critic.parameters()]
        total = sum(x.square().mean() for x in outputs)
        acted = actor(rows[:, -1].exclude("next").clone())["car"]
        counts = acted.exclude("action", "action_log_prob", "observation").to_dict()
        return outputs, torch.autograd.grad(total, parameters, materialize_grads=True), counts

    def counted(*arguments):
        calls.append(1)
        return _packed.packed_outputs(*arguments)

    monkeypatch.setattr(_pass, "packed_outputs", counted)
    packed, count = results(), len(calls)
    monkeypatch.setattr(_packed, "_FULLEST", 0)
    torch.testing.assert_close(packed, results(), atol=1e-4, rtol=1e-4)
    assert len(calls) == count >= 2


def test_a_channel_of_ones_own_gets_its_slots(env):
    class Counting(CommNet):
        def send(self, features, place, noise):
            shapes.append(features.shape[:-1])
            return super().send(features, place, noise)

    shapes, rows = [], collect(env, None, 8)
    Actor(env, "car", channel=Counting()).get_dist(rows)
    assert shapes == [rows["car"].shape]


def test_a_large_team_with_a_channel_never_lists_all_pairs(monkeypatch):
    env = make_env("tdmarl/traffic_junction", 1, 0, max_cars=200)
    rows = collect(env, None, 8)
    monkeypatch.delattr(_packed.Packing, "pairs")
    assert Actor(env, "car", channel=Graph(radius=2)).get_dist(rows).batch_shape == (1, 8, 202)


def test_a_crowd_in_which_all_hear_all_keeps_its_slots(monkeypatch):
    env = make_env("tdmarl/traffic_junction", 1, 0, max_cars=60)
    rows = env.reset()
    rows["car", "alive"][..., :30] = True
    monkeypatch.setattr(_packed.Packing, "pairs", None)
    assert Actor(env, "car", channel=CommNet()).get_dist(rows).logits.isfinite().all()
