"""Sorting a game's agents into groups, and its frames into the entries of those."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from tdmarl import keys
from tdmarl.envs._base import Group
from tdmarl.envs._groups import group_agents
from tdmarl.envs._jax.game import ByAgent, Frame, Game, Tree, example_key, space_like
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._rows import LIVING, TURN
from tdmarl.envs._spaces import Leaf, assemble, leaves
from tdmarl.errors import ContractError, check_choice

Key = tuple[str, ...]


class Layout:
    """Traces one step of `game`, without running it, to see what it gives.

    Attributes:
        groups: the slots and spaces of each group.
        state_space: of the global state, if there is one and it is wanted.
        env_state: the shapes and dtypes of the game's own state.
        action_keys: the entries of a row that `actions` takes, in their order.
    """

    def __init__(self, game: Game, options: EnvOptions) -> None:
        self._game, self._with_masks = game, options.reading.action_mask is not False
        self.env_state, frame = jax.eval_shape(self._first_step, example_key())
        self._with_masks &= frame.masks is not None
        seen = [game.observation_space(i, x) for i, x in enumerate(frame.observations)]
        both = dict(zip(game.agents, zip(seen, game.action_spaces, strict=True), strict=True))
        optional = {*options.optional_info, *((name,) for name in game.info_metrics)}
        chosen = [*options.info, *((name,) for name in (*game.infos, *game.info_metrics))]
        infos = dict(_infos(frame.infos or {}))
        for path in chosen:
            check_choice("info", ".".join(path), [".".join(known) for known in infos])
        self.groups: dict[str, Group] = {}
        self._members: dict[str, list[int]] = {}
        for name, agents in group_agents(both, options.groups, plural=True).items():
            self._members[name] = members = [game.agents.index(agent) for agent in agents]
            self.groups[name] = Group(
                agents,
                *both[agents[0]],
                action_mask=self._mask_shape(members[0]),
                info={path: _of_agent(infos[path], members[0]).shape for path in chosen},
                optional_info=optional,
                position=0 if frame.positions is None else frame.positions.shape[-1],
            )
        has_state = options.with_state and frame.state is not None
        self.state_space = space_like(frame.state) if has_state else None
        self.action_keys = [
            (name, keys.ACTION, *leaf.key)
            for name, own in self.groups.items()
            for leaf in own.action
        ]

    def _first_step(self, key: Array) -> tuple[Tree, Frame]:
        game = self._game
        zeros = [
            assemble(space, {x.path: jnp.zeros(x.space.shape, _dtype(x)) for x in parts})
            for space in game.action_spaces
            for parts in [leaves(space, keys.ACTION)]
        ]
        return game.step(key, game.reset(key)[0], zeros)

    def _mask_shape(self, agent: int) -> tuple[int, ...] | None:
        space = self._game.action_spaces[agent]
        return (int(space.n),) if self._with_masks and isinstance(space, spaces.Discrete) else None

    def actions(self, entries: Sequence[Array], fallbacks: Array) -> list[Tree]:
        """Each agent's action, from the entries `action_keys` of one env."""
        by_key, found = dict(zip(self.action_keys, entries, strict=True)), {}
        for name, group in self.groups.items():
            for slot, agent in enumerate(self._members[name]):
                parts = {
                    leaf.path: by_key[name, keys.ACTION, *leaf.key][slot].astype(_dtype(leaf))
                    for leaf in group.action
                }
                if group.action_mask:
                    parts[()] = jnp.where(fallbacks[agent] < 0, parts[()], fallbacks[agent])
                found[agent] = assemble(group.action_space, parts)
        return [found[agent] for agent in range(len(found))]

    def fallbacks(self, frame: Frame) -> Array:
        """For each agent that doesn't act next, its first legal action. The others get -1."""
        acts = jnp.ones(len(self._game.agents), bool)
        for flags in (frame.living, frame.turn):
            acts = acts if flags is None else acts & jnp.asarray(flags, bool)
        firsts = [0] * len(acts) if frame.masks is None else [x.argmax() for x in frame.masks]
        return jnp.where(acts, -1, jnp.asarray(firsts, jnp.int32))

    def view(self, frame: Frame) -> dict[Key, Array]:
        """The frame as `row_of` takes it, for one env."""
        view: dict[Key, Array] = {
            (keys.TERMINATED,): jnp.asarray(frame.terminated, bool).reshape(()),
            (keys.TRUNCATED,): jnp.asarray(frame.truncated, bool).reshape(()),
        }
        for leaf in [] if self.state_space is None else leaves(self.state_space, keys.STATE):
            view[keys.STATE, *leaf.key] = _read(leaf, frame.state)
        for name, group in self.groups.items():
            entries = self._of_group(frame, group, self._members[name])
            view |= {(name, *key): jnp.stack(values) for key, values in entries}
        return view

    def _of_group(
        self, frame: Frame, group: Group, members: list[int]
    ) -> Iterator[tuple[Key, list[Array]]]:
        def each(values: Any, dtype: type, shape: tuple[int, ...]) -> list[Array]:
            return [jnp.asarray(values[i]).astype(dtype).reshape(shape) for i in members]

        for leaf in group.observation:
            yield (
                (keys.OBSERVATION, *leaf.key),
                [_read(leaf, frame.observations[i]) for i in members],
            )
        everyone = np.ones(len(self._game.agents), bool)
        yield (LIVING,), each(everyone if frame.living is None else frame.living, bool, ())
        if frame.turn is not None:
            yield (TURN,), each(frame.turn, bool, ())
        if frame.rewards is not None:
            yield (keys.REWARD,), each(frame.rewards, np.float32, ())
        for shape in group.mask_shapes.values():
            yield (keys.ACTION_MASK,), each(frame.masks, bool, shape)
        if group.position:
            yield (keys.POSITION,), each(frame.positions, np.float32, (group.position,))
        infos = dict(_infos(frame.infos or {}))
        for path, shape in group.info.items():
            absent = jnp.full(shape, np.nan if path in group.optional_info else 0)
            values = {i: _of_agent(infos.get(path, absent), i) for i in members}
            yield (keys.INFO, *path), each(values, np.float32, shape)


def _dtype(leaf: Leaf) -> np.dtype:
    """That of a row, but with the 32 bits that JAX uses for integers."""
    return np.dtype(np.int32) if leaf.dtype == np.int64 else leaf.dtype


def _read(leaf: Leaf, value: Tree) -> Array:
    array = jnp.asarray(leaf.raw(value))
    if array.size != np.prod(leaf.space.shape):
        raise ContractError(
            f"an observation has the shape {list(array.shape)}, but its space has "
            f"{list(leaf.space.shape)}; make them agree"
        )
    return array.astype(_dtype(leaf)).reshape(leaf.space.shape)


def _infos(infos: Mapping[str, Any], path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in infos.items():
        if isinstance(value, Mapping):
            yield from _infos(value, (*path, str(name)))
        else:
            yield (*path, str(name)), value


def _of_agent(info: Any, agent: int) -> Any:
    return info.values[agent] if isinstance(info, ByAgent) else info
