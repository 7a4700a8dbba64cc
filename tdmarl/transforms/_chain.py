"""Transforms as a function of a raw row and a state, so that they can run within a policy.

TorchRL's transforms keep what they know of an episode in attributes and in the previous row. A
`Plan` names those, and a `Chain` keeps them in its state instead.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.envs import EnvBase, Transform

from tdmarl import keys
from tdmarl._utils import (
    buffers_of,
    own_randomness,
    transforms_of,
    tree_flatten,
    tree_unflatten,
)
from tdmarl.masks import blank, flag, groups_in, living, present
from tdmarl.transforms._base import where
from tdmarl.transforms._stand_in import Layout

Key = tuple[Any, ...]
State = dict[Key, Tensor]  # each `[envs, ...]`

FLAGS = keys.ALIVE, keys.MASK, keys.IS_INIT, keys.TERMINATED, keys.TRUNCATED
_STARTED, _HAD_AGENTS = ("started",), ("had_agents",)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a `Chain` runs, and what it keeps from row to row.

    Attributes:
        used: the numbers of the transforms that run.
        inputs: the raw entries that they need, besides `FLAGS`.
        previous: the entries of the previous row that they need.
        attributes: by transform, module and name, those that follow the episodes: a tree, and its
            leaves, in which the tensors for each env are `None`.
        resets: whether an episode's first row needs `_reset`. If not, there is no state.
    """

    used: Sequence[int]
    inputs: Sequence[Key]
    previous: Sequence[Key]
    attributes: Mapping[Key, tuple[Any, list[Any]]]
    resets: bool


def full_keys(data: TensorDictBase) -> dict[Key, Tensor]:
    items = data.items(True, True)
    return {(k,) if isinstance(k, str) else k: x for k, x in items if isinstance(x, Tensor)}


class Chain:
    """Runs copies of `transforms` on rows of `layout`, by the plan that a `Trial` gives it.

    Attributes:
        blank_state: the state of one env before its first row; empty if there is none.
        env: the stand-in env that holds the copies in use.
    """

    def __init__(self, layout: Layout, transforms: Sequence[Transform]) -> None:
        self._layout, self._transforms = layout, transforms
        self._envs = functools.lru_cache(4)(self._build)
        self.blank_state: State = {}

    def forget_copies(self) -> None:
        """Make `prepare` copy the transforms again."""
        self._envs.cache_clear()

    def _build(self, envs: int, device: torch.device) -> EnvBase:
        env = self._layout.under(self._transforms, envs, device)
        env.reset()  # which makes lazy buffers
        return env

    def prepare(self, envs: int, device: torch.device) -> None:
        """Choose the copies of the transforms that the next calls use."""
        is_new = (envs, device) != vars(self).get("_size")
        with own_randomness(0) if is_new else contextlib.nullcontext():
            self.env, self._size = self._envs(envs, device), (envs, device)
        self._parts = transforms_of(self.env)

    @property
    def inputs(self) -> Sequence[Key]:
        return self._plan.inputs

    def no_actions(self, row: TensorDictBase) -> dict[Key, Tensor]:
        """Zeros for the actions of all groups in a transformed row."""
        return {
            key: torch.zeros(
                *row[key[0]].shape, *spec.shape[2:], dtype=spec.dtype, device=spec.device
            )
            for key, spec in self.env.full_action_spec.items(True, True)
            if key[0] in groups_in(row)
        }

    def see(self, raw: TensorDictBase, state: State) -> tuple[TensorDictBase, State]:
        """The transformed row, and the state for `act`."""
        plan = self._plan
        flags = [(group, key) for group in groups_in(raw) for key in FLAGS]
        before, raw = (
            raw.select(*flags, strict=False),
            raw.select(*flags, *plan.inputs, strict=False),
        )
        for key in plan.previous:
            before.set(key, state["previous", *key])
        seen, after = self._run("_step", before, raw, state)
        if not plan.resets:
            return seen, state
        everyone = torch.ones(*raw.shape, 1, dtype=torch.bool, device=self._size[1])
        with _AllEnvs(everyone):
            chosen = TensorDict({"_reset": everyone}, raw.shape, self._size[1])
            first, at_start = self._run("_reset", chosen, raw, state)
        teams = [raw.get(group) for group in groups_in(raw)]
        goes_on = torch.cat([blank(~flag(x, keys.IS_INIT), present(x)) for x in teams], -1).any(-1)
        is_fresh = ~state[_STARTED] | (state[_HAD_AGENTS] & ~goes_on)
        stepped = full_keys(seen)
        for key, value in full_keys(first).items():
            seen.set(key, where(is_fresh, value, stepped.get(key, value)))
        state = state | {key: where(is_fresh, at_start[key], x) for key, x in after.items()}
        has_agents = torch.cat([living(x) for x in teams], -1).any(-1)
        return seen, state | {_STARTED: everyone[..., 0], _HAD_AGENTS: has_agents}

    def act(self, row: TensorDictBase, state: State) -> tuple[TensorDictBase, State]:
        """The row with the actions that the env gets, and the state for the next row."""
        self._load(state)
        row = row.copy()
        for number in reversed(self._plan.used):
            row = self._parts[number]._inv_call(row)
        previous = {("previous", *key): row.get(key) for key in self._plan.previous}
        return row, state | self._read() | previous

    def _run(
        self, method: str, before: TensorDictBase, raw: TensorDictBase, state: State
    ) -> tuple[TensorDictBase, State]:
        self._load(state)
        row = raw.clone()
        for number in self._plan.used:
            row = getattr(self._parts[number], method)(before, row)
        return row, self._read()

    def _holder(self, place: Key) -> dict[str, Any]:
        module = self._parts[place[0]].get_submodule(place[1])
        return buffers_of(module) if place[2] in buffers_of(module) else vars(module)

    def _load(self, state: State) -> None:
        for place, (tree, leaves) in self._plan.attributes.items():
            own = [state[*place, i].clone() if x is None else x[0] for i, x in enumerate(leaves)]
            self._holder(place)[place[2]] = tree_unflatten(own, tree)

    def _read(self) -> State:
        return {
            (*place, i): leaf
            for place, (_, leaves) in self._plan.attributes.items()
            for i, leaf in enumerate(tree_flatten(self._holder(place)[place[2]])[0])
            if leaves[i] is None
        }

    def adopt(self, plan: Plan, example: State) -> None:
        """Follow `plan` from now on. `example` has a value of each entry and attribute in it."""
        self._plan, places = plan, [("previous", *key) for key in plan.previous]
        places += [
            (*p, i) for p, (_, xs) in plan.attributes.items() for i, x in enumerate(xs) if not x
        ]
        like = {key: example[key[key[0] == "previous" :]] for key in places}
        like |= dict.fromkeys(
            (_STARTED, _HAD_AGENTS) * plan.resets, torch.zeros(1, dtype=torch.bool)
        )
        self.blank_state = {key: torch.zeros_like(x[0]) for key, x in like.items()}


class _AllEnvs(TorchFunctionMode):
    """Answers whether all envs are reset without a look at the flags, which export can't take."""

    def __init__(self, flags: Tensor) -> None:
        super().__init__()
        self._flags = [flags]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_known = bool(args) and any(args[0] is each for each in self._flags)
        name = getattr(func, "__name__", "")
        if is_known and name == "__bool__":
            return True
        result = func(*args, **(kwargs or {}))
        if is_known and name in ("all", "any", "flatten", "reshape", "squeeze", "view"):
            self._flags.append(result)
        return result
