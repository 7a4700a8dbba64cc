"""The returns of five kinds of run on three seeds, to compare two ways of training or two versions.

Usage: python benchmarks/returns.py [--compile] [NAME ...]

Each figure is the mean return of 256 evaluation episodes. Self-play is scored against random play.
"""

import argparse
import tempfile

from tdmarl.trainers import Config, EvalConfig, SelfPlayConfig, train

SWAP = {"env": "tdmarl/goal_swap", "comm": "commnet"}
NAVIGATION = {"env": "vmas/navigation", "env_kwargs": {"n_agents": 2}, "num_envs": 64}
RUNS = {
    "mappo": NAVIGATION | {"frames": 102_400},
    "happo": SWAP | {"algo": "happo", "frames": 122_880},
    "qmix": SWAP | {"algo": "qmix", "frames": 61_440},
    "masac": NAVIGATION | {"algo": "masac", "frames": 30_720},
    "self-play": {
        "env": "vmas/simple_tag",
        "env_kwargs": {"num_adversaries": 1, "num_landmarks": 0, "max_steps": 25},
        "self_play": SelfPlayConfig(pool=2),
        "frames": 102_400,
    },
}


def score(name: str, seed: int, compile: bool) -> float:
    against = ["random"] * (name == "self-play")
    at_the_end = EvalConfig(every=RUNS[name]["frames"], episodes=256, against=against)
    config = Config(**RUNS[name], eval=at_the_end, seed=seed, compile=compile, progress=False)
    with tempfile.TemporaryDirectory() as out:
        return train(config, out)["eval_score" if against else "eval_return"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    for name in args.names:
        scores = ", ".join(f"{score(name, seed, args.compile):.3g}" for seed in (1, 2, 3))
        print(f"| {name} | {scores} |", flush=True)
