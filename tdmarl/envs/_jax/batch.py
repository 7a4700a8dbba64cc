"""A batch of a game, as two jitted functions of torch tensors."""

from collections.abc import Callable, Sequence

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from tdmarl._compile import Foreign
from tdmarl.envs._base import Entries
from tdmarl.envs._jax.game import Frame, Game, Tree, example_key
from tdmarl.envs._jax.layout import Key, Layout
from tdmarl.envs._jax.packing import Packing
from tdmarl.envs._options import EnvOptions
from tdmarl.errors import UsageError

View = dict[Key, Array]

_RESETS_AT_ONCE = 1 / 8  # as a share of the envs
_LATEST: dict[bytes, "Batch"] = {}


class Batch:
    """Steps and resets any number of copies of `game`. It keeps no state itself.

    The state is a tensor with a row for each env, which holds that env's random key too. So what
    an env does depends on neither the other envs nor their number. Tensors and arrays share their
    memory, through DLPack.
    """

    def __init__(self, game: Game, options: EnvOptions) -> None:
        _check_device(options.device)
        self.game, self.layout, self._device = game, Layout(game, options), options.device
        fallbacks = jax.ShapeDtypeStruct((len(game.agents),), np.int32)
        self._packing = Packing((example_key(), fallbacks, self.layout.env_state))
        self._step, self._reset = _Jitted(self._step_all), _Jitted(self._reset_some)
        self.key = self._step.call.number

    def seeded(self, seed: int, count: int) -> Tensor:
        """A state that is yet to be reset, in which env `i` has the key `PRNGKey(seed + i)`."""
        state = np.zeros((count, self._packing.size), np.uint32)
        state[:, 1] = (seed + np.arange(count)) % 2**32
        return torch.from_numpy(state.view(np.int32)).to(self._device)

    def step(self, state: Tensor, row: Entries) -> tuple[Tensor, Entries]:
        """The state and the view after the actions of `row`."""
        actions = (row[key] for key in self.layout.action_keys)
        return self._step(state, *(x.int() if x.dtype == torch.int64 else x for x in actions))

    def reset(self, state: Tensor, fresh: Tensor) -> tuple[Tensor, Entries]:
        """The state with new episodes in the `fresh` envs. The view of the others is zeros."""
        return self._reset(state, fresh)

    def draw(self, state: Tensor) -> np.ndarray:
        """An image of the first env."""
        return self.game.draw(self._packing.unpack(jnp.asarray(state[0].numpy(force=True)))[2])

    def _packed(self, key: Array, state: Tree, frame: Frame) -> tuple[Array, View]:
        vector = self._packing.pack((key, self.layout.fallbacks(frame), state))
        return vector, self.layout.view(frame)

    def _step_all(self, states: Array, *actions: Array) -> tuple[Array, View]:
        def step(vector: Array, *entries: Array) -> tuple[Array, View]:
            key, fallbacks, state = self._packing.unpack(vector)
            key, use = jax.random.split(key)
            return self._packed(
                key, *self.game.step(use, state, self.layout.actions(entries, fallbacks))
            )

        return jax.vmap(step)(states, *actions)

    def _reset_some(self, states: Array, fresh: Array) -> tuple[Array, View]:
        """Few envs end at most steps, so this resets some at a time until none is left."""
        count = len(states)

        def reset(vector: Array) -> tuple[Array, View]:
            key, use = jax.random.split(self._packing.unpack(vector)[0])
            return self._packed(key, *self.game.reset(use))

        def reset_next(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
            left, results = carry
            (envs,) = jnp.nonzero(left, size=max(1, int(count * _RESETS_AT_ONCE)), fill_value=count)
            new = jax.vmap(reset)(states.at[envs].get(mode="clip"))
            results = jax.tree.map(lambda x, y: x.at[envs].set(y, mode="drop"), results, new)
            return left.at[envs].set(False, mode="drop"), results

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(reset), states)[1])
        return lax.while_loop(lambda x: x[0].any(), reset_next, (fresh, (states, blank)))[1]


def shared_batch(game: Game, options: EnvOptions, recipe: object) -> Batch:
    """The latest batch again, if it has the same `recipe`, so that JAX needn't compile it anew."""
    if recipe is None:
        return Batch(game, options)
    read = options.device, options.groups, options.info, options.info_metrics, options.with_state
    if (key := cloudpickle.dumps((recipe, read, options.reading))) not in _LATEST:
        _LATEST.clear()
        _LATEST[key] = Batch(game, options)
    return _LATEST[key]


class _Jitted:
    """A function from arrays to a state and a view, for tensors."""

    def __init__(self, function: Callable[..., tuple[Array, View]]) -> None:
        names: list[Key] = []

        @jax.jit
        def flat(*arrays: Array) -> list[Array]:
            state, view = function(*arrays)
            names[:] = view
            return [state, *view.values()]

        def call(inputs: Sequence[Tensor]) -> list[Tensor]:
            arrays = [jax.dlpack.from_dlpack(x.detach().contiguous()) for x in inputs]
            return [torch.from_dlpack(x) for x in flat(*arrays)]

        self.call, self._names = Foreign(call), names

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, Entries]:
        state, *values = self.call(inputs)
        entries = (x.long() if x.dtype == torch.int32 else x for x in values)
        return state, dict(zip(self._names, entries, strict=True))


def _check_device(device: torch.device) -> None:
    try:
        jax.devices(device.type)
    except RuntimeError as error:
        raise UsageError(
            f"this JAX can't run on {device}; install a CUDA build of it, as with "
            "pip install 'jax[cuda13]', or set device to cpu"
        ) from error
