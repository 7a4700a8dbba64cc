import pytest
import torch
from helpers import collect, gradients, nudge
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import VmasEnv
from torchrl.modules import QValueModule, VDNMixer
from torchrl.objectives import DQNLoss, QMixerLoss, SoftUpdate
from toy_envs import Scripted, Turns, Whisper

from tdmarl import make_env
from tdmarl.comm_models import VDN, Actor, CommNet, Critic, QActor, QMix, SuperAgent
from tdmarl.losses import QLoss


def table(env, group="a", **options):
    """An actor whose values are `[step, 2 * step + number]`."""
    actor = QActor(env, group, hidden=[], dueling=False, **options)
    with torch.no_grad():
        actor.net.layers[0].weight.copy_(torch.tensor([[1.0, 0], [2, 1]]))
    return actor


def scripted_rows(steps=4, **options):
    env = make_env(Scripted, **options)
    rows = collect(env, None, steps)[0]
    rows["a", "action"] = torch.zeros_like(rows["a", "action"])
    return env, rows


def test_iql_equals_a_hand_worked_value():
    env, rows = scripted_rows()
    rows.names = None
    terms = QLoss(table(env), gamma=0.5)(rows)
    # Agent 0 has the value t and the target 10 (t + 1) + (t + 1); it is truncated.
    # Agent 1 has the targets 11 + 1.5, and then 21 as it terminates.
    errors = [[11, 12.5], [21, 20], [31, 0], [41, 0]]
    assert rows["a", "td_error"].squeeze(-1).tolist() == errors
    assert terms["loss_qvalue"].item() == pytest.approx(
        sum(e**2 for row in errors for e in row) / 6
    )


def test_n_steps_stop_at_the_end_of_a_life():
    env, rows = scripted_rows(8)
    QLoss(table(env), gamma=0.5, n_steps=3, cut_traces=False, td_lambda=1)(rows)
    first, second = rows["a", "td_error"].squeeze(-1).T.tolist()
    assert first[:4] == [10 + 10 + 7.5 + 0.75, 20 + 15 + 10 + 1 - 1, 30 + 20 + 2 - 2, 41]
    assert second[:4] == [11 + 10.5, 20, 0, 0]


@pytest.mark.parametrize("mixer", [None, VDN()])
def test_a_trace_is_cut_before_an_action_that_is_not_the_best(mixer):
    env, rows = scripted_rows(8)

    def loss(**options):
        options = {"cut_traces": False} | options
        return QLoss(table(env), mixer, gamma=0.5, **options)(rows)["loss_qvalue"].item()

    # Action 0, which all took, is never the best after the first step.
    assert loss(n_steps=3, cut_traces=True) == loss(n_steps=1) != loss(n_steps=3)
    tolerant = [loss(n_steps=3, cut_traces=True, trace_tolerance=x) for x in (0.5, 100)]
    assert tolerant == [loss(n_steps=1), loss(n_steps=3)]
    rows["a", "action"] += 1
    assert loss(n_steps=3, cut_traces=True) == loss(n_steps=3) != loss(n_steps=1)


def test_a_mixer_that_makes_much_of_a_tolerated_action_cuts_the_trace():
    env, rows = scripted_rows(8)

    def loss(factor, **options):
        mixer = VDN()
        mixer.register_forward_hook(lambda module, inputs, total: factor * total)
        return QLoss(table(env), mixer, gamma=0.5, **options)(rows)["loss_qvalue"].item()

    # Each agent's own action is within this tolerance, and so is their plain sum.
    tolerant = {"n_steps": 3, "trace_tolerance": 20}
    assert loss(1, **tolerant) == loss(1, n_steps=3, cut_traces=False) != loss(1, n_steps=1)
    assert loss(100, **tolerant) == loss(100, n_steps=1)


def test_vdn_equals_a_hand_worked_value():
    env, rows = scripted_rows()
    rows.names = None
    terms = QLoss(table(env), VDN(), gamma=0.5)(rows)
    # The mean reward of those who took part; the values of those who stay; less those taken.
    errors = [10.5 + (2 + 3) / 2 - 0, 20.5 + 4 / 2 - 2, 30 + 6 / 2 - 2, 40 + 8 / 2 - 3]
    assert terms["loss_qvalue"].item() == pytest.approx(sum(e**2 for e in errors) / 4)


@pytest.mark.parametrize(("double", "next_value"), [(True, 1), (False, 2)])
def test_double_q_lets_the_actor_pick_and_the_target_value(double, next_value):
    env, rows = scripted_rows(1)
    loss = QLoss(table(env), gamma=1.0, double=double)
    loss.actor_network.net.layers[0].weight.data[1] *= -1
    loss(rows)
    assert rows["a", "td_error"][0, 0].item() == 10 + next_value


def test_illegal_actions_are_neither_taken_nor_bootstrapped():
    env, rows = scripted_rows(1)
    legal = torch.tensor([True, False]).expand(1, 2, 2)
    rows["next", "a", "action_mask"] = legal
    QLoss(table(env), gamma=1.0)(rows)
    assert rows["a", "td_error"][0, 0].item() == 10 + 1
    many = rows["next"].expand(200, 1).clone()
    assert not table(env, exploration=0.5)(many)["a", "action"].any()


def test_the_reward_for_waiting_is_credited_to_the_last_action():
    env = make_env(Turns)
    rows = collect(env, None, 4)[0]
    rows["a", "action"] = torch.zeros_like(rows["a", "action"])
    QLoss(table(env), gamma=0.5)(rows)
    # Its own move pays 1 and the other's 100. At step 2 it is worth 4; then the game is over.
    assert rows["a", "td_error"][:, 0, 0].tolist() == [1 + 50 + 1, 0, 1 + 50 - 2, 0]


def test_credit_after_exit_adds_the_teams_value_to_the_last_reward():
    env, rows = scripted_rows()
    team = Critic(env, "a", team=True, normalize=False, hidden=[])
    for name, parameter in team.named_parameters():
        parameter.data.fill_(6.0 if name.endswith("bias") else 0.0)
    rows.names = None
    terms = QLoss(table(env), gamma=0.5, team_critic=team)(rows)
    assert rows["a", "td_error"][:2, 1, 0].tolist() == [12.5, 20 + 3]
    errors = [reward + 3 - 6 for reward in (10.5, 20.5, 30, 40)]
    assert terms["loss_team"].item() == pytest.approx(sum(e**2 for e in errors) / 4)


@pytest.mark.parametrize("algo", ["iql", "vdn", "qmix"])
def test_the_loss_and_its_gradient_equal_those_of_stock_torchrl(algo):
    env = make_env("tdmarl/goal_swap", num_envs=16, seed=0)
    actor = QActor(env, "agents", dueling=False, exploration=1.0)
    mixer = {"iql": None, "vdn": VDN(), "qmix": QMix(env, "agents", residual=False)}[algo]
    nudge(actor)
    rows = collect(env, actor, 12).reshape(-1)
    rows.names = None
    ours = QLoss(actor, mixer, gamma=0.9)
    names = ("action", "action_value", "chosen_action_value")
    action, values, chosen = (("agents", name) for name in names)
    network = TensorDictSequential(
        TensorDictModule(actor.net, [("agents", "observation")], [values]),
        QValueModule("categorical", values, out_keys=[action, values, chosen]),
    )
    data = rows.clone()
    if mixer is None:
        stock = DQNLoss(network, action_space="categorical", double_dqn=True)
        data["next", "agents", "done"] = data["next", "agents", "truncated"]
        ends = {name: ("agents", name) for name in ("reward", "done", "terminated")}
        stock.set_keys(action=action, action_value=values, value=chosen, **ends)
    else:
        net, inputs = VDNMixer(3, "cpu"), [chosen]
        if algo == "qmix":
            net, inputs = mixer.net, [chosen, "state"]
            for part in (data, data["next"]):
                part["state"] = mixer.view.row(part)
        module = TensorDictModule(net, inputs, ["chosen_action_value"])
        stock = QMixerLoss(network, module, action_space="categorical")
        stock.set_keys(action=action, action_value=values, local_value=chosen)
        data["next", "reward"] = data["next", "agents", "reward"].mean(-2)
    SoftUpdate(stock, tau=0.1)
    stock.make_value_estimator(gamma=0.9)
    trained = [p for p in ours.parameters() if p.requires_grad]
    mine, theirs = ours(rows)["loss_qvalue"], stock(data)["loss"]
    torch.testing.assert_close(mine, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, trained) for x in (mine, theirs)))


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_new_mixer_is_near_the_sum_at_any_scale_of_the_state(scale):
    env = make_env("tdmarl/goal_swap", num_envs=64)
    values, row = torch.randn(64, 3, requires_grad=True), env.reset()
    row["agents", "observation"] *= scale
    mixed = QMix(env, "agents")(values, row)
    mixed.sum().backward()
    assert ((values.grad >= 1) & (values.grad < 1.5)).all()
    assert (mixed[:, 0] - values.sum(-1)).abs().mean() < 0.6


def test_qmix_never_falls_when_an_agents_value_rises():
    env = make_env("tdmarl/goal_swap", num_envs=64)
    values = torch.randn(64, 3, requires_grad=True)
    QMix(env, "agents")(values, env.reset()).sum().backward()
    assert (values.grad >= 0).all()
    assert values.grad.any()


@pytest.mark.parametrize("differentiable", [True, False])
def test_the_listeners_loss_trains_the_speaker(differentiable):
    env = make_env(Whisper, num_envs=8, seed=0)
    speaker, listener = QActor(env, "speaker"), QActor(env, "listener")
    listener.listen_to(speaker, CommNet(), differentiable=differentiable)
    rows = collect(env, SuperAgent([speaker, listener]), 4)
    QLoss(listener)(rows)["loss_qvalue"].backward()
    gradient = speaker.net.layers[0].weight.grad
    assert (gradient is not None and bool(gradient.any())) == differentiable


def test_targets_move_by_tau_and_are_saved():
    env, rows = scripted_rows()
    loss = QLoss(table(env), tau=0.25)
    loss.actor_network.net.layers[0].bias.data += 4
    loss.update_targets()
    assert loss.targets[0].net.layers[0].bias.tolist() == [1, 1]
    other = QLoss(table(env))
    other.load_state_dict(loss.state_dict())
    assert other(rows)["loss_qvalue"] == loss(rows)["loss_qvalue"]


def test_it_learns_from_a_stock_env():
    env = VmasEnv("balance", num_envs=4, max_steps=5, seed=0, continuous_actions=False)
    actor = QActor(env, "agents")
    _, gradient = gradients(QLoss(actor, QMix(env, "agents")), collect(env, actor, 8))
    assert gradient.isfinite().all()
    assert gradient.any()


def test_misuse_is_named():
    env = make_env("vmas/balance")
    with pytest.raises(ValueError, match=r"needs discrete actions.*masac or maddpg"):
        QActor(env, "agents")
    with pytest.raises(ValueError, match="give the loss a QActor"):
        QLoss(Actor(env, "agents"))
