"""One way to talk to a single env, whichever API it has."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import spaces
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from tdmarl import keys
from tdmarl._utils import Reading, arrays_copied, own_copy
from tdmarl.envs._host.padding import Padded, entries_of, needs_padding, padded
from tdmarl.envs._positions import common_start
from tdmarl.errors import ContractError, UsageError

Agent = Any

_MASK_METHODS = "get_avail_actions", "action_masks", "action_mask"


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
    """Its frames have observations of a fixed size, and in the infos any mask from a method.

    They share no array with the env.

    Attributes:
        info_names: the entries of the infos that its frames keep, besides action masks.
    """

    info_names: Sequence[str] = ()

    plural = False  # whether the default group is "agents"

    def __init__(self, env: Any, reading: Reading) -> None:
        self.env, self.unwrapped, self.reading = env, getattr(env, "unwrapped", env), reading
        self._padded: dict[Agent, Padded] = {}
        self._pads = needs_padding(reading)
        asks = reading.version > 1 and reading.action_mask is not False
        self._masks = self.method(*_MASK_METHODS) if asks else None

    @abc.abstractmethod
    def _reset(self, arguments: dict[str, Any]) -> Frame: ...

    @abc.abstractmethod
    def _step(self, actions: dict[Agent, Any]) -> Frame: ...

    def reset(self, seed: int | None, options: Mapping[str, Any] | None = None) -> Frame:
        self._padded.clear()
        given = {} if options is None else {"options": own_copy(options)}
        frame = self._completed(self._reset({"seed": seed, **given}))
        if seed is not None:  # an env may draw its bots' actions from its spaces
            own = {id(space): space for a in frame.living for space in self._spaces(a)[1:]}
            for number, space in enumerate(own.values()):
                space.seed(seed + 2**32 * (number + 1))
        return frame

    def step(self, actions: dict[Agent, Any]) -> Frame:
        return self._completed(self._step(actions))

    def _completed(self, frame: Frame) -> Frame:
        if self._pads:
            known = {*frame.living, *self._padded}
            seen = ((agent, x) for agent, x in frame.observations.items() if agent in known)
            frame = frame._replace(observations={a: self._pad(a).convert(x) for a, x in seen})
        if self._masks is not None and frame.living:
            infos = dict(frame.infos)
            for agent, mask in self._masks_by_agent(frame).items():
                infos[agent] = {keys.ACTION_MASK: mask, **(infos.get(agent) or {})}
            frame = frame._replace(infos=infos)
        kept = keys.ACTION_MASK, *self.info_names
        return frame._replace(
            observations=arrays_copied(frame.observations),
            rewards=arrays_copied(frame.rewards),
            terminations={agent: bool(x) for agent, x in frame.terminations.items()},
            truncations={agent: bool(x) for agent, x in frame.truncations.items()},
            infos={
                agent: {name: arrays_copied(info[name]) for name in kept if name in info}
                for agent, info in frame.infos.items()
                if info and isinstance(info, Mapping)
            },
        )

    def _pad(self, agent: Agent) -> Padded:
        if agent not in self._padded:
            self._padded[agent] = padded(self._spaces(agent)[0], self.reading)
        return self._padded[agent]

    def _masks_by_agent(self, frame: Frame) -> Mapping[Agent, Any]:
        acting = frame.living if frame.acting is None else frame.acting
        assert self._masks is not None
        if self._masks_take_an_agent:
            return {agent: arrays_copied(self._masks(agent)) for agent in acting}
        return self._shared_out(self._masks(), acting)

    @functools.cached_property
    def _masks_take_an_agent(self) -> bool:
        parameters = inspect.signature(self._masks).parameters.values()  # type: ignore[arg-type]
        return any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)

    def _shared_out(self, masks: Any, acting: Sequence[Agent]) -> Mapping[Agent, Any]:
        """By agent, what a method without arguments gave."""
        if isinstance(masks, Mapping) and all(agent in masks for agent in acting):
            return masks
        if isinstance(masks, Mapping) or not hasattr(masks[0], "__len__"):
            return dict.fromkeys(acting, masks)
        return dict(zip(self.roster() or acting, masks, strict=False))

    def attribute(self, name: str) -> Any:
        """Of the env, or of one that it wraps; or `None`."""
        return getattr(self.env, name, getattr(self.unwrapped, name, None))

    def method(self, *names: str) -> Any:
        return next(filter(callable, map(self.attribute, names)), None)

    def roster(self) -> Sequence[Agent] | None:
        """Every agent that can appear, if the env says."""
        return getattr(self.env, "possible_agents", None)

    def spaces(self, agent: Agent) -> tuple[spaces.Space, spaces.Space]:
        seen, action = self._spaces(agent)
        return padded(seen, self.reading).space if self._pads else seen, action

    def _spaces(self, agent: Agent) -> Any:
        found = []
        for name in ("observation_space", "action_space"):
            try:
                found.append(getattr(self.env, name)(agent))
            except (AttributeError, NotImplementedError) as error:
                raise UsageError(
                    f"the env's {name}({agent!r}) fails ({error!r}); write that method"
                ) from error
        return tuple(found)

    def entries(self, agent: Agent) -> list[str]:
        """Those of its raw observation."""
        return list(entries_of(self._spaces(agent)[0]))

    def state(self) -> Any:
        return self._state and self._state()

    @functools.cached_property
    def _state(self) -> Any:
        own = self.method("get_state") if self.reading.version > 1 else None
        with contextlib.suppress(Exception):  # envs without one raise all sorts
            self.env.state()
            return self.env.state
        return own

    def last_state(self, leavers: Sequence[Agent]) -> Any:
        """The state after an episode's last step, for a `state()` that loops over `agents`."""
        before, self.unwrapped.agents = self.unwrapped.agents, list(leavers)
        try:
            return self.state()
        finally:
            self.unwrapped.agents = before

    def positions(self) -> dict[Agent, Any]:
        """Those of the agents of a particle env, such as MPE's. Other envs have none."""
        agents = getattr(getattr(self.unwrapped, "world", None), "agents", ())
        return {
            agent.name: arrays_copied(agent.state.p_pos)
            for agent in (agents if isinstance(agents, list) else ())
            if hasattr(getattr(agent, "state", None), "p_pos")
        }

    def position_start(self, frame: Frame) -> int | None:
        """Where all agents see their own position, if they do."""
        return common_start((frame.observations.get(a), x) for a, x in self.positions().items())

    def assumed(self) -> list[str]:
        return [f"action masks come from {self._masks.__name__}()"] if self._masks else []


class Parallel(Driver):
    """An agent that is listed but gets no observation waits."""

    def __init__(self, env: Any, reading: Reading) -> None:
        super().__init__(env, reading)
        while not isinstance(env, turn_based_aec_to_parallel_wrapper | None):
            env = getattr(env, "__dict__", {}).get("env")
        self._game = None if env is None else env.aec_env  # its first infos name no mover

    def _reset(self, arguments: dict[str, Any]) -> Frame:
        observations, infos = outputs(self.env.reset(**arguments), 2, "reset")
        return self._frame(observations, {}, {}, {}, infos)

    def _step(self, actions: dict[Agent, Any]) -> Frame:
        return self._frame(*outputs(self.env.step(actions), 5, "step"))

    def _frame(self, observations: Any, rewards: Any, ended: Any, cut: Any, infos: Any) -> Frame:
        living = list(self.env.agents)
        if any(ended.values()) or any(cut.values()):
            living = [agent for agent in living if not (ended.get(agent) or cut.get(agent))]
        acting = None
        if living and self._game is not None:
            acting = [self._game.agent_selection]
        elif not all(map(observations.__contains__, living)):
            acting = [agent for agent in living if agent in observations]
        elif living and "active_agent" in (info := infos.get(living[0]) or {}):
            acting = [info["active_agent"]]
        return Frame(living, acting, observations, infos, rewards, ended, cut)


class InTurns(Driver):
    """PettingZoo's AEC API. A step is one move: the `step(None)` of a dead agent is none."""

    def _reset(self, arguments: dict[str, Any]) -> Frame:
        self.env.reset(**arguments)
        return self._frame({})

    def _step(self, actions: dict[Agent, Any]) -> Frame:
        (action,) = actions.values()
        self.env.step(action)
        return self._frame(dict(self.env.rewards))

    def _frame(self, rewards: Mapping[Agent, Any]) -> Frame:
        env = self.env
        ended, cut, infos = dict(env.terminations), dict(env.truncations), dict(env.infos)
        dead = {agent for agent in env.agents if ended[agent] or cut[agent]}
        living = [agent for agent in env.agents if agent not in dead]
        observations = self._views([agent for agent in env.agents if agent in dead])
        while living and (agent := env.agent_selection) in dead:
            dead.remove(agent)
            env.step(None)
        acting = [env.agent_selection] if living else []
        if living and acting[0] not in living:
            raise ContractError(
                f"it selects {acting[0]!r}, whose life is over; remove a dead agent at its "
                "step(None), with _was_dead_step"
            )
        observations |= self._views(living, acting)
        return Frame(living, acting, observations, infos | env.infos, rewards, ended, cut)

    def _views(self, agents: Sequence[Agent], acting: Sequence[Agent] = ()) -> dict[Agent, Any]:
        """The API only promises a view to the agent whose turn it is."""
        views = {}
        for agent in agents:
            with contextlib.suppress(*[Exception] * (agent not in acting)):
                if (view := self.env.observe(agent)) is not None or agent in acting:
                    views[agent] = arrays_copied(view)  # the next may come in the same array
        return views


def outputs(result: Any, count: int, method: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != count:
        names = (
            "observation, info"
            if count == 2
            else "observation, reward, terminated, truncated, info"
        )
        raise ContractError(f"its {method} must return ({names}); update it to the current API")
    return result
