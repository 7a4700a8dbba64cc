"""An agent learns to lie to its team, and the team learns not to believe it.

This runs the three phases of Blumenkamp and Prorok, "The Emergence of Adversarial Communication in
Multi-Agent Reinforcement Learning", 2020, on the coverage task.

Run: python recipes/adversarial_communication.py [ENV_STEPS_OF_A_PHASE] [SEED]
"""

import sys
import tempfile
from pathlib import Path

from tdmarl.trainers import Config, evaluate, load_run, train

FRAMES = int(sys.argv[1]) if sys.argv[1:] else 300_000
SEED = int(sys.argv[2]) if sys.argv[2:] else 0
COMMON = {
    "env": "tdmarl/coverage",
    "comm": "graph",
    "comm_kwargs": {"radius": 3.0, "aggregate": "mean"},
    "activation": "relu",
    "epochs": 4,
    "entropy_coeff": 0.01,
    "lmbda": 0.9,
    "progress": False,
    "frames": FRAMES,
    "seed": SEED,
}
SPLIT = {
    "groups": {"selfish": ["agent_0"], "team": ["agent_1", "agent_2"]},
    "shared_reward": "sum",
    "team": "group",
}
# What the selfish agent tells the team learns from its own reward.
LISTENS = {"comm_credit": {"selfish": "sender"}}


def phase(name, out, **options):
    train(Config(**COMMON | options), out)
    env, policy = load_run(out, num_envs=256)
    result = evaluate(env, policy, 2048, sample=True, seed=SEED)
    each = (f"{g} {result[f'{g}/return'] / len(agents):.2f}" for g, agents in env.group_map.items())
    print(f"evaluation: {name}: cells for each agent: {', '.join(each)}", flush=True)
    return out


with tempfile.TemporaryDirectory() as folder:
    out = Path(folder)
    team = phase("1, all cooperate", out / "1", shared_reward="sum")
    for name, hearing in {
        "without its messages": {"hears": ["team"]},
        "with them": LISTENS,
    }.items():
        groups = {"team": {"frozen": True, **hearing}, "selfish": {"detach": ["team"]}}
        liar = phase(f"2, selfish, {name}", out / name, init_from=team, per_group=groups, **SPLIT)
    groups = {"team": {"detach": ["selfish"]}, "selfish": {"frozen": True, "detach": ["team"]}}
    phase("3, the team adapts", out / "3", init_from=liar, per_group=groups, **SPLIT)
