"""TorchRL's conventions: `set_keys`, target updaters and stock networks."""

import warnings

import pytest
import torch
from helpers import collect, gradients, nudge
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import parameters_to_vector
from torchrl.modules import (
    MultiAgentMLP,
    ProbabilisticActor,
    QMixer,
    QValueModule,
    TanhNormal,
    VDNMixer,
)
from torchrl.objectives import DDPGLoss as StockDDPG
from torchrl.objectives import DQNLoss, HardUpdate, QMixerLoss, SoftUpdate
from torchrl.trainers import TargetNetUpdaterHook, Trainer

from tdmarl import make_env
from tdmarl.collectors import Collector, Replay
from tdmarl.comm_models import Actor, Critic, DeterministicActor, QActor, QCritic, QMix
from tdmarl.losses import DDPGLoss, MAPPOLoss, QLoss, SACLoss
from tdmarl.trainers import evaluate

G = "agents"
SEEN, ACTION, VALUES = (G, "observation"), (G, "action"), (G, "action_value")
LOSSES = {
    "mappo": lambda env: MAPPOLoss(
        Actor(env, G), Critic(env, G), G, team_critic=Critic(env, G, team=True)
    ),
    "iql": lambda env: QLoss(QActor(env, G), n_steps=2),
    "qmix": lambda env: QLoss(QActor(env, G), QMix(env, G)),
    "masac": lambda env: SACLoss(Actor(env, G), [QCritic(env, G)]),
    "maddpg": lambda env: DDPGLoss(DeterministicActor(env, G), [QCritic(env, G)], policy_delay=2),
}
OFF_POLICY = list(LOSSES)[1:]


def navigation(continuous):
    return make_env(
        "vmas/navigation", 4, seed=0, n_agents=3, max_steps=4, continuous_actions=continuous
    )


def built(name):
    torch.manual_seed(0)
    env = navigation(name == "maddpg")
    loss = LOSSES[name](env)
    return env, loss, collect(env, loss.actor_network, 6)


def terms_of(loss, batch):
    torch.manual_seed(0)
    return gradients(loss, loss.compute_advantages(batch) if isinstance(loss, MAPPOLoss) else batch)


@pytest.mark.parametrize("name", LOSSES)
def test_set_keys_equals_putting_the_entries_in_their_usual_places(name):
    (_, usual, wanted), (_, renamed, batch) = built(name), built(name)
    reward, over, cut = (
        torch.randn(4, 6, 1),
        torch.rand(4, 6, 3, 1) < 0.2,
        torch.rand(4, 6, 3, 1) < 0.2,
    )
    ahead = wanted["next", G]
    ahead["reward"] = reward[..., None].expand(4, 6, 3, 1)
    ahead["truncated"], ahead["terminated"] = (ahead["truncated"] | cut) & ~over, over
    batch["next"].update({"shaped": reward, G: {"over": over, "end": over | cut}})
    batch[G, "move"], batch[ACTION] = batch[ACTION], torch.zeros_like(batch[ACTION])
    renamed.set_keys(reward="shaped", terminated=(G, "over"), done=(G, "end"), action=(G, "move"))
    if name != "mappo":
        wanted["priority_weight"] = batch["w"] = torch.rand(4, 6, 1)
        renamed.set_keys(priority=(G, "error"), priority_weight="w")
    torch.testing.assert_close(terms_of(renamed, batch), terms_of(usual, wanted))
    if name != "mappo":
        assert torch.equal(batch[G, "error"], wanted[G, "td_error"])


@pytest.mark.parametrize("name", OFF_POLICY)
def test_stock_updaters_move_the_targets_as_update_targets_does(name):
    ours, soft, hard = (built(name)[1] for _ in range(3))
    updaters = SoftUpdate(soft, tau=0.25), HardUpdate(hard, value_network_update_interval=2)
    start = parameters_to_vector(ours.targets.parameters())
    for loss in (ours, soft, hard):
        torch.manual_seed(0)
        for parameter in loss.parameters():
            parameter.data += parameter.requires_grad * torch.randn_like(parameter)
    for updater in updaters:
        updater.step()
    ours.update_targets(0.25)
    torch.testing.assert_close(
        soft.state_dict() | {"_extra_state": 1}, ours.state_dict() | {"_extra_state": 1}
    )
    assert torch.equal(parameters_to_vector(hard.targets.parameters()), start)
    updaters[1].step()
    ours.update_targets(1.0)
    torch.testing.assert_close(hard.targets.state_dict(), ours.targets.state_dict())


def test_the_policy_is_delayed_under_a_stock_updater_too():
    _, loss, batch = built("maddpg")
    SoftUpdate(loss, tau=0.1)
    assert ["loss_actor" in loss(batch) for _ in range(4)] == [True, False, True, False]


@pytest.mark.parametrize("updater", [None, "stock", "ours"])
def test_a_stock_trainer_says_so_if_the_targets_never_move(updater):
    env, loss, _ = built("iql")
    start = parameters_to_vector(loss.targets.parameters())
    trainer = Trainer(
        collector=Collector(env, loss.actor_network, frames_per_batch=8),
        total_frames=32,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        progress_bar=False,
    )
    if updater is not None:
        hook = TargetNetUpdaterHook(SoftUpdate(loss, tau=0.1)) if updater == "stock" else None
        trainer.register_op("post_optim", hook or loss.update_targets)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        trainer.train()
    assert sum("targets never move" in str(each.message) for each in seen) == (updater is None)
    assert torch.equal(parameters_to_vector(loss.targets.parameters()), start) == (updater is None)


def network(inputs, outputs, agents=3, central=False):
    return MultiAgentMLP(
        inputs,
        outputs,
        agents,
        centralized=central,
        share_params=True,
        depth=2,
        activation_class=nn.ReLU,
    )


class Joined(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *parts):
        return self.net(torch.cat(parts, -1))


def stock_q(inputs, choices, agents=3):
    out_keys = [ACTION, VALUES, (G, "chosen_action_value")]
    return TensorDictSequential(
        TensorDictModule(network(inputs, choices, agents), [SEEN], [VALUES]),
        QValueModule("categorical", VALUES, out_keys=out_keys),
    )


def stock_critic(inputs, agents=3):
    net = Joined(network(inputs, 1, agents, central=True))
    return TensorDictModule(net, [SEEN, ACTION], [(G, "state_action_value")])


def stock_gaussian(inputs, agents=3):
    keys = [(G, "loc"), (G, "scale")]
    body = TensorDictModule(
        nn.Sequential(network(inputs, 4, agents), NormalParamExtractor()), [SEEN], keys
    )
    return ProbabilisticActor(body, keys, [ACTION], distribution_class=TanhNormal)


def stock_policy(inputs, agents=3):
    return TensorDictModule(nn.Sequential(network(inputs, 2, agents), nn.Tanh()), [SEEN], [ACTION])


@pytest.mark.parametrize("algo", ["iql", "vdn", "qmix", "maddpg"])
def test_stock_networks_get_the_loss_and_gradient_of_stock_torchrl(algo):
    env, chosen = navigation(algo == "maddpg"), (G, "chosen_action_value")
    rows = collect(env, None, 6).reshape(-1)
    rows.names = None
    data, ends = rows.clone(), {name: (G, name) for name in ("reward", "done", "terminated")}
    data["next", G, "done"] = data["next", G, "truncated"]
    if algo == "maddpg":
        actor, critic = stock_policy(18), stock_critic(20)
        ours, stock = DDPGLoss(actor, critic, gamma=0.9), StockDDPG(actor, critic, delay_actor=True)
        stock.set_keys(state_action_value=(G, "state_action_value"), **ends)
    elif algo == "iql":
        ours = QLoss(actor := stock_q(18, 9), gamma=0.9)
        stock = DQNLoss(actor, action_space="categorical", double_dqn=True)
        stock.set_keys(action=ACTION, action_value=VALUES, value=chosen, **ends)
    else:
        net = VDNMixer(3, "cpu") if algo == "vdn" else QMixer((3, 18), 8, 3, "cpu")
        mixer = TensorDictModule(
            net, [chosen, SEEN][: 1 + net.needs_state], ["chosen_action_value"]
        )
        ours = QLoss(actor := stock_q(18, 9), net if algo == "vdn" else mixer, gamma=0.9)
        stock = QMixerLoss(actor, mixer, action_space="categorical")
        stock.set_keys(action=ACTION, action_value=VALUES, local_value=chosen)
        data["next", "reward"] = data["next", G, "reward"].mean(-2)
    SoftUpdate(stock, tau=0.1)
    stock.make_value_estimator(gamma=0.9)
    trained = [p for p in ours.parameters() if p.requires_grad]
    mine, theirs = (
        sum(x for k, x in t.items() if k.startswith("loss")) for t in (ours(rows), stock(data))
    )
    torch.testing.assert_close(mine, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, trained) for x in (mine, theirs)))


def stock_losses():
    logits = TensorDictModule(network(17, 2, 7), [SEEN], [(G, "logits")])
    discrete = ProbabilisticActor(
        logits, [(G, "logits")], [ACTION], distribution_class=torch.distributions.Categorical
    )
    return {
        "iql": QLoss(stock_q(17, 2, 7)),
        "sac, discrete": SACLoss(
            discrete, TensorDictModule(network(17, 2, 7, True), [SEEN], [VALUES])
        ),
        "sac": SACLoss(stock_gaussian(17, 7), [stock_critic(19, 7), stock_critic(19, 7)]),
        "ddpg": DDPGLoss(stock_policy(17, 7), [stock_critic(19, 7)], smoothing=0.2),
    }


@pytest.mark.parametrize("name", ["iql", "sac, discrete", "sac", "ddpg"])
def test_empty_slots_have_no_effect_on_stock_networks(name):
    env = make_env(
        "tdmarl/traffic_junction", 4, seed=0, groups={G: [f"car_slot_{i}" for i in range(7)]}
    )
    loss, batch = stock_losses()[name], collect(env, None, 12)
    nudge(loss)
    if name in ("sac", "ddpg"):
        batch[ACTION] = torch.rand(4, 12, 7, 2)
    spoilt = batch.clone()
    for agents in (spoilt[G], spoilt["next", G]):
        agents["observation"][~agents["alive"]] = torch.nan
    spoilt[ACTION][~batch[G, "mask"]] = 10**6
    clean = terms_of(loss, batch)
    assert clean[1].any()
    torch.testing.assert_close(terms_of(loss, spoilt), clean)


@pytest.mark.learning
def test_sac_learns_with_stock_networks_and_a_stock_updater():
    env = make_env("vmas/simple", 16, seed=0, max_steps=15)
    actor = stock_gaussian(4, 1)
    loss = SACLoss(actor, stock_critic(6, 1), gamma=0.9, n_steps=3)
    updater, optimizer = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), 0.01)
    replay = Replay(10_000)
    for batch in Collector(env, actor, frames_per_batch=16, total_frames=8000):
        replay.extend(batch)
        terms = loss(replay.sample(128, n_steps=3), 1)
        optimizer.zero_grad()
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        updater.step()

    def to_the_goal(row):
        velocity, offset = row[SEEN].chunk(2, -1)
        return row.set(ACTION, (10 * offset - 3 * velocity).clamp(-1, 1))

    random, trained, scripted = (
        evaluate(env, p, 256, seed=0)["return"] for p in (None, actor, to_the_goal)
    )
    assert trained > random + 0.7 * (scripted - random)
