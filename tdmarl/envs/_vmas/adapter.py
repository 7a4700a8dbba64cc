"""A VMAS env in the common layout."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl import keys
from tdmarl._compile import Mode
from tdmarl._utils import pack, to_device, unpack
from tdmarl.envs._base import Entries, Group, Rollout, TeamEnv, set_attribute
from tdmarl.envs._groups import group_agents
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._stream import RandomStream
from tdmarl.envs._vmas.checking import check
from tdmarl.envs._vmas.probe import Findings, position_start, random_step
from tdmarl.envs._vmas.resets import Pools
from tdmarl.envs._vmas.rollout import Pace, Rollouts
from tdmarl.envs._vmas.snapshot import Snapshot
from tdmarl.envs._vmas.step import CompiledStep, PlainStep
from tdmarl.envs._vmas.unseeded import unseeded
from tdmarl.errors import UsageError, check_choice


class VmasAdapter(TeamEnv):
    """All agents are there, and act, from the first step of an episode to its last."""

    is_always_full = True

    def __init__(
        self, env: Environment, findings: Findings, seed: int, options: EnvOptions
    ) -> None:
        names = [agent.name for agent in env.agents]
        if len(set(names)) < len(names):
            raise UsageError(f"the scenario's agents are {names}; give each its own name")
        agent_spaces = {
            name: (_space(observation), _space(action))
            for name, observation, action in zip(
                names, env.observation_space, env.action_space, strict=True
            )
        }
        options.refuse_slots_and_workers("a VMAS env")
        options.refuse_conversions("a VMAS env")
        group_map = group_agents(agent_spaces, options.groups, plural=True)
        stream = RandomStream(options.device, seed)
        with stream.active():
            start = position_start(env)
        layout, position = {}, env.world.dim_p if start is None else 0
        for group, members in group_map.items():
            with stream.active():
                info = _info_shapes(env, list(map(names.index, members)), options)
            layout[group] = Group(members, *agent_spaces[members[0]], info=info, position=position)
        super().__init__(layout, env.num_envs, env.device)
        self.raw_env, self.position_start = env, start
        self._name, self._stream = type(env.scenario).__name__, stream
        self._indices = {g: [names.index(name) for name in group_map[g]] for g in group_map}
        self._readers = {
            name: {(keys.OBSERVATION, *leaf.key): leaf.reader() for leaf in group.observation}
            for name, group in layout.items()
        }
        self._latest: Entries | None = None
        self._compiled: CompiledStep | None = None
        self._pools = Pools(env, findings, stream, self._stack)
        plain = PlainStep(env, self._simulate)
        self._rollouts = Rollouts(plain, self._pools, self._first_row, self._keep)
        self._has_warned = False
        self._set_seed(seed)

    @property
    def reset_fallback(self) -> str | None:
        """Why start states can't be drawn apart from the env, or `None` if they can."""
        is_hidden = self._pools.findings.hidden
        return "it keeps state outside its scenario and world" if is_hidden else None

    def _set_parameter(self, name: str, value: Any) -> None:
        scenario = self.raw_env.scenario
        if self._compiled is not None and isinstance(value, float):  # or each needs a new graph
            value = torch.full((), value, device=self.device)
        owners = [scenario] if hasattr(scenario, name) else [scenario, self.raw_env]
        set_attribute(owners, name, value)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._stream.seed(seed)
            self._pools.seed(seed)

    def episode_state(self) -> object:
        if self._latest is None or self.reset_fallback is not None:
            return None
        resets = {"pools": self._pools.state(), "pace": dataclasses.asdict(self._rollouts.pace)}
        gave_up = None if self._compiled is None else self._compiled.engine.obstacle
        world = self._pools.snapshot().dump()
        return pack((world, resets, self._latest, self._stream.state(), gave_up))

    def load_episode_state(self, state: object) -> bool:
        world, resets, latest, stream, gave_up = unpack(state, self.device)
        if not Snapshot(self.raw_env).load(world):
            # Many scenarios only add some of their attributes at their first step.
            with self._stream.active():
                unseeded("reset")(self.raw_env)
                random_step(self.raw_env)
            if not Snapshot(self.raw_env).load(world):
                return False
        self._pools.load(resets["pools"])
        self._rollouts.pace = Pace(**resets["pace"])
        self._stream.load(stream)
        self._latest = latest
        if self._compiled is not None and gave_up is not None:
            self._compiled.engine.give_up(gave_up)
        return True

    def render(self) -> np.ndarray:
        """The first env, as an RGB image. It needs no display."""
        try:
            with self._stream.active():
                return unseeded("render")(self.raw_env, "rgb_array")
        except Exception as error:
            if self.raw_env.viewer is not None:
                raise
            raise UsageError(
                f"VMAS can't start OpenGL ({type(error).__name__}); install EGL and GLU, on Debian "
                "with: apt install libegl1 libgl1 libgl1-mesa-dri libglu1-mesa"
            ) from error

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        if self._latest is None or envs.all():
            return self._to_rows(self._first_row(self._pools.reset_all()))
        before = {key: value for key, value in self._latest.items() if key[1:] != (keys.REWARD,)}
        if not envs.any():
            return self.nest(before)
        if self.reset_fallback is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"VMAS scenario {self._name!r} is reset one env at a time, which is slower: "
                f"{self.reset_fallback}",
                stacklevel=2,
            )
        rows = to_device(np.flatnonzero(envs), self.device)
        starts = self._first_row(self._pools.reset(envs, rows))
        return self._to_rows(
            {k: before[k].index_copy(0, rows, x.index_select(0, rows)) for k, x in starts.items()}
        )

    def _first_row(self, observations: Entries) -> Entries:
        no = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        return self._entries(observations, ~no, no, no)

    @property
    def rollout_obstacle(self) -> str | None:
        return self.reset_fallback and f"the envs are reset one at a time: {self.reset_fallback}"

    def start_rollout(self, steps: int) -> Rollout | None:
        if self._latest is None or self.compile_fallback or self.rollout_obstacle:
            return None
        return self._rollouts.start(steps, self._latest)

    def compile_step(self, mode: Mode = True) -> None:
        plain = self._rollouts.plain
        self._compiled = CompiledStep(plain, self._stream, self._name, mode)
        trial = (
            self._compiled
            if mode == "trace"
            else CompiledStep(plain, self._stream, self._name, "trace")
        )
        check(trial, lambda: self._actions(self.full_action_spec.rand()))
        if trial.engine.obstacle is not None:  # it has warned, and makes all steps eagerly
            self._compiled = trial

    @property
    def compile_fallback(self) -> str | None:
        return (
            super().compile_fallback if self._compiled is None else self._compiled.engine.obstacle
        )

    def _actions(self, row: TensorDictBase) -> Entries:
        return {(group, keys.ACTION): row.get(group).get(keys.ACTION) for group in self._indices}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._rollouts.pace.played += 1
        if self._compiled is not None:
            return self._to_rows(self._compiled(self._actions(tensordict)))
        with self._stream.active():
            return self._to_rows(self._simulate(self._actions(tensordict)))

    def _simulate(self, row: Entries) -> Entries:
        actions: dict[int, Tensor] = {}
        for group, indices in self._indices.items():
            # VMAS reshapes flat actions in place, so it gets them in its own shape already.
            each = (
                row[group, keys.ACTION]
                .clone()
                .reshape(*self.batch_size, len(indices), -1)
                .unbind(1)
            )
            actions.update(zip(indices, each, strict=True))
        observations, rewards, terminated, truncated, infos = unseeded("step")(
            self.raw_env, [actions[index] for index in range(len(actions))]
        )
        stacked = self._stack(observations, infos)
        return self._entries(stacked, torch.zeros_like(terminated), terminated, truncated, rewards)

    def _stack(self, observations: list[Any], infos: list[Any] | None = None) -> Entries:
        """VMAS's outputs for the env's present state. A reset has no `infos`, and gets zeros."""
        stacked = {}
        for group, indices in self._indices.items():
            for key, read in self._readers[group].items():
                stacked[group, *key] = torch.stack([read(observations[i]) for i in indices], 1)
            if self.layouts[group].position:
                places = [agent.state.pos for agent in self.raw_env.agents]
                stacked[group, keys.POSITION] = torch.stack([places[i] for i in indices], 1)
            for path, shape in self.layouts[group].info.items():
                if infos is None:
                    stacked[group, keys.INFO, *path] = self.observation_spec[
                        (group, keys.INFO, *path)
                    ].zero()
                    continue
                each = [_info(infos[i], path) for i in indices]
                if any(value is None for value in each):
                    none = torch.full((*self.batch_size, *shape), torch.nan, device=self.device)
                    each = [none if value is None else value for value in each]
                stacked[group, keys.INFO, *path] = torch.stack(each, 1)  # type: ignore[arg-type]
        return {key: value.float() for key, value in stacked.items()}

    def _entries(
        self,
        observations: Entries,
        is_init: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        rewards: list[Tensor] | None = None,
    ) -> Entries:
        done, entries = terminated | truncated, dict(observations)
        flags = {keys.IS_INIT: is_init, keys.TERMINATED: terminated, keys.TRUNCATED: truncated}
        for group, indices in self._indices.items():
            slots = (*self.batch_size, len(indices))
            for key, flag in flags.items():
                entries[group, key] = flag.view(-1, 1, 1).expand(*slots, 1).clone()
            entries[group, keys.ALIVE] = done.new_ones(slots)
            entries[group, keys.MASK] = ~done.view(-1, 1).expand(slots)
            if rewards is not None:
                reward = torch.stack([rewards[i].reshape(-1, 1) for i in indices], 1)
                entries[group, keys.REWARD] = reward.float()
        ends = {keys.DONE: done, keys.TERMINATED: terminated, keys.TRUNCATED: truncated}
        return entries | {(key,): flag.view(-1, 1).clone() for key, flag in ends.items()}

    def _keep(self, entries: Entries) -> None:
        self._latest = entries

    def _to_rows(self, entries: Entries) -> TensorDictBase:
        self._keep(entries)
        return self.nest(entries)


def _info(info: Mapping[str, Any], path: tuple[str, ...]) -> Tensor | None:
    with contextlib.suppress(KeyError):
        return reduce(getitem, path, info)  # type: ignore[return-value]
    return None


def _info_shapes(
    env: Environment, agents: list[int], options: EnvOptions
) -> dict[Any, tuple[int, ...]]:
    shapes: dict[Any, tuple[int, ...]] = {}
    for path in options.info:
        if not shapes:  # many scenarios have no info before their first reward
            infos = unseeded("get_from_scenario")(env, False, True, True, False)[1]
        value = next((infos[i] for i in agents if path[0] in infos[i]), infos[agents[0]])
        if path in options.optional_info and not any(path[0] in info for info in infos):
            check_choice("info key", path[0], list(value))
        if path in options.optional_info and path[0] not in value:
            continue
        for step in path:
            check_choice("info key", step, list(value))
            value = value[step]
        shapes[path] = tuple(value.shape[1:])
    return shapes


def _space(space: Any) -> spaces.Space:
    """VMAS describes its spaces with the old `gym` package; this is Gymnasium's equivalent."""
    if isinstance(space, Mapping):
        return spaces.Dict({key: _space(part) for key, part in space.items()})
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    return spaces.Box(space.low, space.high, space.shape)
