"""Batched torch simulators with the API of Isaac Lab's `DirectMARLEnv`.

Such a simulator resets its finished envs within its step, and a process can hold only one.
"""

from collections.abc import Mapping
from typing import Any

from tdmarl._utils import closed_on_error
from tdmarl.envs._base import TeamEnv
from tdmarl.envs._isaac.adapter import IsaacEnv
from tdmarl.envs._isaac.simulator import Simulator
from tdmarl.envs._options import EnvOptions
from tdmarl.errors import UsageError

_API = "possible_agents", "num_envs", "device", "observation_spaces", "action_spaces"


def has_its_api(env: object) -> bool:
    return all(hasattr(getattr(env, "unwrapped", env), name) for name in _API)


def adapt(env: Any, factory: Any, env_kwargs: Mapping[str, Any], options: EnvOptions) -> TeamEnv:
    with closed_on_error(env):
        adapter = IsaacEnv(simulator := Simulator(env, _origin(factory), env_kwargs), options)
    Simulator.open = simulator
    return adapter


def borrow(factory: Any, env_kwargs: Mapping[str, Any], options: EnvOptions) -> TeamEnv | None:
    """Another env for the open simulator, if `factory` has built that."""
    if (simulator := Simulator.open) is None or simulator.origin != _origin(factory):
        return None
    if repr(dict(env_kwargs)) != repr(simulator.env_kwargs):
        raise UsageError(
            "a process can hold only one such simulator, and that has other options; close it "
            "first, and in a run, leave eval.env_kwargs out"
        )
    return IsaacEnv(simulator, options)


def _origin(factory: Any) -> object:
    """A user's file may be loaded again, which makes an equal function."""
    return getattr(factory, "__code__", factory)
