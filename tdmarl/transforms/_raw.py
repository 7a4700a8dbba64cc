"""Keeping an env's own observations beside those that its transforms make of them.

A saved policy and the graph channel need them. They go under `(group, "raw")`, beneath all
transforms, so that they follow their agents when groups change.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform, TransformedEnv

from tdmarl import keys
from tdmarl._utils import apply_changes, changes_of, innermost, spec_without, transforms_of
from tdmarl.masks import groups_in
from tdmarl.transforms._base import where
from tdmarl.transforms._masks import BlankEmptySlots, MaskTransform
from tdmarl.transforms._reshape import Reshape
from tdmarl.transforms._rewards import EpisodeReturns, RewardTransform
from tdmarl.transforms._specs import flag_spec

TAG = "seen_as_"  # and then a saved policy's name for its transforms, if they are the env's too


def is_of_the_game(transform: Transform) -> bool:
    """Whether it says who plays, and so is no part of a policy."""
    return isinstance(transform, MaskTransform | BlankEmptySlots)


def keeps_the_view(transform: Transform) -> bool:
    """Whether each agent is known to observe and act under it as it does without."""
    return is_of_the_game(transform) or isinstance(
        transform, Reshape | RewardTransform | EpisodeReturns
    )


def changes_actions(transform: Transform) -> bool:
    if keeps_the_view(transform):
        return False
    is_own = type(transform)._inv_call is not Transform._inv_call
    return is_own or any(keys.ACTION in (key, *key) for key in transform.in_keys_inv or ())


def _in_view(transforms: Sequence[Transform]) -> list[Transform]:
    """Those that are part of a policy. One with `fix_stage` holds a curriculum, and is not."""
    return [x for x in transforms if not (keeps_the_view(x) or hasattr(type(x), "fix_stage"))]


def changes_in_view(transforms: Sequence[Transform]) -> list[Any]:
    """What hooks have changed in the transforms that are part of a policy."""
    return [changes_of(part) for part in _in_view(transforms)]


def apply_in_view(transforms: Sequence[Transform], changes: Sequence[Any]) -> None:
    for part, own in zip(reversed(_in_view(transforms)), reversed(changes), strict=False):
        apply_changes(part, own)


def wants_raw(base: EnvBase) -> bool:
    """Whether `keep_raw` must be called again when this env gets a transform."""
    return "_raw" in vars(base)


def raw_entries(base: EnvBase) -> "_Raw":
    """What adds the raw entries to the rows of `base`. It adds none if none are wanted."""
    return vars(base).get("_raw") or _Raw()


def keep_raw(env: EnvBase, tag: str | None = None) -> None:
    """Give the env's rows `(group, "raw")`, once it has a transform that makes that differ."""
    base, parts = innermost(env), transforms_of(env)
    raw = vars(base).get("_raw") or vars(base).setdefault("_raw", _Raw())
    raw.tag = tag or raw.tag
    if not all(map(keeps_the_view, parts)) and raw.start(base, any(map(changes_actions, parts))):
        _forget_specs(env)


def serve_raw(env: EnvBase, policy: object) -> None:
    """`keep_raw`, if a module of `policy` says that it `needs_raw`."""
    parts = policy.modules() if isinstance(policy, nn.Module) else ()
    if any(getattr(part, "needs_raw", False) for part in parts):
        keep_raw(env)


def _forget_specs(env: EnvBase) -> None:
    if isinstance(env, TransformedEnv):
        _forget_specs(env.base_env)
        env.empty_cache()


class _Raw:
    """Goes round the step and the reset of an env. A transform would renumber the others' state."""

    def __init__(self) -> None:
        self.tag: str | None = None
        self._specs: dict[str, Composite] = {}

    def start(self, base: EnvBase, with_actions: bool) -> bool:
        """Returns whether the env's entries have changed."""
        before, spec = self._specs, base.full_observation_spec.clone()
        self._specs = {g: self._spec(base, g, with_actions) for g in groups_in(spec)}
        if self._specs == before:
            return False
        for group, own in self._specs.items():
            spec[group, keys.RAW] = own
        base.full_observation_spec = spec
        around: dict[str, Any] = {
            "_step": self.step,
            "_reset": self._reset,
            "maybe_reset": self._reset,
        }
        for name, method in () if before else around.items():
            vars(base)[name] = functools.partial(method, getattr(base, name))
        return True

    def _spec(self, base: EnvBase, group: str, with_actions: bool) -> Composite:
        seen = base.full_observation_spec[group]
        spec = spec_without(seen, *(set(seen.keys()) - {keys.OBSERVATION}))
        if (group, keys.REWARD) in base.full_reward_spec.keys(True):
            spec[keys.REWARD] = base.full_reward_spec[group, keys.REWARD].clone()
        if self.tag is not None:
            spec[TAG + self.tag] = flag_spec(*seen.shape, device=seen.device)
        if with_actions:
            spec[keys.ACTION] = base.full_action_spec[group, keys.ACTION].clone()
            spec[keys.FIXED] = flag_spec(*seen.shape, device=seen.device)
            if keys.ACTION_MASK in seen:
                spec[keys.ACTION_MASK] = seen[keys.ACTION_MASK].clone()
        return spec

    def added_to(self, row: TensorDictBase) -> TensorDictBase:
        for group, spec in self._specs.items():
            agents, names = row.get(group), set(spec.keys()) - {keys.ACTION, keys.FIXED}
            copies = agents.select(*names, strict=False).clone()
            zeros = {name: spec[name].zero() for name in set(spec.keys()) - set(copies.keys())}
            agents.set(keys.RAW, copies.update(zeros))
        return row

    def step(self, step: Any, row: TensorDictBase) -> TensorDictBase:
        """Where `(raw, "fixed")` holds, `(raw, "action")` is the action, in the env's own terms."""
        for agents in map((row := row.copy()).get, self._specs):
            if (plays := agents.get((keys.RAW, keys.FIXED), None)) is not None:
                raw = agents.get(keys.RAW)
                for key, action in raw.select(keys.ACTION).items(True, True):
                    agents.set(key, where(plays, action, agents.get(key).to(action.dtype)))
        return self.added_to(step(row))

    def _reset(self, reset: Any, *arguments: Any, **options: Any) -> TensorDictBase:
        return self.added_to(reset(*arguments, **options))
