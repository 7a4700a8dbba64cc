"""From a run folder back to weights."""

import dataclasses
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchrl.envs import EnvBase

from tdmarl._utils import env_state, load_env_state, own_randomness
from tdmarl.algorithms import Algorithm
from tdmarl.comm_models import SuperAgent
from tdmarl.config import build_eval_env, build_policy
from tdmarl.envs import checked_device, transforms_of
from tdmarl.errors import UsageError, check_choice
from tdmarl.runs._folder import RunFolder
from tdmarl.tasks import Task


def load_run(
    path: str | Path,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    env_kwargs: Mapping[str, Any] | None = None,
) -> tuple[EnvBase, SuperAgent]:
    """A new copy of a run's env, as it is for evaluation, and the policy of its latest checkpoint.

    This runs the code that the run's config names: its env, and its plug-ins.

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
    num_envs = num_envs or config.num_envs
    config = dataclasses.replace(config, device=device, num_envs=num_envs)
    checked_device(device)  # which starts a GPU's generator, so that it is put back too
    with own_randomness(seed):
        env = build_eval_env(config, seed, num_envs, env_kwargs)
        policy = build_policy(env, config)
    load_policy(saved, env, policy)
    fix_curricula(env, config.frames)
    return env, policy


def policy_state(env: EnvBase, policy: SuperAgent) -> dict[str, Any]:
    """The weights, and the statistics of the env's transforms."""
    actors = {group: actor.state_dict() for group, actor in policy.actors.items()}
    return {"actors": actors, "env": env_state(env)}


def load_statistics(saved: Mapping[str, Any], env: EnvBase) -> None:
    """Give `env` the statistics of another's transforms. A task's own buffers stay as they are."""
    if saved.keys() != env_state(env).keys():
        raise UsageError("the saved policy's env had other transforms; keep them as they were")
    if not isinstance(env, Task):
        load_env_state(env, saved, episodes=False)


def fix_curricula(env: EnvBase, env_steps: int) -> None:
    """For evaluation: transforms that have a curriculum stay at its stage after `env_steps`."""
    for transform in transforms_of(env):
        if hasattr(type(transform), "fix_stage"):
            transform.fix_stage(env_steps)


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
    load_statistics(saved["env"], env)


def start_from(path: str, env: EnvBase, policy: SuperAgent) -> dict[str, Any]:
    """Load a run's policy. Returns the rest of its weights, for `start_critics`."""
    run = RunFolder.holding(path)
    run.read_config()
    saved = run.read("policy", "losses")
    load_policy(saved["policy"], env, policy)
    return saved["losses"]


def start_critics(saved: Mapping[str, Any], algorithms: Iterable[Algorithm]) -> None:
    for algorithm in algorithms:
        # Format 1 has no extra state in an on-policy loss, and the loss fills it in. The lengths of
        # lives are those of the new run.
        group, own = algorithm.group, algorithm.networks.state_dict()
        weights = {name: x for name, x in saved[group].items() if "horizon." not in name}
        weights |= {name: x for name, x in own.items() if "horizon." in name}
        if misfit := _misfit(weights, algorithm.networks, {"_extra_state"}):
            print(f"tdmarl: group {group!r} gets a new critic ({misfit})", file=sys.stderr)
        else:
            algorithm.networks.load_state_dict(weights)
        algorithm.explore(0)


def _misfit(
    saved: Mapping[str, Any], module: nn.Module, optional: Collection[str] = ()
) -> str | None:
    own = {
        name: x for name, x in module.state_dict().items() if name in saved or name not in optional
    }
    for name in sorted(own.keys() ^ saved.keys()):
        return f"{name} is only in the {'saved' if name in saved else 'new'} model"
    for name, weight in own.items():
        if isinstance(weight, Tensor) and saved[name].shape != weight.shape:
            return f"{name} is {list(saved[name].shape)}, not {list(weight.shape)}"
    return None
