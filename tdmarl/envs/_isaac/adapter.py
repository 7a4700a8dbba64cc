"""A simulator with Isaac Lab's API as a TorchRL env."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._compile import Mode, Step
from tdmarl._utils import close, or_random
from tdmarl.envs._base import Entries, Group, TeamEnv, set_attribute
from tdmarl.envs._groups import group_agents
from tdmarl.envs._isaac.simulator import Seen, Simulator
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._rows import LIVING, row_of, with_new_episodes
from tdmarl.envs._spaces import Leaf, assemble, leaves
from tdmarl.envs._stream import RandomStream
from tdmarl.errors import UsageError


class IsaacEnv(TeamEnv):
    """Holds back the first rows of the episodes that a step has started, until a reset asks."""

    is_one_of_a_kind = True

    def __init__(self, simulator: Simulator, options: EnvOptions) -> None:
        raw = simulator.raw
        options.check_batch(raw.num_envs, torch.empty(0, device=raw.device).device)
        options.refuse_slots_and_workers("a batched simulator")
        options.refuse_conversions("a batched simulator")
        both = {x: (raw.observation_spaces[x], raw.action_spaces[x]) for x in raw.possible_agents}
        info = {path: shape or () for path, shape in options.info.items()}
        groups = {
            name: Group(agents, *both[agents[0]], info=info, optional_info=options.optional_info)
            for name, agents in group_agents(both, options.groups, plural=True).items()
        }
        state = simulator.state_space if options.with_state else None
        super().__init__(groups, raw.num_envs, options.device, state=state)
        self.raw_env, self._simulator = simulator.env, simulator
        self._state_leaves = [] if state is None else list(leaves(state, keys.STATE))
        if not simulator.shows_last:
            self.assumed = ["an episode's last observation is final_obs, or else the one before it"]
        self._stream = RandomStream(options.device, 0)
        self._set_seed(or_random(options.seed))
        self._row: Entries = {}
        self._first: Entries = {}
        self._compiled: Step | None = None
        simulator.users.add(id(self))

    @property
    def was_interrupted(self) -> bool:
        """Another env has used the simulator since this one's last reset."""
        return self._simulator.player != id(self)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._seed: int | None = seed
            self._stream.seed(seed)

    def _set_parameter(self, name: str, value: Any) -> None:
        raw = self._simulator.raw
        set_attribute([raw, *filter(None, [getattr(raw, "cfg", None)])], name, value)

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        if envs.all() or not self._row:
            is_due = self._first and self._seed is None and not self.was_interrupted
            if not (is_due and self._row[keys.DONE,].all()):
                self._reset_all()
        elif (envs != self._row[keys.DONE,].reshape(-1).numpy(force=True)).any():
            raise UsageError("this simulator resets the envs that are done, or all; reset those")
        return self._go_on()

    def _reset_all(self) -> None:
        with self._stream.active():
            observations, extras = self.raw_env.reset(seed=self._seed)
            view = self._view(self._simulator.seen(observations), extras)
        self._seed, self._simulator.player = None, id(self)
        self._first = row_of(view, self.layouts, None)

    def _go_on(self) -> TensorDictBase:
        self._row, self._first = self._first or self._row, {}
        return self.nest(self._row)

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.update(self._go_on())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.was_interrupted:
            raise UsageError("another env has used this simulator since its last reset; reset it")
        before = self._first or self._row
        with self._stream.active():
            seen, rewards, *ends, extras = self._simulator.step(dict(self._actions(tensordict)))
        now, last = self._view(seen, extras), self._simulator.last
        # Without a last view, the row before the step stands in for it.
        final = now | {key: before[key] for key in now if key in before}
        final |= {} if last is None else self._view(last, extras)
        given: dict[str, dict[Any, Tensor]] = {"now": now, "before": before, "last": final}
        for name, by_agent in zip(("rewards", "left", "timed out"), (rewards, *ends), strict=True):
            given[name] = {group: self._stacked(by_agent, group) for group in self.layouts}
        flat = {(name, key): x for name, entries in given.items() for key, x in entries.items()}
        outcome = None if self._compiled is None else self._compiled.run(flat)
        rows = self._rows(flat) if outcome is None else outcome.state
        self._row, self._first = _part(rows, "following"), _part(rows, "first")
        return self.nest(self._row)

    def _rows(self, given: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        """The row that follows a step, and the one that the next step starts from."""
        now, left, timed_out = (_part(given, name) for name in ("now", "left", "timed out"))
        terminated, timeout = (torch.cat([*x.values()], 1).bool().all(1) for x in (left, timed_out))
        view = with_new_episodes(now, _part(given, "last"), done := terminated | timeout)
        view |= {key: x for key, x in now.items() if key[1:2] == (keys.INFO,)}
        view |= {(keys.TERMINATED,): terminated, (keys.TRUNCATED,): timeout & ~terminated}
        for group, rewards in _part(given, "rewards").items():
            view |= {(group, keys.REWARD): rewards.float(), (group, LIVING): ~left[group].bool()}
        following = row_of(view, self.layouts, _part(given, "before"))
        first = with_new_episodes(following, row_of(now, self.layouts, None), done)
        rows = {"following": following, "first": first}
        return {(name, key): x for name, row in rows.items() for key, x in row.items()}

    def _actions(self, tensordict: TensorDictBase) -> Iterator[tuple[str, Any]]:
        """Isaac Lab takes a choice as `[envs, 1]`."""
        for name, group in self.layouts.items():
            for slot, agent in enumerate(group.agents):
                parts = {}
                for leaf in group.action:
                    value = tensordict.get((name, keys.ACTION, *leaf.key))[:, slot].detach().clone()
                    is_choice = isinstance(leaf.space, spaces.Discrete)
                    parts[leaf.path] = (
                        value[:, None] + int(leaf.space.start) if is_choice else value
                    )
                yield agent, assemble(group.action_space, parts)

    def _stacked(self, by_agent: Mapping[str, Tensor], group: str) -> Tensor:
        return torch.stack([by_agent[agent].reshape(-1) for agent in self.group_map[group]], 1)

    def _view(self, seen: Seen, extras: Mapping[str, Any]) -> Entries:
        """As `row_of` takes it, with all agents living and no end."""
        no = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        view: Entries = {(keys.TERMINATED,): no, (keys.TRUNCATED,): no}
        for leaf in self._state_leaves if seen[1] is not None else ():
            view[keys.STATE, *leaf.key] = _read(leaf, seen[1])
        for name, group in self.layouts.items():
            view[name, LIVING] = ~no[:, None].expand(-1, len(group.agents))
            for leaf in group.observation:
                values = [_read(leaf, seen[0][agent]) for agent in group.agents]
                view[name, keys.OBSERVATION, *leaf.key] = torch.stack(values, 1)
            for path in group.info:
                values = [self._info(extras, agent, group, path) for agent in group.agents]
                view[name, keys.INFO, *path] = torch.stack(values, 1)
        return view

    def _info(
        self, extras: Mapping[str, Any], agent: str, group: Group, path: tuple[str, ...]
    ) -> Tensor:
        """The agent's own entry of the extras, or else the one that all share."""
        value: Any = {**extras, **extras.get(agent, {})}
        for name in path:
            value = value.get(name) if isinstance(value, Mapping) else None
        absent = np.nan if path in group.optional_info else 0
        found = torch.as_tensor(absent if value is None else value, device=self.device).float()
        shape = (*self.batch_size, *group.info[path])
        return found.expand(shape) if found.ndim == 0 else found.reshape(shape)

    def compile_step(self, mode: Mode = True) -> None:
        """The simulator's own step stays as it is."""
        self._compiled = Step(
            lambda state, *_: (self._rows(state), {}), "the env's rows", compile=mode, strict=True
        )

    def render(self) -> Any:
        return self.raw_env.render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        simulator = self._simulator
        if id(self) in simulator.users:
            simulator.users.remove(id(self))
            if not simulator.users:
                Simulator.open = None
                close(simulator.env)
        super().close(raise_if_closed=raise_if_closed)


def _read(leaf: Leaf, value: Any) -> Tensor:
    own, dtype = leaf.raw(value), torch.from_numpy(np.zeros((), leaf.dtype)).dtype
    own = own.detach().reshape(len(own), *leaf.space.shape).to(dtype)
    return own - int(leaf.space.start) if isinstance(leaf.space, spaces.Discrete) else own


def _part(entries: Mapping[Any, Tensor], name: str) -> dict[Any, Tensor]:
    return {key: x for (part, key), x in entries.items() if part == name}
