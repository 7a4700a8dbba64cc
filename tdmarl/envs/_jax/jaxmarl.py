"""Envs with JaxMARL's API, and what is known of those that it ships."""

import contextlib
import functools
import io
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
from gymnasium import spaces
from jax import Array
from jaxmarl import environments as shipped
from jaxmarl.environments import spaces as jax_spaces
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from tdmarl.envs._groups import kind_of
from tdmarl.envs._jax.game import ByAgent, Frame, Game, Tree, check_name, plotted, space_like
from tdmarl.errors import UsageError, check_choice

_MABRAX = "ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3"
_STORM = shipped.InTheGrid, shipped.InTheGrid_2p, shipped.InTheMatrix
_OVERCOOKED = shipped.Overcooked, shipped.OvercookedV2
_END_BY_TIME = shipped.SimpleMPE, shipped.CoinGame, *_OVERCOOKED, *_STORM
_TEAMS = EnemySMAX, shipped.Hanabi, shipped.SwitchRiddle, shipped.SimpleFacmacMPE, *_OVERCOOKED
_DEFAULTS = {"jaxnav": {"num_agents": 2}}


def _why_not(name: str) -> str | None:
    if name in _MABRAX:
        return "is deprecated by JaxMARL, and isn't supported"
    if name.startswith("JaxRobotarium") and not shipped.SUBMODULE_ENVIRONMENTS:
        return "needs the package jaxrobotarium, which isn't installed"
    if name == "LearnedPolicyEnemySMAX":
        return "needs a Flax policy, so it must be built in a file of your own"
    return None


def names() -> list[str]:
    maps = [f"smax/{name}" for name in MAP_NAME_TO_SCENARIO]
    return [*(name for name in jaxmarl.registered_envs if not _why_not(name)), *maps]


def factory(name: str) -> Callable[..., Any]:
    check_name("jaxmarl", name, names(), _why_not(name))
    if name.startswith("smax/"):
        return functools.partial(
            _raw_env, "HeuristicEnemySMAX", scenario=name.removeprefix("smax/")
        )
    return functools.partial(_raw_env, name, **_DEFAULTS.get(name, {}))


def _raw_env(name: str, /, **options: Any) -> Any:
    """A map of SMAX and a layout of the first Overcooked may be given by their names."""
    tables = {"scenario": MAP_NAME_TO_SCENARIO} if "SMAX" in name else {}
    tables |= {"layout": shipped.overcooked_layouts} if name == "overcooked" else {}
    for option, table in tables.items():
        if isinstance(given := options.get(option), str):
            check_choice(option, given, list(table))
            options[option] = table[given]
    with contextlib.redirect_stdout(io.StringIO()):
        return jaxmarl.make(name, **options)


def game(env: Any) -> Game:
    special: dict[type | tuple[type, ...], type[JaxMarl]] = {
        (EnemySMAX, shipped.SMAX): _Smax,
        shipped.Hanabi: _Hanabi,
        shipped.SimpleMPE: _Mpe,
        _OVERCOOKED: _Overcooked,
        shipped.JaxNav: _JaxNav,
    }
    if not isinstance(env, shipped.MultiAgentEnv):
        raise UsageError(
            f"the source returned a {type(env).__name__}, whose step resets finished envs and "
            "loses their last observation; return the env that it wraps"
        )
    return next((own for kind, own in special.items() if isinstance(env, kind)), JaxMarl)(env)


class JaxMarl(Game):
    """An agent's `done` is its exit, and `done["__all__"]` the episode's end."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        has_scripted_prey = isinstance(env, shipped.SimpleFacmacMPE)
        self._ids = list(env.adversaries if has_scripted_prey else env.agents)
        self.agents = [f"agent_{x}" if str(x).isdigit() else str(x) for x in self._ids]
        self.action_spaces = [_space(env.action_space(agent)) for agent in self._ids]
        self.team_reward = isinstance(env, _TEAMS)
        self._is_shipped = type(env).__module__.startswith("jaxmarl.")
        if not self._is_shipped and not isinstance(env, _END_BY_TIME):
            self.assumed = ['an episode that ends is terminated, unless info["truncated"] is true']

    def observation_space(self, agent: int, example: Tree) -> spaces.Space:
        """Many of JaxMARL's own envs state wrong shapes or bounds, and keep counts in bytes."""
        if not self._is_shipped:
            return _space(self.env.observation_space(self._ids[agent]))
        return space_like(jax.tree.map(lambda x: np.empty(x.shape, np.float32), example))

    def reset(self, key: Array) -> tuple[Tree, Frame]:
        seen, own = self.env.reset(key)
        return (own, jnp.ones(len(self._ids), bool)), self._frame(seen, own)

    def step(self, key: Array, state: Tree, actions: Sequence[Tree]) -> tuple[Tree, Frame]:
        by_id = dict.fromkeys(self.env.agents, actions[0])  # a scripted agent's is ignored
        by_id |= zip(self._ids, actions, strict=True)
        seen, own, rewards, dones, infos = self.env.step_env(key, state[0], by_id)
        over = jnp.asarray(dones["__all__"], bool).reshape(())
        truncated = over & self._is_cut_short(infos)
        left = jnp.asarray([dones.get(agent, False) for agent in self._ids], bool).ravel()
        living = jnp.where(over, state[1], ~left)  # at the end, all are done
        return (own, living), self._frame(seen, own)._replace(
            living=living,
            rewards=self._each(rewards),
            terminated=over & ~truncated,
            truncated=truncated,
            infos=self._infos(infos, own),
        )

    def _each(self, values: Any) -> list[Any]:
        """In the place of a dict by agent, STORM gives arrays with a row for each."""
        if isinstance(values, Mapping) and self._ids[0] in values:
            return [values[agent] for agent in self._ids]
        return [jax.tree.map(operator.itemgetter(i), values) for i in range(len(self._ids))]

    def _frame(self, seen: Any, own: Tree) -> Frame:
        state = seen.get("world_state") if isinstance(seen, Mapping) else None
        return Frame(
            self._each(seen), self._masks(own), state=state, positions=self._positions(own)
        )

    def _masks(self, own: Tree) -> list[Array] | None:
        try:
            return self._each(self.env.get_avail_actions(own))
        except NotImplementedError:
            return None

    def _positions(self, own: Tree) -> Array | None:
        return None

    def _is_cut_short(self, infos: Mapping[str, Any]) -> Array | bool:
        if isinstance(self.env, _END_BY_TIME):
            return True
        return jnp.asarray(jax.tree.leaves(infos.get("truncated", False))).any()

    def _infos(self, infos: Mapping[str, Any], own: Tree) -> dict[str, Any]:
        def read(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return value
            is_by_agent = all(agent in value for agent in self._ids)
            return ByAgent(self._each(value)) if is_by_agent else self._infos(value, own)

        return {name: read(value) for name, value in infos.items()}

    def draw(self, state: Tree) -> np.ndarray:
        with contextlib.redirect_stdout(io.StringIO()):  # some print their state, and give no image
            return np.asarray(self.env.render(state[0]))


class _Smax(JaxMarl):
    """Its time limit is part of the game, so an episode that reaches it is terminated."""

    rewards_leavers = True
    infos = ("won",)

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._has_one_side = isinstance(env, EnemySMAX)
        self.info_metrics = self.infos * self._has_one_side
        self.groups_are_rivals = not self._has_one_side

    def _units(self, own: Tree) -> Tree:
        return own.state if self._has_one_side else own

    def _positions(self, own: Tree) -> Array:
        return self._units(own).unit_positions[: len(self.agents)]

    def _infos(self, infos: Mapping[str, Any], own: Tree) -> dict[str, Any]:
        count = self.env.num_allies
        allies, enemies = (x.any() for x in jnp.split(self._units(own).unit_alive, [count]))
        sides = allies & ~enemies, enemies & ~allies
        return {"won": ByAgent([sides[i >= count] for i in range(len(self.agents))])}

    def draw(self, state: Tree) -> np.ndarray:
        units, env = self._units(state[0]), self.env._env if self._has_one_side else self.env
        shots = dict(zip(env.agents, units.prev_attack_actions, strict=True))
        middle = env.world_steps_per_env_step // 2
        return plotted(lambda axes: env.init_render(axes, (None, units, shots), middle, units.step))


class _Hanabi(JaxMarl):
    """The last action is to pass, which is the only legal one of a player who waits."""

    def _frame(self, seen: Any, own: Tree) -> Frame:
        masks = self._each(self.env.get_legal_moves(own))
        return Frame(self._each(seen), masks, turn=[mask[-1] == 0 for mask in masks])


class _Mpe(JaxMarl):
    def _positions(self, own: Tree) -> Array:
        return own.p_pos[: len(self.agents)]

    def draw(self, state: Tree) -> np.ndarray:
        def plot(axes: Axes) -> None:
            axes.set(xlim=(-2, 2), ylim=(-2, 2))
            for i, (place, size) in enumerate(zip(state[0].p_pos, env.rad, strict=True)):
                colour = f"C{kinds.index(kinds[i])}" if i < len(kinds) else "grey"
                axes.add_patch(Circle(place, float(size), color=colour))

        env, kinds = self.env, list(map(kind_of, self.env.agents))
        return plotted(plot)


class _Overcooked(JaxMarl):
    infos = ("shaped_reward",)

    def _positions(self, own: Tree) -> Array:
        if isinstance(self.env, shipped.OvercookedV2):
            return jnp.stack([own.agents.pos.x, own.agents.pos.y], -1)
        return own.agent_pos

    def draw(self, state: Tree) -> np.ndarray:
        if not isinstance(self.env, shipped.OvercookedV2):
            raise NotImplementedError
        from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

        painter = vars(self).setdefault("_painter", OvercookedV2Visualizer())
        return np.asarray(painter._render_state(state[0], self.env.agent_view_size))


class _JaxNav(JaxMarl):
    def _positions(self, own: Tree) -> Array:
        return own.pos

    def _masks(self, own: Tree) -> None:
        return None  # it gives two ones, whatever its actions are

    def _is_cut_short(self, infos: Mapping[str, Any]) -> Array:
        return infos["TimeO"].any()

    def draw(self, state: Tree) -> np.ndarray:
        return plotted(lambda axes: self.env.init_render(axes, state[0], lidar=False))


def _space(space: Any) -> spaces.Space:
    if isinstance(space, jax_spaces.Discrete):
        return spaces.Discrete(int(space.n))
    if isinstance(space, jax_spaces.MultiDiscrete):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if isinstance(space, jax_spaces.Box):
        shape, dtype = tuple(np.atleast_1d(space.shape).astype(int)), np.dtype(space.dtype)
        low, high = (np.broadcast_to(x, shape).astype(dtype) for x in (space.low, space.high))
        return spaces.Box(low, high, shape, dtype.type)
    if isinstance(space, jax_spaces.Dict):
        return spaces.Dict({name: _space(part) for name, part in space.spaces.items()})
    if isinstance(space, jax_spaces.Tuple):
        return spaces.Tuple(map(_space, space.spaces))
    if isinstance(space, spaces.Space):
        return space
    raise UsageError(
        f"the env has a {type(space).__name__} space; use those of jaxmarl.environments.spaces"
    )
