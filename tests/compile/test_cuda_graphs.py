"""Replayed graphs give what the code that they were captured from gives."""

import pretend_graphs
import pytest
import torch
from helpers import weights
from tdmarl.algorithms._gradients import Gradients
from tdmarl.collectors._storage import Storage
from torchrl.trainers import TrainerHookBase

from tdmarl._compile import Replayed, cuda
from tdmarl._utils import reads
from tdmarl.collectors import Budget
from tdmarl.trainers import Config, ReplayConfig, train

pytestmark = pytest.mark.filterwarnings("error:.*(runs eagerly|without a CUDA graph)")


class Schedule(TrainerHookBase):
    def register(self, trainer):
        def change(batch):
            (algorithm,) = trainer.optimization_stepper.algorithms.values()
            algorithm.gamma *= 0.9
            if hasattr(trainer.collector.env, "add_rate"):
                trainer.collector.env.set_parameters(add_rate=algorithm.gamma)

        trainer.register_op("post_steps_log", change)


RUNS = {
    "vmas": {"env": "vmas/navigation", "env_kwargs": {"n_agents": 1, "max_steps": 3}, "epochs": 1},
    "task": {"env": "tdmarl/traffic_junction", "epochs": 1, "memory": "gru"},
    "replay": {"env": "tdmarl/goal_swap", "algo": "qmix", "replay_ratio": 1}
    | {"replay": ReplayConfig(warmup=0, alpha=0.6)},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_the_same_and_its_steps_need_no_python(name, interpreted, tmp_path, monkeypatch):
    small = {"num_envs": 4, "frames": 112, "minibatch": 8, "hidden": [4], "batch": Budget(size=16)}
    config = Config(**small, **RUNS[name], hooks=[Schedule], compile=True, progress=False)
    monkeypatch.setattr(reads, "_FREE", ())
    train(config, tmp_path / "plain")
    pretend_graphs.use(monkeypatch)
    calls, write, step = [], Storage.write, Gradients._step
    monkeypatch.setattr(Storage, "write", lambda *args: calls.append("step") or write(*args))
    monkeypatch.setattr(Gradients, "_step", lambda *args: calls.append("update") or step(*args))
    train(config, tmp_path / "replayed")
    got, wanted = weights(tmp_path / "replayed"), weights(tmp_path / "plain")
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)
    assert calls.count("update") <= 5  # of 14
    assert calls[calls.index("update") :].count("step") <= 16  # of 24


def test_it_writes_to_and_returns_the_callers_own_tensors(monkeypatch):
    replays, replayed = pretend_graphs.use(monkeypatch), Replayed("it")

    def function(rows):
        doubled = 2 * rows["x"].add_(1)
        return {"x": rows["same"], "y": doubled, "z": doubled}

    for start in range(4):
        x = torch.full((2,), start)
        results = replayed(function, {"x": x, "same": x}, ())
        assert results["x"] is x
        assert results["y"] is results["z"]
        assert (x.tolist(), results["y"].tolist()) == ([start + 1] * 2, [2 * start + 2] * 2)
    assert len(replays) == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda rows: {"y": rows["x"] + rows["x"][0].item()}, "is capturing$"),
        (lambda rows: {"y": rows["x"].add_(1) + 0 * rows["view"]}, "shares its memory"),
        (lambda rows: {"y": rows["x"] + 1}, "on the CPU$"),
    ],
)
def test_what_cant_be_captured_runs_as_it_is_with_one_warning(function, reason, monkeypatch):
    pretend_graphs.use(monkeypatch)
    if "CPU" in reason:
        monkeypatch.setattr(cuda, "_DEVICES", ("cuda",))
    replayed, inputs = Replayed("it"), [torch.ones(2) for _ in range(4)]
    with pytest.warns(match=f"it runs without a CUDA graph: .*{reason}") as caught:
        results = [replayed(function, {"x": x, "view": x[:]}, ())["y"].tolist() for x in inputs]
    assert (results, len(caught)) == ([[2, 2]] * 4, 1)
