"""An empty slot has no effect on any off-policy loss."""

import pytest
import torch
from gymnasium import spaces
from helpers import collect, gradients, nudge
from toy_envs import Scripted

from tdmarl import make_env
from tdmarl.collectors import Replay
from tdmarl.comm_models import (
    VDN,
    Actor,
    Attention,
    Critic,
    DeterministicActor,
    QActor,
    QCritic,
    QMix,
)
from tdmarl.losses import DDPGLoss, QLoss, SACLoss

LIVES = [("a_0", 0, 6, "truncated"), ("a_1", 0, 2, "terminated"), ("a_2", 3, 5, "truncated")]
FLOATS = {name: spaces.Box(-1, 1, (2,)) for name, *_ in LIVES}
CASES = [
    *((algo, "team") for algo in ("iql", "vdn", "qmix")),
    *(
        (algo, inputs)
        for algo in ("sac", "continuous sac", "ddpg")
        for inputs in ("team", "pool", "attention")
    ),
]


def build(algo, inputs, memory="none", lives=LIVES):
    torch.manual_seed(0)
    floats = algo in ("continuous sac", "ddpg")
    env = make_env(Scripted, 3, seed=0, lives=lives, action_spaces=FLOATS if floats else {})
    model, options = {"channel": Attention(), "memory": memory}, {"n_steps": 3}
    if algo in ("vdn", "qmix"):
        mixer = VDN() if algo == "vdn" else QMix(env, "a")
        return env, QLoss(QActor(env, "a", **model), mixer, **options)
    options["team_critic"] = Critic(env, "a", inputs=inputs, team=True, normalize=False)
    if algo == "iql":
        return env, QLoss(QActor(env, "a", **model), **options)
    kind, actor = (DDPGLoss, DeterministicActor) if algo == "ddpg" else (SACLoss, Actor)
    critics = [QCritic(env, "a", inputs=inputs) for _ in range(2)]
    return env, kind(actor(env, "a", **model), critics, **options)


@pytest.mark.parametrize(("algo", "inputs"), CASES)
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_garbage_changes_nothing(algo, inputs, memory):
    results = []
    for filler in (0.0, torch.nan, torch.inf):
        env, loss = build(algo, inputs, memory)
        batch = collect(env, loss.actor_network, 8)
        for agents in (batch["a"], batch["next", "a"]):
            agents["observation"][~agents["alive"]] = filler
        batch["next", "a", "reward"][~batch["next", "a", "alive"]] = filler
        action = batch["a", "action"]
        action[~batch["a", "mask"]] = filler if action.is_floating_point() else 99 * bool(filler)
        nudge(loss)
        terms, gradient = gradients(loss, batch)
        results.append((terms.to_dict(), gradient, batch["a", "td_error"]))
    assert results[0][1].any()
    for dirty in results[1:]:
        torch.testing.assert_close(dirty, results[0], atol=0, rtol=0)


@pytest.mark.parametrize(("algo", "inputs"), CASES)
def test_a_time_limit_changes_no_target(algo, inputs):
    env, loss = build(algo, inputs, lives=[(f"a_{i}", 0, 2, "truncated") for i in range(2)])
    nudge(loss)
    cut = collect(env, loss.actor_network, 2)[:, 1]
    going_on = cut.clone()
    for key in ("done", "truncated", ("a", "truncated"), ("a", "mask")):
        going_on["next", key] = ~cut["next", key]
    assert cut["next", "done"].all()
    for rows in (cut, going_on):
        torch.manual_seed(0)
        loss(rows)
    torch.testing.assert_close(cut["a", "td_error"], going_on["a", "td_error"])


@pytest.mark.parametrize(("algo", "inputs"), CASES[:5])
@pytest.mark.parametrize("last_step", [6, 5], ids=["complete", "one leaves in the second batch"])
def test_a_lean_sample_gives_the_same_loss(algo, inputs, last_step):
    lives = [("a_0", 0, 6, "truncated"), ("a_1", 0, last_step, "truncated")]
    env, loss = build(algo, inputs, "gru", lives)
    batch, replay = collect(env, loss.actor_network, 9), Replay(100)
    for part in batch.split(3, 1):
        replay.extend(part)
    results = []
    for lean in (False, True):
        torch.manual_seed(0)
        sample = replay.sample(40, n_steps=3, sequence_length=2, lean=lean)
        assert (("a", "alive") not in sample) == (lean and last_step == 6)
        terms, gradient = gradients(loss, sample)
        results.append((terms.to_dict(), gradient))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("algo", "inputs"), [("iql", "pool"), ("vdn", ""), ("ddpg", "attention")])
def test_more_empty_slots_change_nothing(algo, inputs):
    env, loss = build(algo, inputs)
    rows = collect(env, loss.actor_network, 8)
    padded = rows.clone()
    for key in ("a", ("next", "a")):
        padded[key] = torch.cat([rows[key], rows[key][:, :, [0] * 5].clone().zero_()], 2)
    (terms, gradient), (more_terms, more) = (gradients(loss, x) for x in (rows, padded))
    torch.testing.assert_close((terms.to_dict(), gradient), (more_terms.to_dict(), more))


@pytest.mark.parametrize("algo", ["iql", "qmix", "sac", "ddpg"])
def test_rows_in_which_nobody_acts_give_no_error(algo):
    env, loss = build(algo, "team")
    rows = collect(env, loss.actor_network, 4)
    rows["a", "mask"] = torch.zeros_like(rows["a", "mask"])
    terms, gradient = gradients(loss, rows)
    assert terms["loss_qvalue"] == 0
    assert not rows["a", "td_error"].any()
    assert gradient.isfinite().all()
