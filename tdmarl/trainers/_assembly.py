"""Putting a run's Trainer together."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import StopOnSignal
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase
from torchrl.record.loggers import Logger, get_logger
from torchrl.trainers import Trainer

from tdmarl.collectors import WORKER_OPTIONS, Collector, WorkerCollector
from tdmarl.config import Config, env_count, worker_env
from tdmarl.runs import RunFolder
from tdmarl.trainers._schedule import StopAfter, StopAtReturn, StopOnConvergence, TrainEvery
from tdmarl.trainers._stepper import Stepper, is_ending
from tdmarl.transforms import ClipReward, NormalizeReward, ShareReward


def build_collector(config: Config, env: EnvBase, policy: Any, seed: int) -> BaseCollector:
    options: dict[str, Any] = {"compile": config.compile, "precision": config.precision}
    options |= {"budget": config.batch, "total_frames": config.frames}
    if not config.workers:
        return Collector(env, policy, **options)
    options |= {name: getattr(config, name) for name in WORKER_OPTIONS}
    options |= {"num_envs": env_count(config), "seed": seed, "env": env}
    return WorkerCollector(worker_env(config), policy, **options)


def build_trainer(config: Config, collector: BaseCollector, stepper: Stepper) -> Trainer:
    trainer = Trainer(
        collector=collector,
        total_frames=config.frames,
        frame_skip=1,
        optim_steps_per_batch=None,
        loss_module=stepper.losses,
        optimization_stepper=stepper,
        progress_bar=False,
    )
    rewards = _Rewards(config, list(collector.env.group_map))
    trainer.register_module("rewards", rewards)
    trainer.register_op("batch_process", rewards)
    _add_schedule(trainer, config)
    return trainer


class _Rewards:
    """The reward options of a run, applied to collected batches."""

    def __init__(self, config: Config, groups: list[str]) -> None:
        self._device = torch.device(config.device)
        self._transforms: list[Any] = []
        if config.shared_reward != "none":
            across = config.team == "all"
            self._transforms.append(ShareReward(config.shared_reward, across_groups=across))
        if config.clip_reward is not None:
            self._transforms.append(ClipReward(-config.clip_reward, config.clip_reward))
        if config.normalize_reward:
            teams = [None] if config.team == "all" else groups
            self._transforms += [NormalizeReward(team, gamma=config.gamma) for team in teams]

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        for transform in self._transforms:
            if isinstance(transform, NormalizeReward):
                transform.update(batch)
            batch = transform(batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"each": [(t.state_dict(), t.episode_state()) for t in self._transforms]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for transform, (statistics, returns) in zip(self._transforms, state["each"], strict=True):
            transform.load_state_dict(statistics)
            transform.load_episode_state(returns, self._device)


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


def pause_on_signal(trainer: Trainer, stack: contextlib.ExitStack) -> None:
    """The signal is looked at after the updates, which are those of a run that goes on."""
    if threading.current_thread() is not threading.main_thread():
        return
    signal = stack.enter_context(StopOnSignal())

    def look() -> None:
        if signal.requested and not is_ending(trainer):
            trainer.request_stop(f"received {signal.signal_name}")

    trainer.register_op("post_steps", look)


def build_logger(config: Config, run: RunFolder, stack: contextlib.ExitStack) -> Logger | None:
    if config.logger == "none":
        return None
    name = run.path.resolve().name if config.logger == "wandb" else config.logger
    logger = get_logger(config.logger, str(run.logs), name)
    if config.logger != "csv":  # which flushes each line, and has nothing to call
        experiment = logger.experiment
        stack.callback(experiment.finish if config.logger == "wandb" else experiment.close)
    return logger
