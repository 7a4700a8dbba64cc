"""The base of batched envs that are written in torch."""

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._compile import Mode, Parts, Step
from tdmarl._utils import (
    described,
    or_random,
    pack,
    reads_are_free,
    restore_generator,
    to_device,
    unpack,
)
from tdmarl.envs import (
    Entries,
    Group,
    Rollout,
    TeamEnv,
    checked_device,
    life_flags,
    with_new_episodes,
)
from tdmarl.errors import UsageError, check_range
from tdmarl.masks import blank
from tdmarl.tasks._canvas import Canvas

# Tensors with a row per env. `living` (`[B, N]`) and `steps` (`[B]`) are the base class's too.
State = dict[str, Tensor]

_TURN_FLAGS = (keys.CAN_SPEAK, keys.CAN_HEAR)
_BYPASSED = "step", "_step", "reset", "_reset", "step_and_maybe_reset"  # by a rollout
_NO_PARAMETERS = "changed_parameters", "seeds", "is_closed", "layouts", "group_map"
_STATE = "_state"  # in the place of a group's name


class View(NamedTuple):
    """What a task shows of its state. `B` counts the envs, and `N` the slots.

    Attributes:
        observation: `[B, N, ...]`.
        success: `[B]`: the episode is a success if it ends now. Needs `reports_success`.
        turn: `[B, N]`: the only agents that act, speak and hear. Needs `takes_turns`.
        info: `[B]` or `[B, N]` numbers, one entry for each of `info_names`. NaN stands for none.
        position: `[B, N, position_size]`, for a graph or a link's range. Needs `position_size`.

    Examples:
        >>> View(torch.zeros(4, 2, 5), info={"won": torch.ones(4)}).observation.shape
        torch.Size([4, 2, 5])
    """

    observation: Tensor
    success: Tensor | None = None
    turn: Tensor | None = None
    info: Mapping[str, Tensor] | None = None
    position: Tensor | None = None


class Task(TeamEnv):
    """A batched env of tensor code, with one group. It compiles, and resumes exactly.

    Write `initial_state`, `transition` and `observe`, each for all envs at once. All that changes
    in an episode belongs in the state, a dict of tensors with one row for each env. Draw with
    `uniform` and `integers`, or with `generator`. Public attributes are the task's parameters: a
    hook may change them, under `compile` too.

    Args:
        num_envs, seed, device: `make_env` gives these to a subclass that names them.
        agents: the number of slots, or their names.
        observation: one agent's space, or the length of its float vector.
        action: one agent's space, or the number of its choices.
        group: the group's name.

    Attributes:
        team_shape: `(num_envs, slots)`.
        reports_success, takes_turns, info_names, position_size: class attributes, which say what a
            `View` holds. If the observation holds the position, set `position_start` instead.

    Examples:
        >>> from tdmarl import make_env
        >>> class Count(Task):
        ...     def __init__(self, num_envs, seed, device):
        ...         super().__init__(num_envs, seed, device, agents=2, observation=1, action=2)
        ...     def initial_state(self):
        ...         return {"total": self.zeros(*self.team_shape)}
        ...     def transition(self, state, action):
        ...         state["total"] += action
        ...         return action, False, state["steps"] == 5
        ...     def observe(self, state):
        ...         return state["total"].unsqueeze(-1)
        >>> make_env(Count, num_envs=4).rollout(9).shape
        torch.Size([4, 5])
    """

    reports_success = False
    takes_turns = False
    info_names: Sequence[str] = ()
    position_size = 0

    def __init__(
        self,
        num_envs: int,
        seed: int | None = None,
        device: torch.device | str | None = None,
        *,
        agents: Sequence[str] | int,
        observation: spaces.Box | spaces.Discrete | int,
        action: spaces.Box | spaces.Discrete | spaces.MultiDiscrete | int,
        group: str = "agents",
    ) -> None:
        device = checked_device(device)
        layout = Group(
            [f"agent_{i}" for i in range(agents)] if isinstance(agents, int) else list(agents),
            spaces.Box(-np.inf, np.inf, (observation,))
            if isinstance(observation, int)
            else observation,
            spaces.Discrete(action) if isinstance(action, int) else action,
            info={(name,): () for name in self.info_names},
            flags=_TURN_FLAGS if self.takes_turns else (),
            position=self.position_size,
        )
        root_flags = (keys.SUCCESS,) if self.reports_success else ()
        super().__init__({group: layout}, num_envs, device, root_flags=root_flags)
        self._group, self.team_shape = group, (num_envs, len(layout.agents))
        seen = self.observation_spec[group, keys.OBSERVATION]
        self._seen_shape, self._seen_dtype = seen.shape, seen.dtype
        self.generator = torch.Generator(device)
        self._set_seed(or_random(seed))
        self._state: State = {}
        self._row: Entries = {}
        self._compiled: dict[str, Step] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """Setting a parameter is the same as `set_parameters`."""
        is_number = isinstance(value, int | float | np.number) and name[0] != "_"
        if is_number and name != "is_closed" and "_compiled" in vars(self) and hasattr(self, name):
            self.changed_parameters[name] = value
        super().__setattr__(name, value)

    @abc.abstractmethod
    def initial_state(self) -> State:
        """A first state for every env. `living` (`[B, N]`) says who is there; all by default."""

    @abc.abstractmethod
    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        """Change the entries of `state` to those after `action`. Its `steps` count this one.

        Returns rewards `[B, N]`, and whether each episode is terminated and truncated: `[B]`, or a
        bool for all. An agent whose `living` turns false has terminated.
        """

    @abc.abstractmethod
    def observe(self, state: State) -> View | Tensor:
        """The agents' observations, `[B, N, ...]`; or a `View`, with more."""

    def draw(self, state: dict[str, Any]) -> Any:
        """For videos: an RGB array of one env, whose `state` is given as lists and numbers."""
        raise NotImplementedError

    def uniform(self, *shape: int) -> Tensor:
        """Random floats from 0 to 1."""
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Random whole numbers from 0 to `high - 1`."""
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def one_hot(self, index: Tensor, size: int) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(size, device=self.device)).float()

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.generator.manual_seed(seed)

    def episode_state(self) -> Any:
        return pack((self._state, self._row, self.generator.get_state()))

    def load_episode_state(self, state: Any) -> bool:
        self._state, self._row, stream = unpack(state, self.device)
        restore_generator(self.generator, stream)
        return True

    def render(self) -> np.ndarray:
        """The first env, as an RGB image."""
        state = {key: value[0].tolist() for key, value in self._state.items()}
        image = self.draw(state)
        return image.finish(f"step {state['steps']}") if isinstance(image, Canvas) else image

    def compile_step(self, mode: Mode = True) -> None:
        def step_for(function: Callable[..., Entries]) -> Step:
            return Step(
                lambda state, given, _: (function(given), {}),
                f"task {type(self).__name__!r}",
                compile=mode,
                parts=self._parts,
                exact=True,
                strict=True,
            )

        self._compiled = {f.__name__: step_for(f) for f in (self._begin, self._play)}

    def _parts(self) -> Parts:
        """A task's parameters are its public attributes. Its state is an argument."""
        private = [name for name in vars(self) if name.startswith("_")]
        return Parts(tunable=[self], ignored=[*private, *_NO_PARAMETERS])

    @property
    def compile_fallback(self) -> str | None:
        if not self._compiled:
            return super().compile_fallback
        return next(filter(None, (each.obstacle for each in self._compiled.values())), None)

    def _run(self, function: Callable[..., Entries], given: dict[str, Any]) -> Entries:
        step = self._compiled.get(function.__name__)
        outcome = None if step is None else step.run({}, given)
        return self._keep(function(given) if outcome is None else outcome.state)

    def _keep(self, results: Mapping[Any, Tensor]) -> Entries:
        """Keeps a new state and row, which come as one dict. Returns the row."""
        self._state = {key[1]: value for key, value in results.items() if key[0] == _STATE}
        row = {key: value for key, value in results.items() if key[0] != _STATE}
        self._row = {key: value for key, value in row.items() if key[1:] != (keys.REWARD,)}
        return row

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        if not self._row:
            return self.nest(self._run(self._first, {}))
        return self.nest(self._restarted(to_device(envs, self.device)))

    def _restarted(self, fresh: Tensor) -> Entries:
        return self._run(self._begin, {"fresh": fresh, "before": self._row | _entries(self._state)})

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Where a look at the done flags would be a wait, new episodes are drawn at every step."""
        if reads_are_free(self.device) or self.rollout_obstacle:
            return super().maybe_reset(tensordict)
        return tensordict.update(self.nest(self._restarted(tensordict.get(keys.DONE).reshape(-1))))

    @property
    def rollout_obstacle(self) -> str | None:
        own = [name for name in _BYPASSED if getattr(type(self), name) is not getattr(Task, name)]
        return f"the task has its own {own[0]}" if own else None

    def start_rollout(self, steps: int) -> Rollout | None:
        return None if self.compile_fallback or self.rollout_obstacle else _TaskRollout(self, steps)

    def _first(self, given: object = None) -> Entries:
        nobody = self.zeros(*self.team_shape, dtype=torch.bool)
        no = self.zeros(len(nobody), dtype=torch.bool)
        state = {"living": ~nobody, "steps": no.long(), **self.initial_state()}
        for key, value in state.items():
            self._check("initial_state", repr(key), value, (len(no), *np.shape(value)[1:]))
        return self._output({key: value.clone() for key, value in state.items()}, nobody, no, no)

    def _begin(self, given: dict[str, Any]) -> Entries:
        return with_new_episodes(given["before"], self._first(), given["fresh"])

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict.get(self._group).get(keys.ACTION)
        return self.nest(self._stepped(action))

    def _stepped(self, action: Tensor) -> Entries:
        return self._run(self._play, {"state": self._state, "action": action})

    def _play(self, given: dict[str, Any]) -> Entries:
        state = {key: value.clone() for key, value in given["state"].items()}
        before, state["steps"] = given["state"]["living"], state["steps"] + 1
        reward, *ends = self.transition(state, given["action"].clone())
        self._check("transition", "rewards", reward, self.team_shape)
        no = self.zeros(len(before), dtype=torch.bool)
        entries = self._output(state, before, no | ends[0], no | ends[1])
        reward = blank(reward.float(), entries[self._group, keys.ALIVE]).unsqueeze(-1)
        return entries | {(self._group, keys.REWARD): reward}

    def _output(
        self, state: State, before: Tensor, terminated: Tensor, truncated: Tensor
    ) -> Entries:
        view, now = self.observe(state), state["living"]
        view = view if isinstance(view, View) else View(view)
        self._check("observe", "observations", view.observation, self._seen_shape)
        self._check("transition", "ends", terminated | truncated, self.team_shape[:1])
        agents = life_flags(before, now, terminated, truncated)
        there, done = agents[keys.ALIVE], terminated | truncated
        agents[keys.OBSERVATION] = blank(view.observation.to(self._seen_dtype), there)
        if self.takes_turns:
            self._check("observe", "turns", view.turn, self.team_shape)
            assert view.turn is not None
            agents[keys.MASK] &= view.turn
            agents |= {key: view.turn.clone() for key in _TURN_FLAGS}
        if self.position_size:
            shape = (*self.team_shape, self.position_size)
            self._check("observe", "positions", view.position, shape)
            assert view.position is not None
            agents[keys.POSITION] = blank(view.position.float(), there)
        root: dict[str, Any] = {
            keys.DONE: done,
            keys.TERMINATED: terminated,
            keys.TRUNCATED: truncated,
        }
        if self.reports_success:
            self._check("observe", "a success", view.success, done.shape)
            root[keys.SUCCESS] = view.success
        entries: Entries = {(key,): flag[:, None].clone() for key, flag in root.items()}
        for name in self.info_names:
            if (value := (view.info or {}).get(name)) is None:
                raise UsageError(
                    f"observe gave no info {name!r}; add it, or take it off info_names"
                )
            value = value.float().reshape(len(now), -1).expand(self.team_shape)
            entries[self._group, keys.INFO, name] = blank(value, there)
        return entries | {(self._group, key): x for key, x in agents.items()} | _entries(state)

    def _check(self, method: str, what: str, value: Any, shape: Sequence[int]) -> None:
        if not isinstance(value, Tensor) or value.shape != tuple(shape):
            raise UsageError(
                f"{type(self).__name__}.{method} gave {described(value)} as {what}; return a "
                f"tensor of {list(shape)}, with the envs first"
            )


class _TaskRollout:
    key: Hashable = None
    report: Sequence[tuple[str, ...]] = ()

    def __init__(self, task: Task, steps: int) -> None:
        self._task, self.steps = task, steps
        self.state = dict(sorted((task._row | _entries(task._state)).items()))
        self.data: Entries = {}

    def parts(self) -> Parts:
        return self._task._parts()

    def step(self, state: Entries, row: Entries) -> tuple[Entries, Entries]:
        own = {key[1]: x for key, x in state.items() if key[0] == _STATE}
        after = self._task._play({"state": own, "action": row[self._task._group, keys.ACTION]})
        return after, _without_state(after)

    def reset(self, state: Entries, data: Entries, following: Entries) -> tuple[Entries, Entries]:
        after = self._task._begin({"fresh": following[keys.DONE,].reshape(-1), "before": state})
        return dict(sorted(after.items())), _without_state(after)

    def finish(self, state: Entries | None, report: object) -> None:
        if state is not None:
            self._task._keep(state)


def _without_state(entries: Entries) -> Entries:
    return {key: x for key, x in entries.items() if key[0] != _STATE}


def _entries(state: State) -> Entries:
    return {(_STATE, key): value for key, value in state.items()}


def check_count(name: str, value: Any, low: int) -> None:
    if not isinstance(value, int):
        raise UsageError(f"env option {name} must be a whole number, not {value!r}")
    check_range(name, value, low)
