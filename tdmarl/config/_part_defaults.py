"""The meaning of the option `defaults_version`: which default arguments a run's parts get."""

import contextlib
from typing import Any

from torchrl.envs import EnvBase


class PartDefaults:
    """The default arguments of tdmarl's networks and losses, for a run that begins now."""

    attention_heads = 4  # of `comm="attention"`. With two, a crowded team often settles too early.

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """An algorithm and its actor are built within this."""
        return contextlib.nullcontext()

    def channel_arguments(
        self, kind: object, given: dict[str, Any], env: EnvBase, group: str
    ) -> dict[str, Any]:
        """The arguments for a channel of `group`, where `given` is its `comm_kwargs`."""
        return given


# `runs/_migrations.py` adds an entry for each earlier format whose defaults differ.
DEFAULTS_BY_VERSION: dict[int, PartDefaults] = {}


def defaults_of(version: int) -> PartDefaults:
    return DEFAULTS_BY_VERSION.get(version, PartDefaults())
