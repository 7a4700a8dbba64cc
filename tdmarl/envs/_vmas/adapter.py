"""A VMAS env in the common layout."""

import contextlib
import functools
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
from tdmarl._utils import pack, to_device, unpack
from tdmarl.envs._base import Entries, Group, Rollout, TeamEnv, set_attribute
from tdmarl.envs._groups import group_agents
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._vmas import saving
from tdmarl.envs._vmas.compiled import CompiledStep
from tdmarl.envs._vmas.probe import HIDDEN_STATE, position_start, random_step
from tdmarl.envs._vmas.resets import Resetter, with_positions
from tdmarl.envs._vmas.rollout import Rollouts
from tdmarl.envs._vmas.stream import RandomStream, unseeded
from tdmarl.errors import UsageError, check_choice


class VmasAdapter(TeamEnv):
    """All agents are there, and act, from the first step of an episode to its last."""

    is_always_full = True

    def __init__(
        self, env: Environment, resetter: Resetter, stream: RandomStream, options: EnvOptions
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
        with stream.detour(stream.state()), stream.active():
            start = position_start(env)
        layout, position = {}, env.world.dim_p if start is None else 0
        for group, members in group_map.items():
            with stream.active():
                info = _info_shapes(env, list(map(names.index, members)), options)
            layout[group] = Group(members, *agent_spaces[members[0]], info=info, position=position)
        super().__init__(layout, env.num_envs, env.device)
        self.raw_env, self.position_start = env, start
        self._resetter, self._stream = resetter, stream
        self._indices = {g: [names.index(name) for name in group_map[g]] for g in group_map}
        self._readers = {
            name: {(keys.OBSERVATION, *leaf.key): leaf.reader() for leaf in group.observation}
            for name, group in layout.items()
        }
        self._latest: Entries | None = None
        self._starts: tuple[Any, Entries] = None, {}
        self._compiled: CompiledStep | None = None

    @property
    def reset_fallback(self) -> str | None:
        """Why envs are reset one at a time, or `None` if resets are batched."""
        return self._resetter.obstacle

    def _set_parameter(self, name: str, value: Any) -> None:
        scenario = self.raw_env.scenario
        if self._compiled is not None and isinstance(value, float):  # or each needs a new graph
            value = torch.full((), value, device=self.device)
        owners = [scenario] if hasattr(scenario, name) else [scenario, self.raw_env]
        set_attribute(owners, name, value)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._stream.seed(seed)
            self._resetter.drop_pool()

    def episode_state(self) -> Any:
        if self._latest is None or self.reset_fallback == HIDDEN_STATE:
            return None
        parts = saving.dump(self.raw_env), self._resetter.state(), self._latest
        gave_up = None if self._compiled is None else self._compiled.obstacle
        return pack((*parts, self._stream.state(), gave_up))

    def load_episode_state(self, state: Any) -> bool:
        world, resets, latest, stream, gave_up = unpack(state, self.device)
        if not saving.load(self.raw_env, world):
            # Many scenarios only add some of their attributes at their first step.
            with self._stream.active():
                self._resetter.reset_all()
                random_step(self.raw_env)
            if not saving.load(self.raw_env, world):
                return False
        self._resetter.load(resets)
        self._stream.load(stream)
        # Formats 1 and 2 have no positions.
        places = [(g, keys.POSITION) for g, group in self.layouts.items() if group.position]
        self._latest = {key: self.observation_spec[key].zero() for key in places} | latest
        if self._compiled is not None and gave_up is not None:
            self._compiled.give_up(gave_up)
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
        before = None if envs.all() else self._latest
        if before is not None and not envs.any():
            return self.nest({k: v for k, v in before.items() if k[1:] != (keys.REWARD,)})
        rows = to_device(np.flatnonzero(envs), self.device)
        with self._stream.active():
            reset = self._resetter
            seen = reset.reset_all() if before is None else reset.reset(envs, rows)
        if seen is not self._starts[0]:  # a pool gives the same ones until it is drawn anew
            self._starts = seen, self._first_row(seen)
        entries = self._starts[1]
        if before is not None:
            entries = {
                key: before[key].index_copy(0, rows, start.index_select(0, rows))
                for key, start in entries.items()
            }
        return self._to_rows(entries)

    def _first_row(self, observations: list[Any]) -> Entries:
        no = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        return self._entries(self._stack(observations), ~no, no, no)

    @property
    def rollout_obstacle(self) -> str | None:
        if self.batch_size[0] == 1:
            return "a single env is reset by VMAS"
        return self.reset_fallback and f"the envs are reset one at a time: {self.reset_fallback}"

    def start_rollout(self, steps: int) -> Rollout | None:
        if self.compile_fallback or self.rollout_obstacle:
            return None
        return self._rollouts.start(steps, self._latest or {})

    def compile_step(self) -> None:
        name = type(self.raw_env.scenario).__name__
        self._compiled = CompiledStep(self.raw_env, self._simulate, self._stream, name)
        self._compiled.start(self._random_actions)
        self._latest, keep = None, functools.partial(setattr, self, "_latest")
        self._rollouts = Rollouts(
            self._compiled, self._resetter, list(self._indices), self._first_row, keep
        )

    @property
    def compile_fallback(self) -> str | None:
        return super().compile_fallback if self._compiled is None else self._compiled.obstacle

    def _random_actions(self) -> list[Tensor]:
        return [self.full_action_spec[group, keys.ACTION].rand() for group in self._indices]

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [tensordict.get(group).get(keys.ACTION) for group in self._indices]
        if self._compiled is not None:
            return self._to_rows(self._compiled(actions))
        with self._stream.active():
            return self._to_rows(self._simulate(actions))

    def _simulate(self, by_group: list[Tensor]) -> Entries:
        actions: dict[int, Tensor] = {}
        for action, indices in zip(by_group, self._indices.values(), strict=True):
            # VMAS reshapes flat actions in place, so it gets them in its own shape already.
            each = action.clone().reshape(*self.batch_size, len(indices), -1).unbind(1)
            actions.update(zip(indices, each, strict=True))
        observations, rewards, terminated, truncated, infos = unseeded("step")(
            self.raw_env, [actions[index] for index in range(len(actions))]
        )
        stacked = self._stack(with_positions(self.raw_env, observations), infos)
        return self._entries(stacked, torch.zeros_like(terminated), terminated, truncated, rewards)

    def _stack(self, observations: list[Any], infos: list[Any] | None = None) -> Entries:
        """`observations` are those of `with_positions`. A reset has no `infos`, and gets zeros."""
        stacked = {}
        for group, indices in self._indices.items():
            for key, read in self._readers[group].items():
                stacked[group, *key] = torch.stack([read(observations[i]) for i in indices], 1)
            if self.layouts[group].position:
                places = observations[len(self.raw_env.agents) :]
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

    def _to_rows(self, entries: Entries) -> TensorDictBase:
        self._latest = entries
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
