"""JaxMARL, Jumanji and pgx envs. This file imports none of them, nor JAX.

Each library's module has a `Game`, which shows one env in a common form. `Batch` vmaps and jits a
game, and `JaxEnv` turns the results into rows.
"""

import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchrl.envs import EnvBase

from tdmarl.envs._options import EnvOptions
from tdmarl.errors import UsageError

# By library, the base classes of its envs, under the names of their modules.
LIBRARIES = {
    "jaxmarl": {
        "jaxmarl.environments.multi_agent_env": "MultiAgentEnv",
        "jaxmarl.wrappers.baselines": "JaxMARLWrapper",
    },
    "jumanji": {"jumanji.env": "Environment"},
    "pgx": {"pgx.core": "Env"},
}


def share_the_gpu() -> None:
    """JAX would otherwise take three quarters of a GPU's memory at its first use."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def is_installed(library: str) -> bool:
    return all(map(importlib.util.find_spec, ("jax", library)))


def _module(library: str) -> ModuleType:
    if not is_installed(library):
        raise UsageError(f"{library} envs need JAX and {library}; pip install 'tdmarl[jax]'")
    # As JaxMARL is imported, it puts the process's first streams back in place, and then prints.
    streams = {name: vars(sys)[name] for name in ("stdout", "stderr", "__stdout__")}
    vars(sys).update(dict.fromkeys(("stdout", "__stdout__"), io.StringIO()))
    try:
        return importlib.import_module(f"{__name__}.{library}")
    finally:
        vars(sys).update(streams)


def names(library: str) -> list[str]:
    """The sources of a library's multi-agent envs."""
    return [f"{library}/{name}" for name in _module(library).names()]


def factory(source: str) -> Callable[..., Any]:
    """The function that builds the raw env `LIBRARY/NAME`."""
    library, _, name = source.partition("/")
    return _module(library).factory(name)


def library_of(env: object) -> str | None:
    """The library whose API an env or its class has."""
    kind = env if isinstance(env, type) else type(env)
    for library, bases in LIBRARIES.items():
        if any(
            issubclass(kind, getattr(sys.modules.get(x), name, ())) for x, name in bases.items()
        ):
            return library
    return None


def adapt(
    raw: object, another: Callable[..., object], options: EnvOptions, recipe: object
) -> EnvBase:
    """A batch of `raw`. `another` makes that env again, with some other options.

    `recipe` is the env's name and options, if it is one that a library ships.
    """
    from tdmarl.envs._jax.adapter import jax_env

    game = _module(str(library_of(raw))).game
    return jax_env(game(raw), lambda changes: game(another(**changes)), options, recipe)
