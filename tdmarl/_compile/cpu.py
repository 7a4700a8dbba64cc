"""Faster ways to compute a small network's operators on a CPU, put in while it is traced."""

import functools
from typing import Any

import torch
from torch import Tensor

from tdmarl._utils import TorchDispatchMode

aten = torch.ops.aten

# A minimax fit of tanh(x) / x as a ratio of polynomials in x², within 3e-7 of tanh in fp32.
_ABOVE: Any = (1.520902847e-08, 2.187960008e-05, 3.570692076e-03, 1.344373789e-01, 1.0)
_BELOW: Any = (8.513818541e-07, 3.409804733e-04, 2.616100406e-02, 4.677706574e-01, 1.0)
_REACH = 8.0
_NARROW = 32


def tanh(x: Tensor) -> Tensor:
    """Compiled, it takes a fifth of the time of torch's."""
    near = x.float().clamp(-_REACH, _REACH)
    square = near * near
    above, below = (
        functools.reduce(lambda total, c: total * square + c, each[1:], each[0])
        for each in (_ABOVE, _BELOW)
    )
    return (near * above / below).to(x.dtype)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """BLAS is slow on a result with few columns. Vectors fuse with the operators around them."""
    (rows, inner), columns = a.shape, b.shape[1]
    if inner == 1:
        return a * b
    if columns == 1:
        return (a.float() * b.T.float()).sum(1, keepdim=True).to(a.dtype)
    if columns < min(rows, _NARROW):
        return (b.T @ a.T).T.contiguous()
    return a @ b


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The bias fuses with the activation."""
    return mm(a, b) + bias


_FASTER: dict[Any, Any] = {aten.tanh.default: tanh, aten.mm.default: mm, aten.addmm.default: addmm}


class CpuKernels(TorchDispatchMode):
    """Enter it within a `Tracer`."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _FASTER and not kwargs and args[0].is_cpu and args[0].dtype != torch.float64:
            return _FASTER[func](*args)
        return func(*args, **(kwargs or {}))
