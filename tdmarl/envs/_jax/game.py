"""One JAX env, in a form that is the same for all libraries."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces
from jax import Array
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from tdmarl.errors import UsageError, unknown

Tree = Any  # arrays, nested in any containers that JAX knows


class Frame(NamedTuple):
    """What an env shows after a reset or a step. Each sequence has an entry for each agent.

    Attributes:
        observations: arrays, or dicts of them.
        masks: the legal actions, if the env says.
        living: who hasn't left. By default all.
        turn: who acts next. By default all that are living.
        rewards: those of the step.
        terminated, truncated: how the episode ends, if it does.
        state: the global state, if there is one.
        positions: in the env's units, if they are known.
        infos: nested dicts. A leaf is the same for all agents, unless it is a `ByAgent`.
    """

    observations: Sequence[Tree]
    masks: Sequence[Array] | None = None
    living: Sequence[Array] | Array | None = None
    turn: Sequence[Array] | Array | None = None
    rewards: Sequence[Array] | Array | None = None
    terminated: Array | bool = False
    truncated: Array | bool = False
    state: Array | None = None
    positions: Array | None = None
    infos: Mapping[str, Any] | None = None


class ByAgent(NamedTuple):
    """An info that differs from agent to agent."""

    values: Sequence[Array]


class Game(abc.ABC):
    """Pure functions of one env, which `Batch` vmaps.

    Attributes:
        agents: their names.
        action_spaces: in the same order.
        team_reward: each agent gets the team's one reward.
        rewards_leavers: an agent that has left still gets its team's rewards.
        groups_are_rivals: each group is a team of its own.
        infos: the entries of the infos that rows always have.
        info_metrics: those that runs report by default.
        assumed: what was assumed in reading the env, in words.
    """

    agents: list[str]
    action_spaces: list[spaces.Space]
    team_reward = False
    rewards_leavers = False
    groups_are_rivals = False
    infos: Sequence[str] = ()
    info_metrics: Sequence[str] = ()
    assumed: Sequence[str] = ()

    def __init__(self, env: Any) -> None:
        self.env = env

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[Tree, Frame]:
        """The first state of an episode, and what it shows."""

    @abc.abstractmethod
    def step(self, key: Array, state: Tree, actions: Sequence[Tree]) -> tuple[Tree, Frame]:
        """The next state, and what it shows. An episode that ends isn't reset."""

    def observation_space(self, agent: int, example: Tree) -> spaces.Space:
        return space_like(example)

    def draw(self, state: Tree) -> np.ndarray:
        """An RGB image."""
        raise NotImplementedError


def space_like(example: Tree) -> spaces.Space:
    """Flags and bytes stay what they are, and all other numbers are floats without bounds."""
    if isinstance(example, Mapping):
        return spaces.Dict({name: space_like(x) for name, x in example.items()})
    if example.dtype in (bool, np.uint8):
        return spaces.Box(0, 1 if example.dtype == bool else 255, example.shape, example.dtype.type)
    return spaces.Box(-np.inf, np.inf, example.shape)


def example_key() -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2,), np.uint32)


def check_name(library: str, name: str, known: Sequence[str], why_not: str | None) -> None:
    """Refuse a name that isn't `known`. `why_not` is the reason, if the library has such an env."""
    if name in known:
        return
    error = unknown("env", f"{library}/{name}", [f"{library}/{each}" for each in known])
    if why_not is None:
        raise error
    some = ", ".join(f"{library}/{each}" for each in known[:12])
    raise UsageError(f"{library}/{name} {why_not}; use a multi-agent env, such as {some}")


def plotted(plot: Callable[[Axes], object]) -> np.ndarray:
    """What `plot` draws, as an image. No window opens."""
    canvas = FigureCanvasAgg(figure := Figure((5, 5)))
    plot(figure.add_subplot())
    canvas.draw()
    return np.array(canvas.buffer_rgba())
