import json

import pytest
import torch
from helpers import weights
from pitfalls import Relay, fit, lines
from radio_parts import BUILT_IN, Symbols
from torchrl.envs import set_exploration_type

from tdmarl.analysis._link_curves import link_curves
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.errors import UsageError
from tdmarl.trainers import Config, ReplayConfig, evaluate, load_run, plan

pytestmark = pytest.mark.filterwarnings("ignore:with .* bits, the graph channel")

QUICK = {"num_envs": 256, "batch": Budget(size=256), "lr": 0.03, "hidden": [16], "epochs": 2}
TAG = {"env": "vmas/simple_tag", "env_kwargs": {"max_steps": 3}, "comm": "commnet"}


def evaluated(capsys, run, *flags):
    capsys.readouterr()
    assert main(["eval", str(run), "--json", "--episodes", "256", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    out = tmp_path_factory.mktemp("relay")
    return fit(out, Relay, **QUICK, frames=4096, comm="commnet", link={"bits": 4})


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_trained_team_names_no_more_symbols_than_two_bits_allow(name, tmp_path):
    fit(tmp_path, Symbols, **QUICK, frames=6144, comm=name, link={"bits": 2})
    assert max(line["return"] for line in lines(tmp_path)) < 0.5 + 0.1
    env, policy = load_run(tmp_path, num_envs=4096)
    for mode in ("deterministic", "random"):
        with torch.no_grad(), set_exploration_type(mode):
            assert 0.14 < 2 * env.rollout(1, policy)["next", "agents", "reward"].mean() < 0.5 + 0.03


def test_the_short_forms_are_cases_of_the_link(tmp_path):
    options = {"env": "tdmarl/goal_swap", "comm": "commnet"}
    short = fit(tmp_path / "a", **options, message_loss=0.3, comm_delay=True)
    link = fit(tmp_path / "b", **options, link={"loss": 0.3, "delay": 1})
    assert torch.equal(weights(short), weights(link))
    with pytest.raises(UsageError, match=r"message_loss is short for link\.loss"):
        Config(**options, message_loss=0.3, link={"loss": 0.5})


def test_groups_have_their_own_links_and_share_a_senders_bits(tmp_path):
    flags = (
        "--comm commnet --link.bits 8 --link.delay [0,1] --num_envs 64 --frames 192 --hidden [4]"
    )
    own = ["--per_group", '{"agents": {"link": {"loss": 0.5}}}', "--out", str(tmp_path)]
    assert main(["train", "vmas/simple_tag", *flags.split(), *own]) == 0
    last = lines(tmp_path)[-1]
    assert (last["adversary/bits_sent"], last["adversary/delivered"]) == (8, 1)
    assert last["agents/bits_sent"] <= 8
    assert last["agents/delivered"] == pytest.approx(0.5, abs=0.1)
    assert load_run(tmp_path)[1].actors["agents"].links[0].longest_delay == 1
    with pytest.raises(UsageError, match="a packet to each of 2 groups"):
        plan(Config(**TAG, link={"bits": 1}))


def test_a_saved_player_keeps_its_link_and_is_heard_after_the_delay(tmp_path):
    run = fit(tmp_path, **TAG, link={"bits": 8, "delay": 2}, lr=0.1)

    def actions(**players):
        env, policy = load_run(run, num_envs=2, players=players)
        with torch.no_grad(), set_exploration_type("deterministic"):
            return env.rollout(3, policy)["adversary", "action"]

    torch.testing.assert_close(actions(adversary_1=run), actions())


@pytest.mark.parametrize("algo", ["qmix", "masac"])
def test_a_sender_learns_from_replay(algo, tmp_path):
    link = {"range": 9, "bits": 8, "loss": 0.2, "burst": 2, "delay": [1, 2], "noise": 0.1}
    options = {"env": "tdmarl/goal_swap", "algo": algo, "comm": "ic3net", "memory": "gru"}
    options |= {"link": link | {"cost": 0.1}, "replay": ReplayConfig(warmup=32), "minibatch": 32}
    runs = [fit(tmp_path / str(lr), **options, sequence_length=2, lr=lr) for lr in (0, 0.1)]
    before, after = (load_run(x)[1].actors["agents"].links[0].channel.speak.weight for x in runs)
    assert not torch.equal(before, after)
    assert 0 < lines(runs[1])[-1]["agents/loss_message_cost"] <= 0.1


def test_a_gate_stays_open_only_while_a_message_is_worth_its_cost(tmp_path):
    def bits(cost):
        options = QUICK | {"link": {"bits": 4, "cost": cost}, "lr": 0.1, "epochs": 4}
        run = fit(tmp_path / str(cost), Relay, **options, frames=4096, comm="ic3net")
        return evaluate(*load_run(run), 256)

    cheap, dear = bits(0.01), bits(3)
    assert (cheap["return"], dear["agents/bits_sent"]) == (2, 0)
    assert cheap["agents/bits_sent"] > 1


def test_eval_shows_what_the_messages_are_worth(relay, capsys):
    on = evaluated(capsys, relay)
    assert (on["return"], on["agents/bits_sent"], on["agents/delivered"]) == (2, 4, 1)
    assert on["agents/action_change"] == pytest.approx(0.5, abs=0.1)
    mute, lost = (evaluated(capsys, relay, *x) for x in (["--messages", "mute"], ["--link.loss=1"]))
    assert mute["return"] == lost["return"] == pytest.approx(1, abs=0.15)
    assert mute["agents/action_change"] == mute["agents/delivered"] == 0
    assert evaluated(capsys, relay, "--messages", "shuffle")["return"] == pytest.approx(1, abs=0.15)
    assert evaluated(capsys, relay, "--link.delay", "1")["return"] == mute["return"]


def test_eval_sends_no_more_bits_than_training_did(relay):
    for given, sent in (2, 2), (9, 4), (None, 4):
        assert evaluate(*load_run(relay, link={"bits": given}), 4)["agents/bits_sent"] == sent


def test_plot_draws_the_return_against_a_setting(relay, tmp_path, capsys):
    flags = ["--x", "link.loss", "--episodes", "256", "--out", str(tmp_path / "loss.png")]
    assert main(["plot", str(relay), *flags, "--values", "[1,0,0.5]"]) == 0
    points = [line.split() for line in capsys.readouterr().out.splitlines()[1:4]]
    assert [words[1] for words in points] == ["0:", "0.5:", "1:"]
    assert [float(words[2]) for words in points] == pytest.approx([2, 1.5, 1], abs=0.15)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_runs_that_differ_in_a_setting_make_one_curve(relay, tmp_path):
    options = QUICK | {"frames": 256, "comm": "commnet", "link": {"bits": 1}}
    runs = [relay, *(fit(tmp_path / str(seed), Relay, **options, seed=seed) for seed in (1, 2))]
    (curve,) = link_curves(runs, "link.bits", "agents/bits_sent", None, 4)
    assert curve.x.tolist() == curve.y.tolist() == [1, 4]
    assert curve.low[0] == 1


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        ({}, "--messages mute", "sends no messages"),
        ({"comm": "commnet"}, "--messages mutte", "did you mean 'mute'"),
        ({"comm": "commnet"}, "--link.range 1", "needs positions"),
        ({"comm": "commnet", "comm_delay": True}, "--link.delay 0", "at 1 or more"),
    ],
)
def test_eval_refuses_a_link_that_cannot_be(options, flags, cause, tmp_path, capsys):
    assert main(["eval", str(fit(tmp_path, Relay, **options)), *flags.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"link": {"loss": 0.1}}, "link has no effect without a channel"),
        ({"comm": "commnet", "link": {"burst": 2}}, "link.burst has no effect"),
        ({"comm": "commnet", "link": {"cost": 1}}, "link.cost has no effect"),
    ],
)
def test_a_setting_without_effect_is_named(options, warning):
    with pytest.warns(UserWarning, match=warning):
        plan(Config(env="tdmarl/two_step", frames=256, **options))
