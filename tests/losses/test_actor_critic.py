import math

import pytest
import torch
from gymnasium import spaces
from helpers import collect, nudge
from tensordict.nn import TensorDictModule, set_composite_lp_aggregate
from torch import nn
from torchrl import objectives as stock_losses
from torchrl.modules import ProbabilisticActor, TanhNormal
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.comm_models import Actor, DeterministicActor, QCritic, SuperAgent
from tdmarl.losses import DDPGLoss, SACLoss

SEEN, ACTION = ("agents", "observation"), ("agents", "action")
ENDS = {name: ("agents", name) for name in ("reward", "done", "terminated")}
FLOATS = dict.fromkeys(("a_0", "a_1", "b_0"), spaces.Box(-1, 1, (1,)))


class Wrapped(nn.Module):
    """A function of one of our modules, as a stock loss wants it."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def local_q(critic, seen, action=None):
    return critic(critic.own(seen), action)


def navigation(continuous):
    env = make_env("vmas/navigation", 8, 0, n_agents=3, max_steps=7, continuous_actions=continuous)
    rows = collect(env, None, 10).reshape(-1)
    rows.names = None
    data = rows.clone()
    data["next", "agents", "done"] = data["next", "agents", "truncated"]
    return env, rows, data


def prepared(stock, **keys):
    stock.set_keys(**keys, **ENDS)
    stock_losses.SoftUpdate(stock, tau=0.1)
    stock.make_value_estimator(gamma=0.99)
    return stock


def test_ddpg_equals_stock_torchrls():
    env, rows, data = navigation(True)
    actor, critic = DeterministicActor(env, "agents"), QCritic(env, "agents", inputs="local")
    nudge(actor)
    value = ("agents", "state_action_value")
    stock = stock_losses.DDPGLoss(
        TensorDictModule(Wrapped(actor.net, lambda net, x: net(x).tanh()), [SEEN], [ACTION]),
        TensorDictModule(Wrapped(critic, local_q), [SEEN, ACTION], [value]),
        delay_actor=True,
    )
    ours, theirs = DDPGLoss(actor, [critic])(rows), prepared(stock, state_action_value=value)(data)
    for mine, other, part in (
        ("loss_actor",) * 2 + (actor,),
        ("loss_qvalue", "loss_value", critic),
    ):
        torch.testing.assert_close(ours[mine], theirs[other])
        weights = list(part.parameters())
        both = (torch.autograd.grad(x, weights) for x in (ours[mine], theirs[other]))
        torch.testing.assert_close(*both)


@set_composite_lp_aggregate(False)
@pytest.mark.parametrize("continuous", [False, True])
def test_sac_equals_stock_torchrls(continuous, monkeypatch):
    env, rows, data = navigation(continuous)
    actor = Actor(env, "agents")
    critics = [QCritic(env, "agents", inputs="local") for _ in range(2)]
    nudge(actor)
    ours = SACLoss(actor, critics, alpha=0.3, target_entropy=0.5)

    def parameters(actor, seen):
        dist = actor.head(actor.net(seen), None)
        return (dist.loc, dist.scale) if continuous else dist.logits

    names = [("agents", name) for name in (("loc", "scale") if continuous else ("logits",))]
    policy = ProbabilisticActor(
        TensorDictModule(Wrapped(actor, parameters), [SEEN], names),
        in_keys=names,
        out_keys=[ACTION],
        distribution_class=TanhNormal if continuous else torch.distributions.Categorical,
        return_log_prob=True,
    )
    name = "state_action_value" if continuous else "action_value"
    inputs = [SEEN, ACTION][: 1 + continuous]
    values = [TensorDictModule(Wrapped(c, local_q), inputs, [("agents", name)]) for c in critics]
    options = {"alpha_init": 0.3, "target_entropy": 0.5, "loss_function": "l2"}
    if continuous:
        stock = stock_losses.SACLoss(policy, values, **options)
        noise = torch.randn(80, 3, 2)  # both draw the same, in whatever order
        monkeypatch.setattr(torch.Tensor, "normal_", lambda self: self.copy_(noise.view_as(self)))
    else:
        stock = stock_losses.DiscreteSACLoss(policy, values, action_space="categorical", **options)
    theirs = prepared(stock, action=ACTION, **{name: ("agents", name)})(data)
    mine = ours(rows)
    for key in ("loss_actor", "loss_qvalue", "loss_alpha"):
        torch.testing.assert_close(mine[key], theirs[key], atol=1e-4, rtol=1e-4)
    weights = list(actor.parameters())
    both = (torch.autograd.grad(x["loss_actor"], weights) for x in (mine, theirs))
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-3)


def constant(module, outputs):
    for parameter in module.parameters():
        parameter.data.zero_()
    module.net.layers[-1].bias.data.copy_(torch.tensor(outputs))
    return module


def test_discrete_sac_equals_a_hand_worked_value():
    env = make_env(Scripted)
    rows = collect(env, None, 2)[0, 1:]  # rewards of 20, and of 21 as agent 1 terminates
    rows["a", "action"] = torch.tensor([[0, 1]])
    critics = [constant(QCritic(env, "a"), values) for values in ([1.0, 5.0], [3.0, 3.0])]
    actor = constant(Actor(env, "a"), [0.0, 0.0])
    terms = SACLoss(actor, critics, alpha=2.0, gamma=0.5, target_entropy=0.1)(rows)
    soft = (1 + 3) / 2 + 2 * math.log(2)
    errors = [20 + soft / 2 - 1, 20 + soft / 2 - 3, 21 - 5, 21 - 3]
    assert terms["loss_qvalue"].item() == pytest.approx(sum(e**2 for e in errors) / 2)
    assert terms["loss_actor"].item() == pytest.approx(-soft)
    assert terms["loss_alpha"].item() == pytest.approx(math.log(2) * (math.log(2) - 0.1))


def test_td3_takes_the_lowest_target_and_delays_the_policy():
    env = make_env(Scripted, action_spaces=FLOATS)
    rows = collect(env, None, 2)[0, 1:]
    critics = [constant(QCritic(env, "a"), [value]) for value in (4.0, 2.0)]
    loss = DDPGLoss(DeterministicActor(env, "a"), critics, gamma=0.5, policy_delay=2, smoothing=0.2)
    terms = loss(rows)
    assert terms["loss_qvalue"].item() == 17**2 + 19**2  # both agents' targets are 21
    assert terms["loss_actor"].item() == -4
    trains_policy = []
    for _ in range(4):
        loss.update_targets()
        trains_policy.append("loss_actor" in loss(rows))
    assert trains_policy == [False, True, False, True]


@pytest.mark.parametrize(("bound", "cost"), [(1, 0.5 * (7 - 2) ** 2), (math.inf, 0)])
def test_a_saturated_action_is_pulled_back_unless_it_has_no_bound(bound, cost):
    env = make_env(Scripted, action_spaces=dict.fromkeys(FLOATS, spaces.Box(-bound, bound, (2,))))
    actor = constant(DeterministicActor(env, "a"), [-7.0, 1.9])
    loss = DDPGLoss(actor, [constant(QCritic(env, "a"), [4.0])], saturation_cost=0.5)
    term = loss(collect(env, None, 2)[0, 1:])["loss_actor"]
    assert term.item() == pytest.approx(cost - 4)
    term.backward()
    assert actor.net.layers[-1].bias.grad.tolist() == [-5 * bool(cost), 0]


def test_the_anchor_is_the_likelihood_of_the_replayed_actions():
    env = make_env(Scripted, action_spaces=dict.fromkeys(FLOATS, spaces.Discrete(2)))
    actor = constant(Actor(env, "a"), [0.0, math.log(3)])
    loss, rows = SACLoss(actor, [QCritic(env, "a")]), collect(env, None, 2)[0, 1:]
    assert "loss_anchor" not in loss(rows)
    loss.is_anchored = True
    rows["a", "action"].zero_()
    assert loss(rows)["loss_anchor"].item() == pytest.approx(2 * math.log(4))


def test_noise_is_clipped_and_stays_in_bounds():
    env = make_env(Scripted, action_spaces=FLOATS)
    actor, agents = DeterministicActor(env, "a"), env.reset()["a"].expand(500, 1, 2)
    centre = torch.zeros(500, 1, 2, 1)
    assert actor.action(centre, agents, 1.0, 0.3).abs().max() == pytest.approx(0.3)
    assert actor.action(centre, agents, 5.0).abs().max() == 1


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("inputs", ["local", "team", "pool", "attention"])
@pytest.mark.parametrize("kind", ["discrete sac", "sac", "ddpg"])
def test_each_term_trains_only_its_own_network(kind, inputs, memory):
    env = make_env("vmas/balance", num_envs=2, continuous_actions=kind != "discrete sac")
    actor = (DeterministicActor if kind == "ddpg" else Actor)(env, "agents")
    critic = QCritic(env, "agents", inputs=inputs, memory=memory)
    terms = (DDPGLoss if kind == "ddpg" else SACLoss)(actor, [critic])(collect(env, actor, 4))
    for term, own, other in (("loss_actor", actor, critic), ("loss_qvalue", critic, actor)):
        actor.zero_grad(), critic.zero_grad()
        terms[term].backward(retain_graph=True)
        assert own.net.layers[-1].weight.grad.any()
        assert all(p.grad is None for p in other.parameters())


@pytest.mark.parametrize("inputs", ["team", "pool", "attention"])
def test_a_critic_sees_all_actions_and_an_actor_follows_its_own_value(inputs):
    lives = [(name, 0, 4, "truncated") for name in FLOATS]
    env = make_env(Scripted, num_envs=4, lives=lives, action_spaces=FLOATS)
    a, b = (DeterministicActor(env, group) for group in "ab")
    critic, rows = QCritic(env, "a", inputs=inputs), collect(env, SuperAgent([a, b]), 3)
    own, other = (rows[group, "action"].requires_grad_() for group in "ab")
    context = critic.context(rows)
    by_own, by_other = torch.autograd.grad(context[..., 0, :].square().sum(), [own, other])
    assert by_own[..., 0, :].abs().max() < 1e-4 < by_own[..., 1, :].abs().max()
    assert by_other.any()
    DDPGLoss(a, [critic], others=[b])(rows.detach())["loss_actor"].backward()
    assert a.net.layers[-1].weight.grad.any()
    assert all(p.grad is None for part in (b, critic) for p in part.parameters())
    with pytest.raises(ValueError, match=r"sees the actions of \['b'\]; give their actors"):
        DDPGLoss(a, [critic])
