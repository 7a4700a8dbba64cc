"""Choosing the adapter for an env."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from torchrl.envs import EnvBase

from tdmarl._utils import Reading, close
from tdmarl.envs._base import Group
from tdmarl.envs._host.adapter import MaskedSerialAdapter, SerialAdapter, started
from tdmarl.envs._host.arrays import described
from tdmarl.envs._host.drivers import Driver, InTurns, Parallel
from tdmarl.envs._host.gymnasium import Gymnasium, is_team
from tdmarl.envs._host.layout import Layout
from tdmarl.envs._host.masks import is_given
from tdmarl.envs._host.padding import entries_of, needs_padding, padded
from tdmarl.envs._host.parallel import in_workers
from tdmarl.envs._host.vector import MaskedVectorAdapter, VectorAdapter, infos_of
from tdmarl.envs._options import EnvOptions
from tdmarl.errors import UsageError, check_choice, check_range


def adapt(first: Any, another: Callable[[], Any], options: EnvOptions) -> EnvBase:
    """A batch of `first` and as many envs from `another` as it takes. An error closes them all."""
    opened = [first]
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: list(map(close, opened)))
        env = _adapt(opened, another, options)
        stack.pop_all()
    return env


def _adapt(opened: list[Any], another: Callable[[], Any], options: EnvOptions) -> EnvBase:
    """`opened` holds the raw envs that are open in this process, starting with one."""
    first = opened[0]
    for inner in (first, getattr(first, "unwrapped", None)):
        if type(inner).__module__.startswith("supersuit.vector."):
            raise UsageError(
                "a SuperSuit vector env takes each agent for an env of its own; return the "
                "PettingZoo env beneath it, and set num_envs"
            )
    if isinstance(first, gymnasium.vector.VectorEnv):
        return _from_vector_env(first, options)
    check_range("num_envs of a host env", options.num_envs, 1)
    drive = _driver(first, lambda: opened.pop(), options.reading)
    if options.workers:
        while opened:
            close(opened.pop())
        return in_workers(lambda: drive(another()), options)
    while len(opened) < options.num_envs:
        opened.append(another())
    team = list(map(drive, opened))
    starts = started(team, options.seed, options)
    layout = Layout(team, starts, options)
    kind = MaskedSerialAdapter if layout.gives_masks else SerialAdapter
    return kind(team, starts, layout, options)


def _driver(env: Any, spare: Callable[[], Any], reading: Reading) -> Callable[[Any], Driver]:
    """An env may keep PettingZoo's API without its base classes."""
    if isinstance(env, AECEnv | ParallelEnv) or all(
        callable(getattr(env, name, None)) and not isinstance(getattr(env, name), spaces.Space)
        for name in ("reset", "step", "observation_space", "action_space")
    ):
        in_turns = not isinstance(env, ParallelEnv) and hasattr(env, "agent_iter")
        return functools.partial(InTurns if in_turns else Parallel, reading=reading)
    if isinstance(env, gymnasium.Env):
        return functools.partial(Gymnasium, reading=reading, team=is_team(env, spare, reading))
    raise UsageError(
        f"the source returned a {type(env).__name__}; return a PettingZoo, Gymnasium or VMAS "
        "env, or give a VMAS scenario's class as the source"
    )


def _from_vector_env(env: gymnasium.vector.VectorEnv, options: EnvOptions) -> EnvBase:
    options.check_batch(env.num_envs)
    options.refuse_slots_and_workers("a vector env")
    first = env.reset(seed=options.seed)
    for name in options.reading.drop:
        check_choice("entry to drop", name, list(entries_of(env.single_observation_space)))
    seen = env.single_observation_space
    seen = padded(seen, options.reading).space if needs_padding(options.reading) else seen
    group = Group(["agent_0"], seen, env.single_action_space)
    group = described(group, infos := infos_of(first[1], env.num_envs), options)
    kind = MaskedVectorAdapter if is_given(group, infos, options.reading) else VectorAdapter
    return kind(env, first, group, options)
