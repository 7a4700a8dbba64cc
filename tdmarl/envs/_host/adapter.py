"""PettingZoo and Gymnasium envs, stepped one after another in this process and batched."""

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._utils import arrays_copied, close
from tdmarl.envs._base import Group, LegalRandomActions, set_attribute
from tdmarl.envs._host import arrays as convert
from tdmarl.envs._host import masks
from tdmarl.envs._host.base import ROOT_FLAGS, Actions, Arrays, HostEnv
from tdmarl.envs._host.drivers import Agent, Driver, Frame
from tdmarl.envs._host.layout import Layout, state_space
from tdmarl.envs._host.slots import SlotTable
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._spaces import assemble, leaves
from tdmarl.errors import ContractError, UsageError


class _Report(NamedTuple):
    """An env's frame, with what it means for the slots."""

    env: int
    frame: Frame
    newcomers: Collection[Agent]
    leavers: Collection[Agent]
    state: Any
    positions: Mapping[Agent, Any]


class SerialAdapter(HostEnv):
    """Takes `starts`, the frames that `layout` was read from, as its first episodes.

    Errors count the envs from `first`.
    """

    takes_any_size = True

    def __init__(
        self,
        drivers: Sequence[Driver],
        starts: Sequence[Frame],
        layout: Layout,
        options: EnvOptions,
        first: int = 0,
    ) -> None:
        state = state_space(drivers[0]) if options.with_state else None
        super().__init__(layout.groups, len(drivers), options.device, state=state)
        self.raw_envs = [driver.env for driver in drivers]
        self.needs_render_mode = getattr(self.raw_envs[0], "render_mode", None) != "rgb_array"
        self._drivers, self._layout, self._first = drivers, layout, first
        self._state_leaves = [] if state is None else list(leaves(state, keys.STATE))
        self._tables = [SlotTable(layout, driver, i) for i, driver in enumerate(drivers, first)]
        self._nothing = {name: _zeros(group) for name, group in layout.groups.items()}
        self._frames: list[Frame] = list(starts)
        self._has_lost_some, self._has_warned_of_state = [False] * len(starts), False
        self._unused_starts = dict(enumerate(starts))
        self._set_first_seeds(None if options.seed is None else options.seed + first)
        self._latest, self._reading = {}, options.reading
        self._has_positions = any(group.position for group in layout.groups.values())
        self.assumed, self.position_start = layout.assumed, layout.position_start
        self._weights = options.reading.reward_weights

    def agent_ids(self, env: int) -> dict[str, list[Agent | None]]:
        """Who is in each slot of env number `env`, in its latest row."""
        ids: dict[str, list[Any]] = {g: [None] * len(s) for g, s in self.group_map.items()}
        for group, slots in self._tables[env].slots.items():
            for agent, slot in slots.items():
                ids[group][slot] = agent
        return ids

    def render(self) -> Any:
        """What the first env renders."""
        return self.raw_envs[0].render()

    def _set_parameter(self, name: str, value: Any) -> None:
        set_attribute([driver.unwrapped for driver in self._drivers], name, value)
        self._unused_starts.clear()  # they were drawn with the old value

    def _set_seed(self, seed: int | None) -> None:
        self._unused_starts.clear()
        self._set_first_seeds(seed)

    def _set_first_seeds(self, seed: int | None) -> None:
        self._seeds = {} if seed is None else {i: seed + i for i in range(len(self._drivers))}

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        return self._rows_of(self._restarted(envs, self._take_reset_options()))

    def _restarted(self, envs: np.ndarray, options: Mapping[str, Any] | None) -> Arrays:
        envs = envs if self._latest else np.ones_like(envs)
        reports = []
        for i in np.flatnonzero(envs).tolist():
            driver, seed = self._drivers[i], self._seeds.pop(i, None)
            frame = self._unused_starts.pop(i, None)
            if frame is None or options is not None:
                frame = start(driver, seed, options)
            self._tables[i] = SlotTable(self._layout, driver, self._first + i)
            reports.append(self._report(i, frame))
        return self._merged(self._arrays(reports, with_reward=False), envs)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        values, envs = self._read_actions(tensordict), self._stepping(tensordict)
        return self._rows_of(self._stepped(values, envs))

    def _stepped(self, values: Actions, envs: np.ndarray) -> Arrays:
        over = self._latest[keys.DONE,][:, 0]
        reports = [
            self._report(i, self._drivers[i].step(self._actions(i, values)))
            for i in np.flatnonzero(envs & ~over).tolist()
        ]
        arrays = self._arrays(reports, with_reward=True)
        for key in ROOT_FLAGS:  # an env that is done stays done, with nobody in it, until reset
            arrays[key,][over] = self._latest[key,][over]
        return self._merged(arrays, envs)

    def _actions(self, i: int, values: Actions) -> dict[Agent, Any]:
        by_agent: dict[Agent, Any] = {}
        for group, slots in self._tables[i].slots.items():
            parts = values[group]
            if () in parts:
                row = list(parts[()][i]) if parts[()].ndim > 2 else _scalars(parts[()][i])
                by_agent.update(zip(slots, map(row.__getitem__, slots.values()), strict=True))
                continue
            space = self.layouts[group].action_space
            for agent, slot in slots.items():
                by_agent[agent] = assemble(space, {p: v[i, slot] for p, v in parts.items()})
        frame = self._frames[i]
        return {a: by_agent[a] for a in (frame.living if frame.acting is None else frame.acting)}

    def _report(self, i: int, frame: Frame) -> _Report:
        newcomers, leavers = self._tables[i].advance(frame.living)
        if leavers or frame.acting is not None:
            # Whoever got no observation keeps its last one, or starts with zeros.
            seen, last = dict(frame.observations), self._frames[i].observations
            for agent in leavers if frame.acting is None else (*frame.living, *leavers):
                if agent not in seen:
                    nothing = self._nothing[self._tables[i].group_of(agent)]
                    seen[agent] = nothing if agent in newcomers else last[agent]
            frame = frame._replace(observations=seen)
        self._frames[i] = frame
        state = self._global_state(i, frame, leavers) if self._state_leaves else None
        positions = self._drivers[i].positions() if self._has_positions else {}
        return _Report(i, frame, newcomers, leavers, state, positions)

    def _global_state(self, i: int, frame: Frame, leavers: Collection[Agent]) -> Any:
        """`None`, which gives zeros, where the env has no state because agents have left.

        That is after an episode has terminated, where nothing reads it; and in an env such as
        multiwalker, whose `state()` needs all its agents.
        """
        driver, is_under_way = self._drivers[i], self._tables[i].steps > 0
        self._has_lost_some[i] = is_under_way and bool(leavers or self._has_lost_some[i])
        try:
            return arrays_copied(driver.state())
        except Exception as error:
            if frame.living and self._has_lost_some[i]:
                if not self._has_warned_of_state:
                    warnings.warn(
                        f"the env has no state() once an agent has left ({error!r}), so the state "
                        "is zeros from then on; set with_state to false for critics that read all "
                        "observations",
                        stacklevel=1,
                    )
                self._has_warned_of_state = True
                return None
            if not frame.living:
                if all(frame.terminations.get(a) or not frame.truncations.get(a) for a in leavers):
                    return None
                with contextlib.suppress(Exception):
                    in_order = [agent for agent in frame.observations if agent in leavers]
                    return arrays_copied(driver.last_state(in_order))
                if self._has_warned_of_state:
                    return None
            raise ContractError(
                f"its state() fails at step {self._tables[i].steps} of env {self._first + i} "
                f"({error!r}); mend it, or set the env option with_state to false, so that critics "
                "read the agents' observations"
            ) from error

    def _arrays(self, reports: Sequence[_Report], *, with_reward: bool) -> Arrays:
        arrays: Arrays = {(key,): np.zeros((len(self._drivers), 1), bool) for key in ROOT_FLAGS}
        for name in self.layouts:
            self._record_group(arrays, name, reports, with_reward)
        for report in reports:
            if report.newcomers or report.leavers or report.frame.acting is not None:
                self._record_events(arrays, report)
        if self._state_leaves:
            self._record_state(arrays, reports)
        return arrays

    def _record_group(
        self, arrays: Arrays, name: str, reports: Sequence[_Report], with_reward: bool
    ) -> None:
        """A group's entries, as if no agent had come, left or waited."""
        group = self.layouts[name]
        shape = (len(self._drivers), len(group.agents))
        occupied = [(r.env, r.frame, self._tables[r.env].slots[name]) for r in reports]
        places = [i * shape[1] + slot for i, _, slots in occupied for slot in slots.values()]
        index = np.array(places, int)

        def put(key: tuple[str, ...], values: np.ndarray) -> None:
            full = np.zeros((shape[0] * shape[1], *values.shape[1:]), values.dtype)
            full[index] = values
            arrays[(name, *key)] = full.reshape(*shape, *values.shape[1:])

        def at(place: int) -> str:
            i, slot = divmod(place, shape[1])
            agent, steps = self.agent_ids(i)[name][slot], self._tables[i].steps
            return f"{agent!r} at step {steps} of env {self._first + i}"

        def who(n: int) -> str:
            return at(places[n])

        seen = [frame.observations.get(a) for _, frame, slots in occupied for a in slots]
        by_place = [self._nothing[name]] * (shape[0] * shape[1])  # so that images are copied once
        for place, observation in zip(places, seen, strict=True):
            by_place[place] = observation
        for leaf in group.observation:
            values = convert.stack(leaf, by_place, at)
            arrays[(name, keys.OBSERVATION, *leaf.key)] = values.reshape(*shape, *leaf.space.shape)
        put((keys.ALIVE,), np.ones(len(places), bool))
        arrays[name, keys.MASK] = arrays[name, keys.ALIVE].copy()
        for key in (keys.IS_INIT, keys.TERMINATED, keys.TRUNCATED):
            arrays[name, key] = np.zeros((*shape, 1), bool)
        if with_reward:
            rewards = [frame.rewards.get(a, 0.0) for _, frame, slots in occupied for a in slots]
            put((keys.REWARD,), convert.rewards(rewards, self._weights, who))
        if group.position:
            found = [r.positions[a] for r in reports for a in self._tables[r.env].slots[name]]
            put((keys.POSITION,), np.array(found, np.float32).reshape(-1, group.position))
        infos = [frame.infos.get(a) for _, frame, slots in occupied for a in slots]
        for path in group.info:
            put((keys.INFO, *path), convert.info_entry(group, path, infos, who))
        if group.action_mask is None:
            masks.is_given(group, filter(None, infos), self._reading)  # which refuses one
        else:
            due = [set(f.living if f.acting is None else f.acting) for _, f, _ in occupied]
            acts = [a in now for now, (*_, slots) in zip(due, occupied, strict=True) for a in slots]
            for path, legal in masks.action_masks(group, seen, infos, acts, who).items():
                put(path, legal)

    def _record_events(self, arrays: Arrays, report: _Report) -> None:
        i, frame, newcomers, leavers = report[:4]
        table = self._tables[i]

        def mark(agent: Agent, key: str, value: bool) -> None:
            group = table.group_of(agent)
            arrays[group, key][i, table.slots[group][agent]] = value

        if frame.acting is not None:
            for group in self.layouts:
                arrays[group, keys.MASK][i] = False
            for agent in frame.acting:
                mark(agent, keys.MASK, True)
        for agent in newcomers:
            mark(agent, keys.IS_INIT, True)
        cut_short = False
        for agent in leavers:
            truncated = bool(frame.truncations.get(agent))
            # One that vanished with neither flag has no future to bootstrap from.
            terminated = bool(frame.terminations.get(agent)) or not truncated
            mark(agent, keys.MASK, False)
            mark(agent, keys.TERMINATED, terminated)
            mark(agent, keys.TRUNCATED, truncated)
            cut_short |= not terminated
        if not frame.living:
            arrays[keys.DONE,][i] = True
            arrays[keys.TRUNCATED if cut_short else keys.TERMINATED,][i] = True

    def _record_state(self, arrays: Arrays, reports: Sequence[_Report]) -> None:
        states = {report.env: report.state for report in reports if report.state is not None}
        envs = list(states)
        for leaf in self._state_leaves:
            key = (keys.STATE, *leaf.key)
            values = convert.stack(
                leaf, list(states.values()), lambda n: f"env {self._first + envs[n]}", "state"
            )
            if len(envs) == len(self._drivers):
                arrays[key] = values
                continue
            arrays[key] = np.zeros((len(self._drivers), *leaf.space.shape), leaf.dtype)
            arrays[key][envs] = values

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            with contextlib.ExitStack() as stack:  # so that one's error leaves none open
                for env in self.raw_envs:
                    stack.callback(close, env)
        super().close(raise_if_closed=raise_if_closed)


class MaskedSerialAdapter(LegalRandomActions, SerialAdapter):
    pass


def _zeros(group: Group) -> Any:
    """The raw observation that becomes zeros in a TensorDict."""
    parts = {
        leaf.path: np.zeros(leaf.space.shape, leaf.dtype) + getattr(leaf.space, "start", False)
        for leaf in group.observation
    }
    return assemble(group.observation_space, parts)


def _scalars(row: np.ndarray) -> list[Any]:
    """Python ints for indices, and 0-d arrays, as Gymnasium's Box has them, for the rest."""
    return row.tolist() if row.dtype.kind in "iu" else [np.asarray(value) for value in row]


def start(driver: Driver, seed: int | None, options: Mapping[str, Any] | None = None) -> Frame:
    frame = driver.reset(seed, options)
    if not frame.living:
        raise ContractError("it has no agents after reset; start with at least one")
    return frame


def started(drivers: Sequence[Driver], seed: int | None, options: EnvOptions) -> list[Frame]:
    """These resets show the agents, masks and state.

    They are kept as the first episodes, so that an env that counts its resets sees no extra one.
    """
    if len({id(driver.unwrapped) for driver in drivers}) < len(drivers):
        raise UsageError("the source returned the same env twice; build a new one at each call")
    for driver in drivers:
        driver.info_names = [path[0] for path in options.info]
    return [start(driver, None if seed is None else seed + i) for i, driver in enumerate(drivers)]
