"""An env's state as one vector of 32-bit integers.

Each array that passes between JAX and torch costs some time, and a state has dozens. As one
tensor, it is also simple to carry through a graph and to save.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tdmarl.envs._jax.game import Tree


class Packing:
    """For trees with the shapes and dtypes of `example`. No bit is lost."""

    def __init__(self, example: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(example)
        self._words = [jax.eval_shape(_words, x).shape for x in self._leaves]
        self._ends = np.cumsum([math.prod(shape) for shape in self._words])
        self.size = int(self._ends[-1])

    def pack(self, tree: Tree) -> Array:
        pairs = zip(jax.tree.leaves(tree), self._leaves, strict=True)
        typed = (x if _is_key(like) else jnp.asarray(x).astype(like.dtype) for x, like in pairs)
        return jnp.concatenate([_words(x).ravel() for x in typed])

    def unpack(self, vector: Array) -> Tree:
        parts = zip(jnp.split(vector, self._ends[:-1]), self._words, self._leaves, strict=True)
        return self._structure.unflatten(_value(x.reshape(shape), like) for x, shape, like in parts)


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _words(x: Array) -> Array:
    x = jax.random.key_data(x) if _is_key(x) else x
    if x.dtype.itemsize < 4:
        x = x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
    return lax.bitcast_convert_type(x, jnp.int32)


def _value(words: Array, like: Array) -> Array:
    if _is_key(like):
        return jax.random.wrap_key_data(lax.bitcast_convert_type(words, jnp.uint32))
    if like.dtype.itemsize >= 4:
        return lax.bitcast_convert_type(words, like.dtype)
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return (lax.bitcast_convert_type(words, jnp.float32) if is_float else words).astype(like.dtype)
