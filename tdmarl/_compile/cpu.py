"""Faster ways to compute a small network's operators on a CPU, put in before it is compiled."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

from tdmarl._utils import onednn_linear

aten = torch.ops.aten

# A minimax fit of tanh(x) / x as a ratio of polynomials in x², within 3e-7 of tanh in fp32.
_ABOVE = (1.520902847e-08, 2.187960008e-05, 3.570692076e-03, 1.344373789e-01, 1.0)
_BELOW = (8.513818541e-07, 3.409804733e-04, 2.616100406e-02, 4.677706574e-01, 1.0)
_REACH = 8.0
_NARROW = 32
_TALL = 1024  # rows, from which oneDNN's fixed cost for each call is small


def tanh(x: Tensor) -> Tensor:
    """Compiled, it takes a fifth of the time of torch's."""
    near = x.float().clamp(-_REACH, _REACH)
    square = near * near
    above, below = (
        functools.reduce(lambda total, c: total * square + c, each[2:], each[0] * square + each[1])
        for each in (_ABOVE, _BELOW)
    )
    return (near * above / below).to(x.dtype)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """Vectors fuse with the operators around them, and BLAS is slow on a result with few columns.

    On some CPUs BLAS leaves AVX-512 unused, and oneDNN is then twice as fast on tall matrices.
    """
    (rows, inner), columns = a.shape, b.shape[1]
    if inner == 1:
        return a * b
    if columns == 1:
        return (a.float() * b.T.float()).sum(1, keepdim=True).to(a.dtype)
    if rows == 1:
        return (a.T.float() * b.float()).sum(0, keepdim=True).to(a.dtype)
    if a.dtype == torch.float32 and _has_onednn():
        if rows >= _TALL:
            return torch.ops.tdmarl.linear(a.contiguous(), b.T.contiguous(), None, "none")
        if inner >= _TALL and rows >= _NARROW:
            return torch.ops.tdmarl.weight_gradient(a.T.contiguous(), b.contiguous())
    if columns < min(rows, _NARROW):
        return (b.T @ a.T).T.contiguous()
    return a @ b


def _weight_gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    """`outputs.T @ inputs`, as that of a 1x1 convolution, which oneDNN reads without a copy."""
    images = (x[None, :, None].permute(0, 3, 1, 2) for x in (outputs, inputs))
    weight = inputs.new_empty(outputs.shape[1], inputs.shape[1], 1, 1)
    geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    return aten.convolution_backward(*images, weight, None, *geometry, [False, True, False])[
        1
    ].flatten(1)


# Inductor calls operators of our own as they are. It would only take oneDNN's for fixed weights.
_LIBRARY = torch.library.Library("tdmarl", "FRAGMENT")
_LIBRARY.define("linear(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor")
_LIBRARY.impl("linear", onednn_linear, "CPU")
_LIBRARY.impl("linear", lambda x, weight, *_: x @ weight.T, "Meta")
_LIBRARY.define("weight_gradient(Tensor outputs, Tensor inputs) -> Tensor")
_LIBRARY.impl("weight_gradient", _weight_gradient, "CPU")
_LIBRARY.impl("weight_gradient", lambda outputs, inputs: outputs.T @ inputs, "Meta")


def fuse_layers(module: fx.GraphModule) -> None:
    """Make each linear layer and its tanh one call of `layer`, if nothing else reads its output."""
    for node in module.graph.find_nodes(op="call_function", target=aten.tanh.default):
        (product,) = node.args
        if product.target is aten.addmm.default and len(product.users) == 1 and not product.kwargs:
            node.target, node.args = _layer, product.args
            module.graph.erase_node(product)
    module.recompile()


def _layer(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """oneDNN takes the tanh while the product is still in the cache."""
    is_tall = a.is_cpu and a.dtype == torch.float32 and len(a) >= _TALL and bias.ndim == 1
    if is_tall and _has_onednn():
        return torch.ops.tdmarl.linear(a.contiguous(), b.T.contiguous(), bias, "tanh")
    return torch.addmm(bias, a, b).tanh()


@functools.cache
def _has_onednn() -> bool:
    return (
        torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The bias fuses with the activation."""
    return mm(a, b) + bias


FASTER: dict[object, Callable[..., Tensor]] = {
    aten.tanh.default: tanh,
    aten.mm.default: mm,
    aten.addmm.default: addmm,
}
