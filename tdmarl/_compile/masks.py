"""Selections by a mask, as operations of a fixed shape.

`x[mask]` stands for all rows of `x`, and remembers the mask. Whatever is done to it must treat each
row on its own, until `y[mask] = ...` takes the rows that count.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdmarl._compile.tracer import Tracer, Untraceable, place
from tdmarl._utils import tree_leaves

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")
_ELEMENTWISE = {
    *(form + name for name in _ARITHMETIC for form in ("", "i", "r")),
    *("neg", "abs", "square", "sqrt", "exp", "log", "sin", "cos", "tanh", "atan2", "sign"),
    *("clamp", "clip", "minimum", "maximum", "lt", "le", "gt", "ge", "eq", "ne"),
    *("invert", "logical_not", "where", "to", "float", "long", "bool", "clone", "detach"),
    *("zeros_like", "ones_like", "full_like"),
}
_ALONG_A_DIMENSION = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "any", "all"}
_HARMLESS = {"dtype", "device", "ndim", "dim", "is_floating_point"}


class Selections:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._masks = tracer, WeakIdKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._masks

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        name = name.strip("_")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        selected = [x for x in tensors if x in self._masks]
        if name in ("getitem", "setitem") and args[0] not in self._masks:
            mask, *rest = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
            if _is_mask(mask) and mask not in self._masks and all(map(_is_basic, rest)):
                view = args[0][(*[slice(None)] * mask.ndim, *rest)]
                return (
                    self._read(view, mask)
                    if name == "getitem"
                    else self._write(view, mask, args[2])
                )
        if not selected or name in _HARMLESS:
            return func(*args, **kwargs)
        first = selected[0]
        if name in _ELEMENTWISE:
            ndim = max(x.ndim for x in tensors)
            for tensor in tensors:
                self._check_rows(tensor, ndim, self._masks[first])
        elif not (len(tensors) == 1 and _leaves_the_rows(name, first, args, kwargs)):
            raise self._refusal()
        result = func(*args, **kwargs)
        if result is not None:
            self._masks[result] = self._masks[first]
        return result

    def _refusal(self) -> Untraceable:
        return Untraceable(f"a mask at {place()} selects a varying number of values")

    def _check_rows(self, tensor: Tensor, ndim: int, mask: Tensor) -> None:
        """`tensor` has the rows of `mask`, or is the same for each of them."""
        own = self._masks.get(tensor)
        if own is None:
            if tensor.ndim >= ndim and len(tensor) != 1:
                raise self._refusal()
        elif tensor.ndim != ndim or own.shape != mask.shape:
            raise self._refusal()
        elif own is not mask:
            self._tracer.guard(own == mask, place())

    def _read(self, view: Tensor, mask: Tensor) -> Tensor:
        rows = view.flatten(0, mask.ndim - 1).clone()
        self._masks[rows] = mask.clone()
        return rows

    def _write(self, view: Tensor, mask: Tensor, value: Any) -> None:
        if isinstance(value, Tensor):
            self._check_rows(value, view.ndim - mask.ndim + 1, mask)
            value = value.unflatten(0, mask.shape) if value in self._masks else value
        value = torch.as_tensor(value, dtype=view.dtype, device=view.device)
        view.copy_(torch.where(mask[(..., *[None] * (view.ndim - mask.ndim))], value, view))


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0


def _is_basic(index: Any) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


def _leaves_the_rows(
    name: str, rows: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    if name in ("getitem", "setitem"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        used = sum(part is not None and part is not ... for part in index)
        return index[0] == slice(None) or (index[0] is ... and used < rows.ndim)
    by_place = args[1] if len(args) > 1 and "norm" not in name else None
    dim = kwargs.get("dim", by_place)
    if type(dim) is not int or name not in (*_ALONG_A_DIMENSION, "unsqueeze", "squeeze"):
        return False
    return dim % (rows.ndim + (name == "unsqueeze")) != 0
