"""A GRU cell along whole sequences, with agents that start, leave and wait.

Only the products with the state must be made step by step. They are in two operators, one for each
direction, so that a graph doesn't grow with the length of the sequences. All else is done for all
steps at once. In the operators, tensors are `[..., steps, rows, width]`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def gru_sequence(
    cell: nn.GRUCell, inputs: Tensor, start: Tensor, keeps: Tensor, acts: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of `cell` at all steps, and the states that those steps end with.

    Args:
        inputs: `[steps, *rows, width]`. Dimensions of size 1 are broadcast.
        start: `[*rows, width]`, the state before the first step.
        keeps: `[steps, *rows]`. Where this is false, a step starts from zeros.
        acts: likewise. Where this is false, a step gives an output and leaves the state as it is.
    """
    shape, steps = (*keeps.shape, cell.hidden_size), len(keeps)
    gates = F.linear(inputs, cell.weight_ih, cell.bias_ih)  # in bf16, under autocast
    gates = gates.expand(*keeps.shape, -1).reshape(steps, -1, gates.shape[-1])
    keeps, acts = keeps.reshape(steps, -1, 1), acts.reshape(steps, -1, 1)
    start = start.reshape(-1, cell.hidden_size).where(keeps[0], 0)
    # The shares that a step's output and its own start have in the next step's start.
    shares = (torch.cat([acts, ~acts], -1) & keeps.roll(-1, 0)).to(start.dtype)
    with torch.autocast(gates.device.type, enabled=False):
        outputs, before = _Sequence.apply(gates, start, cell.weight_hh, cell.bias_hh, shares)
    return outputs.view(shape), outputs.detach().where(acts, before).view(shape)


class _Sequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> tuple[Tensor, Tensor]:
        gates, start, weight, bias, shares = given
        weight, bias = weight.to(gates.dtype), bias.to(gates.dtype)[None]
        outputs, before, *inner = torch.ops.tdmarl.gru_forward(gates, start, weight, bias, shares)
        ctx.save_for_backward(weight, shares, before, *inner)
        ctx.mark_non_differentiable(before)
        return outputs, before

    @staticmethod
    def backward(ctx: Any, wanted: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weight, shares, before, inner, new = ctx.saved_tensors
        (reset, update, own), new = inner.to(before.dtype).chunk(3, -1), new.to(before.dtype)
        # The derivatives of an output by the sums within the three gates.
        by_new = (1 - update) * (1 - new * new)
        by_reset = by_new * own * reset * (1 - reset)
        by_update = (before - new) * update * (1 - update)
        slopes = torch.cat([x.to(weight.dtype) for x in (by_reset, by_update, by_new * reset)], -1)
        total, to_own, to_start = torch.ops.tdmarl.gru_backward(
            wanted, slopes, inner, weight, shares
        )
        to_gates = torch.cat(
            [to_own[..., : 2 * new.shape[-1]], (by_new * total).to(weight.dtype)], -1
        )
        to_own = to_own.flatten(0, 1)
        to_weight = to_own.T @ before.flatten(0, 1).to(weight.dtype)
        return to_gates, to_start, to_weight, to_own.sum(0, dtype=before.dtype), None


def _forward(
    gates: Tensor, state: Tensor, weight: Tensor, bias: Tensor, shares: Tensor
) -> tuple[Tensor, ...]:
    """Each step's output, the state that it starts from, and what the gradient needs.

    That is the reset gate, the update gate and the state's part of the third; and the candidate.
    """
    width, weight = state.shape[-1], weight.mT.contiguous()
    outputs, before = (state.new_empty(*gates.shape[:-1], width) for _ in range(2))
    inner, news = gates.new_empty(gates.shape), gates.new_empty(outputs.shape)
    steps = _by_step(before, outputs, news, inner, *inner.chunk(3, -1), *shares.chunk(2, -1))
    sums = _by_step(inner[..., : 2 * width], *gates.split(2 * width, -1))
    for step, (both, to_both, to_new) in zip(steps, sums, strict=True):
        old, output, new, mine, reset, update, own, of_output, of_old = step
        torch.add(old.copy_(state).to(weight.dtype) @ weight, bias, out=mine)
        both.add_(to_both).sigmoid_()
        torch.addcmul(to_new, reset, own, out=new).tanh_()
        torch.lerp(new.to(old.dtype), old, update.to(old.dtype), out=output)
        state = (old * of_old).addcmul_(output, of_output)
    return outputs, before, inner, news


def _backward(
    wanted: Tensor, slopes: Tensor, inner: Tensor, weight: Tensor, shares: Tensor
) -> tuple[Tensor, ...]:
    """The whole gradients of the outputs, of the products with the state, and of the start."""
    totals, products = wanted.new_empty(wanted.shape), slopes.new_empty(slopes.shape)
    later, gates = torch.zeros_like(totals.select(-3, 0)), (3, -1)
    steps = _by_step(wanted, slopes, inner.chunk(3, -1)[1], *shares.chunk(2, -1), totals, products)
    for own, slope, update, of_output, of_old, total, product in reversed(steps):
        each = torch.addcmul(own, later, of_output, out=total).to(weight.dtype)[..., None, :]
        torch.mul(slope.unflatten(-1, gates), each, out=product.unflatten(-1, gates))
        later = later.mul_(of_old).addcmul_(total, update).add_(product @ weight)
    return totals, products, later


def _by_step(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(x.unbind(-3) for x in tensors), strict=True))


def _register(name: str, schema: str, function: Callable[..., tuple[Tensor, ...]]) -> None:
    def for_many_runs(info: Any, dims: Any, *given: Tensor) -> tuple[Any, ...]:
        pairs = zip(given, dims, strict=True)
        stacked = [
            x.expand(info.batch_size, *x.shape) if d is None else x.movedim(d, 0) for x, d in pairs
        ]
        results = getattr(torch.ops.tdmarl, name)(*stacked)
        return results, (0,) * len(results)

    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_vmap(f"tdmarl::{name}", for_many_runs, lib=_LIBRARY)


_LIBRARY = torch.library.Library("tdmarl", "FRAGMENT")
_FIVE = f"({', '.join(f'Tensor {name}' for name in 'abcde')})"
_register("gru_forward", f"{_FIVE} -> (Tensor, Tensor, Tensor, Tensor)", _forward)
_register("gru_backward", f"{_FIVE} -> (Tensor, Tensor, Tensor)", _backward)
