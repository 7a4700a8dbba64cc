"""`make_env`: one door to every backend."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torchrl.envs import EnvBase

from tdmarl._errors import UsageError, check_range
from tdmarl.envs import _sources
from tdmarl.envs._groups import Groups

MAX_SEED = 2**32 - 1


def make_env(
    source: Any,
    num_envs: int = 1,
    seed: int | None = None,
    device: torch.device | str | None = None,
    max_agents: int | dict[str, int] | None = None,
    groups: Groups | None = None,
    workers: int = 0,
    compile: bool = False,
    **env_kwargs: Any,
) -> EnvBase:
    """A batch of `num_envs` multi-agent envs, with nested per-agent data.

    The env has `batch_size == [num_envs]`, and `group_map`, the agents' names by group.

    Args:
        source: `"vmas/SCENARIO"`, `"pettingzoo/FAMILY/NAME"`, `"MODULE:CALLABLE"` or
            `"FILE.py:CALLABLE"`; a VMAS scenario or its class; or a callable that returns a
            PettingZoo Parallel env or a VMAS env.
        num_envs: how many envs step together.
        seed: PettingZoo env `i` starts with `reset(seed=seed + i)`, and a VMAS batch with
            `reset(seed=seed)`.
        device: where the data lives, and where VMAS simulates. The CPU by default.
        max_agents: reserved; must be `None`.
        groups: `{group: [agent, ...]}`. By default, agents whose names differ only in a
            final number, and whose spaces are equal, form a group.
        workers: reserved; must be 0.
        compile: reserved; must be false.
        **env_kwargs: options of the env or scenario. VMAS also takes `max_steps` (100),
            `continuous_actions`, `multidiscrete_actions`, `clamp_actions` and `grad_enabled`.

    Examples:
        >>> env = make_env("vmas/navigation", num_envs=8, seed=0, n_agents=3)
        >>> env.group_map
        {'agents': ['agent_0', 'agent_1', 'agent_2']}
        >>> env.rollout(5)["next", "agents", "reward"].shape
        torch.Size([8, 5, 3, 1])
    """
    check_range("num_envs", num_envs, 1)
    check_range("seed", seed, 0, MAX_SEED)
    reserved = {"max_agents": max_agents is not None, "workers": workers, "compile": compile}
    for name, given in reserved.items():
        if given:
            raise UsageError(f"{name} isn't supported in this version; leave it out")
    device = checked_device(device)
    factory = _factory(source)
    if _is_scenario(factory):
        from tdmarl.envs._vmas import from_scenario

        return from_scenario(factory, env_kwargs, num_envs, seed, device, groups)
    first = _sources.call(factory, env_kwargs)
    if isinstance(first, _vmas_class("environment", "Environment")):
        from tdmarl.envs._vmas import from_env

        return from_env(first, num_envs, seed, device, groups)
    return _from_pettingzoo(first, lambda: factory(**env_kwargs), num_envs, seed, device, groups)


def checked_device(device: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(
            f"device {str(device)!r} can't be used ({reason}); use 'cpu', or 'cuda' with a GPU "
            "and a CUDA build of torch"
        ) from error


def is_vectorised(source: Any) -> bool:
    """Whether `source` is a VMAS scenario, where more envs cost little more time."""
    return _is_scenario(_factory(source))


def _factory(source: Any) -> Any:
    if isinstance(source, str):
        return _sources.resolve(source)
    if not callable(source) and not _is_scenario(source):
        raise UsageError(
            f"the source is a {type(source).__name__}; pass a name such as 'vmas/navigation', "
            "or a function that returns a new env at each call"
        )
    return source


def _vmas_class(module: str, name: str) -> Any:
    """A class for `isinstance`, without importing VMAS: no instance exists until something has."""
    return getattr(sys.modules.get(f"vmas.simulator.{module}"), name, ())


def _is_scenario(value: object) -> bool:
    """Whether `value` is a VMAS scenario, or the class of one."""
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, _vmas_class("scenario", "BaseScenario"))


def _from_pettingzoo(
    first: Any,
    another: Callable[[], Any],
    num_envs: int,
    seed: int | None,
    device: torch.device,
    groups: Groups | None,
) -> EnvBase:
    from pettingzoo import AECEnv, ParallelEnv

    from tdmarl.envs._pettingzoo import PettingZooAdapter

    if isinstance(first, AECEnv):
        raise UsageError(f"{first} is turn-based (AEC); use its parallel_env")
    if not isinstance(first, ParallelEnv):
        raise UsageError(
            f"the source returned a {type(first).__name__}; return a PettingZoo ParallelEnv "
            "or a VMAS env, or give a VMAS scenario's class as the source"
        )
    envs = [first, *(another() for _ in range(num_envs - 1))]
    if len({id(env.unwrapped) for env in envs}) < num_envs:
        raise UsageError("the source returned the same env twice; build a new one at each call")
    return PettingZooAdapter(envs, seed, device, groups)
