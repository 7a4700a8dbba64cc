"""Calls of code that isn't torch's, such as a JAX env's step, from within a traced function."""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdmarl._utils import is_tracing

_NUMBERS = itertools.count()
_KNOWN: weakref.WeakValueDictionary[int, "Foreign"] = weakref.WeakValueDictionary()


class Foreign:
    """A function from tensors to new tensors, which depends on nothing else and has no effect.

    A graph is cut at each call of it, and the sections before and after are compiled.
    """

    def __init__(self, function: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
        self.function, self.number = function, next(_NUMBERS)
        _KNOWN[self.number] = self

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return FOREIGN(inputs, self.number) if is_tracing() else self.function(inputs)


_LIBRARY = torch.library.Library("tdmarl", "FRAGMENT")
_LIBRARY.define("foreign(Tensor[] inputs, int number) -> Tensor[]")
_LIBRARY.impl("foreign", lambda x, number: _KNOWN[number].function(x), "CompositeExplicitAutograd")
FOREIGN = torch.ops.tdmarl.foreign.default
