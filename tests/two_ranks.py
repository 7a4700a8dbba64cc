"""What each of two ranks does for `test_ranks.py`: python two_ranks.py FOLDER RANK."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from own_parts import Higher, Predicting

from tdmarl import _ranks as ranks
from tdmarl import make_env
from tdmarl._compile import code
from tdmarl._optimization import tie
from tdmarl.algorithms import BUILT_IN
from tdmarl.collectors import Budget, Collector
from tdmarl.trainers import (
    Config,
    EvalConfig,
    ReplayConfig,
    SelfPlayConfig,
    Stepper,
    StopConfig,
    resume,
    train,
)
from tdmarl.trainers._checkpointing import CheckpointHook

JUNCTION = {"env": "tdmarl/traffic_junction", "normalize_observation": True}
REPLAY = {"replay": ReplayConfig(size=300, warmup=64, alpha=0.5), "replay_ratio": 2, "epochs": None}
RUNS = {
    "mappo": JUNCTION | {"comm": "commnet", "memory": "gru", "normalize_reward": True},
    "compiled": JUNCTION | {"compile": True, "batch": Budget(size=200, unit="agent_steps")},
    "qmix": JUNCTION | REPLAY | {"algo": "qmix", "stop": StopConfig(episodes=10**6)},
    "sparse": {
        **JUNCTION,
        **REPLAY,
        "env_kwargs": {"add_rate": 0.01},
        "algo": "masac",
        "num_envs": 3,
        "batch": Budget(size=48),
        "minibatch": 8,
        "replay_ratio": 1,
    },
    "episodes": {
        "env": "tdmarl/lifeboat",
        "algo": "happo",
        "batch": Budget(size=9, unit="episodes"),
        "credit_after_exit": True,
        "transforms": ["tdmarl.transforms:NormalizeObservation"],
    },
    "league": {
        "env": Higher,
        "self_play": SelfPlayConfig(pool=2),
        "eval": EvalConfig(every=256, episodes=4, against=["random"]),
    },
    "plugin": {"env": "tdmarl/goal_swap", "algo": Predicting},
    "workers": {"env": "tdmarl/goal_swap", "workers": 1},
}
SMALL = {"frames": 512, "num_envs": 8, "batch": Budget(size=128), "minibatch": 48, "epochs": 1}
GRADIENTS = [("mappo", False), ("mappo", True), ("pqn", False), ("qmix", False), ("qmix", True)]


def config(name):
    return Config(**SMALL | RUNS[name], progress=False)


def gradients(algo, compile):
    """Of 12 envs' rows, with deaths. Of two ranks, the first has only one of them."""
    with ranks.alone():
        torch.manual_seed(0)
        env = make_env("tdmarl/traffic_junction", num_envs=12, seed=0)
        own = BUILT_IN[algo](env, "car", max_grad_norm=None, normalize_observation=True)
        batch = next(iter(Collector(env, own.actor, frames_per_batch=12 * 30)))
    batch = batch[[slice(1), slice(1, None)][ranks.rank()]] if ranks.size() > 1 else batch
    batch = batch.exclude("collector").clone()
    Stepper([own], compile=True) if compile else tie([own])
    own.update_normalization(batch)
    if algo == "qmix":
        own.loss = lambda rows: own.loss_module(rows, 30)
    else:
        own.prepare(batch)
        batch = batch.reshape(-1)
    own.step(batch)
    return torch.cat([p.grad.flatten() for p in own.networks.parameters() if p.grad is not None])


def main(folder, rank):
    code.inductor = lambda module, *_: module.forward
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    with ranks.joined():
        found = {case: gradients(*case) for case in GRADIENTS}
    after_iteration, stop_at = CheckpointHook.after_iteration, None

    def noting(self, batch):
        weights = self._weights()
        found[name] = weights["policy"], [x.state_dict() for x in self._stepper.losses]
        if self._trainer.collected_frames == stop_at:
            self._trainer.request_stop("received a signal")
        after_iteration(self, batch)

    CheckpointHook.after_iteration = noting
    for name in RUNS:
        train(config(name), folder / name, distributed=True)
    for own in ("mappo", "qmix"):
        name, stop_at = f"{own}_cut", 256
        train(config(own), folder / name, distributed=True)
        stop_at = None
        resume(folder / name, distributed=True)
    name = "alone"
    ranks.by_first(lambda: rank or train(config("qmix"), folder / name))
    dist.barrier()
    resume(folder / name, frames=768, distributed=True)
    torch.save(found, folder / f"rank_{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
