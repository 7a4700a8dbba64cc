"""Play whole episodes with the latest policy of a run."""

import contextlib
import json
import sys

import torch

from tdmarl._errors import check_range
from tdmarl._types import JSON
from tdmarl.trainers import evaluate, load_run
from tdmarl.trainers._parser import Parser
from tdmarl.trainers._run import RunFolder


def run(arguments: list[str]) -> int:
    parser = Parser(prog="tdmarl eval", description=__doc__)
    parser.add_argument("run", metavar="DIR", help="The run folder.")
    parser.add_argument("--episodes", type=int, default=100, help="How many to play.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the env and the sampling.")
    parser.add_argument("--env_kwargs", type=JSON, default={}, help="Env options to change.")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N.")
    parser.add_argument(
        "--sample", type=bool, default=False, help="Draw actions, instead of taking the likeliest."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    options = parser.parse_args(arguments)
    check_range("episodes", options.episodes, 1)

    trained_with = RunFolder(options.run).read_config().num_envs
    with contextlib.redirect_stdout(sys.stderr):  # whatever the env prints isn't the result
        env, policy = load_run(
            options.run,
            num_envs=min(options.episodes, trained_with or 1),
            seed=options.seed,
            device=options.device,
            env_kwargs=options.env_kwargs,
        )
        torch.manual_seed(options.seed)
        with contextlib.closing(env):
            result = evaluate(env, policy, options.episodes, sample=options.sample)
    if options.json:
        print(json.dumps(result))
        return 0
    print(f"{result['episodes']} episodes of {result['length']:.1f} env steps on average")
    print(f"return {result['return']:.3f}, summed over agents (sd {result['return_std']:.3f})")
    for group, agents in env.group_map.items():
        total = result[f"{group}/return"]
        print(f"  {group}: {total / len(agents):.3f} per slot, of which it has {len(agents)}")
    if "success" in result:
        print(f"success {result['success']:.1%}")
    return 0
