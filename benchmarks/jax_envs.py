"""Checks each multi-agent env of JaxMARL, Jumanji and pgx, trains on it briefly, and draws it.

Usage: python benchmarks/jax_envs.py [SOURCE ...] [--steps 120]

It prints Markdown rows. Most of its time is JAX's compiling, so it uses one env throughout.
"""

import argparse
import tempfile
import warnings

from tdmarl.analysis import check
from tdmarl.envs._jax import LIBRARIES, names
from tdmarl.trainers import Config, load_run, train


def cells(source: str, steps: int) -> list[str]:
    config = Config(env=source, num_envs=1, frames=32, epochs=1, progress=False)
    findings = check(config, steps)
    with tempfile.TemporaryDirectory() as out:
        last = train(config, out)
        env, _ = load_run(out, num_envs=1)
    updates = sum(count for name, count in last.items() if name.endswith("/updates"))
    env.reset()
    try:
        image = " by ".join(map(str, env.render().shape[:2])) or "none"
    except (AttributeError, NotImplementedError):
        image = "none"
    groups = ", ".join(f"{name} ({own.slots})" for name, own in findings.groups.items())
    faults = "; ".join(findings.faults.values()) or "none"
    return [groups, str(findings.episodes), faults, str(updates), image]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--steps", type=int, default=120)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| env | groups | episodes | faults | updates | image |\n" + "| --- " * 6 + "|")
    for source in args.sources or [name for library in LIBRARIES for name in names(library)]:
        try:
            row = cells(source, args.steps)
        except Exception as error:
            row = [f"fails: {error!r:.300}"]
        print("|", " | ".join([source, *row]), "|", flush=True)
