"""The little that losses and models need to know about being traced."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

_traces: list[None] = []


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    _traces.append(None)
    try:
        yield
    finally:
        _traces.pop()


def is_tracing() -> bool:
    """Whether this call is recorded to be repeated, so that no shape may depend on a value."""
    return len(_traces) > 0


def is_off(number: float | Tensor) -> bool:
    """Whether a hyper-parameter is 0. A trace gets every other float as a tensor."""
    return not isinstance(number, Tensor) and number == 0
