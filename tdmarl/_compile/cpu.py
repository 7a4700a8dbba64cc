"""Faster ways to compute a small network's operators on a CPU, put in before it is compiled."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from tdmarl._compile import products

aten = torch.ops.aten

_NARROW, _MANY = 32, 1024
_TALL = 256  # rows, from which the fixed cost of calling one of `products` pays


def tanh(x: Tensor) -> Tensor:
    """Compiled, it takes a fifth of the time of torch's."""
    near = x.float().clamp(-products.TANH_REACH, products.TANH_REACH)
    square = near * near
    above, below = (
        functools.reduce(lambda total, c: total * square + c, each[2:], each[0] * square + each[1])
        for each in (products.TANH_ABOVE, products.TANH_BELOW)
    )
    return (near * above / below).to(x.dtype)


def _is_tall(a: Tensor) -> bool:
    fits = a.is_cpu and a.dtype == torch.float32 and products.suits_this_cpu()
    return fits and len(a) >= _TALL


def mm(a: Tensor, b: Tensor) -> Tensor:
    """Vectors fuse with the operators around them, and BLAS is slow on a narrow result."""
    (rows, inner), columns = a.shape, b.shape[1]
    if inner == 1:
        return a * b
    if columns == 1:
        return (a.float() * b.T.float()).sum(1, keepdim=True).to(a.dtype)
    if _is_tall(b) and a.T.is_contiguous():
        return _weight_and_bias_gradients(a.T, b)[0]
    if rows == 1:
        return (a.T.float() * b.float()).sum(0, keepdim=True).to(a.dtype)
    if _is_tall(a):
        return products.product(a.contiguous(), b, None, None, 0)
    if columns < min(rows, _NARROW):
        return (b.T @ a.T).T.contiguous()
    return a @ b


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The bias fuses with the activation."""
    return mm(a, b) + bias


def _flat(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Inductor vectorises only the last dimension, and inlines a function wherever it is read.

    So a slow function gets one flat loop of its own. `as_strided` makes Inductor store the result.
    """

    def in_one_loop(x: Tensor, *more: Any) -> Tensor:
        if x.numel() < _MANY or x.shape[-1] >= _NARROW:
            return function(x, *more)
        result = function(x.reshape(-1), *more)
        return result.as_strided(result.shape, [1]).view(x.shape)

    return in_one_loop


Replacements = Mapping[object, Callable[..., Tensor]]  # by operator

PRODUCTS: Replacements = {aten.mm.default: mm, aten.addmm.default: addmm}  # vmap can take these
FASTER: Replacements = {
    **PRODUCTS,
    aten.tanh.default: tanh,
    **{x.default: _flat(x.default) for x in (aten.log, aten.softplus)},
}

_ACTIVATIONS: dict[Any, str] = {aten.tanh.default: "tanh", aten.relu.default: "relu"}
_BACKWARD: dict[Any, str] = {
    aten.tanh_backward.default: "tanh_backward",
    aten.threshold_backward.default: "relu_backward",
}


def fuse_layers(module: fx.GraphModule) -> None:
    """Give each tall linear layer one call for its output, and two for its gradients."""
    for node in list(module.graph.nodes):
        if node.target in _ACTIVATIONS and _only_feeds(node, aten.addmm.default):
            _absorb(node, _layer, _ACTIVATIONS[node.target])
        elif node.target in _BACKWARD and _only_feeds(node, aten.mm.default):
            if not any(node.args[2:]):  # the threshold of relu is 0
                _absorb(node, _input_gradient, node.args[1], _BACKWARD[node.target])
        elif node.target is aten.sum.dim_IntList and node.args[1:] == ([0], True):
            _join_gradients(node)
    module.recompile()


def _only_feeds(node: fx.Node, target: object) -> bool:
    """Whether the node's first argument is a plain call of `target` that nothing else reads."""
    source: Any = node.args[0]
    is_plain = source.target is target and not source.kwargs
    return is_plain and len(source.users) == 1 and source not in node.args[1:]


def _absorb(node: fx.Node, function: Callable[..., Tensor], *more: Any) -> None:
    source: Any = node.args[0]
    node.target, node.args = function, (*source.args, *more)
    node.graph.erase_node(source)


def _join_gradients(total: fx.Node) -> None:
    """If `total` sums the rows of `g`, and `g.T @ x` comes before it, one call gives both."""
    outputs: Any = total.args[0]
    for turned in (x for x in outputs.users if x.target is aten.t.default and not total.kwargs):
        for node in turned.users:
            if node.target is aten.mm.default and node.args[0] is turned and node < total:
                with total.graph.inserting_before(node):
                    both = total.graph.call_function(
                        _weight_and_bias_gradients, (outputs, node.args[1])
                    )
                for index, each in enumerate((node, total)):
                    each.target, each.args = operator.getitem, (both, index)
                return


def _layer(bias: Tensor, a: Tensor, b: Tensor, activation: str) -> Tensor:
    if _is_tall(a) and bias.shape == b.shape[1:]:
        return products.product(a.contiguous(), b, bias, None, products.FINISHES.index(activation))
    return getattr(torch.addmm(bias, a, b), activation)()


def _input_gradient(a: Tensor, b: Tensor, saved: Tensor, finish: str) -> Tensor:
    if _is_tall(a) and saved.dtype == a.dtype and saved.shape == (len(a), b.shape[1]):
        return products.product(a.contiguous(), b, None, saved, products.FINISHES.index(finish))
    if finish == "tanh_backward":
        return aten.tanh_backward(a @ b, saved)
    return aten.threshold_backward(a @ b, saved, 0)


def _weight_and_bias_gradients(outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    if not _is_tall(outputs):
        return outputs.T @ inputs, outputs.sum(0, keepdim=True)
    shape = outputs.shape[1], inputs.shape[1]
    both = products.gradients(outputs.contiguous(), inputs.contiguous())
    weight, bias = both.split([shape[0] * shape[1], shape[0]])
    return weight.view(shape), bias[None]
