"""The two PPO workloads that every library is timed on. This imports no library."""

import argparse
import dataclasses

AGENTS, ENVS, EPOCHS, WIDTH, BATCHES, LR = 3, 512, 4, 64, 30, 2e-3


@dataclasses.dataclass(frozen=True)
class Workload:
    scenario: str
    continuous: bool
    central_critic: bool
    episode_limit: int
    steps_per_batch: int
    minibatch: int
    envs: int = ENVS
    device: str = "cpu"
    batches: int = BATCHES
    seed: int = 0

    @property
    def batch(self) -> int:
        return self.envs * self.steps_per_batch


WORKLOADS = {
    "spread": Workload("simple_spread", False, False, 25, 25, 3200),
    "navigation": Workload("navigation", True, True, 100, 20, 1024),
}


def parse(parser: argparse.ArgumentParser) -> tuple[Workload, argparse.Namespace]:
    """Minibatches grow with the envs, so a batch always gets as many updates."""
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--envs", type=int, default=ENVS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batches", type=int, default=BATCHES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    work = WORKLOADS[args.workload]
    sizes = {"envs": args.envs, "minibatch": work.minibatch * args.envs // ENVS}
    given = {name: getattr(args, name) for name in ("device", "batches", "seed")}
    return dataclasses.replace(work, **given, **sizes), args
