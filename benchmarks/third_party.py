"""Train on other people's envs, each from one command line, and print the table of docs/envs.md.

Install their packages first. One that is missing gets a row that says so.
"""

import argparse
import importlib.metadata
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# By name: the package, and what follows `tdmarl train`.
ENVS = {
    "LBF": ("lbforaging", "gym/lbforaging:Foraging-8x8-2p-2f-v3"),
    "RWARE": ("rware", "gym/rware:rware-tiny-2ag-v2"),
    "MaMuJoCo": (
        "gymnasium-robotics",
        "gymnasium_robotics.mamujoco_v1:parallel_env --reading.team_reward true "
        """--env_kwargs '{"scenario": "HalfCheetah", "agent_conf": "2x3"}' --num_envs 4""",
    ),
    "mobile-env": ("mobile-env", "gym/mobile_env:mobile-small-ma-v0"),
    "MOMAland": (
        "momaland",
        "momaland.envs.item_gathering.moitem_gathering_v0:parallel_env "
        "--reading.reward_weights '[1,1,1]'",
    ),
    "highway-env": (
        "highway-env",
        "gym/highway_env:intersection-multi-agent-v2 --batch.size 256 --num_envs 4",
    ),
    "OpenSpiel": (
        "open-spiel",
        """shimmy:OpenSpielCompatibilityV0 --env_kwargs '{"game_name": "coop_box_pushing"}'""",
    ),
    "POGEMA": ("pogema", "my_pogema.py:make"),
    "SMAClite": (
        "smaclite",
        "gym/smaclite:smaclite/2s3z-v0 --env_kwargs '{\"max_episode_steps\": 150}' "
        "--info_metrics '[battle_won]' --reading.team_reward true",
    ),
}
SLOW = {"highway-env": 10}  # they get this share of the steps
MY_POGEMA = """
import gymnasium
from pogema import GridConfig
from pogema.integrations.pettingzoo import parallel_env

gymnasium.Wrapper.__getattr__ = lambda self, name: getattr(vars(self).get("env"), name)


def make():
    return parallel_env(GridConfig(num_agents=4))
"""


def row(name: str, frames: int) -> str:
    package, line = ENVS[name]
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return f"| {name} | `{line}` | not run | |"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "my_pogema.py").write_text(MY_POGEMA, encoding="utf-8")
        options = ["--frames", str(frames // SLOW.get(name, 1)), "--progress", "false"]
        command = [sys.executable, "-m", "tdmarl", "train", *shlex.split(line), *options]
        subprocess.run([*command, "--out", "run"], cwd=folder, stdout=sys.stderr, check=True)
        lines = list(map(json.loads, Path(folder, "run/metrics.jsonl").read_bytes().splitlines()))
    returns = [each["return"] for each in lines if each["return"] is not None]
    ends = (statistics.mean(part) for part in (returns[:2], returns[-2:]))
    change = " to ".join(f"{mean:.3g}" for mean in ends).replace("-", "−")  # noqa: RUF001
    return f"| {name} {version} | `{line}` | {lines[-1]['env_steps']:,} | {change} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENVS), help=", ".join(ENVS))
    parser.add_argument("--frames", type=int, default=50_000)
    given = parser.parse_args()
    print("| env | `tdmarl train …` | env steps | return |\n| --- | --- | --- | --- |")
    for chosen in given.names:
        print(row(chosen, given.frames), flush=True)
