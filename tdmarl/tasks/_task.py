"""What the tasks share."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._compile import Compiled
from tdmarl._utils import or_random, pack, restore_generator, unpack
from tdmarl.envs import Entries, Group, TeamEnv
from tdmarl.errors import UsageError, check_range
from tdmarl.masks import blank
from tdmarl.tasks._canvas import Canvas

# Tensors with a row per env. `living` (`[B, N]`) and `steps` (`[B]`) are the base class's too.
State = dict[str, Tensor]

_TURN_FLAGS = (keys.CAN_SPEAK, keys.CAN_HEAR)
_STATE = "_state"  # in the place of a group's name


class View(NamedTuple):
    observation: Tensor  # [B, N, F]
    success: Tensor  # [B]: if the episode ended now
    turn: Tensor | None = None  # [B, N]: the only agents that act, speak and hear


class Task(TeamEnv):
    """One group with discrete actions. All state is in tensors."""

    takes_turns = False

    def __init__(
        self,
        group: str,
        slots: list[str] | int,
        features: spaces.Space | int,
        actions: int,
        num_envs: int,
        seed: int | None,
        device: torch.device,
    ) -> None:
        slots = [f"agent_{i}" for i in range(slots)] if isinstance(slots, int) else slots
        seen = spaces.Box(-np.inf, np.inf, (features,)) if isinstance(features, int) else features
        flags = _TURN_FLAGS if self.takes_turns else ()
        layout = Group(slots, seen, spaces.Discrete(actions), flags=flags)
        super().__init__({group: layout}, num_envs, device, root_flags=(keys.SUCCESS,))
        self._group, self._shape = group, (num_envs, len(slots))
        self._generator = torch.Generator(device)
        self._set_seed(or_random(seed))
        self._state: State = {}
        self._row: Entries = {}
        self._compiled: dict[str, Compiled] = {}

    @abc.abstractmethod
    def _start(self) -> State:
        """A first state for every env. Without `living`, all agents are."""

    @abc.abstractmethod
    def _advance(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        """Replace entries of `state`, whose `steps` count this one, by those after `action`.

        Returns rewards `[B, N]`, and whether each episode is terminated and truncated.
        """

    @abc.abstractmethod
    def _view(self, state: State) -> View: ...

    @abc.abstractmethod
    def _draw(self, state: dict[str, Any]) -> Canvas:
        """`state` is that of one env, as lists and numbers."""

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def _integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self._generator, device=self.device)

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _one_hot(self, index: Tensor, size: int) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(size, device=self.device)).float()

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._generator.manual_seed(seed)

    def episode_state(self) -> Any:
        return pack((self._state, self._row, self._generator.get_state()))

    def load_episode_state(self, state: Any) -> bool:
        self._state, self._row, stream = unpack(state, self.device)
        restore_generator(self._generator, stream)
        return True

    def render(self) -> np.ndarray:
        """The first env, as an RGB image."""
        state = {key: value[0].tolist() for key, value in self._state.items()}
        return self._draw(state).finish(f"step {state['steps']}")

    def compile_step(self) -> None:
        name = f"task {type(self).__name__!r}"
        self._compiled = {f.__name__: Compiled(f, name) for f in (self._begin, self._play)}

    @property
    def compile_fallback(self) -> str | None:
        if not self._compiled:
            return super().compile_fallback
        return next(filter(None, (each.obstacle for each in self._compiled.values())), None)

    def _run(self, function: Callable[..., Entries], given: dict[str, Any]) -> Entries:
        """Keeps the new state and row, which the function gives as one dict. Returns the row."""
        if function.__name__ in self._compiled:
            # A curriculum may change public options, such as `add_rate`.
            options = [v for k, v in vars(self).items() if k[0] != "_" and type(v) in (int, float)]
            results = self._compiled[function.__name__](given, *options)
        else:
            results = function(given)
        self._state = {key[1]: value for key, value in results.items() if key[0] == _STATE}
        row = {key: value for key, value in results.items() if key[0] != _STATE}
        self._row = {key: value for key, value in row.items() if key[1:] != (keys.REWARD,)}
        return row

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        if not self._row:
            return self._nest(self._run(self._first, {}))
        fresh = torch.from_numpy(envs).to(self.device, non_blocking=True)
        before = self._row | _entries(self._state)
        return self._nest(self._run(self._begin, {"fresh": fresh, "before": before}))

    def _first(self, given: object = None) -> Entries:
        nobody = self._zeros(*self._shape, dtype=torch.bool)
        no = self._zeros(len(nobody), dtype=torch.bool)
        state = {"living": ~nobody, "steps": no.long(), **self._start()}
        return self._output(state, nobody, no, no)

    def _begin(self, given: dict[str, Any], *options: float) -> Entries:
        return {
            key: new.where(given["fresh"].view(-1, *[1] * (new.ndim - 1)), given["before"][key])
            for key, new in self._first().items()
        }

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict.get(self._group).get(keys.ACTION)
        return self._nest(self._run(self._play, {"state": self._state, "action": action}))

    def _play(self, given: dict[str, Any], *options: float) -> Entries:
        state = dict(given["state"])
        before, state["steps"] = state["living"], state["steps"] + 1
        reward, *ends = self._advance(state, given["action"])
        no = self._zeros(len(before), dtype=torch.bool)
        entries = self._output(state, before, no | ends[0], no | ends[1])
        reward = blank(reward.float(), entries[self._group, keys.ALIVE]).unsqueeze(-1)
        return entries | {(self._group, keys.REWARD): reward}

    def _output(
        self, state: State, before: Tensor, terminated: Tensor, truncated: Tensor
    ) -> Entries:
        view, now = self._view(state), state["living"]
        there, done = before | now, terminated | truncated
        ended = (before & ~now) | (now & terminated[:, None])
        agents = {
            keys.OBSERVATION: blank(view.observation, there),
            keys.ALIVE: there,
            keys.MASK: now & ~done[:, None],
            keys.IS_INIT: (now & ~before)[..., None],
            keys.TERMINATED: ended[..., None],
            keys.TRUNCATED: (now & ~ended & truncated[:, None])[..., None],
        }
        if view.turn is not None:
            agents[keys.MASK] &= view.turn
            agents |= {key: view.turn.clone() for key in _TURN_FLAGS}
        root = {keys.DONE: done, keys.TERMINATED: terminated, keys.TRUNCATED: truncated}
        root[keys.SUCCESS] = view.success
        entries: Entries = {(key,): flag[:, None].clone() for key, flag in root.items()}
        return entries | {(self._group, key): x for key, x in agents.items()} | _entries(state)


def _entries(state: State) -> Entries:
    return {(_STATE, key): value for key, value in state.items()}


def check_count(name: str, value: Any, low: int) -> None:
    if not isinstance(value, int):
        raise UsageError(f"env option {name} must be a whole number, not {value!r}")
    check_range(name, value, low)
