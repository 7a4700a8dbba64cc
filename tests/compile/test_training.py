"""A compiled run is the eager one, up to rounding."""

import dataclasses

import pytest
import torch
from helpers import collect, logged, weights

from tdmarl import make_env
from tdmarl._compile import Step, code, speed
from tdmarl._optimization import rounds
from tdmarl._optimization.rewards import RewardStatistics
from tdmarl._optimization.step import Optimization
from tdmarl._utils import reads
from tdmarl.algorithms import IQL, QMIX
from tdmarl.cli import main
from tdmarl.collectors import Budget, Collector
from tdmarl.comm_models import Actor
from tdmarl.losses import TDLoss
from tdmarl.trainers import Config, ReplayConfig, resume, train
from tdmarl.trainers._metrics import Metrics

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")

SMALL = {"hidden": [8], "num_envs": 4, "frames": 128, "minibatch": 16, "progress": False}
SMALL |= {"batch": Budget(size=32), "lr_schedule": "constant"}
ON = {"epochs": 1}
OFF = {"replay": ReplayConfig(warmup=32, alpha=0.6), "replay_ratio": 1, "exploration_share": 0}
SIMPLE = {"env": "vmas/simple", "env_kwargs": {"max_steps": 11}}
CARS, SWAP = {"env": "tdmarl/traffic_junction"}, {"env": "tdmarl/goal_swap"}
RADIO = {"link": {"range": 3, "bits": 8, "loss": 0.2, "burst": 2, "delay": [0, 1], "noise": 0.1}}
RUNS = {
    "continuous": SIMPLE | ON | {"normalize_observation": True},
    "agent steps": CARS | ON | {"batch": Budget(size=40, unit="agent_steps"), "comm": "graph"},
    "memory": CARS | ON | {"memory": "gru", "comm": "attention", "sequence_length": 2} | RADIO,
    "credit": {"env": "tdmarl/lifeboat", "credit_after_exit": True} | ON,
    "episodes": {"env": "tdmarl/switch_riddle", "batch": Budget(unit="episodes"), "comm": "dial"}
    | ON,
    "qmix": CARS
    | OFF
    | {"algo": "qmix", "comm": "commnet", "n_steps": 2, "activation": "elu", "memory": "none"}
    | {"link": {"loss": 0.3, "burst": 2}},
    "qmix with memory": CARS | OFF | {"algo": "qmix", "activation": "elu", "comm": "commnet"},
    "masac": SWAP | OFF | {"algo": "masac"},
    "maddpg": SIMPLE | OFF | {"algo": "maddpg", "policy_delay": 2},
}


def config(**options):
    return Config(**SMALL | options)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_the_weights_are_those_of_an_eager_run(name, interpreted, eager_draws, tmp_path):
    train(config(**RUNS[name]), tmp_path / "eager")
    train(config(**RUNS[name], compile=True), tmp_path / "compiled")
    assert code.compile_count() >= 3
    got, wanted = weights(tmp_path / "compiled"), weights(tmp_path / "eager")
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)
    ours, theirs = (
        [{k: v for k, v in line.items() if v is not None} for line in logged(tmp_path / run)]
        for run in ("compiled", "eager")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", [IQL, QMIX])
def test_traced_reward_statistics_equal_the_eager_ones_bit_for_bit(kind, monkeypatch):
    env = make_env("tdmarl/traffic_junction", num_envs=4)
    ours, theirs = (kind(env, "car").loss_module for _ in range(2))
    traced, calls, add = RewardStatistics(ours), [], TDLoss.add_rewards
    monkeypatch.setattr(TDLoss, "add_rewards", lambda loss, x: calls.append(loss) or add(loss, x))
    for number, batch in enumerate(Collector(env, frames_per_batch=32, total_frames=256)):
        ours.gamma = theirs.gamma = 0.97 - number / 100
        batch = batch[:, :5] if number == 4 else batch
        traced.update_normalization(batch)
        theirs.update_normalization(batch)
        got, wanted = (dict(x.reward_scale.named_buffers()) for x in (ours, theirs))
        torch.testing.assert_close(got, wanted, atol=0, rtol=0)
    assert calls.count(ours) == 3  # the first batch, the trace, and the short batch


def test_a_round_of_replay_updates_is_the_same_as_single_ones(interpreted, tmp_path, monkeypatch):
    """With a target copy at every third update, and priorities that change after each batch."""
    options = SIMPLE | OFF | {"algo": "maddpg", "replay_ratio": 4, "target_every": 3}
    monkeypatch.setattr(reads, "_FREE", ())
    lasts = []
    for name, size in ("rounds", 5), ("single", 1):
        monkeypatch.setattr(rounds, "_ROUND", size)
        lasts.append(train(config(**options, compile=True), tmp_path / name))
    assert lasts[0]["agents/updates"] == lasts[1]["agents/updates"] == 24
    torch.testing.assert_close(weights(tmp_path / "rounds"), weights(tmp_path / "single"))


@pytest.mark.slow
def test_with_inductor_too_and_a_resumed_run_is_exact(tmp_path, eager_draws):
    options = config(**SIMPLE, **ON, compile=True)
    train(dataclasses.replace(options, compile=False), tmp_path / "eager")
    train(options, tmp_path / "alone")
    train(dataclasses.replace(options, frames=64), tmp_path / "stopped")
    resume(tmp_path / "stopped", frames=128)
    assert torch.equal(weights(tmp_path / "stopped"), weights(tmp_path / "alone"))
    got, wanted = weights(tmp_path / "alone"), weights(tmp_path / "eager")
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


def test_a_changing_population_needs_no_new_graph(interpreted, tmp_path, monkeypatch):
    graphs, eager, count, compute = [], [], Metrics._count, Optimization._optimizer_step

    def counting(self, batch):
        graphs.append(code.compile_count())
        return count(self, batch)

    monkeypatch.setattr(Metrics, "_count", counting)
    monkeypatch.setattr(
        Optimization, "_optimizer_step", lambda *a: eager.append(len(graphs)) or compute(*a)
    )
    batch = Budget(size=2000, unit="agent_steps")
    options = {"num_envs": 16, "frames": 6000, "minibatch": 500, "batch": batch}
    last = train(config(**CARS | ON | options, compile=True), tmp_path)
    sizes = torch.tensor([line["env_steps"] for line in logged(tmp_path)]).diff()
    assert len(set(sizes.tolist())) > 1
    assert len(graphs) > 5
    assert graphs[0] == graphs[-1]
    assert last["car/updates"] > 30
    assert [x for x in eager if x < len(graphs) - 1] == [0]  # the trace; a last batch may not fit


@pytest.mark.parametrize("name", ["memory", "qmix", "maddpg"])
def test_bf16_changes_the_products_and_nothing_that_is_kept(name, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "cpu_has_bf16", lambda: True)
    seen, update = set(), Optimization.step

    def spying(self, rows, *groups):
        results = yield from update(self, rows, *groups)
        (algorithm,) = self._algorithms.values()
        moments = (x for each in algorithm.optimizer.state.values() for x in each.values())
        tensors = results.loss, *rows.values(True, True), *moments
        seen.update(x.dtype for x in tensors if x.is_floating_point())
        return results

    monkeypatch.setattr(Optimization, "step", spying)
    for precision in ("fp32", "bf16"):
        train(config(**RUNS[name], frames=64, precision=precision), tmp_path / precision)
    assert seen == {torch.float32}
    assert 0 < (weights(tmp_path / "bf16") - weights(tmp_path / "fp32")).abs().mean() < 0.01


def test_a_cpu_without_bf16_stays_in_fp32_and_says_so(monkeypatch):
    monkeypatch.setattr(speed, "has_native_bf16", lambda: False)
    monkeypatch.setattr(speed, "cpu_has_bf16", speed.cpu_has_bf16.__wrapped__)
    with pytest.warns(match="no bf16 instructions"), speed.Speed(precision="bf16").autocast(None):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@pytest.mark.parametrize("task", ["goal_swap", "levers", "traffic_junction", "two_step"])
def test_a_compiled_task_gives_the_same_rows(task, interpreted):
    batches = []
    for compile in (False, True):
        env = make_env(f"tdmarl/{task}", num_envs=5, seed=1, compile=compile)
        torch.manual_seed(0)
        batches.append(collect(env, None, 25))
    assert env.compile_fallback is None
    assert (batches[0] == batches[1]).all()


def test_a_compiled_task_follows_its_options(interpreted):
    env = make_env("tdmarl/traffic_junction", num_envs=5, compile=True)
    assert env.rollout(9)["car", "alive"].any()
    env.add_rate = 0.0
    assert not env.rollout(9)["car", "alive"].any()


def test_a_policy_that_branches_on_its_data_runs_eagerly(interpreted):
    env = make_env("vmas/simple", num_envs=1, max_steps=3)
    actor = Actor(env, "agents")

    def policy(row):
        factor = 0 if row["agents", "is_init"].item() else 1
        return actor(row).set(("agents", "action"), row["agents", "action"] * factor)

    with pytest.warns(match="the policy isn't compiled.* test_training.py"):
        batch = next(iter(Collector(env, policy, frames_per_batch=6, compile=True)))
    assert batch["agents", "action"].any(-1).flatten().tolist() == [False, True, True] * 2


def test_a_host_env_says_why_it_runs_eagerly():
    with pytest.warns(match="the env isn't compiled"):
        assert "only VMAS" in make_env("gym/CartPole-v1", compile=True).compile_fallback


def test_without_a_compiler_the_message_says_so(tmp_path, capsys):
    from torch._inductor import config as inductor

    with inductor.patch({"cpp.cxx": (None, "no-such-g++")}):
        assert main(["train", "vmas/simple", "--compile", "true", "--out", f"{tmp_path}/run"]) == 2
    assert "needs a C++ compiler" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.learning
def test_a_run_with_workers_is_the_eager_one(interpreted, tmp_path):
    """The worker is a new process, so it does use Inductor. This task draws no start states."""
    options = config(env="tdmarl/two_step", **ON, frames=64, workers=1)
    train(options, tmp_path / "eager")
    train(dataclasses.replace(options, compile=True), tmp_path / "compiled")
    got, wanted = weights(tmp_path / "compiled"), weights(tmp_path / "eager")
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


def test_the_graph_channel_takes_the_fp32_sums_of_a_gpus_autocast(tmp_path, monkeypatch):
    usual = torch.Tensor.sum

    def in_fp32(x, *args, **kwargs):
        return usual(x.float() if x.dtype == torch.bfloat16 else x, *args, **kwargs)

    monkeypatch.setattr(speed, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(torch.Tensor, "sum", in_fp32)
    train(config(**CARS, **ON, comm="graph", frames=32, precision="bf16"), tmp_path)
    assert weights(tmp_path).isfinite().all()


def test_tf32_holds_on_a_gpu_only_and_only_for_the_runs_own_work(tmp_path):
    fast = speed.Speed(precision="tf32")
    for device, wanted in ("cuda", "high"), ("cpu", "highest"):
        with fast.products(torch.device(device)):
            assert torch.get_float32_matmul_precision() == wanted
        assert torch.get_float32_matmul_precision() == "highest"
    with pytest.warns(match="tf32.*without a GPU"):
        train(config(**SWAP, frames=32, precision="tf32"), tmp_path)


@pytest.mark.slow
def test_a_loop_keeps_its_temporary_buffers_and_not_its_outputs():
    weight = torch.rand(4, 4)

    def function(state, data, given):
        x = ((state["x"] @ weight).sin() @ weight).cos()
        return {"x": x}, {"y": x @ weight}

    step, state = Step(function, "it", compile=True), {"x": torch.rand(4, 4)}
    got, wanted = step.run(state, count=3).results["y"], []
    (kernel,) = step.graph(state).code._kernels.values()
    for _ in range(3):
        state, results = function(state, {}, {})
        wanted.append(results["y"])
    assert isinstance(kernel, code._Generated)
    torch.testing.assert_close(got, torch.stack(wanted))
