"""Asking any TorchRL env what tdmarl's own envs say of themselves."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv

from tdmarl.masks import groups_in


def innermost(env: EnvBase) -> EnvBase:
    """The env beneath all transforms."""
    return innermost(env.base_env) if isinstance(env, TransformedEnv) else env


def transforms_of(env: EnvBase) -> list[Transform]:
    """An env's transforms, in the order in which they act on what it gives."""
    if not isinstance(env, TransformedEnv):
        return []
    return [*transforms_of(env.base_env), *_flat(env.transform)]


def _flat(transform: Transform) -> list[Transform]:
    if not isinstance(transform, Compose):
        return [transform]
    return [leaf for part in transform for leaf in _flat(part)]


def attribute_of(env: EnvBase, name: str, default: Any = None) -> Any:
    """An attribute of the env. `SerialEnv` and `ParallelEnv` have one for each copy: the first."""
    if name in getattr(env, "__dict__", ()):
        return vars(env)[name]
    if not isinstance(batch := innermost(env), SerialEnv | ParallelEnv):
        return getattr(env, name, default)
    if isinstance(batch, SerialEnv):
        with contextlib.suppress(AttributeError):
            if batch.is_closed:
                batch.start()
            return getattr(batch, name)[0]
    return default


def group_map_of(env: EnvBase) -> dict[str, list[str]]:
    """The slots' names by group. An env that names none gets numbered ones."""
    if (named := attribute_of(env, "group_map")) is not None:
        return named
    spec = env.observation_spec
    return {g: [f"{g}_{i}" for i in range(spec[g].shape[-1])] for g in groups_in(spec)}


def spec_without(spec: Composite, *names: Any) -> Composite:
    """A copy without these entries, which need not be there."""
    spec = spec.clone()
    for name in names:
        spec.pop(name, None)
    return spec


def close(env: Any) -> None:
    """Close a raw env or a TorchRL env, even if it is closed already."""
    if isinstance(env, EnvBase):
        env.close(raise_if_closed=False)
    elif hasattr(env, "close"):
        env.close()


@contextlib.contextmanager
def closed_on_error(env: Any) -> Iterator[None]:
    """For code that hands an env on to its caller, who can't close one that it never gets."""
    try:
        yield
    except BaseException:
        close(env)
        raise
