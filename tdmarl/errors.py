"""Errors that the user can fix."""

import difflib
import math
from collections.abc import Collection

__all__ = ["UsageError", "check_choice", "check_range"]


class UsageError(ValueError):
    """Bad input. The message is one line: the thing, the cause and the way out."""


class ContractError(UsageError):
    """An env broke a promise of its own API."""

    def __str__(self) -> str:
        return f"the env breaks its contract: {self.args[0]}"


def unknown(kind: str, name: object, choices: Collection[str]) -> UsageError:
    """The error for a name that isn't among `choices`, with the nearest one."""
    message = f"unknown {kind} {name!r}"
    if not choices:
        return UsageError(f"{message}; remove it")
    (nearest,) = difflib.get_close_matches(str(name), choices, n=1, cutoff=0)
    message += f"; did you mean {nearest!r}?"
    if 1 < len(choices) <= 8:
        message += f" (choices: {', '.join(choices)})"
    return UsageError(message)


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a `name` that isn't among `choices`. `kind` says what it is, such as "group"."""
    if name not in choices:
        raise unknown(kind, name, choices)


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a number outside `[low, high]`, or one that isn't finite. `None` passes."""
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise UsageError(f"{name} must be {allowed}, not {value}")
