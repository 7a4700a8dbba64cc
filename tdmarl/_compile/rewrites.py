"""Eager habits that a graph can't have, replaced while the code is traced."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdmarl._compile.branches import removable_body
from tdmarl._compile.masks import Selections
from tdmarl._compile.tracer import Tracer, caller, place
from tdmarl._utils import tree_leaves, without_dispatch_modes

# These read a tensor's values without the dispatcher, where the tracer would see it.
_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Rewrites(TorchFunctionMode):
    """Enter it within `tracer`. Masks get a fixed shape, and branches are removed or guarded.

    If one is entered within another, it takes that one's place for the while.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer, self._selections = tracer, Selections(tracer)
        self._branch: tuple[FrameType, range, Tensor] | None = None

    def __enter__(self) -> "Rewrites":
        self._outer, self._tracer.condition = self._tracer.condition, self._condition
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._tracer.condition = self._outer
        super().__exit__(*exception)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if self._tracer.condition != self._condition:
            return func(*args, **kwargs)
        if name == "__bool__" and args[0].numel() == 1 and args[0] not in self._selections:
            if not self._tracer.is_constant(args[0]) and self._assumes(args[0], caller()):
                return True
        elif name in _READS:
            self._guard(args[0])
            with without_dispatch_modes():
                return self._selections.call(func, args, kwargs)
        elif name in _FROM_LISTS:
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            for tensor in tree_leaves(lists):
                if isinstance(tensor, Tensor):
                    self._guard(tensor)
        return self._selections.call(func, args, kwargs)

    def _guard(self, tensor: Tensor) -> None:
        with without_dispatch_modes():
            values = tensor.detach().clone()
        self._tracer.guard(tensor == torch.ops.aten.lift_fresh(values), place())

    def _assumes(self, test: Tensor, frame: FrameType, call: str | None = None) -> bool:
        """Whether the code may go on as if `test` held."""
        if self._condition() is not None or (body := removable_body(frame, call)) is None:
            return False
        self._branch = frame, body, test.reshape(()).bool().clone()
        return True

    def _condition(self) -> Tensor | None:
        if self._branch is None:
            return None
        owner, body, test = self._branch
        frame: FrameType | None = caller()
        while frame is not None and frame is not owner:
            frame = frame.f_back
        return test if frame is not None and frame.f_lineno in body else None
