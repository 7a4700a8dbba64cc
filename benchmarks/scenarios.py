"""Which VMAS scenarios compile, whether they match VMAS, and how much faster their step is.

Usage: python benchmarks/scenarios.py [SCENARIO ...] [--envs 512] [--write]

Prints a Markdown table; `--write` puts it in docs/scenarios.md. Each scenario has its default
options, and its own process. With nothing in Inductor's cache, all 30 take most of an hour.
"""

import argparse
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import vmas

from tdmarl import make_env
from tdmarl.envs._vmas.checking import follow

PAGE = Path(__file__).parents[1] / "docs" / "scenarios.md"
HEAD = "| scenario | VMAS, ms | compiled, ms | speed-up | differ | eager |\n" + "| --- " * 6 + "|"
EPISODE, TURNS, TURN = 100, 3, 20


def milliseconds(step) -> float:
    start = time.perf_counter()
    for _ in range(TURN):
        step()
    return (time.perf_counter() - start) / TURN * 1000


def measure(name: str, envs: int) -> str:
    warnings.simplefilter("ignore")
    env = make_env(f"vmas/{name}", envs, seed=0, compile=True, max_steps=EPISODE)
    if env.compile_fallback is None:
        differ, eager = follow(env, 2 * EPISODE)
    if env.compile_fallback is not None:
        return f"| {name} | | | falls back: {env.compile_fallback} | | |"
    raw = vmas.make_env(name, envs, seed=0, terminated_truncated=True)
    row, actions = env.rand_action(env.reset()), raw.get_random_actions()
    sides = lambda: raw.step(actions), lambda: env._step(row)
    times = [list(map(milliseconds, sides)) for _ in range(1 + TURNS)][1:]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    return (
        f"| {name} | {theirs:.1f} | {ours:.2f} | {theirs / ours:.1f} | {differ:.3%} | {eager:.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted([*vmas.scenarios, *vmas.mpe_scenarios]))
    parser.add_argument("--envs", type=int, default=512)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--here", action="store_true", help="one row, in this process")
    args = parser.parse_args()
    if args.here:
        print(measure(args.names[0], args.envs))
        return
    lines = [HEAD]
    print(HEAD)
    for name in args.names:
        command = [sys.executable, __file__, name, "--here", "--envs", str(args.envs)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        lines.append(output.splitlines()[-1])
        print(lines[-1], flush=True)
    if args.write:
        text = PAGE.read_text(encoding="utf-8").partition("| scenario |")[0]
        PAGE.write_text(text + "\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
