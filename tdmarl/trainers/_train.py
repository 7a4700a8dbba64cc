"""A whole run: from a config to a run folder, and on from its checkpoint."""

import contextlib
import dataclasses
import importlib.util
import shutil
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchrl.trainers import Trainer
from tqdm import tqdm

from tdmarl._compile import check_compiler, lockstep
from tdmarl._remote import check_ray
from tdmarl._utils import derived_seed, own_randomness
from tdmarl.algorithms import OffPolicyAlgorithm
from tdmarl.analysis import decline
from tdmarl.collectors import WORKER_OPTIONS, WorkerCollector
from tdmarl.config import Config, build_env, build_policy, edited_options
from tdmarl.envs import checked_device
from tdmarl.errors import UsageError
from tdmarl.runs import RunFolder, load_policy, load_sources, start_critics, was_paused
from tdmarl.trainers._assembly import (
    acting_policy,
    add_hooks,
    build_collector,
    build_stepper,
    build_trainer,
    pause_when,
    signal_watch,
)
from tdmarl.trainers._checkpointing import CheckpointHook
from tdmarl.trainers._evaluation import Evaluation, best_metric, check_evaluation
from tdmarl.trainers._loggers import build_logger
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._opponents import SelfPlay, warn_of_rivals
from tdmarl.trainers._plan import planned
from tdmarl.trainers._stepper import Stepper

MAY_CHANGE = (
    *("frames", "stop", "eval", "best_metric", "best_mode", "checkpoint_seconds"),
    *("logger", "progress", "device", "compile", "precision"),
    *WORKER_OPTIONS,
)


def train(config: Config, out: str | Path) -> dict[str, Any]:
    """Train, and write the run to the new folder `out`. Returns the last iteration's metrics.

    SIGINT, SIGTERM or SIGHUP ends the run after the current iteration, with a checkpoint. An env's
    exception leaves one of the last whole iteration. The global random generators are left as
    they were.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as out:
        ...     config = Config(env="vmas/simple", frames=512, progress=False)
        ...     train(config, out)["env_steps"], resume(out, frames=1024)["env_steps"]
        (512, 1024)
    """
    run = RunFolder(out)
    run.check_free()
    return _run(checked_config(config), run, is_new=True)


def resume(path: str | Path, **changes: Any) -> dict[str, Any]:
    """Continue a run from its latest checkpoint. Returns the last iteration's metrics.

    On a CPU, with VMAS or a task, the weights end as if the run had never stopped. A run that has
    finished is left as it is.

    Args:
        path: the run folder, or one of its checkpoints.
        **changes: new values of `frames`, `stop`, `eval`, `best_metric`, `best_mode`,
            `checkpoint_seconds`, `logger`, `progress`, `device`, `compile`, `precision`, or the
            options of the workers.
    """
    return go_on(RunFolder.holding(path), changes)


def changed_config(run: RunFolder, changes: Mapping[str, Any]) -> Config:
    """Refuses what can't change as a run resumes."""
    before = run.read_config()
    config, began_with = before.changed(changes).settled(), before.settled()
    for name, value in vars(config).items():
        if name not in MAY_CHANGE and value != getattr(began_with, name):
            raise UsageError(
                f"{name} can't change when a run resumes; leave it out, or start a new run from "
                "these weights with --init_from"
            )
    return config


def go_on(
    run: RunFolder,
    changes: Mapping[str, Any],
    pause: Callable[[], str | None] | None = None,
    bar: tqdm | None = None,
) -> dict[str, Any]:
    """`resume`. With `pause`, that names what stops the run early, in the place of signals.

    `bar` is that of all runs of a lockstep.
    """
    if run.chosen is not None and run.chosen.parent != run.checkpoints.path:
        raise UsageError(
            "a best or past policy is only weights; start a new run from it, with init_from"
        )
    config, began_with = changed_config(run, changes), run.read_config().settled()
    with run.locked():
        saved = run.read_to_resume()
        if saved is not None and "config" in saved["training"]:  # format 1 has none
            began_with = _as_checkpointed(began_with, saved["training"]["config"], run)
        latest = {} if saved is None else saved["training"]["hooks"]["metrics"]["latest"]
        by_rule = latest.get("stop_reason", "env_steps") != "env_steps" and not was_paused(latest)
        if latest.get("env_steps", 0) >= config.frames or (
            by_rule and config.stop == began_with.stop
        ):
            _say(f"{run.path} has finished; to go on, raise --frames or change a rule of --stop")
            if (together := lockstep()) is not None:
                together.leave()
            return latest
        scored_by = [
            (best_metric(each), each.best_mode, each.eval.env_kwargs)
            for each in (config, began_with)
        ]
        if saved is not None and scored_by[0] != scored_by[1]:  # the old score says nothing now
            saved["training"]["best"] |= {"score": None, "total": 0.0}
            saved["training"]["best"] |= dict.fromkeys(("episodes", "judged"), latest["episodes"])
        return _run(config, run, saved=saved, pause=pause, bar=bar)


def _as_checkpointed(config: Config, text: str, run: RunFolder) -> Config:
    """The stop rules and the evaluation from before any edit. Refuses edits that can't apply."""
    edited = edited_options(text, config)
    for name, value in edited.items():
        if name.partition(".")[0] not in (*MAY_CHANGE, "init_from"):
            raise UsageError(
                f"{name} was edited in {run.config}, and can't change when a run resumes; set it "
                f"back to {value!r}, or start a new run from these weights with --init_from"
            )
    own = {name: x for name, x in edited.items() if name.startswith("best_")}
    for section in ("stop", "eval"):
        old = {n.partition(".")[2]: x for n, x in edited.items() if n.startswith(f"{section}.")}
        own[section] = dataclasses.replace(getattr(config, section), **old)
    return dataclasses.replace(config, **own)


def checked_config(config: Config) -> Config:
    _check_tools(config)
    config, summary = planned(config)
    if config.progress:
        print(summary, file=sys.stderr)
    return config


def _check_tools(config: Config) -> None:
    if config.compile:
        check_compiler()
    if config.workers and config.backend == "ray":
        check_ray()
    if config.logger in ("tensorboard", "wandb") and not importlib.util.find_spec(config.logger):
        raise UsageError(f"the {config.logger} logger isn't installed; pip install {config.logger}")


def _say(message: str) -> None:
    print(f"tdmarl: {message}", file=sys.stderr)


def _run(
    config: Config,
    run: RunFolder,
    *,
    is_new: bool = False,
    saved: dict[str, Any] | None = None,
    pause: Callable[[], str | None] | None = None,
    bar: tqdm | None = None,
) -> dict[str, Any]:
    _check_tools(config)
    traced = dataclasses.replace(config, compile=True) if lockstep() else config
    checked_device(config.device)  # which starts a GPU's generator, so that it is seeded too
    with own_randomness(config.seed), contextlib.ExitStack() as stack:
        seed = derived_seed(config.seed, "training")
        env = build_env(traced, seed, at_most=1 if config.workers else None)
        stack.callback(env.close, raise_if_closed=False)
        policy, critics = build_policy(env, config), {}
        if saved is not None:
            load_policy(saved["policy"], env, policy)
            check_evaluation(config, env, policy)
        else:
            critics = load_sources(config, env, policy)
        stepper = build_stepper(env, policy, traced, run.scratch)
        start_critics(critics, stepper.algorithms.values())
        league = SelfPlay(config, env, policy) if config.self_play.pool else None
        acting = acting_policy(policy if league is None else league.policy, stepper)
        collector = build_collector(traced, env, acting, seed)
        stack.callback(collector.shutdown)
        config = dataclasses.replace(config, num_envs=collector.num_envs)
        trainer = build_trainer(config, collector, stepper)
        logged_by_hooks = add_hooks(trainer, config)
        pause_when(trainer, pause or signal_watch(stack))
        metrics = Metrics(stepper, run.metrics, progress=config.progress and bar is None)
        metrics.register(trainer)
        metrics.sources.append(logged_by_hooks)
        if isinstance(collector, WorkerCollector):
            metrics.sources.append(collector.metrics)
        checkpoints = CheckpointHook(run, config, trainer, stepper, policy, metrics)
        trainer.register_op("post_steps_log", checkpoints.after_iteration)
        warn_of_rivals(trainer, policy)
        if league is not None:
            league.register(trainer)
            metrics.sources.append(league.metrics)
            checkpoints.after_saving.append(league.write_members)
        if is_new:
            run.create(config)
            stack.enter_context(run.locked())
        shutil.rmtree(run.scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, run.scratch, ignore_errors=True)
        if saved is not None:
            checkpoints.load(saved, _say)
            saved.clear()  # which unmaps its files
        evaluation = None
        if config.eval.every is not None:
            metrics.sources.append(evaluation := Evaluation(config, env, policy, trainer))
            stack.callback(evaluation.env.close, raise_if_closed=False)
        with run.writing():
            run.write_config(config)
            run.go_back_to(trainer.collected_frames)
            trainer.logger = build_logger(config.logger, run, trainer.collected_frames, stack)
        if bar is not None:
            _keep_in_step(trainer, bar)
        try:
            trainer.train()
        except Exception:
            if not collector.failed:
                with run.writing(only_if_full=True):
                    raise
            checkpoints.save_unless_saved()
            raise
        if evaluation is not None and evaluation.error is not None:
            raise evaluation.error
    _warn_if_untrained(config, stepper, metrics.latest)
    if ends := decline(run):
        warnings.warn(
            f"the return of {run.path} has fallen from {ends[0]:.4g} to {ends[1]:.4g}; unless its "
            "groups compete or a curriculum got harder, lower lr, or use its best folder",
            stacklevel=1,
        )
    return metrics.latest


def _keep_in_step(trainer: Trainer, bar: tqdm) -> None:
    together, shown = lockstep(), 0
    assert together is not None

    def after_iteration(batch: object) -> None:
        nonlocal shown
        together.next_iteration()
        before, shown = shown, min(trainer.collected_frames, trainer.total_frames)
        bar.update(shown - before)

    trainer.register_op("post_steps_log", after_iteration)


def _warn_if_untrained(config: Config, stepper: Stepper, last: dict[str, Any]) -> None:
    for group, algorithm in stepper.algorithms.items():
        is_due = isinstance(algorithm, OffPolicyAlgorithm) and not config.for_group(group).frozen
        if is_due and not last.get(f"{group}/updates") and not was_paused(last):
            warnings.warn(
                f"group {group!r} got no update in {last['env_steps']:,} env steps; raise frames, "
                f"or lower replay.warmup ({config.replay.warmup:,})",
                stacklevel=1,
            )
