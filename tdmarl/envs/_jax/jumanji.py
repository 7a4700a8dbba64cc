"""Multi-agent envs with Jumanji's API."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jax import Array
from jumanji import environments as shipped
from jumanji import specs
from jumanji.viewer import MatplotlibViewer

from tdmarl._utils import own_randomness
from tdmarl.envs._jax.game import Frame, Game, Tree, check_name
from tdmarl.errors import UsageError

_CLOCKS = "step_count", "step"


class _Known(NamedTuple):
    """What an env's specs don't say.

    Attributes:
        own: the entries of its observation that have a row for each agent.
        positions: from its state to those of the agents.
    """

    own: tuple[str, ...] = ()
    positions: Callable[[Tree], Array] | None = None


_KNOWN = {
    shipped.Cleaner: _Known(positions=lambda state: state.agents_locations),
    shipped.Connector: _Known(positions=lambda state: state.agents.position),
    shipped.LevelBasedForaging: _Known(positions=lambda state: state.agents.position),
    shipped.MMST: _Known(),
    shipped.MultiCVRP: _Known(),
    shipped.RobotWarehouse: _Known(positions=lambda state: jnp.stack(state.agents.position, -1)),
    shipped.SearchAndRescue: _Known(("searcher_views", "positions"), lambda x: x.searchers.pos),
}


def names() -> list[str]:
    """Those of Jumanji's own that have several agents, and all that others have registered."""
    kinds = {kind.__name__ for kind in _KNOWN}
    return sorted(
        name
        for name, spec in jumanji.registration._REGISTRY.items()
        for module, _, kind in [spec.entry_point.partition(":")]
        if kind in kinds or not module.startswith("jumanji.")
    )


def factory(name: str) -> Callable[..., Any]:
    is_single = name in jumanji.registered_environments()
    check_name("jumanji", name, names(), "has one agent" if is_single else None)
    return functools.partial(_raw_env, name)


@own_randomness(0)  # MMST's viewer seeds NumPy's global generator
def _raw_env(name: str, /, **options: Any) -> Any:
    """A `generator` may be given as the arguments of the env's usual one."""
    if isinstance(given := options.get("generator"), Mapping):
        usual = vars(jumanji.make(name))
        kind = type(usual.get("generator") or usual["_generator"])
        try:
            options["generator"] = kind(**given)
        except TypeError as error:
            raise UsageError(f"the generator of {name} can't be built: {error}") from error
    return jumanji.make(name, **options)


class Jumanji(Game):
    """The first dimension of an action counts the agents. A discount of 0 is a termination."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._raw, self._actions = env.unwrapped, env.action_spec
        known = next((x for kind, x in _KNOWN.items() if isinstance(self._raw, kind)), None)
        count = getattr(env, "num_agents", None) if known is None else self._actions.shape[0]
        if count is None or getattr(self._actions, "shape", ())[:1] != (count,):
            raise UsageError(
                f"{type(self._raw).__name__} is read as a single-agent env; give it num_agents, "
                "and an action spec with one row for each agent"
            )
        if any(type(x).__name__.endswith("AutoResetWrapper") for x in _layers(env)):
            raise UsageError(
                "an AutoResetWrapper hides each episode's last state; return the env that it wraps"
            )
        self._known = known or _Known()
        self.agents = [f"agent_{i}" for i in range(count)]
        self.action_spaces = [self._action_space(i) for i in range(count)]
        self.team_reward = env.reward_spec.shape == ()
        if not hasattr(env.observation_spec, "agents_view"):
            self.assumed = ["with no agents_view, each agent sees all entries and its own index"]

    def _action_space(self, agent: int) -> spaces.Space:
        spec = self._actions
        low, high = (np.broadcast_to(x, spec.shape)[agent] for x in (spec.minimum, spec.maximum))
        if jnp.issubdtype(spec.dtype, jnp.floating):
            return spaces.Box(np.float32(low), np.float32(high), spec.shape[1:])
        if low.any():
            raise UsageError(f"the actions of agent {agent} start at {low}; count them from 0")
        if high.ndim:
            return spaces.MultiDiscrete(high + 1)
        mask = getattr(self.env.observation_spec, "action_mask", None)
        # The spec of MultiCVRP allows one action more than it has.
        return spaces.Discrete(mask.shape[-1] if isinstance(mask, specs.Array) else int(high) + 1)

    def reset(self, key: Array) -> tuple[Tree, Frame]:
        state, timestep = self.env.reset(key)
        return state, self._frame(state, timestep)

    def step(self, key: Array, state: Tree, actions: Sequence[Tree]) -> tuple[Tree, Frame]:
        state, timestep = self.env.step(state, jnp.stack(actions).astype(self._actions.dtype))
        count = len(self.agents)
        living = jnp.broadcast_to(timestep.discount != 0, count)
        return state, self._frame(state, timestep)._replace(
            living=living,
            rewards=jnp.broadcast_to(timestep.reward, count),
            terminated=timestep.last() & ~living.any(),
            truncated=timestep.last() & living.any(),
        )

    def _frame(self, state: Tree, timestep: Any) -> Frame:
        entries, count = _entries(timestep.observation), len(self.agents)
        masks, global_state = entries.pop("action_mask", None), entries.pop("global_state", None)
        if "agents_view" in entries:
            seen = list(entries["agents_view"])
        else:
            entries = {name: x for name, x in entries.items() if name not in _CLOCKS}
            seen = [
                {name: x[i] if name in self._known.own else x for name, x in entries.items()}
                | {"agent": jnp.arange(count) == i}
                for i in range(count)
            ]
        has_masks = masks is not None and masks.ndim == 2
        return Frame(
            seen,
            list(masks) if has_masks else None,
            turn=masks.any(-1) if has_masks else None,  # one with no legal action waits
            state=global_state,
            positions=None if self._known.positions is None else self._known.positions(state),
            infos=timestep.extras,
        )

    def draw(self, state: Tree) -> np.ndarray:
        viewers = (x for x in vars(self._raw).values() if isinstance(x, MatplotlibViewer))
        for viewer in viewers:  # which show a window by default
            viewer._display = viewer._display_rgb_array
            viewer._get_fig_ax = functools.partial(type(viewer)._get_fig_ax, viewer, show=False)
            if isinstance(self._raw, shipped.SearchAndRescue):  # whose render drops the image
                return np.array(viewer.render(state))
        return np.array(self.env.render(state))


def _layers(env: Any) -> list[Any]:
    return [env] if env is env.unwrapped else [env, *_layers(env._env)]


def _entries(observation: Any) -> dict[str, Any]:
    """Nested named tuples or data classes, as dicts."""
    named = observation._asdict() if hasattr(observation, "_asdict") else dict(observation)
    return {k: _entries(x) if isinstance(x, tuple | Mapping) else x for k, x in named.items()}


game = Jumanji
