"""A Gymnasium env as a team: of one, or with an agent for each entry of its spaces."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tdmarl import keys
from tdmarl._utils import Reading, arrays_copied
from tdmarl.envs._host.drivers import Agent, Driver, Frame, outputs
from tdmarl.envs._spaces import parts_of
from tdmarl.errors import ContractError, UsageError


def is_team(env: Any, take_spare: Callable[[], Any], reading: Reading) -> bool:
    """One agent may have nested spaces too. A team has `n_agents`, or a reward for each.

    `take_spare` gives a copy of the env, which this steps and closes.
    """
    seen, action = env.observation_space, env.action_space
    kinds = (spaces.Tuple, spaces.Dict)[: reading.version]
    may_be = any(isinstance(seen, kind) and isinstance(action, kind) for kind in kinds)
    may_be = may_be and parts_of(seen).keys() == parts_of(action).keys() and len(action) > 0
    if reading.team and not may_be:
        raise UsageError(
            "a team's observation and action spaces are both Tuples or both Dicts, with an entry "
            "for each agent; make them so, or leave reading.team out"
        )
    if not may_be or reading.team is not None:
        return bool(reading.team)
    if getattr(env.unwrapped, "n_agents", None) == len(action):
        return True
    with contextlib.closing(take_spare()) as spare:
        spare.reset(seed=0)
        spare.action_space.seed(0)
        try:
            reward = spare.step(spare.action_space.sample())[1]
        except Exception as error:  # the action may have been illegal
            raise UsageError(
                f"a random action, to see if the env is a team, raised {error!r}; set reading.team"
            ) from error
    if isinstance(reward, Mapping):
        return True
    shape = (len(reward),) if isinstance(reward, list | tuple) else tuple(np.shape(reward))
    is_one_vector = reading.reward_weights is not None and np.ndim(reward) == 1
    return shape[:1] == (len(action),) and not is_one_vector


class Gymnasium(Driver):
    """In a team keyed by a Dict, an agent that gets no observation waits."""

    plural = True

    def __init__(self, env: Any, reading: Reading, team: bool) -> None:
        self._team, self._is_keyed = team, team and isinstance(env.action_space, spaces.Dict)
        places = parts_of(env.action_space) if team else [0]
        self._places = {key if isinstance(key, str) else f"agent_{key}": key for key in places}
        self._agents, self._info = list(self._places), None
        super().__init__(env, reading)

    def attribute(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def roster(self) -> Sequence[Agent]:
        return self._agents

    def _spaces(self, agent: Agent) -> Any:
        both, place = (self.env.observation_space, self.env.action_space), self._places[agent]
        return (both[0][place], both[1][place]) if self._team else both

    def state(self) -> Any:
        if not self._team or self.reading.version == 1:
            return None
        if (method := self.method("get_state", "state")) is not None:
            return method()
        return self._info.get(keys.STATE) if isinstance(self._info, Mapping) else None

    def assumed(self) -> list[str]:
        is_nested = isinstance(self.env.action_space, spaces.Tuple | spaces.Dict)
        what = "an agent" if self._team else "a part of one agent's action"
        own = [f"each entry of the action space is {what} (reading.team)"] * is_nested
        return [*own, *super().assumed()]

    def _reset(self, arguments: dict[str, Any]) -> Frame:
        observation, info = outputs(self.env.reset(**arguments), 2, "reset")
        self._living = self._agents
        self._actions: dict[Agent, Any] = {}
        return self._frame(observation, 0.0, False, False, info)

    def _step(self, actions: dict[Agent, Any]) -> Frame:
        joint: Any = {self._places[agent]: action for agent, action in actions.items()}
        if not self._is_keyed:
            self._actions.update(actions)  # the tuple needs an entry for the dead too: their last
            joint = tuple(arrays_copied(self._actions[agent]) for agent in self._agents)
        return self._frame(*outputs(self.env.step(joint if self._team else joint[0]), 5, "step"))

    def _frame(self, observation: Any, reward: Any, ended: Any, cut: Any, info: Any) -> Frame:
        seen = self._by_agent(observation if self._team else [observation])
        is_one = self.reading.reward_weights is not None and (not self._team or _is_flat(reward))
        rewards = dict.fromkeys(self._agents, reward) if is_one else self._each(reward)
        ended, cut = self._each(ended), self._each(cut)
        self._living = living = [a for a in self._living if not (ended.get(a) or cut.get(a))]
        acting = [agent for agent in living if agent in seen] if self._is_keyed else living
        self._info, waits = info, len(acting) < len(living)
        return Frame(
            living, acting if waits else None, seen, self._infos(info), rewards, ended, cut
        )

    def _by_agent(self, values: Any) -> dict[Agent, Any]:
        if not isinstance(values, Mapping):
            return dict(zip(self._agents, values, strict=False))
        return {
            agent: values[place if place in values else agent]
            for agent, place in self._places.items()
            if place in values or agent in values
        }

    def _each(self, value: Any) -> dict[Agent, Any]:
        """Of rewards or end flags: one for all, or one for each."""
        if isinstance(value, Mapping):  # RLlib's flags have an entry for all
            return self._each(True) if value.get("__all__") else self._by_agent(value)
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            return dict.fromkeys(self._agents, value)
        if len(value) == len(self._agents):
            return self._by_agent(value)
        if len(value) == 1:
            return self._each(value[0])
        if not self._team:
            return {self._agents[0]: value}  # a vector, which needs weights
        raise ContractError(
            f"its step gave {len(value)} rewards or end flags for {len(self._agents)} agent(s); "
            "give one, or one for each entry of its spaces"
        )

    def _infos(self, info: Any) -> dict[Agent, Any]:
        """Each agent gets the team's entries, and its own."""
        if not self._team or not isinstance(info, Mapping):
            return self._by_agent(info if self._team and info else [info] * len(self._agents))
        infos = dict.fromkeys(self._agents, info)
        if (masks := info.get(keys.ACTION_MASK)) is not None:
            for agent, mask in self._shared_out(masks, self._agents).items():
                infos[agent] = {**info, keys.ACTION_MASK: mask}
        for agent, own in self._by_agent(info).items():
            infos[agent] = {**infos[agent], **own} if isinstance(own, Mapping) else infos[agent]
        return infos

    def _shared_out(self, masks: Any, acting: Sequence[Agent]) -> Mapping[Agent, Any]:
        is_for_each = self._team and (isinstance(masks, Mapping) or len(masks) == len(self._agents))
        own = self._by_agent(masks) if is_for_each and not _is_flat(masks) else None
        return own or dict.fromkeys(acting, masks)


def _is_flat(values: Any) -> bool:
    """Whether it is a number, or a list of numbers."""
    if isinstance(values, Mapping):
        return False
    return not isinstance(values, list | tuple | np.ndarray) or np.ndim(values[0]) == 0
