"""The transforms that a saved policy was trained under, as a part of that policy."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn import functional as F
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from tdmarl import keys
from tdmarl._utils import env_state, innermost, load_env_state, transforms_of
from tdmarl.errors import UsageError
from tdmarl.masks import acting, groups_in
from tdmarl.transforms._chain import FLAGS, Chain, Key, State, full_keys
from tdmarl.transforms._normalize import freeze_statistics
from tdmarl.transforms._raw import (
    TAG,
    apply_in_view,
    changes_actions,
    changes_in_view,
    is_of_the_game,
    keeps_the_view,
)
from tdmarl.transforms._reshape import Reshape
from tdmarl.transforms._stand_in import Layout, detached
from tdmarl.transforms._trial import Trial

Places = Sequence[tuple[str, int]]  # for each slot, a group and a slot elsewhere

MEMORY = "transforms"  # the lens's entry among an actor's states
_SEEN = keys.OBSERVATION, keys.ACTION_MASK, keys.CAN_SPEAK, keys.CAN_HEAR


class Sight(NamedTuple):
    """A group's entries as its policy sees them, and what `Lens.act` goes on from."""

    agents: TensorDictBase
    row: TensorDictBase
    state: State


class Lens:
    """Gives a group of any env what its policy saw in training, and turns its actions back.

    It reads `(group, "raw")` where the env keeps that, and else takes the rows to be raw. What the
    transforms know of an episode travels in the rows, with the policy's memory.

    Args:
        env: the env that the policy is to play in. Only its specs and groups are used.
        group: the group that it plays there.
        transforms: those that it was trained under, with frozen statistics.
        saved_group: its group's name in training.
        saved_groups: the agents of each group then.
        tag: an env that has this tag for `keep_raw` has these very transforms.
        is_guest: the policy plays in another's run, whose transforms it must never see through.
    """

    def __init__(
        self,
        env: EnvBase,
        group: str,
        transforms: Sequence[Transform],
        saved_group: str,
        saved_groups: Mapping[str, Sequence[str]],
        tag: str,
        *,
        is_guest: bool,
    ) -> None:
        self.group, self._saved, self._tag = group, saved_group, TAG + tag
        self._given = list(map(detached, transforms))
        self._transforms = [x for x in self._given if not is_of_the_game(x)]
        self.is_empty = all(map(keeps_the_view, self._transforms))
        self.needs_raw = is_guest or not self.is_empty
        self._changes_actions = any(map(changes_actions, self._transforms))
        self._trials: dict[Any, Trial] = {}
        self._seats: dict[str, Places] | None = None
        spec = env.full_action_spec[group]
        self._resting = spec[(0,) * spec.ndim].zero()
        if not self.is_empty:
            self._find_seats(env, saved_groups)

    def _find_seats(self, env: EnvBase, saved: Mapping[str, Sequence[str]]) -> None:
        """If the groups differ from the saved ones, agents are matched by name where possible."""
        layout, groups = Layout.of(innermost(env)), env.group_map
        first = next(i for i, part in enumerate(self._transforms) if not keeps_the_view(part))
        is_late = any(isinstance(part, Reshape) for part in self._transforms[first:])
        here, then = _places(groups), _places(saved)
        are_named = here.keys() == then.keys() == _places(layout.group_map).keys()
        are_named = are_named and all(then[name][0] == self._saved for name in groups[self.group])
        reshapes = [part for part in transforms_of(env) if isinstance(part, Reshape)]
        self._final = Layout.of(layout.under(reshapes))
        if are_named and (is_late or here != then):
            self._layout = layout
            self._seats = {g: [here[name] for name in x] for g, x in layout.group_map.items()}
            self._in_saved = [then[name] for name in groups[self.group]]
            self._in_base = [_places(layout.group_map)[name] for name in groups[self.group]]
            return
        self._layout = self._final
        self._transforms = [x for x in self._transforms if not isinstance(x, Reshape)]
        self._names = {g: g for g in groups if g != self.group} | {self._saved: self.group}
        self._is_unfit = is_late

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trials": {}, "_chain": None}

    def statistics(self) -> dict[str, Any]:
        """The `states` of the transforms that have any, and the `changes` that hooks made."""
        states = [state for state in map(env_state, self._given) if state]
        return {"states": states, "changes": changes_in_view(self._given)}

    def load_statistics(self, saved: Mapping[str, Any]) -> None:
        """Take `statistics`, and freeze them. The state of an env without transforms is ignored."""
        apply_in_view(self._given, saved["changes"])
        states = saved["states"]
        owners = [(part, own.keys()) for part in self._given if (own := env_state(part))]
        states = states[len(states) - len(owners) :]
        if [names for _, names in owners] != [state.keys() for state in states]:
            raise UsageError(
                f"the transforms of the policy of group {self.group!r} don't fit their saved "
                "statistics; keep their code as it was in training"
            )
        for (part, _), state in zip(owners, states, strict=True):
            load_env_state(part, state, episodes=False)
        freeze_statistics(self._given)
        self._trials.clear()

    def specs(self) -> tuple[Any, Composite]:
        """The specs of the group's action and of its other entries, under the transforms."""
        env = self._layout_for({}).under(self._transforms)
        action, seen = (
            x[0][self._saved] for x in (env.full_action_spec, env.full_observation_spec)
        )
        if self._seats is not None:
            action, seen = (x[[slot for _, slot in self._in_saved]] for x in (action, seen))
        return action[keys.ACTION], seen

    def _layout_for(self, slots: Mapping[str, int]) -> Layout:
        if self._seats is not None:
            return self._layout
        if self._is_unfit:
            raise UsageError(
                f"the transforms of group {self.group!r} change the groups after the observations, "
                "and its agents aren't those of this env; train with the transform that changes "
                "the groups first"
            )
        sizes = {g: slots.get(g, len(x)) for g, x in self._layout.group_map.items()}
        return self._layout.with_groups({new: (g, sizes[g]) for new, g in self._names.items()})

    def _trial(self, slots: Mapping[str, int], entries: Collection[str]) -> Trial:
        """For groups of these sizes. The policy reads `entries` besides the usual ones."""
        if (key := (*sorted(slots.items()), *sorted(entries))) not in self._trials:
            self._trials[key] = Trial(self._layout_for(slots), self._transforms, {*_SEEN, *entries})
        return self._trials[key]

    def applies_to(self, agents: TensorDictBase) -> bool:
        """Whether the policy must not take these entries as they are."""
        names = set(agents.get(keys.RAW).keys()) if keys.RAW in agents else set()
        is_anothers = any(name.startswith(TAG) for name in names)
        if self._tag in names or (self.is_empty and not names):
            return False
        return self.needs_raw or is_anothers

    def inputs(self, row: TensorDictBase, entries: Collection[str]) -> list[Key]:
        """The raw entries that the transforms read, by their keys in `row`."""
        if self.is_empty:
            return []
        found = []
        for first, *rest in self._trial(_sizes(row), entries).chain.inputs:
            if not rest or first not in self._sources():
                found.append((first, *rest))
            found += [(group, *rest) for group in self._sources().get(first, ())]
        return found

    def _sources(self) -> dict[str, set[str]]:
        if self._seats is None:
            return {new: {group} for new, group in self._names.items()}
        return {new: {group for group, _ in places} for new, places in self._seats.items()}

    def memory_size(self, slots: int) -> int:
        """After `see`: the numbers that each slot carries from step to step."""
        return -(-sum(x.numel() for x in self._chain.blank_state.values()) // slots)

    def see_alone(
        self, agents: TensorDictBase, memory: Tensor | None, entries: Collection[str]
    ) -> Sight:
        """`see` for one agent, of which `agents` has a copy in each slot."""
        row = TensorDict({self.group: agents.unsqueeze(0)}, [1])
        if not self.is_empty:
            rest = self._final.observation.zero().exclude(self.group).unsqueeze(0)
            rest = rest.to(next(iter(agents.values(True, True))).device)
            trial = self._trial(_sizes(row.update(rest)), entries)
            if trial.mixes_agents:
                raise UsageError(
                    f"the transforms of group {self.group!r} need what other agents observe; run "
                    "the team as a whole"
                )
        return self.see(row, memory, entries)

    def see(self, data: TensorDictBase, memory: Tensor | None, entries: Collection[str]) -> Sight:
        """`data` has any batch shape, and `memory` is `[*B, N, memory_size]`."""
        agents = as_raw(data.get(self.group))
        agents.set(keys.RAW, agents.select(keys.OBSERVATION))
        if self.is_empty:
            return Sight(agents, data, {})
        chain = self._chain = self._chain_for(data, entries)
        raw = self._raw_row(data if data.ndim == 1 else data.reshape(-1), chain)
        like = next(iter(raw.values(True, True)))
        if not torch.compiler.is_exporting():
            chain.prepare(len(raw), like.device)
        with torch.autocast(like.device.type, enabled=False):
            row, state = chain.see(raw, _unpacked(chain.blank_state, memory, like))
        seen = row.get(self._saved) if self._seats is None else _seated(row, self._in_saved)
        seen = seen.select(*_SEEN, *entries, strict=False)
        agents.pop(keys.ACTION_MASK, None)
        return Sight(
            agents.update(seen if data.ndim == 1 else seen.reshape(agents.shape)), row, state
        )

    def _chain_for(self, data: TensorDictBase, entries: Collection[str]) -> Chain:
        """While it is exported, the sizes are symbols, and the example's chain serves."""
        if torch.compiler.is_exporting():
            return self._chain
        return self._trial(_sizes(data), entries).chain

    def _raw_row(self, data: TensorDictBase, chain: Chain) -> TensorDictBase:
        data = data.exclude(keys.NEXT).copy()
        teams = {group: as_raw(data.pop(group)) for group in groups_in(data)}
        names = {*FLAGS, *(key[1] for key in chain.inputs if len(key) > 1)}
        teams = {group: agents.select(*names, strict=False) for group, agents in teams.items()}
        if self._seats is None:
            data.update({new: teams[group] for new, group in self._names.items() if group in teams})
        for group, places in (self._seats or {}).items():
            specs = (spec[group] for spec in self._layout[:3] if group in groups_in(spec))
            shapes = {key: x.shape[1:] for spec in specs for key, x in spec.items(True, True)}
            data.set(group, _seated(teams, places, shapes))
        for key in (key for key in chain.inputs if data.get(key, None) is None):
            raise UsageError(
                f"the transforms of the policy read {'.'.join(key)}, which these rows lack; use "
                "the env that load_run gives"
            )
        return data

    def act(self, sight: Sight, agents: TensorDictBase) -> Tensor | None:
        """Write the action of `sight.agents` into `agents`, for the env. Returns the new memory."""
        action, memory = sight.agents.select(keys.ACTION), None
        if self._changes_actions or sight.state:
            action, memory = self._turned_back(sight, agents)
        if agents.get((keys.RAW, keys.FIXED), None) is None:
            agents.update(action)
            return memory
        acts = acting(agents)  # the env has transforms of actions, which this one must get past
        plays = torch.ones_like(agents.get((keys.RAW, keys.FIXED))) if acts is None else acts
        agents.set(keys.RAW, agents.get(keys.RAW).copy().update(action).set(keys.FIXED, plays))
        agents.update(self._resting.to(plays.device).expand(*agents.shape).clone())
        return memory

    def _turned_back(self, sight: Sight, agents: TensorDictBase) -> tuple[TensorDictBase, Any]:
        chain, row = self._chain, sight.row.copy()
        action = sight.agents.select(keys.ACTION)
        flat = action if action.ndim == 2 else action.reshape(-1, action.shape[-1])
        row.update(chain.no_actions(row))
        if self._seats is None:
            row.get(self._saved).update(flat)
        else:
            own = row.get(self._saved).select(keys.ACTION).clone()
            own[:, [slot for _, slot in self._in_saved]] = flat
            row.get(self._saved).update(own)
        row, state = chain.act(row, sight.state)
        teams = {
            group: row.get(group).select(keys.ACTION, strict=False) for group in groups_in(row)
        }
        flat = teams[self._saved] if self._seats is None else _seated(teams, self._in_base)
        action = flat if action.ndim == 2 else flat.reshape(action.shape)
        return action, _packed(chain.blank_state, state, agents.shape) if state else None


def _sizes(row: TensorDictBase) -> dict[str, int]:
    return {group: row.get(group).shape[-1] for group in groups_in(row)}


def _places(groups: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, int]]:
    return {
        name: (group, slot) for group, names in groups.items() for slot, name in enumerate(names)
    }


def as_raw(agents: TensorDictBase) -> TensorDictBase:
    """A group's entries, with the env's own in the place of what transforms have made of them."""
    own = agents.exclude(keys.RAW).copy()
    for key in (keys.OBSERVATION, keys.ACTION_MASK, keys.REWARD):
        if (raw := agents.get((keys.RAW, key), None)) is not None:
            own.set(key, raw)
    return own


def _seated(teams: Any, places: Places, shapes: Mapping[Any, Any] | None = None) -> TensorDictBase:
    """`[envs, slots]` from the slots of others. Entries are padded, or cut to their `shapes`."""
    sources = [full_keys(teams[group]) for group, _ in places]
    entries = {}
    for key in (key for key in sources[0] if all(key in each for each in sources)):
        parts = [each[key][:, slot] for each, (_, slot) in zip(sources, places, strict=True)]
        largest = [max(sizes) for sizes in zip(*(x.shape[1:] for x in parts), strict=True)]
        shape = (shapes or {}).get(key if len(key) > 1 else key[0], largest)
        more = ([n - size for n, size in zip(shape, x.shape[1:], strict=True)] for x in parts)
        ends = ([n for each in reversed(own) for n in (0, each)] for own in more)
        entries[key] = torch.stack(list(map(F.pad, parts, ends)), 1)
    return TensorDict(entries, [parts[0].shape[0], len(places)])


def _packed(like: State, state: State, shape: torch.Size) -> Tensor:
    """The state of each env, spread over the group's slots."""
    flat = torch.cat([state[key].reshape(-1, x.numel()).float() for key, x in like.items()], -1)
    return F.pad(flat, (0, -flat.shape[-1] % shape[-1])).reshape(*shape, -1)


def _unpacked(like: State, memory: Tensor | None, rows: Tensor) -> State:
    sizes = [math.prod(x.shape) for x in like.values()]
    if not sizes:
        return {}
    if memory is None:
        memory = rows.new_zeros(rows.shape[0], 1, sum(sizes), dtype=torch.float32)
    parts = memory.flatten(-2).reshape(rows.shape[0], -1)[:, : sum(sizes)].split(sizes, -1)
    pairs = zip(like.items(), parts, strict=True)
    return {key: part.reshape(-1, *x.shape).to(x.dtype) for (key, x), part in pairs}
