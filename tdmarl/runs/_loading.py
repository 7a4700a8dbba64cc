"""From a run folder back to its env and its policy."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from tdmarl._utils import own_randomness
from tdmarl.comm_models import SuperAgent
from tdmarl.config import build_eval_env, build_policy
from tdmarl.envs import checked_device, transforms_of
from tdmarl.runs._folder import RunFolder
from tdmarl.runs._sources import with_players
from tdmarl.runs._weights import load_policy


def load_run(
    path: str | Path,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    env_kwargs: Mapping[str, Any] | None = None,
    players: Mapping[str, Any] | None = None,
) -> tuple[EnvBase, SuperAgent]:
    """A new copy of a run's env, as it is for evaluation, and the policy of its latest checkpoint.

    This runs the code that the run's config names: its env, and its plug-ins.

    Args:
        path: the run folder; or its `best` folder, or one of its checkpoints.
        num_envs: as in training by default. A source that fixes its batch size keeps it.
        seed: the env's seed.
        device: where to put both, wherever the run was trained.
        env_kwargs: env options to change.
        players: by group or agent, who plays it instead: `"random"`, a run, or a script.

    Examples:
        >>> import tempfile
        >>> from tdmarl.trainers import Config, evaluate, train
        >>> with tempfile.TemporaryDirectory() as out:
        ...     _ = train(Config(env="vmas/simple", frames=512, progress=False), out)
        ...     env, policy = load_run(out, num_envs=4, env_kwargs={"max_steps": 5})
        >>> evaluate(env, policy, episodes=4)["length"]
        5.0
    """
    run = RunFolder.holding(path)
    config, saved = run.read_config(), run.read("policy")["policy"]
    num_envs = num_envs or config.num_envs
    config = dataclasses.replace(config, device=device, num_envs=num_envs)
    checked_device(device)  # which starts a GPU's generator, so that it is put back too
    with own_randomness(seed):
        env = build_eval_env(config, seed, num_envs, env_kwargs)
        policy = build_policy(env, config)
        load_policy(saved, env, policy)
        policy = with_players(env, config, policy, players) if players else policy
    fix_curricula(env, config.frames)
    return env, policy


def fix_curricula(env: EnvBase, env_steps: int) -> None:
    """For evaluation: transforms that have a curriculum stay at its stage after `env_steps`."""
    for transform in transforms_of(env):
        if hasattr(type(transform), "fix_stage"):
            transform.fix_stage(env_steps)
