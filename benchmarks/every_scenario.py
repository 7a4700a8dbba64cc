"""MAPPO with its defaults on each VMAS scenario, beside random play. Prints Markdown rows.

Usage: python benchmarks/every_scenario.py [SCENARIO ...] [--frames 300000] [--seed 0]

Both sides play 256 episodes, with sampled actions. The verdict is "above" or "below" if their 95%
intervals don't overlap. Where groups compete, each plays against random opponents, and is judged by
its own return. road_traffic would take hours, and runs only if it is named.
"""

import argparse
import tempfile
import warnings

import vmas

from tdmarl.trainers import Config, evaluate, load_run, train

EPISODES = 256
COMPETING = "simple_adversary", "simple_crypto", "simple_push", "simple_tag", "simple_world_comm"


def judged(env, policy, metric: str) -> str:
    random, ours = (evaluate(env, p, EPISODES, sample=True, seed=1) for p in (None, policy))
    low, high = f"{metric}_low", f"{metric}_high"
    verdict = (
        "above" if ours[low] > random[high] else "below" if ours[high] < random[low] else "even"
    )
    return f"{random[metric]:.4g} | {ours[metric]:.4g} | {verdict}"


def rows(name: str, frames: int, seed: int) -> list[str]:
    with tempfile.TemporaryDirectory() as out:
        train(Config(env=f"vmas/{name}", frames=frames, seed=seed, progress=False), out)
        env, policy = load_run(out)
    if name not in COMPETING:
        return [f"| {name} | {frames:,} | {judged(env, policy, 'return')} |"]
    found = []
    for group, actor in policy.actors.items():
        cells = judged(env, lambda row, actor=actor: actor(env.rand_action(row)), f"{group}/return")
        found.append(f"| {name}: {group} | {frames:,} | {cells} |")
    return found


if __name__ == "__main__":
    scenarios = {*vmas.scenarios, *vmas.mpe_scenarios} - {"road_traffic"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(scenarios))
    parser.add_argument("--frames", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.names:
        print(*rows(name, args.frames, args.seed), sep="\n", flush=True)
