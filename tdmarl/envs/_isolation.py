"""Keeping the tensors of a user's own TorchRL env apart from the rows."""

import functools
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase


def copying(method: Callable[..., TensorDictBase]) -> Callable[..., TensorDictBase]:
    """An env's step or reset, which gets a copy of its row, and whose result is copied.

    So the env may write into the actions, and may fill the same tensors at each step.
    """

    @functools.wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> TensorDictBase:
        own = (x.clone() if isinstance(x, TensorDictBase) else x for x in arguments)
        return method(*own, **options).clone()

    return wrapped


def isolate(env: EnvBase) -> None:
    """Make an env that is no `TeamEnv` copy as well."""
    for name in ("_step", "_reset"):
        vars(env)[name] = copying(getattr(env, name))
