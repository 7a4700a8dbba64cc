"""Operators for the matrix products of small layers on a CPU, in `products.cpp`.

BLAS libraries are made for large square matrices, and some leave AVX-512 unused on AMD's CPUs.
These operators also apply the activation, or its gradient, while the product is still in the cache.
Their tensors may have one more dimension in front, for the runs of a vectorised program.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tdmarl._compile.tracer import Untraceable
from tdmarl._utils import compile_kernel

# A minimax fit of tanh(x) / x as a ratio of polynomials in x², within 3e-7 of tanh in fp32.
TANH_ABOVE = (1.520902847e-08, 2.187960008e-05, 3.570692076e-03, 1.344373789e-01, 1.0)
TANH_BELOW = (8.513818541e-07, 3.409804733e-04, 2.616100406e-02, 4.677706574e-01, 1.0)
TANH_REACH = 8.0

FINISHES = ("none", "tanh", "relu", "tanh_backward", "relu_backward")
_SHARED = 2**20  # multiplications, from which a second thread gains more than it costs
_MOST_KEPT = 2**22  # elements. Larger results would cost too much memory if all were kept.

# A function for arguments with the same shapes and strides, and the tensor that it writes.
_Planned = tuple[Callable[..., Tensor], Tensor]


@functools.cache
def suits_this_cpu() -> bool:
    """The tiles are sized for the vector registers of x86."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def _kernel() -> Callable[..., None]:
    numbers = {"ABOVE": TANH_ABOVE, "BELOW": TANH_BELOW, "REACH": [TANH_REACH]}
    lines = [f"#define TANH_{name} {', '.join(map(repr, x))}" for name, x in numbers.items()]
    lines.append(Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8"))
    types = [*["const float*"] * 2, *["uintptr_t"] * 2, "float*", *["int64_t"] * 9]
    try:
        return compile_kernel(types, "\n".join(lines))
    except Exception as error:
        raise Untraceable(f"C++ fails to compile ({str(error).strip().splitlines()[0]})") from error


def _sizes(a: Tensor, b: Tensor) -> tuple[int, int, int, int, int]:
    """The runs, the rows, the two widths, and the threads."""
    *front, rows, left = a.shape
    runs, right = front[0] if front else 1, b.shape[-1]
    is_shared = runs * rows * left * max(right, 16) >= _SHARED
    return runs, rows, left, right, torch.get_num_threads() if is_shared else 1


def _plan_product(a: Tensor, b: Tensor, *_: object) -> _Planned:
    """`a @ b + bias`, and then one of `FINISHES`. A backward one reads the `saved` activations."""
    kernel, numbers = _kernel(), (*_sizes(a, b), *(0, *b.stride())[-3:])
    out = _product_like(a, b)

    def run(a: Tensor, b: Tensor, bias: Tensor | None, saved: Tensor | None, finish: int) -> Tensor:
        bias_at = 0 if bias is None else (bias := bias.contiguous()).data_ptr()
        saved_at = 0 if saved is None else (saved := saved.contiguous()).data_ptr()
        kernel(a.contiguous(), b, bias_at, saved_at, out, *numbers, finish)
        return out

    return run, out


def _plan_gradients(outputs: Tensor, inputs: Tensor) -> _Planned:
    """`outputs.T @ inputs`, flattened, and after it the sums of the columns of `outputs`."""
    kernel, numbers = _kernel(), (*_sizes(outputs, inputs), 0, 0, 0, len(FINISHES))
    out = _gradients_like(outputs, inputs)

    def run(outputs: Tensor, inputs: Tensor) -> Tensor:
        kernel(outputs.contiguous(), inputs.contiguous(), 0, 0, out, *numbers)
        return out

    return run, out


def _product_like(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def _gradients_like(outputs: Tensor, inputs: Tensor) -> Tensor:
    return outputs.new_empty(*outputs.shape[:-2], outputs.shape[-1] * (inputs.shape[-1] + 1))


PLANS: dict[str, Callable[..., _Planned]] = {
    "torch.ops.tdmarl.product.default": _plan_product,
    "torch.ops.tdmarl.gradients.default": _plan_gradients,
}


def call_site(name: str) -> Callable[..., Tensor]:
    """An operator of `PLANS`, for one place in a loop. All its calls give the same memory."""
    kept: list[Callable[..., Tensor]] = []

    def call(*arguments: object) -> Tensor:
        if kept:
            return kept[0](*arguments)
        run, out = PLANS[name](*arguments)
        kept.extend([run] if out.numel() <= _MOST_KEPT else [])
        return run(*arguments)

    return call


def _for_runs(operator: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, int]]:
    def stacked(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        def in_front(x: Tensor, dim: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        pairs = zip(arguments, dims, strict=True)
        return operator(*(in_front(x, d) if isinstance(x, Tensor) else x for x, d in pairs)), 0

    return stacked


# Inductor calls operators of our own as they are.
_LIBRARY = torch.library.Library("tdmarl", "FRAGMENT")
_LIBRARY.define("product(Tensor a, Tensor b, Tensor? bias, Tensor? saved, int finish) -> Tensor")
_LIBRARY.impl("product", lambda *x: _plan_product(*x)[0](*x), "CPU")
_LIBRARY.impl("product", _product_like, "Meta")
_LIBRARY.define("gradients(Tensor outputs, Tensor inputs) -> Tensor")
_LIBRARY.impl("gradients", lambda *x: _plan_gradients(*x)[0](*x), "CPU")
_LIBRARY.impl("gradients", _gradients_like, "Meta")
product, gradients = torch.ops.tdmarl.product.default, torch.ops.tdmarl.gradients.default
for _operator in (product, gradients):
    torch.library.register_vmap(_operator, _for_runs(_operator), lib=_LIBRARY)
