"""One way to talk to a single env, whichever API it has."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tdmarl.errors import ContractError

Agent = Any


class Frame(NamedTuple):
    """What an env reports after a reset or a step. The mappings may hold other keys too.

    Attributes:
        living: the agents whose life goes on. The episode is over when there are none.
        acting: those of them that must act now, if that isn't all.
        terminations, truncations: how the lives of the others ended.
    """

    living: Sequence[Agent]
    acting: Sequence[Agent] | None
    observations: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any]
    terminations: Mapping[Agent, Any]
    truncations: Mapping[Agent, Any]


class Driver(abc.ABC):
    plural = False  # whether the default group is "agents"

    def __init__(self, env: Any) -> None:
        self.env = env

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Frame: ...

    @abc.abstractmethod
    def step(self, actions: dict[Agent, Any]) -> Frame: ...

    def roster(self) -> Sequence[Agent] | None:
        """Every agent that can appear, if the env says."""
        return getattr(self.env, "possible_agents", None)

    def spaces(self, agent: Agent) -> tuple[spaces.Space, spaces.Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def state(self) -> Any:
        return self.env.state()


class Parallel(Driver):
    """An agent that is listed but gets no observation waits."""

    def reset(self, seed: int | None) -> Frame:
        observations, infos = _outputs(self.env.reset(seed=seed), 2, "reset")
        return self._frame(observations, {}, {}, {}, infos)

    def step(self, actions: dict[Agent, Any]) -> Frame:
        return self._frame(*_outputs(self.env.step(actions), 5, "step"))

    def _frame(self, observations: Any, rewards: Any, ended: Any, cut: Any, infos: Any) -> Frame:
        living = list(self.env.agents)
        if any(ended.values()) or any(cut.values()):
            living = [agent for agent in living if not (ended.get(agent) or cut.get(agent))]
        acting = None
        if not all(map(observations.__contains__, living)):
            acting = [agent for agent in living if agent in observations]
        elif living and "active_agent" in (info := infos.get(living[0]) or {}):
            acting = [info["active_agent"]]  # PettingZoo's Parallel view of a turn-based game
        return Frame(living, acting, observations, infos, rewards, ended, cut)


class InTurns(Driver):
    """PettingZoo's AEC API. A step is one move: the `step(None)` of a dead agent is none."""

    def reset(self, seed: int | None) -> Frame:
        self.env.reset(seed=seed)
        return self._frame({})

    def step(self, actions: dict[Agent, Any]) -> Frame:
        (action,) = actions.values()
        self.env.step(action)
        return self._frame(dict(self.env.rewards))

    def _frame(self, rewards: Mapping[Agent, Any]) -> Frame:
        env = self.env
        ended, cut, infos = dict(env.terminations), dict(env.truncations), dict(env.infos)
        dead = {agent for agent in env.agents if ended[agent] or cut[agent]}
        living = [agent for agent in env.agents if agent not in dead]
        observations = {agent: env.observe(agent) for agent in env.agents if agent in dead}
        while living and (agent := env.agent_selection) in dead:
            dead.remove(agent)
            env.step(None)
        acting = [env.agent_selection] if living else []
        if living and acting[0] not in living:
            raise ContractError(
                f"it selects {acting[0]!r}, whose life is over; remove a dead agent at its "
                "step(None), with _was_dead_step"
            )
        observations.update((agent, env.observe(agent)) for agent in living)
        return Frame(living, acting, observations, infos | env.infos, rewards, ended, cut)


class Gymnasium(Driver):
    """A team of one, or with `team`, one agent for each entry of the env's tuple spaces."""

    plural = True

    def __init__(self, env: Any, team: bool) -> None:
        super().__init__(env)
        self._team = team
        self._agents = [f"agent_{i}" for i in range(len(env.action_space) if team else 1)]

    def roster(self) -> Sequence[Agent]:
        return self._agents

    def spaces(self, agent: Agent) -> tuple[spaces.Space, spaces.Space]:
        both = self.env.observation_space, self.env.action_space
        index = self._agents.index(agent)
        return (both[0][index], both[1][index]) if self._team else both

    def state(self) -> None:
        return None

    def reset(self, seed: int | None) -> Frame:
        observation, info = _outputs(self.env.reset(seed=seed), 2, "reset")
        self._living = self._agents
        self._actions: dict[Agent, Any] = {}
        return self._frame(observation, 0.0, False, False, info)

    def step(self, actions: dict[Agent, Any]) -> Frame:
        self._actions.update(actions)  # the tuple needs an entry for the dead too: their last
        joint = tuple(self._actions[agent] for agent in self._agents)
        return self._frame(*_outputs(self.env.step(joint if self._team else joint[0]), 5, "step"))

    def _frame(self, observation: Any, reward: Any, ended: Any, cut: Any, info: Any) -> Frame:
        agents = self._agents
        observations = dict(zip(agents, observation if self._team else [observation], strict=False))
        rewards, ended, cut = map(self._each, (reward, ended, cut))
        self._living = [agent for agent in self._living if not (ended[agent] or cut[agent])]
        infos = dict.fromkeys(agents, info)
        return Frame(self._living, None, observations, infos, rewards, ended, cut)

    def _each(self, value: Any) -> dict[Agent, Any]:
        if not isinstance(value, list | tuple | np.ndarray):
            return dict.fromkeys(self._agents, value)
        if np.size(value) not in (1, len(self._agents)):
            raise ContractError(
                f"its step gave {np.size(value)} rewards or end flags for {len(self._agents)} "
                "agent(s); give one, or one for each entry of its tuple spaces"
            )
        values = np.broadcast_to(np.ravel(value), len(self._agents))
        return dict(zip(self._agents, values, strict=True))


def _outputs(result: Any, count: int, method: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != count:
        names = (
            "observation, info"
            if count == 2
            else "observation, reward, terminated, truncated, info"
        )
        raise ContractError(f"its {method} must return ({names}); update it to the current API")
    return result
