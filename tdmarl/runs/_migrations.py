"""Everything that brings a run of an earlier format up to the present one.

Formats 1 and 2 are those of released versions. A run's config and checkpoints are converted in
memory as they are read, so other modules see only the present format. A resumed run keeps its
older checkpoints and best policies, so a checkpoint's format is told from its own entries.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import itertools
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import code_file, innermost, pack, takes, unpack
from tdmarl.algorithms import Algorithm
from tdmarl.comm_models import Actor, Graph, QActor, QMix, position_of
from tdmarl.config import (
    DEFAULTS_BY_VERSION,
    Config,
    Parser,
    PartDefaults,
    PlainLoader,
    Reference,
    flat_options,
    is_run,
    isolated,
    run_parser,
    source_transforms,
    to_config,
)
from tdmarl.data import with_entries_of
from tdmarl.errors import UsageError
from tdmarl.losses import DDPGLoss, MAPPOLoss, QLoss, SACLoss, TDLoss
from tdmarl.runs._weights import kinds_of
from tdmarl.tasks import Task

State = dict[str, Any]  # a part of a checkpoint, or parsed options

# Configs

# A run stores every option. If one is missing, it was added after the run began, and the run gets
# the value that keeps its behaviour.
_BEFORE_THE_OPTION = {
    "standardize_reward": False,
    "clip_separately": False,
    "cut_traces": False,
    "trace_tolerance": 0.0,
    "saturation_cost": 0.0,
    "layer_norm": False,
    "td_lambda": 1.0,
    "replay.beta_end": None,
    "defaults_version": 2,
}


def config_from(text: str, version: int) -> Config:
    """The config of a run of this format version. `text` is its config file."""
    options = copy.deepcopy(_parsed(text, version))
    _upgrade_options(options, text, version)
    return to_config(options)


@functools.lru_cache(1024)  # a report reads each of many runs several times
def _parsed(text: str, version: int) -> State:
    return _parser(version).parse_string(text, "the file").as_dict()


@functools.cache
def _parser(version: int) -> Parser:
    parser = run_parser()
    parser.set_defaults(_BEFORE_THE_OPTION)
    if version == 1:
        parser.loader = PlainLoader  # format 1 wrote the text "1e3" without quotes
        parser.set_defaults({"reading.version": 1})  # and had other rules for reading an env
    return parser


def _upgrade_options(options: State, text: str, version: int) -> None:
    groups = {None: options, **options["per_group"]}
    # Before standardize_reward was an option, Q critics ignored critic_memory.
    for group, own in () if "\nstandardize_reward:" in text else groups.items():
        has_memory = own.get("critic_memory", options["critic_memory"]) != "none"
        if has_memory and own.get("algo", options["algo"]) in ("masac", "maddpg"):
            for heir in () if group else options["per_group"].values():
                heir.setdefault("critic_memory", options["critic_memory"])
            own["critic_memory"] = "none"
    # A new critic had no warm-up. Other runs get the default, so that their sweeps still match.
    if "\ncritic_warmup:" not in text and any(own.get("init_from") for own in groups.values()):
        options["critic_warmup"] = 0
    # The default was "listener", under which rivals trained each other's senders.
    for own in groups.values() if version < 3 else ():
        if own.get("comm_credit") == "listener":
            own["comm_credit"] = "auto"


def checkpointed_options(training: Mapping[str, Any]) -> State:
    """The flat options with which a checkpoint was written. Format 1 stored none."""
    if training["format"] == 1:
        return {}
    options = flat_options(text := training["config"])
    _upgrade_options(options, text, training["format"])
    return options


def with_env_trial(config: Config, version: int) -> Config:
    """Before format 3, no run tried whether its envs need a process each, so that is tried now."""
    return isolated(config) if version < 3 else config


def as_begun(config: Config, stored: Config) -> Config:
    """A sweep's `config`, without what it has gained since its run began with `stored`.

    A run of an earlier format keeps its `defaults_version`, and its players have no `saved_as`.
    It also keeps the values of newer options, and the former defaults of those now left open.
    """
    if stored.defaults_version == config.defaults_version:
        return config
    per_group = {
        name: {key: x for key, x in own.items() if key in (stored.per_group.get(name) or own)}
        for name, own in config.per_group.items()
    }
    kept = ["defaults_version", "trace_tolerance", "saturation_cost"]
    for name, former in {"entropy_coeff": 0.003, "lmbda": 0.9, "credit_after_exit": False}.items():
        kept += [name] if (getattr(config, name), getattr(stored, name)) == (None, former) else []
    return dataclasses.replace(config, per_group=per_group, **{n: getattr(stored, n) for n in kept})


# The default arguments of parts

_OF_A_TD_LOSS = {"n_steps": 1, "tau": 0.01, "td_lambda": 1.0, "standardize_reward": False}
_ARGUMENTS_BEFORE_3: dict[Any, Mapping[str, object]] = {
    MAPPOLoss: {"entropy_coeff": 0.01, "fixed_horizon": False},
    **dict.fromkeys((TDLoss, SACLoss), _OF_A_TD_LOSS),
    DDPGLoss: _OF_A_TD_LOSS | {"saturation_cost": 0.0},
    QLoss: _OF_A_TD_LOSS | {"cut_traces": False},
    QActor: {"layer_norm": False},
    QMix: {"residual": False},
}


class _DefaultsBefore3(PartDefaults):
    """With these, a user's algorithm builds the same parts as when its run began."""

    attention_heads = 2

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, defaults in _ARGUMENTS_BEFORE_3.items():
                present = kind.__init__.__kwdefaults__
                stack.callback(present.update, dict(present))
                present.update(defaults)
            yield

    def channel_arguments(self, kind: object, given: State, env: EnvBase, group: str) -> State:
        """If the env doesn't say where positions are, they were taken to start at index 0."""
        is_graph = isinstance(kind, type) and issubclass(kind, Graph) and takes(kind, "start")
        if is_graph and position_of(env, group) is None:
            return given | {"start": given.get("start") or 0}
        return given


DEFAULTS_BY_VERSION.update(dict.fromkeys((1, 2), _DefaultsBefore3()))

# Checkpoints, as they are read


def upgrade_checkpoint(parts: State) -> State:
    """Add the missing entries that need nothing to be built. `parts` are any of a checkpoint's."""
    if "policy" in parts:
        _upgrade_policy(parts["policy"])
    if "training" in parts:
        _upgrade_training(parts["training"])
    return parts


def _upgrade_policy(policy: State) -> None:
    for name in ("substitutes", "lenses"):
        policy.setdefault(name, {})
    for name in ("masked", "changed_transforms"):
        policy.setdefault(name, [])
    policy.setdefault("changed_actors", {x: {} for x in policy["actors"] | policy["substitutes"]})


def _upgrade_training(training: State) -> None:
    """It also gets the entry `format`, which only this module reads."""
    text = training.get("config")
    training["format"] = 1 if text is None else 3 if "\ndefaults_version:" in text else 2
    stepper = training["hooks"]["optimization_stepper"]
    for name in ("rivals", "items", "steps", "kept"):
        stepper.setdefault(name, [])
    for learner in stepper["learners"].values():
        learner.setdefault("options", {})
    for rank in (training, *training.setdefault("other_ranks", [])):
        if "self_play" in rank["hooks"]:
            rank["hooks"]["self_play"]["standings"].setdefault("retired", (-1, 0.0))


# Checkpoints, once the objects that load them are built


def complete_policy(policy: State, env: EnvBase, *, is_same_source: bool) -> None:
    """A saved policy that doesn't describe its env is assumed to fit `env`, in which it will act.

    `is_same_source` says whether both runs have the same option `env`.
    """
    policy.setdefault("groups", {group: list(agents) for group, agents in env.group_map.items()})
    ours = kinds_of(source_transforms(env))
    policy.setdefault("source_transforms", ours if is_same_source else [])


def players_without_transforms(config: Config, actors: Mapping[str, Actor]) -> dict[str, Actor]:
    """Before format 3, a run didn't copy the transforms of the runs that play in it."""
    return {
        name: actor
        for name, actor in actors.items()
        if actor.lens is None and is_run(config.for_group(name).policy)
    }


def with_loss_state(weights: Mapping[str, Any], networks: nn.Module) -> State:
    """Format 1 has no extra state in an on-policy loss. Its critic needs no starting level."""
    losses = [prefix for prefix, part in _parts(networks) if isinstance(part, MAPPOLoss)]
    return {f"{prefix}_extra_state": torch.tensor(True) for prefix in losses} | dict(weights)


def _with_encoder_statistics(weights: State, networks: nn.Module) -> State:
    """Format 1 has no statistics of an encoder's inputs, so they keep their initial values."""
    initial: State = {}
    for prefix, part in _parts(networks):
        children = dict(part.named_children())
        if {"module", "moments"} <= children.keys():  # an encoder, and those statistics
            initial |= children["moments"].state_dict(prefix=f"{prefix}moments.")
    return initial | weights


def _parts(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each submodule, with the prefix of its keys in the module's `state_dict`."""
    parts = module.named_modules(remove_duplicate=False)
    return [(name and f"{name}.", part) for name, part in parts]


def complete_checkpoint(
    saved: Mapping[str, Any],
    env: EnvBase,
    algorithms: Mapping[str, Algorithm],
    new_state: Callable[[str], State],
) -> None:
    """Add the entries that depend on the run's objects, just before those load `saved`.

    `new_state` gives the `state_dict` of one of the Trainer's hooks, by its name.
    """
    hooks, version = saved["training"]["hooks"], saved["training"]["format"]
    if version == 3:
        return
    for group in algorithms.keys() & saved["losses"].keys() if version == 1 else ():
        networks = algorithms[group].networks
        weights = with_loss_state(saved["losses"][group], networks)
        saved["losses"][group] = _with_encoder_statistics(weights, networks)
    workers = hooks["collector"].get("workers", {}).values()
    for collector in (hooks["collector"], *(own["collector"] for own in workers if own)):
        if collector.get("under_way"):
            episodes, row = collector["under_way"]
            collector["under_way"] = _complete_episodes(episodes, row, env)
    _drop_draws_of_losses(hooks["optimization_stepper"], algorithms)
    if "self_play" in hooks:
        hooks["self_play"] = _complete_self_play(hooks["self_play"], new_state("self_play"))


def _drop_draws_of_losses(stepper: State, algorithms: Mapping[str, Algorithm]) -> None:
    """In batches that wait for their update, the last number of a channel's noise was for loss."""
    links = [x for each in algorithms.values() for x in getattr(each.actor, "links", ()) if x.loss]
    kept = unpack(stepper["kept"], None)
    for batch, link in itertools.product(itertools.chain(*kept), links):
        noise = batch.pop(key := (link.sender, *link.key("noise")), None)
        if noise is not None and link.channel.noise_size:
            batch.set(key, noise[..., : link.channel.noise_size])
    stepper["kept"] = pack(kept)


def _complete_episodes(episodes: list[Any], row: State, env: EnvBase) -> tuple[list[Any], State]:
    """The episodes under way lack the entries that envs have gained, such as positions."""
    rows = with_entries_of(unpack(row, None), env.observation_spec.zero())
    if isinstance(task := innermost(env), Task) and task.position_size:
        _, entries, _ = episodes[0]
        (group,) = task.group_map
        zeros = task.observation_spec[group, keys.POSITION].zero()[0].cpu()
        entries.setdefault((group, keys.POSITION), zeros.expand(len(rows), *zeros.shape).clone())
    elif hasattr(task, "reset_fallback"):
        episodes = [_complete_vmas_state(episodes[0], task, len(rows)), *episodes[1:]]
    return episodes, pack(rows)


def _complete_vmas_state(state: object, env: EnvBase, envs: int) -> object:
    """The one stored pool of start states is dropped. New pools follow the env's random stream."""
    world, _, latest, stream, gave_up = unpack(state, None)
    pools = {"seed": zlib.crc32(stream[0].numpy()), "number": 1, "used": np.ones(envs, bool)}
    for key, spec in env.observation_spec.items(True, True):
        if key[-1] == keys.POSITION:
            latest.setdefault(key, torch.zeros(envs, *spec.shape[1:]))
    return pack((world, {"pools": pools, "pace": {}}, latest, stream, gave_up))


def _complete_self_play(saved: State, new: State) -> State:
    """Format 2 has no retired member, no serial numbers, and no interval between snapshots."""
    serials = {"serials": torch.arange(len(new["weights"]["serials"]))}
    return (
        {"every": new["every"]} | saved | {"weights": new["weights"] | serials | saved["weights"]}
    )


@contextlib.contextmanager
def refusing_edits(
    training: Mapping[str, Any], config: Config, file: Path, algorithms: Mapping[str, Algorithm]
) -> Iterator[None]:
    """Load a checkpoint within this.

    Format 1 stored no config to compare with. An edit to its config `file` shows only as a state
    that doesn't fit, or as another learning rate.
    """
    if training["format"] > 1:
        yield
        return
    try:
        yield
    except (LookupError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(
            f"the checkpoint doesn't fit {file} ({cause}); undo any edit to it"
        ) from error
    for group, algorithm in algorithms.items():
        saved_lr = algorithm.optimizer.param_groups[0].get("initial_lr", algorithm.lr)
        if saved_lr != config.for_group(group).lr:
            raise UsageError(f"lr was edited in {file}; set it back to {saved_lr}")


# Trust

_ENV_PACKAGES = r"(gym|gymnasium|pettingzoo|tdmarl|torchrl|vmas)\b"


def is_trusted_without_digest(
    code: Reference, run: Path, version: int, read_training: Callable[[], State | None]
) -> bool:
    """Runs before format 3 left no digests, so their code is judged by what it is and where.

    `read_training` gives that part of the run's latest checkpoint, if there is one.
    """
    return version < 3 and _seems_own(code, run) and _began_with(code, read_training())


def _began_with(code: Reference, training: State | None) -> bool:
    """Whether the checkpoint is as old as the run says, and names this code, wherever it was."""
    if training is None or "config" not in training:  # format 1 stored none
        return True
    options = flat_options(training["config"])
    return "defaults_version" not in options and os.path.basename(code.name) in repr(options)


def _seems_own(code: Reference, run: Path) -> bool:
    """Whether it is the user's file outside the run folder, or an installed package for RL envs."""
    where, _, attribute = code.name.removeprefix("gym/").rpartition(":")
    if code.role == "ray_address":
        return code.name.partition(":")[0] in ("auto", "localhost", "127.0.0.1")
    if where.endswith(".py") and not os.path.isabs(where):  # a run stores full paths
        return False
    if (found := code_file(where)) is not None:
        is_mine = found[0].stat().st_uid == Path.home().stat().st_uid
        return is_mine and not found[0].is_relative_to(run.resolve()) and "." not in attribute
    if where.endswith(".py"):  # it is missing, which has an error of its own
        return True
    if (top := where.partition(".")[0]) in sys.stdlib_module_names or "." in attribute:
        return False
    packages = importlib.metadata.packages_distributions().get(top, ())
    needs = (x for name in packages for x in (name, *(importlib.metadata.requires(name) or ())))
    return any(re.match(_ENV_PACKAGES, name, re.IGNORECASE) for name in needs)
