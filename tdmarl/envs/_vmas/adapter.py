"""A VMAS env in the common layout."""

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
from tdmarl._errors import UsageError, check_choice
from tdmarl._saved import pack, unpack
from tdmarl.envs._base import Group, TeamEnv
from tdmarl.envs._groups import group_agents
from tdmarl.envs._options import Options
from tdmarl.envs._vmas import saving
from tdmarl.envs._vmas.probe import HIDDEN_STATE, random_step
from tdmarl.envs._vmas.resets import Resetter
from tdmarl.envs._vmas.stream import RandomStream, unseeded

# Each group's observations, by their key within the group.
_Observations = dict[str, dict[tuple[str, ...], Tensor]]


class VmasAdapter(TeamEnv):
    """All agents are there, and act, from the first step of an episode to its last."""

    def __init__(
        self, env: Environment, resetter: Resetter, stream: RandomStream, options: Options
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
        options.refuse_max_agents("a VMAS env")
        group_map = group_agents(agent_spaces, options.groups, plural=True)
        layout = {}
        for group, members in group_map.items():
            with stream.active():
                info = _info_shapes(env, names.index(members[0]), options)
            layout[group] = Group(members, *agent_spaces[members[0]], info=info)
        super().__init__(layout, env.num_envs, env.device)
        self.raw_env = env
        self._resetter, self._stream = resetter, stream
        self._indices = {g: [names.index(name) for name in group_map[g]] for g in group_map}
        self._readers = {
            name: {(keys.OBSERVATION, *leaf.key): leaf.reader() for leaf in group.observation}
            for name, group in layout.items()
        }
        self._latest: tuple[_Observations, Tensor, Tensor, Tensor] | None = None

    @property
    def reset_fallback(self) -> str | None:
        """Why envs are reset one at a time, or `None` if resets are batched."""
        return self._resetter.obstacle

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._stream.seed(seed)
            self._resetter.drop_pool()

    def _episode_state(self) -> Any:
        if self._latest is None or self.reset_fallback == HIDDEN_STATE:
            return None
        parts = saving.dump(self.raw_env), self._resetter.state(), self._latest
        return pack((*parts, self._stream.state()))

    def _load_episode_state(self, state: Any) -> bool:
        world, resets, latest, stream = unpack(state, self.device)
        if not saving.load(self.raw_env, world):
            # Many scenarios only add some of their attributes at their first step.
            with self._stream.active():
                self._resetter.reset_all()
                random_step(self.raw_env)
            if not saving.load(self.raw_env, world):
                return False
        self._resetter.load(resets)
        self._stream.load(stream)
        self._latest = latest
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
        if envs.all() or self._latest is None:
            with self._stream.active():
                observations = self._stack(self._resetter.reset_all())
            no = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
            return self._output(observations, is_init=~no, terminated=no, truncated=no)
        observations, is_init, terminated, truncated = self._latest
        if envs.any():
            rows = torch.from_numpy(np.flatnonzero(envs)).to(self.device, non_blocking=True)
            with self._stream.active():
                starts = self._stack(self._resetter.reset(envs, rows))
            observations = {
                group: {
                    key: value.index_copy(0, rows, starts[group][key].index_select(0, rows))
                    for key, value in entries.items()
                }
                for group, entries in observations.items()
            }
            is_init = is_init.index_fill(0, rows, True)
            terminated = terminated.index_fill(0, rows, False)
            truncated = truncated.index_fill(0, rows, False)
        return self._output(observations, is_init, terminated, truncated)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions: dict[int, Tensor] = {}
        for group, indices in self._indices.items():
            # VMAS reshapes flat actions in place, so it gets them in its own shape already.
            action = tensordict.get((group, keys.ACTION)).reshape(
                *self.batch_size, len(indices), -1
            )
            actions.update(zip(indices, action.unbind(1), strict=True))
        with self._stream.active():
            observations, rewards, terminated, truncated, infos = unseeded("step")(
                self.raw_env, [actions[index] for index in range(len(actions))]
            )
        is_init = torch.zeros_like(terminated)
        stacked = self._stack(observations, infos)
        return self._output(stacked, is_init, terminated, truncated, rewards)

    def _stack(self, observations: list[Any], infos: list[Any] | None = None) -> _Observations:
        """A reset has no `infos`, and gets zeros."""
        stacked = {
            group: {
                key: torch.stack([read(observations[i]) for i in self._indices[group]], 1).float()
                for key, read in readers.items()
            }
            for group, readers in self._readers.items()
        }
        for group, indices in self._indices.items():
            for path in self._groups[group].info:
                stacked[group][(keys.INFO, *path)] = (
                    self.observation_spec[(group, keys.INFO, *path)].zero()
                    if infos is None
                    else torch.stack([reduce(getitem, path, infos[i]) for i in indices], 1).float()
                )
        return stacked

    def _output(
        self,
        observations: _Observations,
        is_init: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        rewards: list[Tensor] | None = None,
    ) -> TensorDictBase:
        self._latest = observations, is_init, terminated, truncated
        done = terminated | truncated
        flags = {keys.IS_INIT: is_init, keys.TERMINATED: terminated, keys.TRUNCATED: truncated}
        groups = {}
        for group, indices in self._indices.items():
            slots = (*self.batch_size, len(indices))
            entries: dict[Any, Tensor] = {
                **observations[group],
                **{k: flag.view(-1, 1, 1).expand(*slots, 1).clone() for k, flag in flags.items()},
                keys.ALIVE: done.new_ones(slots),
                keys.MASK: ~done.view(-1, 1).expand(slots),
            }
            if rewards is not None:
                reward = torch.stack([rewards[i].reshape(-1, 1) for i in indices], 1)
                entries[keys.REWARD] = reward.float()
            groups[group] = entries
        ends = {keys.DONE: done, keys.TERMINATED: terminated, keys.TRUNCATED: truncated}
        return self._rows({key: flag.view(-1, 1).clone() for key, flag in ends.items()}, groups)


def _info_shapes(env: Environment, agent: int, options: Options) -> dict[Any, tuple[int, ...]]:
    shapes: dict[Any, tuple[int, ...]] = {}
    for path in options.info:
        if not shapes:  # many scenarios have no info before their first reward
            infos = unseeded("get_from_scenario")(env, False, True, True, False)[1]
        value = infos[agent]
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
