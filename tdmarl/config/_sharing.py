"""Finding envs whose copies in one process share a simulator, as sumo-rl's do on libsumo."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from tdmarl._utils import attribute_of, innermost, is_plugin, own_randomness, random_actions
from tdmarl.config._build import build_env
from tdmarl.config._config import Config
from tdmarl.envs import SerialAdapter, is_vectorised

_STEPS = 20


def isolated(config: Config) -> Config:
    """With `process_per_env`, if that is left open and the env needs it."""
    if config.process_per_env is None and sharing_fault(config):
        return dataclasses.replace(config, process_per_env=True)
    return config


def is_one_of_a_kind(config: Config) -> bool:
    """Whether a process can hold only one batch of the config's env, as with Isaac Lab."""
    if not (is_plugin(config.env) and is_vectorised(config.env)):
        return False
    with own_randomness(0), contextlib.closing(build_env(config, 0, at_most=1)) as env:
        return bool(attribute_of(env, "is_one_of_a_kind"))


def sharing_fault(config: Config) -> str | None:
    """How a second copy of the config's env disturbs the first, if it does."""
    if is_vectorised(config.env):
        return None
    plain = dataclasses.replace(
        config, transforms=[], per_group={}, process_per_env=False, device="cpu"
    )
    with own_randomness(0), contextlib.closing(build_env(plain, 0, at_most=1)) as first:
        if not isinstance(innermost(first), SerialAdapter):
            return None
        try:
            alone = _played(first)
        except Exception:  # a fault of one copy, which shows with its cause when that is played
            return None
        try:
            with contextlib.closing(build_env(plain, 1, at_most=1)) as second:
                return _disturbance(first, second, alone)
        except Exception as error:
            return f"a second copy makes it fail ({' '.join(repr(error).split())[:200]})"


def _disturbance(first: EnvBase, second: EnvBase, alone: dict[Any, Tensor]) -> str | None:
    """An entry that repeats whenever `first` plays alone, and differs whenever both play."""
    second.set_seed(1)
    row = None

    def meddle() -> None:
        nonlocal row
        with own_randomness(1):  # the global generators are no simulator
            row = second.reset() if row is None else row
            row = second.step_and_maybe_reset(random_actions(second, row))[1]

    suspects = list(alone)
    for is_shared in (True, False, True, False):
        row, rows = None, _played(first, meddle if is_shared else None)
        suspects = [key for key in suspects if _are_equal(rows[key], alone[key]) != is_shared]
        if not suspects:
            return None
    name = suspects[0] if isinstance(suspects[0], str) else ".".join(suspects[0])
    return f"the steps of a second copy change the first one's {name.removeprefix('next.')}"


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _played(env: EnvBase, meddle: Callable[[], None] | None = None) -> dict[Any, Tensor]:
    """What the env gives in its first steps, with the same seed and random actions each time."""
    with own_randomness(0):
        env.set_seed(0)
        row, rows = env.reset(), []
        for _ in range(_STEPS):
            if meddle is not None:
                meddle()
            step, row = env.step_and_maybe_reset(random_actions(env, row))
            rows.append(step.select("next").clone())
    return dict(torch.stack(rows).items(True, True))  # type: ignore[attr-defined]
