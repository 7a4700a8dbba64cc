import json

import pytest
import torch
from toy_envs import Matching

from tdmarl import make_env
from tdmarl.cli import main
from tdmarl.collectors import Budget
from tdmarl.comm_models import Actor, CommNet, Critic
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers import Config, Learner, PPOStepper, evaluate, load_run, train


def run(out, env="toy_envs:Whisper", **options):
    defaults = {"frames": 6144, "batch": Budget(size=256), "minibatch": 128, "epochs": 4}
    return train(Config(env=env, progress=False, **defaults | options), out)


def weights(out, group):
    return torch.nn.utils.parameters_to_vector(load_run(out)[1].actors[group].parameters())


@pytest.mark.learning
def test_goal_swap_is_learnt_with_a_channel_and_not_without(tmp_path):
    for comm, low, high in (("concat", -9, -3.5), ("none", -24, -19)):
        options = {"frames": 50_000, "batch": Budget(size=2048), "minibatch": 256}
        run(tmp_path / comm, "tdmarl/goal_swap", comm=comm, **options)
        assert low < evaluate(*load_run(tmp_path / comm), 1000)["return"] < high


@pytest.mark.parametrize(
    ("options", "learnt"),
    [
        ({"comm": "commnet"}, True),
        ({"comm": "dial", "message_size": 4, "comm_kwargs": {"noise": 0.5}}, True),
        ({"comm": "commnet", "hears": ["listener"]}, False),
    ],
    ids=str,
)
@pytest.mark.learning
def test_one_group_learns_to_tell_another(tmp_path, options, learnt):
    run(tmp_path, **options)
    score = evaluate(*load_run(tmp_path), 200)["return"]
    assert score == 1 if learnt else score < 0.5


def test_a_frozen_listener_trains_its_speaker_and_stays_as_it_is(tmp_path):
    # The speaker has one action and no reward: only the listener's loss can move it.
    listener = {"comm": "commnet", "hears": ["speaker"], "frozen": True}
    for name, lr in (("start", 0.0), ("end", 0.01)):
        run(tmp_path / name, per_group={"listener": listener}, lr=lr, frames=512)
    assert torch.equal(*(weights(tmp_path / name, "listener") for name in ("start", "end")))
    assert not torch.equal(*(weights(tmp_path / name, "speaker") for name in ("start", "end")))


def test_a_detached_link_leaves_the_groups_free(tmp_path):
    listener = {"comm": "commnet", "detach": ["speaker"], "epochs": 1}
    last = run(tmp_path, per_group={"listener": listener}, frames=256)
    assert (last["listener/updates"], last["speaker/updates"]) == (2, 8)


def test_tied_groups_must_agree_on_their_minibatches(tmp_path):
    with pytest.raises(ValueError, match=r"differentiable link.*their epochs differs"):
        run(tmp_path, comm="commnet", per_group={"listener": {"epochs": 1}})


def test_every_parameter_has_exactly_one_optimiser():
    env = make_env(Matching)
    actors = {group: Actor(env, group) for group in env.group_map}

    def learner(group, *more):
        loss = MAPPOLoss(actors[group], Critic(env, group), group)
        return Learner(loss, torch.optim.Adam([*loss.parameters(), *more]), epochs=1, minibatch=1)

    with pytest.raises(ValueError, match="two groups' optimisers"):
        PPOStepper([learner("small", *actors["large"].parameters()), learner("large")])
    actors["small"].listen_to(actors["large"], CommNet())
    with pytest.raises(ValueError, match="'large' is in no optimiser"):
        PPOStepper([learner("small")])


@pytest.mark.learning
def test_memory_is_trained_through_time(tmp_path):
    scores = {}
    for memory in ("none", "gru"):
        options = {"memory": memory, "critic_memory": memory, "frames": 12_000}
        run(tmp_path / memory, "toy_envs:Recall", **options)
        scores[memory] = evaluate(*load_run(tmp_path / memory), 200)["return"]
    assert scores["none"] < 0.65
    assert scores["gru"] == 1


@pytest.mark.parametrize("comm", ["commnet", "ic3net", "attention", "graph", "dial", "concat"])
def test_a_policy_trained_with_3_agents_runs_with_12(tmp_path, capsys, comm):
    options = {"env_kwargs": {"n_agents": 3, "max_steps": 5}, "num_envs": 4, "frames": 32}
    run(tmp_path, "vmas/navigation", comm=comm, memory="gru", **options)
    more = ["--env_kwargs", '{"n_agents": 12}', "--episodes", "2", "--json"]
    status, printed = main(["eval", str(tmp_path), *more]), capsys.readouterr()
    if comm == "concat":
        assert (status, "team's size" in printed.err) == (2, True)
    else:
        assert json.loads(printed.out)["length"] == 5
