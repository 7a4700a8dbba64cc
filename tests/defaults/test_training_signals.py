"""Positions are the env's, every part is trained, and none by a rival."""

import inspect

import pytest
import torch
from pitfalls import Game, HighCard, Shift, fit
from torchrl.envs import PettingZooWrapper, SerialEnv, VmasEnv
from torchrl.objectives import ClipPPOLoss

from tdmarl import UsageError, make_env
from tdmarl.algorithms import IQL, MADDPG, MAPPO, MASAC, VDN, Learner, ReplayLearner
from tdmarl.collectors import Collector, minibatches
from tdmarl.comm_models import Actor, Attention, CommNet, Critic, Graph, QActor, SuperAgent
from tdmarl.losses import DDPGLoss, MAPPOLoss, QLoss, SACLoss
from tdmarl.trainers import ReplayConfig, evaluate, load_run
from tdmarl.transforms import FrameStack, NormalizeObservation


def hears(env, group, radius):
    actor = Actor(env, group, channel=Graph(radius=radius), record=True)
    env.set_seed(0)
    torch.manual_seed(0)
    actions = env.full_action_spec.rand()
    (rows,) = Collector(
        env, lambda row: actor(row).update(actions), frames_per_batch=96, total_frames=96
    )
    return rows[group], rows[group, "attention", group].sum(-2) > 0


def test_neighbours_are_the_same_under_any_transforms():
    env = make_env("vmas/navigation", num_envs=4)
    agents, wanted = hears(env, "agents", 0.9)
    places = agents["observation"][..., :2]
    assert torch.equal(wanted, (torch.cdist(places, places) <= 0.9) & ~torch.eye(4, dtype=bool))
    for transform in (Shift(3.0), NormalizeObservation(), FrameStack(3)):
        env = env.append_transform(transform)
        assert torch.equal(hears(env, "agents", 0.9)[1], wanted)


@pytest.mark.parametrize(
    "source", ["tdmarl/traffic_junction", "tdmarl/coverage", "tdmarl/goal_swap"]
)
def test_the_tasks_with_positions_give_them(source):
    env = make_env(source, num_envs=16)
    near, far = (hears(env, next(iter(env.group_map)), radius)[1].sum() for radius in (1, 100))
    assert 0 < near < far


def test_unknown_positions_are_asked_for():
    with pytest.raises(UsageError, match=r"needs positions.*reading\.position"):
        Actor(make_env(Game), "p", channel=Graph())


@pytest.mark.parametrize("shape", ["sequences", "rows", "one step"])
def test_a_delayed_channel_gets_the_same_gradient_from_any_batch(shape):
    env, channel = make_env("tdmarl/goal_swap", num_envs=4, seed=0), CommNet()
    actor = Actor(env, "agents", channel=channel, delay=True)
    steps = [x.clone() for x in Collector(env, actor, frames_per_batch=4, total_frames=8)]
    whole = torch.cat(steps, 1)

    def slope(rows):
        score = actor.get_dist(rows).log_prob(rows[actor.sample_key]).sum()
        return torch.autograd.grad(score, channel.speak.weight)[0]

    rows = {
        "sequences": next(minibatches(whole, 8)),
        "rows": whole.reshape(-1),
        "one step": steps[1],
    }
    assert slope(whole).any()
    torch.testing.assert_close(slope(rows[shape]), slope(whole))


class Together(HighCard):
    def pay(self, actions):
        return dict.fromkeys(actions, super().pay(actions)["a_0"])


@pytest.mark.parametrize("algo", ["mappo", "iql"])
@pytest.mark.parametrize(("env", "is_trained"), [(HighCard, False), (Together, True)])
def test_a_listener_trains_its_sender_unless_they_are_rivals(env, is_trained, algo, tmp_path):
    def sender(gamma):
        options = {"env_kwargs": {"names": ["a_0", "b_0"]}, "comm": "commnet", "frames": 32}
        options |= {"replay": ReplayConfig(warmup=0), "minibatch": 32} if algo == "iql" else {}
        run = fit(
            tmp_path / str(gamma), env, algo=algo, per_group={"b": {"gamma": gamma}}, **options
        )
        return torch.cat([x.flatten() for x in load_run(run)[1].actors["a"].parameters()])

    assert torch.equal(sender(0.1), sender(0.9)) != is_trained


@pytest.mark.parametrize(
    ("part", "algorithm"),
    [
        *((part, MAPPO) for part in (MAPPOLoss, Learner, Actor, Critic)),
        *((part, IQL) for part in (QLoss, ReplayLearner, QActor)),
        (SACLoss, MASAC),
        (DDPGLoss, MADDPG),
    ],
)
def test_a_part_has_the_defaults_of_its_algorithm(part, algorithm):
    options = algorithm.options()
    given = {n: x.default for n, x in inspect.signature(part).parameters.items() if n in options}
    given = {
        n: x for n, x in given.items() if x not in (None, inspect.Parameter.empty) and n != "team"
    }
    given = {n: list(x) if isinstance(x, tuple) else x for n, x in given.items()}
    wanted = {name: options[name].default for name in given}
    for name in wanted.keys() & {"entropy_coeff", "lmbda"}:  # chosen once the actor is built
        wanted[name] = getattr(algorithm(make_env("tdmarl/two_step"), "agents"), name)
    assert given == wanted != {}


def test_a_q_loss_looks_as_far_ahead_as_its_algorithm():
    env = make_env("tdmarl/two_step")
    for algorithm in (IQL(env, "agents"), VDN(env, "agents")):
        alone = QLoss(algorithm.actor, algorithm.loss_module.mixer_network)
        assert alone.n_steps == algorithm.n_steps


def test_a_critic_without_a_bias_starts_at_the_level_of_the_returns():
    class Unbiased(torch.nn.Linear):
        in_keys, out_keys = (("p", "observation"),), (("p", "state_value"),)

        def forward(self, rows):
            return rows.set(self.out_keys[0], super().forward(rows[self.in_keys[0]] * 0))

    env = make_env(Game, level=-2.0, length=100)
    loss = MAPPOLoss(actor := Actor(env, "p"), Unbiased(1, 1, bias=False), "p", gamma=0.9)
    loss.start_values(rows := env.rollout(4, actor))
    assert loss.compute_advantages(rows)["p", "state_value"].mean().item() == pytest.approx(-20)


def test_torchrls_ppo_loss_finds_the_ratio_of_one_on_the_envs_action():
    env = VmasEnv("balance", num_envs=4, seed=0)
    actor = Actor(env, "agents", initial_std=3)
    with torch.no_grad():
        rows = env.rollout(4, actor).reshape(-1)
    names = {name: ("agents", name) for name in ("action", "advantage", "value_target")}
    rows[names["advantage"]] = rows[names["value_target"]] = torch.ones(16, 3, 1)
    loss = ClipPPOLoss(actor, Critic(env, "agents"), normalize_advantage=False)
    loss.set_keys(
        **names, sample_log_prob=("agents", "action_log_prob"), value=("agents", "state_value")
    )
    assert loss(rows)["loss_objective"].item() == pytest.approx(-1, abs=1e-5)


def test_a_serial_env_is_trained_and_evaluated():

    env = SerialEnv(2, lambda: PettingZooWrapper(Game(level=2.0)))
    algorithm = MAPPO(env, "p", epochs=1)
    (batch,) = Collector(env, algorithm.actor, frames_per_batch=12, total_frames=12)
    assert algorithm.update(batch)["updates"] == 1
    assert evaluate(env, algorithm.actor, 4)["p/return"] == 2 * 3 * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MAPPO, {"channel": Attention, "memory": "gru"}),
        (MAPPO, {"channel": Graph, "rounds": 2}),
        (MAPPO, {"channel": CommNet, "delay": True}),
        (IQL, {"channel": CommNet}),
        (MASAC, {"channel": CommNet}),
    ],
)
@pytest.mark.ci_cases(1)
def test_a_loss_is_one_graph_for_torch_compile(kind, options):
    torch.compiler.reset()
    env = make_env("tdmarl/goal_swap", num_envs=4, seed=0)
    actor = (QActor if kind is IQL else Actor)(
        env, "agents", **options | {"channel": options["channel"]()}
    )

    loss = kind(env, "agents", policy=SuperAgent([actor])).loss_module
    with torch.no_grad():
        rows = env.rollout(3, actor)
        rows = loss.compute_advantages(rows) if kind is MAPPO else rows
    torch.manual_seed(0)
    wanted = loss(rows.clone())
    torch.manual_seed(0)
    got = (compiled := torch.compile(loss, fullgraph=True, backend="eager"))(rows.clone())
    for _ in range(10):  # more than torch would compile anew
        compiled(rows.clone())
        getattr(loss, "update_targets", int)()
    torch.testing.assert_close(got.to_dict(), wanted.to_dict())
