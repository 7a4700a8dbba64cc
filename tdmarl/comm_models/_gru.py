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
    start = start.reshape(-1, cell.hidden_size)
    with torch.autocast(gates.device.type, enabled=False):
        outputs, before = _Sequence.apply(gates, start, cell.weight_hh, cell.bias_hh, keeps, acts)
    return outputs.view(shape), outputs.detach().where(acts, before).view(shape)


class _Sequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> tuple[Tensor, Tensor]:
        gates, start, weight, bias, keeps, acts = given
        weight = weight.to(gates.dtype)
        outputs, before, own = torch.ops.tdmarl.gru_forward(
            gates, start, weight, keeps, acts, bias[None]
        )
        ctx.save_for_backward(gates, weight, keeps, acts, before, own)
        ctx.mark_non_differentiable(before)
        return outputs, before

    @staticmethod
    def backward(ctx: Any, wanted: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gates, weight, keeps, acts, before, own = ctx.saved_tensors
        (in_r, in_z, in_n), (own_r, own_z, own_n) = gates.chunk(3, -1), own.chunk(3, -1)
        reset, update = (in_r + own_r).sigmoid(), (in_z + own_z).sigmoid()
        new = (in_n + reset * own_n).tanh()
        # The derivatives of an output by the sums within the three gates.
        by_new = (1 - update) * (1 - new * new)
        by_reset = by_new * own_n * reset * (1 - reset)
        by_update = (before - new) * update * (1 - update)
        slopes = torch.cat([by_reset, by_update, by_new * reset], -1).to(weight.dtype)
        total, to_start = torch.ops.tdmarl.gru_backward(wanted, slopes, update, weight, keeps, acts)
        to_own = (slopes.unflatten(-1, (3, -1)) * total[..., None, :]).flatten(-2)
        to_gates = torch.cat([to_own[..., : 2 * total.shape[-1]], by_new * total], -1)
        to_weight = to_own.flatten(0, 1).T.to(weight.dtype) @ before.flatten(0, 1).to(weight.dtype)
        return to_gates, to_start, to_weight, to_own.sum((0, 1)), None, None


def _forward(
    gates: Tensor, state: Tensor, weight: Tensor, keeps: Tensor, acts: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each step's output, the state that it starts from, and that state's part of the gates."""
    width, zero, weight = state.shape[-1], state.new_zeros(()), weight.mT.contiguous()
    outputs, before = (state.new_empty(*gates.shape[:-1], width) for _ in range(2))
    own = state.new_empty(gates.shape)
    parts = (
        *gates.split(2 * width, -1),
        own,
        *own.split(2 * width, -1),
        before,
        outputs,
        keeps,
        acts,
    )
    for in_rz, in_n, mine, own_rz, own_n, old, output, keep, act in _by_step(*parts):
        torch.where(keep, state, zero, out=old)
        torch.add(old.to(weight.dtype) @ weight, bias, out=mine)
        reset, update = (own_rz + in_rz).sigmoid_().chunk(2, -1)
        torch.lerp(torch.addcmul(in_n, reset, own_n).tanh_(), old, update, out=output)
        state = output.where(act, old)
    return outputs, before, own


def _backward(
    wanted: Tensor, slopes: Tensor, update: Tensor, weight: Tensor, keeps: Tensor, acts: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole gradient of each output, through the later steps too; and that of the start."""
    totals = wanted.new_empty(wanted.shape)
    later, acts = torch.zeros_like(totals.select(-3, 0)), acts.to(wanted.dtype)
    parts = wanted, slopes, update, keeps.to(wanted.dtype), acts, 1 - acts, totals
    for own, slope, share, keep, act, waits, total in reversed(_by_step(*parts)):
        torch.addcmul(own, later, act, out=total)
        to_gates = (slope.unflatten(-1, (3, -1)) * total.to(weight.dtype)[..., None, :]).flatten(-2)
        later = later.mul_(waits).addcmul_(total, share).add_(to_gates @ weight).mul_(keep)
    return totals, later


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
_SIX = f"({', '.join(f'Tensor {name}' for name in 'abcdef')})"
_register("gru_forward", f"{_SIX} -> (Tensor, Tensor, Tensor)", _forward)
_register("gru_backward", f"{_SIX} -> (Tensor, Tensor)", _backward)
