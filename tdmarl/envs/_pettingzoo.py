"""PettingZoo Parallel envs, stepped one after another in this process and batched."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._errors import UsageError
from tdmarl.envs._base import Group, TeamEnv
from tdmarl.envs._groups import Groups, group_agents
from tdmarl.envs._spaces import Leaf, action_leaf, leaves


class PettingZooAdapter(TeamEnv):
    """Each of `possible_agents` owns a slot, which is empty while the agent is away."""

    def __init__(
        self,
        envs: Sequence[ParallelEnv],
        seed: int | None,
        device: torch.device,
        groups: Groups | None,
    ) -> None:
        # These resets show whether there is a state or an action mask. They are kept as the
        # first episodes, so that an env that counts its resets sees no extra one.
        starts = [env.reset(seed=None if seed is None else seed + i) for i, env in enumerate(envs)]
        first = envs[0]
        if not hasattr(first, "possible_agents"):
            raise UsageError(
                f"{first} has no possible_agents; list there every agent that can ever appear"
            )
        ids = {str(agent): agent for agent in first.possible_agents}
        agent_spaces = {
            name: (first.observation_space(agent), first.action_space(agent))
            for name, agent in ids.items()
        }
        layout = {
            group: _describe(names, *agent_spaces[names[0]], [ids[n] for n in names], starts[0][1])
            for group, names in group_agents(agent_spaces, groups).items()
        }
        state = _state_leaf(first)
        super().__init__(layout, len(envs), device, state=state)
        self.raw_envs = list(envs)
        self._slots = {name: _Slots(group, len(envs)) for name, group in layout.items()}
        self._place = {
            ids[name]: (self._slots[group], slot)
            for group, names in self.group_map.items()
            for slot, name in enumerate(names)
        }
        self._root = {
            key: np.zeros((len(envs), 1), bool)
            for key in (keys.DONE, keys.TERMINATED, keys.TRUNCATED)
        }
        if state is not None:
            self._root[keys.STATE] = np.zeros((len(envs), *state.space.shape), state.dtype)
        self._acting: list[list[Any]] = [[] for _ in envs]
        self._unused_starts = dict(enumerate(starts))
        self._seeds: dict[int, int] = {}

    def _set_seed(self, seed: int | None) -> None:
        self._unused_starts.clear()
        self._seeds = {} if seed is None else {i: seed + i for i in range(len(self.raw_envs))}

    def _ended(self, tensordict: TensorDictBase) -> np.ndarray:
        return self._root[keys.DONE][:, 0].copy()

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        self._clear(envs)
        for i in np.flatnonzero(envs).tolist():
            env = self.raw_envs[i]
            start = self._unused_starts.pop(i, None) or env.reset(seed=self._seeds.pop(i, None))
            if not env.agents:
                raise UsageError(f"env {i} has no agents after reset; start with at least one")
            self._acting[i] = []
            self._observe(i, start[0], start[1], leavers=set())
        return self._output(with_reward=False)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        # One transfer for all groups, so one wait for the device.
        on_host = tensordict.select(*((g, keys.ACTION) for g in self._slots)).to("cpu")
        actions = {
            slots: self._groups[group].action.for_env(on_host[group, keys.ACTION].numpy(force=True))
            for group, slots in self._slots.items()
        }
        chosen = tensordict.get("_step", None)
        envs = np.ones(self.batch_size, bool) if chosen is None else chosen.cpu().numpy().ravel()
        # An env that is done stays done, with nobody in it, until it is reset.
        running = envs & ~self._root[keys.DONE][:, 0]
        for slots in self._slots.values():
            slots.clear(envs)
            slots.reward[:] = 0
        for i in np.flatnonzero(running).tolist():
            places = ((agent, self._place[agent]) for agent in self._acting[i])
            self._step_one(i, {agent: actions[slots][i, slot] for agent, (slots, slot) in places})
        return self._output(with_reward=True)

    def _step_one(self, i: int, actions: dict[Any, Any]) -> None:
        env = self.raw_envs[i]
        observations, rewards, terminations, truncations, infos = env.step(actions)
        staying = set(env.agents)
        leavers = set()
        cut_short = False
        for agent in self._acting[i] + [agent for agent in env.agents if agent not in actions]:
            slots, slot = self._slot_of(agent, i)
            slots.reward[i, slot] = rewards.get(agent, 0.0)
            truncated = bool(truncations.get(agent, False))
            terminated = bool(terminations.get(agent, False))
            if terminated or truncated or agent not in staying:
                # One that vanished with neither flag has no future to bootstrap from.
                terminated = terminated or not truncated
                slots.arrays[keys.TERMINATED][i, slot] = terminated
                slots.arrays[keys.TRUNCATED][i, slot] = truncated
                cut_short |= not terminated
                leavers.add(agent)
        self._observe(i, observations, infos, leavers)
        if not self._acting[i]:
            self._root[keys.DONE][i] = True
            self._root[keys.TRUNCATED if cut_short else keys.TERMINATED][i] = True

    def _observe(
        self, i: int, observations: Mapping[Any, Any], infos: Mapping[Any, Any], leavers: set[Any]
    ) -> None:
        """Record who is in env `i` and what they see. Leavers stay for this one row."""
        env, before = self.raw_envs[i], set(self._acting[i])
        self._acting[i] = [agent for agent in env.agents if agent not in leavers]
        for agent in (*self._acting[i], *leavers):
            slots, slot = self._slot_of(agent, i)
            acts = agent not in leavers
            slots.arrays[keys.ALIVE][i, slot] = True
            slots.arrays[keys.MASK][i, slot] = acts
            slots.arrays[keys.IS_INIT][i, slot] = agent not in before
            if agent in observations:
                slots.observe(i, slot, observations[agent], infos.get(agent), acts)
            elif acts:
                raise UsageError(f"env {i} lists {agent!r} in agents but gave it no observation")
        if keys.STATE in self._root:
            try:
                self._root[keys.STATE][i] = env.state()
            except Exception:
                # Some envs have no state once the episode is over: the last one then stands.
                if self._acting[i]:
                    raise

    def _slot_of(self, agent: Any, i: int) -> tuple["_Slots", int]:
        if agent not in self._place:
            raise UsageError(f"{agent!r} appeared in env {i}; add it to the env's possible_agents")
        return self._place[agent]

    def _clear(self, envs: np.ndarray) -> None:
        for array in self._root.values():
            array[envs] = 0
        for slots in self._slots.values():
            slots.clear(envs)

    def _output(self, *, with_reward: bool) -> TensorDictBase:
        def tensors(arrays: Mapping[Any, np.ndarray]) -> dict[Any, torch.Tensor]:
            return {
                key: torch.from_numpy(array.copy()).to(self.device, non_blocking=True)
                for key, array in arrays.items()
            }

        groups = {
            name: tensors(slots.arrays | ({keys.REWARD: slots.reward} if with_reward else {}))
            for name, slots in self._slots.items()
        }
        return self._rows(tensors(self._root), groups)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            for env in self.raw_envs:
                env.close()
        super().close(raise_if_closed=raise_if_closed)


class _Slots:
    """The latest entries of one group in all envs, as `[envs, slots, ...]` arrays."""

    def __init__(self, group: Group, num_envs: int) -> None:
        shape = (num_envs, len(group.agents))
        self.group = group
        self.reward = np.zeros((*shape, 1), np.float32)
        self.arrays: dict[Any, np.ndarray] = {
            **{key: np.zeros(shape, bool) for key in (keys.ALIVE, keys.MASK)},
            **{
                key: np.zeros((*shape, 1), bool)
                for key in (keys.IS_INIT, keys.TERMINATED, keys.TRUNCATED)
            },
        }
        self._readers = []
        for leaf in group.observation:
            array = np.zeros((*shape, *leaf.space.shape), leaf.dtype)
            self.arrays[(keys.OBSERVATION, *leaf.key)] = array
            self._readers.append((array, leaf.reader()))
        if group.has_action_mask:
            self.arrays[keys.ACTION_MASK] = np.zeros((*shape, group.action.space.n), bool)

    def clear(self, envs: np.ndarray) -> None:
        for array in self.arrays.values():
            array[envs] = 0

    def observe(self, i: int, slot: int, observation: Any, info: Any, acts: bool) -> None:
        for array, read in self._readers:
            value = read(observation)
            if np.shape(value) != array.shape[2:]:
                raise UsageError(
                    f"{self.group.agents[slot]!r} in env {i} observed shape {np.shape(value)}, "
                    f"but its space has shape {array.shape[2:]}; make the two agree"
                )
            array[i, slot] = value
        if self.group.has_action_mask:
            legal = _action_mask(observation, info)
            if acts and legal is not None and not np.any(legal):
                raise UsageError(
                    f"{self.group.agents[slot]!r} must act in env {i}, but its action mask "
                    "allows nothing; allow one action, such as a no-op"
                )
            self.arrays[keys.ACTION_MASK][i, slot] = True if legal is None else legal


def _action_mask(*places: Any) -> Any:
    for place in places:
        if isinstance(place, Mapping) and keys.ACTION_MASK in place:
            return place[keys.ACTION_MASK]
    return None


def _describe(
    names: list[str],
    observation: spaces.Space,
    action: spaces.Space,
    ids: list[Any],
    infos: Mapping[Any, Any],
) -> Group:
    owner = f"agent {names[0]!r}"
    parts = list(leaves(observation, owner))
    masked = isinstance(action, spaces.Discrete) and (
        _action_mask(observation, *(infos.get(agent) for agent in ids)) is not None
    )
    return Group(names, parts, action_leaf(action, owner), has_action_mask=masked)


def _state_leaf(env: ParallelEnv) -> Leaf | None:
    try:
        state = np.asarray(env.state(), np.float32)
    except Exception:  # envs without a state raise all sorts, not only NotImplementedError
        return None
    if state.ndim == 0:  # `state()` returned None, which converts to NaN
        return None
    space = getattr(env, "state_space", None)
    if isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.shape == state.shape:
        return Leaf((), space)
    return Leaf((), spaces.Box(-np.inf, np.inf, state.shape))
