"""From a run folder back to weights."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from tdmarl._utils import own_randomness
from tdmarl.comm_models import SuperAgent
from tdmarl.config import build_env, build_policy
from tdmarl.errors import UsageError, check_choice
from tdmarl.runs._folder import RunFolder


def load_run(
    path: str | Path,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    env_kwargs: Mapping[str, Any] | None = None,
) -> tuple[EnvBase, SuperAgent]:
    """A new copy of a run's env, and the policy of its latest checkpoint.

    This imports the module or file that the run's config names as its env.

    Args:
        path: the run folder; or its `best` folder, or one of its checkpoints.
        num_envs: as in training by default. A source that fixes its batch size keeps it.
        seed: the env's seed.
        device: where to put both, wherever the run was trained.
        env_kwargs: env options to change.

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
    options = {**config.env_kwargs, **(env_kwargs or {})}
    num_envs = num_envs or config.num_envs
    config = dataclasses.replace(config, device=device, env_kwargs=options, num_envs=num_envs)
    with own_randomness(seed):
        env = build_env(config, seed, at_most=num_envs)
        policy = build_policy(env, config)
    load_policy(saved, env, policy)
    return env, policy


def policy_state(env: EnvBase, policy: SuperAgent) -> dict[str, Any]:
    """The weights, and the statistics of the env's transforms."""
    actors = {group: actor.state_dict() for group, actor in policy.actors.items()}
    return {"actors": actors, "env": env.state_dict()}


def load_policy(saved: Mapping[str, Any], env: EnvBase, policy: SuperAgent) -> None:
    for group, actor in policy.actors.items():
        check_choice("group", group, list(saved["actors"]))
        if misfit := _misfit(saved["actors"][group], actor):
            raise UsageError(
                f"the saved policy doesn't fit group {group!r} ({misfit}); keep the spaces and "
                "model options as they were in training, and the team's size too with a concat "
                "channel, agent_index or separate parameters"
            )
        actor.load_state_dict(saved["actors"][group])
    if saved["env"].keys() != env.state_dict().keys():
        raise UsageError("the saved policy's env had other transforms; keep them as they were")
    env.load_state_dict(saved["env"])


def start_from(path: str, env: EnvBase, policy: SuperAgent) -> dict[str, Any]:
    """Load a run's policy. Returns the rest of its weights, for `start_critics`."""
    run = RunFolder.holding(path)
    run.read_config()
    saved = run.read("policy", "losses")
    load_policy(saved["policy"], env, policy)
    return saved["losses"]


def start_critics(saved: Mapping[str, Any], stepper: Any) -> None:
    for group, learner in stepper.learners.items():
        if misfit := _misfit(saved[group], learner.loss):
            print(f"tdmarl: group {group!r} gets a new critic ({misfit})", file=sys.stderr)
        else:
            learner.loss.load_state_dict(saved[group])
        if hasattr(learner, "_explore"):
            learner._explore(0)


def _misfit(saved: Mapping[str, Any], module: nn.Module) -> str | None:
    own = module.state_dict()
    for name in sorted(own.keys() ^ saved.keys()):
        return f"{name} is only in the {'saved' if name in saved else 'new'} model"
    for name, weight in own.items():
        if saved[name].shape != weight.shape:
            return f"{name} is {list(saved[name].shape)}, not {list(weight.shape)}"
    return None
