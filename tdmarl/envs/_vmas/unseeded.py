"""Calling VMAS with an env's own random stream."""

from collections.abc import Callable
from typing import Any

from vmas.simulator.environment import Environment


def unseeded(method: str) -> Callable[..., Any]:
    """A method of `Environment` without the decorator that swaps in VMAS's shared stream."""
    return getattr(Environment, method).__wrapped__
