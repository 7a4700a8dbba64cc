"""Sorting runs by their task and their setting, each named by what differs."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tdmarl._utils import label_of
from tdmarl.config import dump_config, flat_options
from tdmarl.runs import RunFolder

Options = dict[str, Any]

_NO_DIFFERENCE = (
    *("seed", "eval", "best_metric", "best_mode", "checkpoint_seconds", "logger", "progress"),
    *("ray_address", "worker_timeout", "worker_restarts", "process_per_env", "defaults_version"),
)


def runs_in(paths: Iterable[str | Path]) -> list[RunFolder]:
    """Each once."""
    return list({run.path.resolve(): run for p in paths for run in RunFolder(p).seeds()}.values())


def is_evaluated(metric: str) -> bool:
    return metric.rpartition("/")[2].startswith("eval_")


def options_of(run: RunFolder, metric: str, without: Collection[str] = ()) -> Options:
    """Those that bear on its values of `metric`. Those of its task start with `env_kwargs.`."""
    options = flat_options(dump_config(run.read_config()))
    options |= {f"env_kwargs.{name}": x for name, x in options.pop("env_kwargs").items()}
    if is_evaluated(metric):
        how = {f"eval.{name}": x for name, x in options["eval.env_kwargs"].items()}
        names = ["eval.steps", "eval.sample", *["eval.against"] * metric.endswith("eval_score")]
        how |= {name: options[name] for name in names if options[name]}
        options |= {f"env_kwargs.{name}": x for name, x in how.items()}
    options["per_group"] = {
        group: {name: x for name, x in own.items() if name not in ("saved_as", "defaults_version")}
        for group, own in options["per_group"].items()
    }
    left_out = {*_NO_DIFFERENCE, *without}
    return {name: x for name, x in options.items() if name.partition(".")[0] not in left_out}


def labels(runs: Sequence[Options]) -> list[tuple[str, str]]:
    """Each run's task, which is its env with its options; and its setting.

    A setting is the algorithm, and the options that differ among its runs on some task. So it
    leaves out the defaults that follow from the algorithm or the env.
    """
    of_env = [
        {n.removeprefix("env_kwargs."): x for n, x in each.items() if n.startswith("env_kwargs.")}
        for each in runs
    ]
    of_task = _varying(of_env, [each["env"] for each in runs])
    tasks = [
        " ".join([each["env"], label_of({n: own[n] for n in of_task if n in own})]).strip()
        for each, own in zip(runs, of_env, strict=True)
    ]
    varied = _varying(runs, [(task, x["algo"]) for task, x in zip(tasks, runs, strict=True)])
    names = ["algo"] * (len({each["algo"] for each in runs}) > 1 or not varied) + varied
    settings = [label_of({name: each.get(name) for name in names}) for each in runs]
    return list(zip(_short(tasks), _short(settings), strict=True))


def _varying(runs: Sequence[Mapping[str, Any]], classes: Sequence[Any]) -> list[str]:
    """The options that differ within some class."""
    firsts: dict[Any, Mapping[str, Any]] = {}
    pairs = [(firsts.setdefault(key, each), each) for key, each in zip(classes, runs, strict=True)]
    names = dict.fromkeys(name for each in runs for name in each)
    return [name for name in names if any(a.get(name) != b.get(name) for a, b in pairs)]


def _short(texts: list[str]) -> list[str]:
    """Without the folders of .py files, unless only those differ."""
    short = [re.sub(r"(^|(?<==))[^=]*[/\\]([^/\\]*\.py:)", r"\2", text) for text in texts]
    return short if len(set(short)) == len(set(texts)) else texts
