"""Board and card games with pgx's API."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import imageio.v3 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium import spaces
from jax import Array

from tdmarl.envs._jax.game import Frame, Game, Tree, check_name, example_key
from tdmarl.errors import UsageError


def _why_not(name: str) -> str | None:
    if name == "bridge_bidding":
        return "needs a data set, so it must be built in a file of your own"
    is_single = name == "2048" or name.startswith("minatar-")
    return "has one agent" if is_single and name in pgx.available_envs() else None


def names() -> list[str]:
    return [name for name in pgx.available_envs() if not _why_not(name)]


def factory(name: str) -> Callable[..., Any]:
    check_name("pgx", name, names(), _why_not(name))
    return functools.partial(_raw_env, name)


def _raw_env(name: str, /, **options: Any) -> Any:
    return type(pgx.make(name))(**options) if options else pgx.make(name)


class Pgx(Game):
    """One move is one step. A player who waits keeps the observation of its last turn."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if env.num_players < 2:
            raise UsageError(f"{env.id} has one agent; use a game with several players")
        self.agents = [f"player_{i}" for i in range(env.num_players)]
        (actions,) = jax.eval_shape(env.init, example_key()).legal_action_mask.shape
        self.action_spaces = [spaces.Discrete(actions)] * env.num_players

    def reset(self, key: Array) -> tuple[Tree, Frame]:
        own = self.env.init(key)
        return self._shown(own, jnp.zeros((len(self.agents), *own.observation.shape), bool))

    def step(self, key: Array, state: Tree, actions: Sequence[Tree]) -> tuple[Tree, Frame]:
        own = self.env.step(state[0], jnp.stack(actions)[state[0].current_player], key)
        state, frame = self._shown(own, state[1])
        truncated = own.truncated & ~own.terminated
        return state, frame._replace(
            rewards=own.rewards, terminated=own.terminated, truncated=truncated
        )

    def _shown(self, own: Tree, before: Array) -> tuple[Tree, Frame]:
        turn = jnp.arange(len(self.agents)) == own.current_player
        seen = jnp.where(turn.reshape(-1, *[1] * own.observation.ndim), own.observation, before)
        masks = own.legal_action_mask | ~turn[:, None]
        return (own, seen), Frame(list(seen), list(masks), turn=turn)

    def draw(self, state: Tree) -> np.ndarray:
        import resvg_py

        return imageio.imread(bytes(resvg_py.svg_to_bytes(state[0].to_svg(), background="white")))


game = Pgx
