"""Copies of what an env is given, and of what it gives."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def own_copy(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options that their receiver may change. A handle, such as a socket, stays the same object."""

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except (TypeError, RuntimeError, pickle.PicklingError):
            return own_copy(value) if type(value) is dict else value

    return {name: copied(value) for name, value in options.items()}


def arrays_copied(value: Any) -> Any:
    """`value` with copies of its arrays and containers, which an env may fill again later."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return {key: arrays_copied(item) for key, item in value.items()}
    if isinstance(value, Mapping):  # a defaultdict would make entries on a look-up
        return arrays_copied(dict(value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(arrays_copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(arrays_copied, value))
    return value
