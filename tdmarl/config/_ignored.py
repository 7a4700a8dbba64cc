"""Warning of options that have no effect on a run."""

import warnings
from collections.abc import Collection
from typing import Any

from tdmarl.algorithms import OffPolicyAlgorithm
from tdmarl.comm_models import Channel
from tdmarl.config._algorithm_options import DECLARED, algorithm_class
from tdmarl.config._config import Config
from tdmarl.config._group_config import CHANNELS, GROUP_OPTIONS, GroupConfig
from tdmarl.config._sections import ReplayConfig, SelfPlayConfig

_OF_A_CHANNEL = (
    "comm_kwargs",
    "message_size",
    "message_loss",
    "rounds",
    "comm_delay",
    "link",
    "hears",
    "detach",
    "hears_as_one",
    "comm_credit",
)

_OF_DEMOS = "demo_weight", "demo_fade", "demo_share", "label_smoothing", "action_noise"
_NOT_OF_BC = "demo_weight", "demo_fade", "critic_warmup", "gamma", "standardize_reward"

_OF_A_FIXED_GROUP = "policy", "saved_group", "hears", "hears_as_one", "detach", "comm_credit"


def warn_of_ignored(config: Config, groups: Collection[str]) -> None:
    """Once for each option that was changed from its default, and that nothing reads."""
    defaults, options = vars(GroupConfig()), {g: config.for_group(g) for g in groups}
    for name in (name for name in GROUP_OPTIONS if name not in ("saved_as", "defaults_version")):
        own = [group for group in groups if name in config.per_group.get(group, {})]
        reasons = {group: _why_ignored(name, options[group], config) for group in groups}
        heirs = [reasons[group] for group in groups if group not in own]
        if getattr(config, name) != defaults[name] and heirs and all(heirs):
            _warn(name, heirs[0])
        for group in own:
            if config.per_group[group][name] != defaults[name] and reasons[group]:
                _warn(f"{name} of group {group!r}", reasons[group])
    talking = [own for own in options.values() if own.comm != "none" and not own.policy]
    if any(own.link.burst and not (own.link.loss or own.message_loss) for own in talking):
        _warn("link.burst", "without link.loss")
    kinds: list[Any] = [CHANNELS.get(own.comm) for own in talking if own.link.cost]
    if kinds and all(kind and kind.speaks is Channel.speaks for kind in kinds):
        _warn("link.cost", "on a channel without a gate")
    if config.precision == "tf32" and not config.device.startswith("cuda"):
        _warn("precision tf32", "without a GPU")
    for name, default in vars(SelfPlayConfig()).items():
        if not config.self_play.pool and getattr(config.self_play, name) != default:
            _warn(f"self_play.{name}", "without self_play.pool")
    kinds = [algorithm_class(each.algo) for each in options.values()]
    if not any(issubclass(kind, OffPolicyAlgorithm) for kind in kinds):
        for name, default in vars(ReplayConfig()).items():
            if getattr(config.replay, name) != default:
                _warn(f"replay.{name}", "without an off-policy algo")


def _why_ignored(name: str, options: GroupConfig, config: Config) -> str | None:
    if options.policy:
        return None if name in _OF_A_FIXED_GROUP else "on a group that has a policy"
    kind = algorithm_class(options.algo)
    declared = set(kind.options())
    if not declared.isdisjoint(("epochs", "replay_ratio")):  # each stands for the other
        declared |= {"epochs", "replay_ratio"}
    if not kind.central and not config.credit_after_exit:
        declared.discard("critic_input")
    if name in DECLARED and name not in declared:
        return f"on {options.algo}"
    if name in _NOT_OF_BC and options.algo == "bc":
        return "on bc"
    if name in _OF_DEMOS and config.demos is None:
        return "without demos"
    if name in ("critic_warmup", "anchor_weight") and options.init_from is None:
        return "without init_from"
    if name in _OF_A_CHANNEL and options.comm == "none":
        return "without a channel in comm"
    return "without an encoder" if name == "encoder_kwargs" and options.encoder is None else None


def _warn(name: str, reason: str | None) -> None:
    warnings.warn(f"{name} has no effect {reason}; leave it out", stacklevel=1)
