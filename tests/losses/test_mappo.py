import pytest
import torch
from helpers import collect, gradients, nudge
from tensordict.nn import NormalParamExtractor, TensorDictModule, set_composite_lp_aggregate
from torchrl.envs import VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives.multiagent import MAPPOLoss as StockLoss
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.comm_models import Actor, Critic
from tdmarl.losses import MAPPOLoss

OBSERVATION, VALUE = ("agents", "observation"), ("agents", "state_value")


def stock_models(env, continuous):
    def network(outputs, central):
        inputs = env.observation_spec[OBSERVATION].shape[-1]
        return MultiAgentMLP(inputs, outputs, 3, centralized=central, share_params=True, depth=1)

    if continuous:
        keys, kind = [("agents", "loc"), ("agents", "scale")], TanhNormal
        body = torch.nn.Sequential(network(4, False), NormalParamExtractor())
    else:
        keys, kind, body = (
            [("agents", "logits")],
            torch.distributions.Categorical,
            network(9, False),
        )
    actor = ProbabilisticActor(
        TensorDictModule(body, [OBSERVATION], keys),
        in_keys=keys,
        out_keys=[("agents", "action")],
        distribution_class=kind,
        return_log_prob=True,
    )
    return actor, TensorDictModule(network(1, True), [OBSERVATION], [VALUE])


@set_composite_lp_aggregate(False)
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("options", [{}, {"clip_value": 0.05, "loss_critic_type": "l2"}])
def test_terms_and_gradients_equal_those_of_stock_torchrl(continuous, options):
    env = make_env(
        "vmas/navigation", 8, seed=0, n_agents=3, max_steps=7, continuous_actions=continuous
    )
    actor, critic = stock_models(env, continuous)
    batch = collect(env, actor, 10)
    ours = MAPPOLoss(actor, critic, "agents", critic_coeff=0.7, entropy_coeff=0.02, **options)
    stock = StockLoss(
        actor, critic, critic_coeff=0.7, entropy_coeff=0.02, functional=False, **options
    )
    stock.set_keys(reward=("agents", "reward"), action=("agents", "action"), value=VALUE)
    stock.make_value_estimator(gamma=ours.gamma, lmbda=ours.lmbda)
    with torch.no_grad():
        theirs = stock.value_estimator(batch.clone())
    ours.compute_advantages(batch)
    torch.testing.assert_close(batch["agents", "advantage"], theirs["advantage"])
    nudge(ours)

    results = []
    for loss, data in ((ours, batch), (stock, theirs)):
        torch.manual_seed(1)  # the entropy of a squashed Gaussian is estimated from a sample
        results.append(gradients(loss, data.reshape(-1)))
    (terms, gradient), (stock_terms, stock_gradient) = results
    assert 0.05 < terms["clip_fraction"] < 0.95
    for key in ("loss_objective", "loss_critic", "loss_entropy"):
        torch.testing.assert_close(terms[key], stock_terms[key], atol=1e-5, rtol=0)
    torch.testing.assert_close(gradient, stock_gradient, atol=1e-5, rtol=0)


def with_deaths(inputs="team", **options):
    lives = [("a_0", 0, 6, "truncated"), ("a_1", 0, 2, "terminated"), ("a_2", 3, 5, "truncated")]
    env = make_env(Scripted, num_envs=3, lives=lives)
    actor = Actor(env, "a")
    loss = MAPPOLoss(actor, Critic(env, "a", inputs=inputs), "a", **options)
    return loss, collect(env, actor, 8)


@pytest.mark.parametrize("inputs", ["team", "local"])
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 1e9])
def test_garbage_in_empty_slots_changes_nothing(inputs, garbage):
    results = []
    for filler in (0.0, garbage):
        torch.manual_seed(0)
        loss, batch = with_deaths(inputs, clip_value=0.1)
        for agents in (batch["a"], batch["next", "a"]):
            agents["observation"][~agents["alive"]] = filler
        batch["next", "a", "reward"][~batch["a", "alive"]] = filler
        batch["a", "action_log_prob"][~batch["a", "mask"]] = filler
        loss.compute_advantages(batch)
        for key in ("advantage", "value_target", "state_value"):
            batch["a", key][~batch["a", "mask"]] = filler
        nudge(loss)
        results.append((*gradients(loss, batch.reshape(-1)), loss.value_norm.state_dict()))
    (terms, *clean), (dirty_terms, *dirty) = results
    assert (terms == dirty_terms).all()
    torch.testing.assert_close(clean, dirty, atol=0, rtol=0)


def test_more_empty_slots_change_nothing():
    loss, batch = with_deaths("local")
    rows = loss.compute_advantages(batch).reshape(-1).select("a")
    nudge(loss)
    padded = rows.copy()
    padded["a"] = torch.cat([rows["a"], rows["a"][:, [0] * 5].clone().zero_()], 1)
    (terms, gradient), (padded_terms, padded_gradient) = (
        gradients(loss, x) for x in (rows, padded)
    )
    torch.testing.assert_close(terms.to_dict(), padded_terms.to_dict())
    torch.testing.assert_close(gradient, padded_gradient)


def test_a_minibatch_as_long_as_the_team_equals_a_plain_loop():
    loss, batch = with_deaths(normalize_advantage="none", loss_critic_type="l2")
    rows = loss.compute_advantages(batch)[0, 1:4]
    nudge(loss, 0.3)
    log_prob = loss.actor_network.get_dist(rows).log_prob(rows["a", "action"])
    value = loss.critic_network(rows.clone())["a", "state_value"]
    gains, errors = [], []
    for t, slot in rows["a", "mask"].nonzero().tolist():
        agent = rows["a"][t, slot]
        ratio = (log_prob[t, slot] - agent["action_log_prob"]).exp().item()
        advantage = agent["advantage"].item()
        gains.append(min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage))
        errors.append(((value[t, slot] - agent["value_target"]) / loss.value_norm.scale()).item())
    terms = loss(rows)
    assert len(gains) == 5
    assert terms["loss_objective"].item() == pytest.approx(-sum(gains) / 5, rel=1e-5)
    assert terms["loss_critic"].item() == pytest.approx(sum(e**2 for e in errors) / 5, rel=1e-4)


@pytest.mark.parametrize(("how", "expected"), [("truncated", 19.0), ("terminated", 10.0)])
@pytest.mark.parametrize("episode_ends", [True, False])
def test_the_last_observation_is_bootstrapped_only_after_a_truncation(how, expected, episode_ends):
    lives = [("a_0", 0, 1, how), ("a_1", 0, 1 if episode_ends else 5, how)]
    env = make_env(Scripted, lives=lives)
    critic = TensorDictModule(
        lambda x: 10 * x[..., :1], [("a", "observation")], [("a", "state_value")]
    )
    actor = Actor(env, "a")
    batch = MAPPOLoss(actor, critic, "a", gamma=0.9).compute_advantages(collect(env, actor, 3))
    assert batch["a", "value_target"][0, 0, 0].item() == pytest.approx(expected)


def test_a_minibatch_with_no_agent_gives_zeros():
    loss, batch = with_deaths()
    rows = loss.compute_advantages(batch).reshape(-1)
    rows["a", "mask"] = torch.zeros_like(rows["a", "mask"])
    terms, gradient = gradients(loss, rows)
    assert not terms.any()
    assert not gradient.any()


def test_our_models_learn_from_a_stock_env():
    env = VmasEnv("balance", num_envs=4, max_steps=5, seed=0)
    actor = Actor(env, "agents")
    loss = MAPPOLoss(actor, Critic(env, "agents"), "agents")
    terms, gradient = gradients(loss, loss.compute_advantages(collect(env, actor, 8)).reshape(-1))
    assert terms["kl"] == pytest.approx(0, abs=1e-6)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_misuse_is_named():
    loss, batch = with_deaths()
    with pytest.raises(ValueError, match="call compute_advantages"):
        loss(batch)
    with pytest.raises(ValueError, match="the actor is for group 'a'"):
        MAPPOLoss(loss.actor_network, loss.critic_network, "b")
    with pytest.raises(TypeError, match="entropy_coef"):
        MAPPOLoss(loss.actor_network, loss.critic_network, "a", entropy_coef=0.1)
