import itertools

import pytest
import torch
from helpers import collect
from radio_parts import BUILT_IN, CHANNELS, Symbols, actor_on, rows_of
from torchrl.envs import ExplorationType, set_exploration_type

from tdmarl import make_env
from tdmarl.collectors import Collector, minibatches
from tdmarl.comm_models import (
    Actor,
    Attention,
    Channel,
    CommNet,
    Graph,
    IC3Net,
    Inbox,
    LinkConfig,
    SuperAgent,
    _edges,
    traffic_metrics,
    traffic_sums,
)
from tdmarl.comm_models._bits import Quantizer
from tdmarl.errors import UsageError
from tdmarl.losses import message_cost
from tdmarl.transforms import FrameStack, NormalizeObservation

pytestmark = pytest.mark.filterwarnings("ignore:with .* bits, the graph channel")

ROUGH = {"range": 4, "bits": 40, "loss": 0.3, "burst": 2, "noise": 0.1}


def logits(actor, rows):
    return actor.get_dist(rows).logits


def metrics(rows):
    return traffic_metrics({group: x.tolist() for group, x in traffic_sums(rows).items()})


@pytest.mark.parametrize("name", CHANNELS)
@pytest.mark.parametrize("bits", [1, 2, 3])
@pytest.mark.parametrize("mode", [ExplorationType.DETERMINISTIC, ExplorationType.RANDOM])
def test_a_listener_can_tell_no_more_cases_apart_than_the_bits_allow(name, bits, mode):
    """So whatever the weights, it names at most 2^bits of the 8 symbols."""
    env = make_env(Symbols, num_envs=256, seed=0)
    actor, row = actor_on(name, LinkConfig(bits=bits), env), env.reset()
    row["agents", "observation"][:, 0] += 3 * torch.randn(256, 10)
    with set_exploration_type(mode):
        actor.train(mode == ExplorationType.RANDOM)
        heard = logits(actor, actor(row))[:, 1].detach()
    distinct = (torch.cdist(heard.double(), heard.double()) < 1e-5).tril(-1).any(1).logical_not()
    assert distinct.sum() <= 2**bits
    assert distinct.sum() > 1 or (name, bits) == ("ic3net", 1)  # whose new gate is always open
    assert metrics(row)["agents/bits_sent"] <= bits


@pytest.mark.parametrize("name", CHANNELS)
def test_losing_every_message_is_muting_and_the_others_then_have_no_effect(name):
    actor, seen = actor_on(name, LinkConfig(loss=1), rounds=2).eval(), torch.randn(5, 4, 4)
    lost, others = logits(actor, rows_of(seen)), seen.clone()
    others[:, 1:] = torch.randn(5, 3, 4)
    torch.testing.assert_close(logits(actor, rows_of(others))[:, 0], lost[:, 0])
    for link in actor.links:
        link.loss, link.messages = 0, "mute"
    torch.testing.assert_close(logits(actor, rows_of(seen)), lost)
    for link in actor.links:
        link.messages = "on"
    assert not torch.allclose(logits(actor, rows_of(seen)), lost)


@pytest.mark.parametrize("name", CHANNELS)
@pytest.mark.parametrize("options", [{"memory": "gru"}, {"rounds": 2}], ids=str)
def test_with_a_delay_of_2_news_takes_two_steps(name, options):
    actor, seen = actor_on(name, LinkConfig(delay=2), **options).eval(), torch.randn(8, 5, 4, 4)
    changed = seen.clone()
    changed[:, 1, 1] += 2
    moved = (logits(actor, rows_of(changed)) - logits(actor, rows_of(seen)))[:, :, 0].abs()
    assert (moved.amax((0, 2)) > 1e-6).tolist()[:4] == [False, False, False, True]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_range_is_in_the_envs_units_under_any_transforms(name):
    env = make_env("tdmarl/goal_swap", num_envs=8)
    env.set_seed(0)
    places = env.reset()["agents", "observation"][..., :2]
    wanted = (torch.cdist(places, places) <= 1.001) & ~torch.eye(3, dtype=torch.bool)
    assert 0 < wanted.sum() < 48
    for transform in (None, NormalizeObservation(), FrameStack(3)):
        env = env.append_transform(transform) if transform else env
        actor = actor_on(name, LinkConfig(range=1), env, record=True)
        env.set_seed(0)
        assert torch.equal(actor(env.reset())["agents", "arrived", "agents"], wanted)


@pytest.mark.parametrize("name", BUILT_IN)
def test_listeners_lose_a_message_independently(name):
    actor = actor_on(name, LinkConfig(loss=0.2), record=True)
    rows = actor(rows_of(torch.randn(4000, 4, 4)))
    lost = ~rows["agents", "arrived", "agents"][:, ~torch.eye(4, dtype=torch.bool)]
    together = lost.float().T @ lost.float() / 4000
    torch.testing.assert_close(together, 0.04 + 0.16 * torch.eye(12), atol=0.025, rtol=0)
    assert metrics(rows)["agents/delivered"] == pytest.approx(0.8, abs=0.006)


@pytest.mark.parametrize("name", CHANNELS)
@pytest.mark.parametrize(
    "options",
    [{"delay": 0, "rounds": 2}, {"delay": [1, 3], "memory": "gru"}, {"delay": [0, 2]}],
    ids=str,
)
def test_the_first_ratio_is_one_with_memory_and_deaths(name, options):
    env, options = make_env("tdmarl/traffic_junction", num_envs=3, seed=0), dict(options)
    actor = actor_on(name, LinkConfig(**ROUGH, delay=options.pop("delay")), env, **options)
    batch = collect(env, actor, 12)
    assert 0 < metrics(batch)["car/delivered"] < 1
    for part in (batch.reshape(-1), next(minibatches(batch, 36, sequence_length=4))):
        again, mask = actor.get_dist(part).log_prob(part["car", "action"]), part["car", "mask"]
        torch.testing.assert_close(
            again[mask], part["car", "action_log_prob"][mask], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", [*CHANNELS, "self edge"])
def test_each_listener_hears_what_the_channel_makes_of_its_own_inbox(name):
    channel = Attention(4, self_edge=True) if name == "self edge" else name
    actor = actor_on(channel, LinkConfig(loss=0.4, range=2), record=True).eval()
    rows, (link,) = actor(rows_of(torch.randn(6, 4, 4))), actor.links
    hidden = actor.net.hidden(rows["agents", "observation"])
    end = link.listeners(rows["agents"])
    messages, got = link.send(hidden, end)[0], logits(actor, rows)
    for listener in range(4):
        sent = rows["agents", "arrived", "agents"][:, listener] | (torch.arange(4) == listener)
        heard = link.hear(hidden, end, Inbox(messages * sent[..., None], sent, torch.arange(4)))
        wanted = actor.net.output(actor.mix(0, hidden, [heard])).log_softmax(-1)
        torch.testing.assert_close(got[:, listener], wanted[:, listener], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CHANNELS)
def test_empty_slots_have_no_effect_and_gradients_pass_the_quantiser(name):
    actor = actor_on(name, LinkConfig(**ROUGH | {"loss": 0.01, "range": 99}))
    alive = torch.tensor([True, True, False, True]).expand(8, 4)
    rows = actor(rows_of(torch.randn(8, 4, 4), alive)).detach()
    clean = logits(actor, rows)[:, 0]
    rows["agents", "observation"][:, 2] = torch.nan
    seen = rows["agents", "observation"].requires_grad_()
    torch.testing.assert_close(spoilt := logits(actor, rows)[:, 0], clean)
    spoilt[:, 0].sum().backward()
    assert seen.grad.any(-1).any(0).tolist() == [True, True, False, name != "ring"]
    assert all(x.grad.isfinite().all() for x in actor.parameters() if x.grad is not None)


def arrivals_over_time(link, steps):
    """`[envs, time, 3, 3]`, within episodes that never end."""
    actor = actor_on("commnet", link, make_env("tdmarl/goal_swap"), record=True)
    row, found = rows_of(torch.randn(300, 3, 4)), []
    for _ in range(steps):
        with torch.no_grad():
            found.append(actor(row)["agents", "arrived", "agents"])
    return torch.stack(found, 1)


def test_losses_come_in_runs_of_the_mean_length():
    lost = ~arrivals_over_time(LinkConfig(loss=0.25, burst=4), 60)[..., ~torch.eye(3, dtype=bool)]
    assert lost.float().mean((0, 2)).tolist() == pytest.approx([0.25] * 60, abs=0.04)
    ends = lost[:, :-1] & ~lost[:, 1:]
    assert lost[:, :-1].sum() / ends.sum() == pytest.approx(4, rel=0.04)


def test_a_drawn_delay_delivers_each_packet_once_at_its_step():
    class Echo(Channel):
        def receive(self, features, place, inbox):
            heard.append(inbox.messages[:, 0, 0].clone())
            return super().receive(features, place, inbox)

    heard, sent, delays, row = [], [], [], rows_of(torch.zeros(200, 4, 4))
    actor = actor_on(Echo(1), LinkConfig(delay=[0, 2]), record=True)
    for _ in range(6):
        row["agents", "observation"].normal_()
        sent.append(actor(row)["agents", "message", "agents"][:, 0, 0])
        delays.append((3 * row["agents", "comm", "delay", "agents"][:, 0, 0]).floor())
    for step, env in itertools.product(range(6), range(200)):
        due = [sent[t][env] for t in range(step + 1) if t + delays[t][env] == step]
        assert heard[step][env] == (due[-1] if due else 0)
    assert torch.cat(delays).long().bincount().tolist() == pytest.approx([400] * 3, abs=60)


@pytest.mark.parametrize("options", [{"delay": 2}, {"delay": [0, 2]}], ids=str)
def test_a_sender_learns_from_single_rows_as_from_sequences(options):
    env = make_env("tdmarl/goal_swap", num_envs=4, seed=0)
    actor = actor_on("commnet", LinkConfig(**options), env)
    batch = collect(env, actor, 4)

    def slope(rows):
        score = actor.get_dist(rows).log_prob(rows[actor.sample_key]).sum()
        return torch.autograd.grad(score, actor.links[0].channel.speak.weight)[0]

    assert slope(batch).any()
    torch.testing.assert_close(slope(batch.reshape(-1)), slope(batch))


def test_noise_is_added_to_what_is_sent_and_not_to_silence():
    class Listening(IC3Net):
        def receive(self, features, place, inbox):
            heard.append(inbox.messages)
            return super().receive(features, place, inbox)

    heard, actor = [], actor_on(Listening(4), LinkConfig(noise=0.5), record=True)
    said = actor(rows_of(torch.randn(500, 4, 4)))["agents", "message", "agents"]
    speaks = said.any(-1)
    assert (heard[0] - said)[speaks].std().item() == pytest.approx(0.5, rel=0.05)
    assert not speaks.all()
    assert not heard[0][~speaks].any()


def test_a_shuffle_takes_the_messages_of_another_env():
    actor, seen = actor_on("attention", None).eval(), torch.randn(2, 4, 4)
    swapped = torch.cat([seen[:, :1], seen.flip(0)[:, 1:]], 1)
    wanted = logits(actor, rows_of(swapped))[:, 0]
    actor.links[0].messages = "shuffle"
    torch.testing.assert_close(logits(actor, rows_of(seen))[:, 0], wanted)


def test_the_quantiser_and_its_bytes_by_hand():
    quantizer = Quantizer([1, 2, 0, 8], is_gated=False)
    rounded = quantizer(torch.tensor([[-0.1, 0.9, 5, 1.0], [7, -1.5, -5, -0.001]]))
    torch.testing.assert_close(
        rounded, torch.tensor([[-1, 1 / 3, 0, 129 / 127], [1, -3, 0, -1 / 255]])
    )
    packets = quantizer.packed(rounded)
    assert packets.tolist() == [[0b0_10_11000, 0b000_00000], [0b1_00_01111, 0b111_00000]]
    torch.testing.assert_close(quantizer.unpacked(packets), rounded)
    gated = Quantizer([1, 1], is_gated=True)
    packets = gated.packed(said := torch.tensor([[-1.0, 1], [0, 0]]))
    assert packets.tolist() == [[0b101_00000], [0]]
    assert torch.equal(gated.unpacked(packets), said)


def test_bits_count_keys_positions_and_silence():
    def bits(channel, limit=None):
        rows = actor_on(channel, LinkConfig(bits=limit), record=True)(rows_of(torch.randn(9, 4, 4)))
        return metrics(rows)["agents/bits_sent"], rows["agents", "message", "agents"].any(-1)

    assert [bits(name)[0] for name in ("attention", "graph", "dial")] == [8 * 32, 10 * 32, 4]
    assert [bits(name, 40)[0] for name in ("attention", "graph", "dial")] == [40, 40, 4]
    sent, speaks = bits("ic3net", 5)
    assert sent == pytest.approx(5 * speaks.float().mean().item())
    with pytest.warns(UserWarning, match="each axis of a position in 2.*link.range"):
        actor_on("graph", LinkConfig(bits=8))


def test_the_cost_is_the_price_of_the_messages_and_moves_the_gate():
    actor = actor_on("ic3net", LinkConfig(cost=0.5), record=True)
    rows, gate = actor(rows_of(torch.randn(50, 4, 4))).detach(), actor.links[0].channel.gate
    cost = message_cost(actor, rows, standardized=False)
    assert cost.item() == pytest.approx(
        0.5 * rows["agents", "message", "agents"].any(-1).float().mean()
    )
    chance = gate(actor.net.hidden(rows["agents", "observation"])).sigmoid()
    wanted = 0.5 * (chance * (1 - chance)).mean()
    torch.testing.assert_close(torch.autograd.grad(cost, gate.bias)[0][0], wanted)
    rows["agents", "advantage"] = torch.tensor([5.0, -3]).repeat(50, 2)[..., None]
    torch.testing.assert_close(message_cost(actor, rows, standardized=True), cost / 4)


def test_across_groups_the_range_is_between_sender_and_listener():
    env = make_env("vmas/simple_tag", num_envs=16, seed=0)
    hunters, prey = Actor(env, "adversary"), Actor(env, "agents", record=True)
    prey.listen_to(hunters, CommNet(4), link=LinkConfig(range=1))
    (rows,) = Collector(env, SuperAgent([hunters, prey]), frames_per_batch=16, total_frames=16)
    here, there = (rows[group, "observation"][..., 2:4] for group in ("agents", "adversary"))
    assert torch.equal(rows["agents", "arrived", "adversary"], torch.cdist(here, there) <= 1)
    assert metrics(rows) == {
        "adversary/bits_sent": 128,
        "agents/bits_sent": 0,
        "agents/delivered": 1,
    }


LARGE = {
    "range": lambda: (Attention(4, self_edge=True), {"range": 1.5, "loss": 0.3}),
    "bursts": lambda: (CommNet(4), {"range": 2, "loss": 0.3, "burst": 3}),
    "nobody near": lambda: (CommNet(4), {"range": 0, "loss": 1}),
    "radius": lambda: (Graph(4, radius=2, aggregate="mean"), {}),
    "nearest with ties": lambda: (Graph(4, neighbours=2, self_edge=True), {}),
    "nearest that arrive": lambda: (Graph(4, neighbours=3), {"loss": 0.7}),
    "both": lambda: (Graph(4, neighbours=2, radius=2), {"range": 3}),
}


@pytest.mark.parametrize("case", LARGE)
def test_the_edges_of_a_large_team_give_what_all_pairs_give(case, monkeypatch):
    channel, link = LARGE[case]()
    actor, seen = actor_on(channel, LinkConfig(**link)), torch.randn(3, 50, 4)
    seen[..., :2] = (2 * seen[..., :2]).round()
    alive = torch.rand(3, 50) < torch.tensor([[0.9], [0.05], [0]])

    def result():
        torch.manual_seed(0)
        rows = actor(rows_of(own := seen.clone().requires_grad_(), alive))
        values = rows["agents", "action_log_prob"][alive]
        counts = metrics(rows) if "range" in link else None
        return values, torch.autograd.grad(values.sum(), own), counts

    dense = result()
    monkeypatch.setattr(_edges, "DENSE_UP_TO", 8)
    torch.testing.assert_close(result(), dense, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["range", "nearest that arrive"])
def test_no_tensor_of_a_large_team_has_an_entry_for_each_pair(case):
    class Largest(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    channel, link = LARGE[case]()
    actor, sizes = actor_on(channel, LinkConfig(**link)), []
    with Largest():
        actor(rows_of(torch.rand(1, 3000, 4) * 3000**0.5))
    assert max(sizes) < 3000 * 200


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bits": 0}, "link.bits must be at least 1"),
        ({"loss": 2}, "link.loss must be between 0 and 1"),
        ({"delay": [3, 1]}, r"\[LOW,HIGH\]"),
        ({"delay": 0.5}, "link.delay must be a whole number"),
        ({"loss": 0.8, "burst": 2}, "at least 4 steps on average; raise link.burst"),
    ],
)
def test_settings_that_cannot_be_are_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        LinkConfig(**settings)


def test_a_range_asks_for_unknown_positions():
    with pytest.raises(UsageError, match=r"link.range needs positions.*reading\.position"):
        actor_on("commnet", LinkConfig(range=1), make_env("tdmarl/two_step"))
