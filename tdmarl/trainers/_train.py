"""A whole run: from a config to a run folder, and back to a policy."""

import contextlib
import dataclasses
import importlib.util
import math
import random
import shutil
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from torchrl.record.loggers import Logger, get_logger
from torchrl.trainers import Trainer

from tdmarl._errors import UsageError
from tdmarl.collectors import Collector
from tdmarl.comm_models import SuperAgent
from tdmarl.envs._sources import absolute
from tdmarl.trainers._algorithms import acting_policy, build_stepper
from tdmarl.trainers._build import (
    build_env,
    build_policy,
    build_reward_transforms,
)
from tdmarl.trainers._config import Config
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._plan import plan
from tdmarl.trainers._run import ByGroup, RunFolder
from tdmarl.trainers._schedule import StopAfter, StopAtReturn, StopOnConvergence, TrainEvery
from tdmarl.trainers._stepper import Stepper, is_ending
from tdmarl.transforms import NormalizeReward

_SECONDS_BETWEEN_CHECKPOINTS = 300


def train(config: Config, out: str | Path) -> dict[str, Any]:
    """Train, and write the run to the new folder `out`. Returns the last iteration's metrics.

    SIGINT or SIGTERM ends the run after the current iteration, with a checkpoint.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as out:
        ...     config = Config(env="vmas/simple", frames=512, progress=False)
        ...     train(config, out)["env_steps"]
        512
    """
    run = RunFolder(out)
    run.check_free()
    if config.logger in ("tensorboard", "wandb") and not importlib.util.find_spec(config.logger):
        raise UsageError(f"the {config.logger} logger isn't installed; pip install {config.logger}")

    config = config._settled()
    summary = plan(config)
    if config.progress:
        print(summary, file=sys.stderr)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(config.seed)
    # Hashed, so that runs with neighbouring seeds share no env, nor a run with its evaluation.
    env_seed = int(np.random.SeedSequence(config.seed).generate_state(1)[0]) // 2
    with contextlib.ExitStack() as stack:
        env = build_env(config, env_seed)
        stack.callback(env.close, raise_if_closed=False)
        config = dataclasses.replace(config, env=absolute(config.env), num_envs=env.batch_size[0])
        policy = build_policy(env, config)
        stepper = build_stepper(env, policy, config, run.scratch)
        run.create(config)
        stack.callback(shutil.rmtree, run.scratch, ignore_errors=True)
        logger = _logger(config, run, stack)
        trainer, metrics = _trainer(config, env, policy, stepper, run, logger)
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(trainer.stop_on_signal())
        trainer.train()
    return metrics.latest


def _logger(config: Config, run: RunFolder, stack: contextlib.ExitStack) -> Logger | None:
    if config.logger == "none":
        return None
    name = run.path.resolve().name if config.logger == "wandb" else config.logger
    logger = get_logger(config.logger, str(run.logs), name)
    if config.logger != "csv":  # which flushes each line, and has nothing to call
        experiment = logger.experiment
        stack.callback(experiment.finish if config.logger == "wandb" else experiment.close)
    return logger


def _trainer(
    config: Config,
    env: EnvBase,
    policy: SuperAgent,
    stepper: Stepper,
    run: RunFolder,
    logger: Logger | None,
) -> tuple[Trainer, Metrics]:
    actors = policy.actors
    losses = {group: learner.loss for group, learner in stepper.learners.items()}
    collector = Collector(
        env, acting_policy(policy, stepper), budget=config.batch, total_frames=config.frames
    )
    trainer = Trainer(
        collector=collector,
        total_frames=config.frames,
        frame_skip=1,
        optim_steps_per_batch=None,
        loss_module=stepper.losses,
        optimization_stepper=stepper,
        logger=logger,
        progress_bar=False,
    )
    rewards = build_reward_transforms(env, config)

    def transform_rewards(batch: TensorDictBase) -> TensorDictBase:
        for transform in rewards:
            if isinstance(transform, NormalizeReward):
                transform.update(batch)
            batch = transform(batch)
        return batch

    trainer.register_op("batch_process", transform_rewards)
    _add_schedule(trainer, config)
    metrics = Metrics(stepper, run.metrics, progress=config.progress)
    metrics.register(trainer)
    saved_at = -math.inf

    def save(batch: object) -> None:
        nonlocal saved_at
        latest = metrics.latest
        for group in actors:
            if latest.get(f"{group}/grad_norm", 0) is None:
                raise UsageError(
                    f"the gradients of group {group!r} stopped being finite by env step "
                    f"{latest['env_steps']}; check the env for NaN or inf, or lower lr"
                )
        seconds = latest["seconds"] or 0.0
        if is_ending(trainer) or seconds - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS:
            saved_at = seconds
            run.save(
                trainer.collected_frames,
                actors=ByGroup(actors),
                losses=ByGroup(losses),
                learners=stepper,
                metrics=metrics,
                rewards=torch.nn.ModuleList(rewards),
                env=env,
            )

    trainer.register_op("post_steps_log", save)
    return trainer, metrics


def _add_schedule(trainer: Trainer, config: Config) -> None:
    stop = config.stop
    TrainEvery(config.train_every).register(trainer)
    limits = {"agent_steps": stop.agent_steps, "episodes": stop.episodes, "seconds": stop.seconds}
    if any(limit is not None for limit in limits.values()):
        StopAfter(**limits).register(trainer)  # type: ignore[arg-type]
    if stop.target_return is not None:
        StopAtReturn(stop.target_return, stop.window).register(trainer)
    if stop.cutoff is not None:
        StopOnConvergence(stop.cutoff, stop.window).register(trainer)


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
        path: the run folder.
        num_envs: as in training by default. A source that fixes its batch size keeps it.
        seed: the env's seed.
        device: where to put both, wherever the run was trained.
        env_kwargs: env options to change.

    Examples:
        >>> import tempfile
        >>> from tdmarl.trainers import evaluate
        >>> with tempfile.TemporaryDirectory() as out:
        ...     _ = train(Config(env="vmas/simple", frames=512, progress=False), out)
        ...     env, policy = load_run(out, num_envs=4, env_kwargs={"max_steps": 5})
        >>> evaluate(env, policy, episodes=4)["length"]
        5.0
    """
    run = RunFolder(path)
    config = run.read_config()
    options = {**config.env_kwargs, **(env_kwargs or {})}
    num_envs = num_envs or config.num_envs
    config = dataclasses.replace(config, device=device, env_kwargs=options, num_envs=num_envs)
    env = build_env(config, seed, at_most=num_envs)
    policy = build_policy(env, config)
    run.load(actors=ByGroup(policy.actors), env=env)
    return env, policy
