"""The result of runs against one setting of their link."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tdmarl.analysis._curves import Curve
from tdmarl.analysis._evaluate import evaluate
from tdmarl.analysis._settings import labels, options_of, runs_in
from tdmarl.analysis._statistics import Estimate, interquartile_mean
from tdmarl.comm_models import LinkConfig, completed
from tdmarl.errors import UsageError, check_choice, check_range
from tdmarl.runs import RunFolder, load_run

LINK_AXES = [f"link.{each.name}" for each in dataclasses.fields(LinkConfig)]
_SHORT_FORMS = {"loss": ["message_loss"], "delay": ["comm_delay"]}


def link_curves(
    paths: Sequence[str | Path], x: str, y: str, values: Sequence[float] | None, episodes: int
) -> list[Curve]:
    """One for each set of runs that differ only in their seed. Each run is evaluated at `values`.

    Without those, each run is evaluated on its own link, and runs that differ in `x` share a curve.
    An interval is over a point's runs; or if it has only one, over that run's episodes.
    """
    check_range("episodes", episodes, 1)
    runs, name = runs_in(paths), x.removeprefix("link.")
    if values is not None and not values:
        raise UsageError(f"the list of values is empty; give some for {x}, or leave it out")
    along = [x, *_SHORT_FORMS.get(name, ())] * (values is None)
    options = [options_of(run, "eval_return", ("frames", "stop")) for run in runs]
    names = labels([{n: value for n, value in own.items() if n not in along} for own in options])
    has_tasks = len({task for task, _ in names}) > 1
    found: dict[str, dict[float, list[Estimate]]] = {}
    for run, (task, setting) in zip(runs, names, strict=True):
        points = found.setdefault(f"{task}: {setting}" if has_tasks else setting, {})
        for value in values or [_own_value(run, name)]:
            changes = {name: value} if values else {}
            points.setdefault(value, []).append(_score(run, changes, y, episodes))
    return [_curve(label, points) for label, points in found.items()]


def _own_value(run: RunFolder, name: str) -> float:
    config = run.read_config()
    value = vars(completed(config.link, config.comm_delay, config.message_loss))[name]
    if value is None and name != "delay":
        raise UsageError(
            f"{run.path} was trained without link.{name}; leave it out, or give the values at "
            "which to evaluate"
        )
    return float(np.mean(value or 0))


def _score(run: RunFolder, changes: dict[str, float], y: str, episodes: int) -> Estimate:
    config = run.read_config()
    env, policy = load_run(run.path, num_envs=min(episodes, config.num_envs or 1), link=changes)
    with contextlib.closing(env):
        result = evaluate(
            env,
            policy,
            episodes,
            sample=config.eval.sample,
            seed=0,
            steps=config.eval.steps,
            action_change=y.endswith("/action_change"),
        )
    y = y if y in result else y.replace("learner_return", "return")  # without opponents, all learn
    check_choice(f"result of evaluating {run.path}:", y, list(result))
    return Estimate(result[y], result.get(f"{y}_low"), result.get(f"{y}_high"))


def _curve(label: str, points: dict[float, list[Estimate]]) -> Curve:
    estimates = [
        own[0] if len(own) == 1 else interquartile_mean([[each.value for each in own]])
        for _, own in sorted(points.items())
    ]
    y, low, high = np.array(estimates, float).T
    return Curve(label, max(map(len, points.values())), np.array(sorted(points)), y, low, high)
