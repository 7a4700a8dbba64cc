"""From a config to the env and the algorithms that it describes."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torchrl.envs import EnvBase, Transform

from tdmarl import _ranks as ranks
from tdmarl._utils import check_arguments, construct, load_plugin, takes
from tdmarl.algorithms import Algorithm, OffPolicyAlgorithm
from tdmarl.comm_models import SuperAgent
from tdmarl.config._algorithm_options import algorithm_class
from tdmarl.config._config import Config
from tdmarl.config._policy import algorithm_options, encoders
from tdmarl.data import Replay
from tdmarl.envs import (
    EnvOptions,
    LateMaskWarning,
    checked_device,
    env_from,
    is_vectorised,
    resolve,
)
from tdmarl.errors import UsageError, check_choice

_T = TypeVar("_T")


def env_count(config: Config) -> int:
    """How many envs step together on this rank, unless the source fixes that."""
    usual = 256 if is_vectorised(config.env) else 16
    least = max(1, config.workers) * ranks.size()
    return ranks.share(config.num_envs or max(min(usual, config.batch.size or usual), least))


def build_env(config: Config, seed: int, at_most: int | None = None) -> EnvBase:
    """`at_most` lowers the number of envs, unless the source fixes it, and leaves them eager."""
    num_envs = env_count(config)
    return _env_builder(config)(
        num_envs=min(num_envs, at_most or num_envs),
        exact=config.num_envs is not None and at_most is None,
        seed=seed,
        device=checked_device(config.device),
        compile=config.compile and at_most is None,
    )


def build_eval_env(
    config: Config, seed: int, at_most: int | None, env_kwargs: Mapping[str, Any] | None = None
) -> EnvBase:
    """With the evaluation's env options, and then `env_kwargs`."""
    options = {**config.env_kwargs, **config.eval.env_kwargs, **(env_kwargs or {})}
    return build_env(dataclasses.replace(config, env_kwargs=options), seed, at_most)


def with_late_masks(config: Config, play: Callable[[Config], _T]) -> tuple[Config, _T]:
    """Call `play`; and again, with masks, if its env turns out to give them after a step."""
    with contextlib.suppress(LateMaskWarning), warnings.catch_warnings():
        warnings.simplefilter("error", LateMaskWarning)
        return config, play(config)
    reading = dataclasses.replace(config.reading, action_mask=True)
    with contextlib.suppress(UsageError):  # a source that calls make_env has its own reading
        return (masked := dataclasses.replace(config, reading=reading)), play(masked)
    return config, play(config)


def worker_env(config: Config) -> Callable[..., EnvBase]:
    """A function that builds one worker's share of the envs, without the user's files."""
    # Without num_envs, a source that fixes its batch size keeps it in every worker.
    exact = config.num_envs is not None
    return functools.partial(_env_builder(config), exact=exact, compile=config.compile)


def _env_builder(config: Config) -> Callable[..., EnvBase]:
    """It holds the code of the plug-ins, and takes the rest of `EnvOptions`."""
    env_kwargs = dict(config.env_kwargs)
    return functools.partial(
        _env,
        resolve(config.env) if ".py:" in config.env else config.env,
        env_kwargs,
        [entry_factory(entry, "transform", Transform) for entry in config.transforms],
        [name for name, own in config.per_group.items() if not own.get("policy")],
        max_agents=config.max_agents,
        groups=config.groups,
        reading=config.reading,
        info_keys=env_kwargs.pop("info_keys", ()),
        info_metrics=config.info_metrics,
        with_state=env_kwargs.pop("with_state", _needs_state(config)),
    )


def _env(
    source: Any,
    env_kwargs: Mapping[str, Any],
    transforms: Sequence[Callable[[], Transform]],
    named_groups: Sequence[str],
    **options: Any,
) -> EnvBase:
    env = env_from(source, env_kwargs, EnvOptions(**options))
    for transform in transforms:
        env = env.append_transform(transform())
    for group in named_groups:
        check_choice("group", group, list(env.group_map))
    return env


def entry_factory(entry: Mapping[str, Any], role: str, base: type) -> Callable[[], Any]:
    """Builds an entry of `transforms` or `hooks`. Its class and keywords are checked at once."""
    kind, arguments = load_plugin(entry["class_path"], role, base), dict(entry["init_args"])
    for name, value in arguments.items():  # JSON has no tuples, and TorchRL's nested keys are such
        if isinstance(value, list) and "keys" in name.split("_"):
            arguments[name] = [tuple(key) if isinstance(key, list) else key for key in value]
        elif isinstance(value, list) and "key" in name.split("_"):
            arguments[name] = tuple(value)
    if takes(kind, "reduce_batch_dims"):  # VecNorm's statistics must serve any number of envs
        arguments.setdefault("reduce_batch_dims", True)
    check_arguments(kind, "init_args", arguments)
    return functools.partial(construct, kind, "init_args", arguments)


def _needs_state(config: Config) -> bool:
    return any(
        options.algo_kwargs.get("critic_input", options.critic_input) in ("auto", "state")
        and (algorithm_class(options.algo).central or config.credit_after_exit)
        for options in map(config.for_group, (None, *config.per_group))
    )


def build_algorithms(
    env: EnvBase, policy: SuperAgent, config: Config, scratch: Path | None = None
) -> list[Algorithm]:
    """One for each group that learns. `scratch` is the folder for a memory-mapped replay."""
    options = {group: config.for_group(group) for group in env.group_map}
    replay = Replay(
        -(-replay_capacity(config) // ranks.size()),
        alpha=config.replay.alpha,
        beta=config.replay.beta,
        beta_end=config.replay.beta_end,
        device="cpu" if config.replay.storage == "cpu" else None,
        directory=scratch if config.replay.storage == "memmap" else None,
    )
    algorithms = []
    if not (learners := [group for group in options if group not in policy.fixed_groups]):
        raise UsageError("every group has a policy, so nothing would learn; leave one without")
    for group in learners:
        own = options[group]
        kind = algorithm_class(own.algo)
        parts = {"policy": policy, "encoders": encoders(options)}
        if issubclass(kind, OffPolicyAlgorithm):
            parts |= {"replay": replay, "warmup": config.replay.warmup}
        given = algorithm_options(config, own)
        check_arguments(kind, "algo_kwargs", parts | given, 2)
        algorithms.append(kind(env, group, **parts, **copy.deepcopy(given)))  # type: ignore[arg-type]
    return algorithms


def replay_capacity(config: Config) -> int:
    """Batches of episodes hold idle rows too, so they may fill more than the run's env steps."""
    size = config.replay.size
    return size if config.batch.unit == "episodes" else min(size, config.frames)
