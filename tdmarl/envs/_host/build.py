"""Choosing the adapter for an env."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from torchrl.envs import EnvBase

from tdmarl.envs._base import Group
from tdmarl.envs._host import drivers
from tdmarl.envs._host.adapter import MaskedSerialAdapter, SerialAdapter, started
from tdmarl.envs._host.arrays import described
from tdmarl.envs._host.layout import Layout
from tdmarl.envs._host.parallel import in_workers
from tdmarl.envs._host.vector import MaskedVectorAdapter, VectorAdapter, infos_of
from tdmarl.envs._options import EnvOptions
from tdmarl.errors import UsageError


def adapt(first: Any, another: Callable[[], Any], options: EnvOptions) -> EnvBase:
    """A batch of `first` and as many envs from `another` as it takes."""
    if isinstance(first, gymnasium.vector.VectorEnv):
        return _from_vector_env(first, options)
    drive = _driver(first, another)
    if options.workers:
        first.close()
        return in_workers(lambda: drive(another()), options)
    team = [drive(first), *(drive(another()) for _ in range(options.num_envs - 1))]
    starts = started(team, options.seed)
    layout = Layout(team, starts, options)
    masked = any(group.action_mask for group in layout.groups.values())
    return (MaskedSerialAdapter if masked else SerialAdapter)(team, starts, layout, options)


def _driver(env: Any, another: Callable[[], Any]) -> Callable[[Any], drivers.Driver]:
    if isinstance(env, ParallelEnv):
        return drivers.Parallel
    if isinstance(env, AECEnv):
        return drivers.InTurns
    if isinstance(env, gymnasium.Env):
        team = _is_team(env, another)
        return lambda env: drivers.Gymnasium(env, team)
    raise UsageError(
        f"the source returned a {type(env).__name__}; return a PettingZoo, Gymnasium or VMAS "
        "env, or give a VMAS scenario's class as the source"
    )


def _is_team(env: gymnasium.Env, another: Callable[[], Any]) -> bool:
    """One agent may have tuple spaces too. A team has `n_agents`, or a reward for each."""
    both = env.observation_space, env.action_space
    sizes = {len(space) if isinstance(space, spaces.Tuple) else 0 for space in both}
    if len(sizes) > 1 or sizes == {0}:
        return False
    if getattr(env.unwrapped, "n_agents", None) in sizes:
        return True
    with contextlib.closing(another()) as spare:
        spare.reset(seed=0)
        return np.shape(spare.step(spare.action_space.sample())[1])[:1] == tuple(sizes)


def _from_vector_env(env: gymnasium.vector.VectorEnv, options: EnvOptions) -> EnvBase:
    options.check_batch(env.num_envs)
    options.refuse_slots_and_workers("a vector env")
    first = env.reset(seed=options.seed)
    group = Group(["agent_0"], env.single_observation_space, env.single_action_space)
    group = described(group, infos_of(first[1], env.num_envs), options)
    return (MaskedVectorAdapter if group.action_mask else VectorAdapter)(env, first, group, options)
