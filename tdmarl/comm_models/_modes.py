"""Layers that behave differently in training: dropout, batch norm and noisy channels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tdmarl import _pooling as pooling
from tdmarl._utils import is_batch_norm
from tdmarl.masks import blank

_executions: list[None] = []


@contextlib.contextmanager
def executing() -> Iterator[None]:
    """Within this, channels send what they would on a robot, even if actions are sampled."""
    _executions.append(None)
    try:
        yield
    finally:
        _executions.pop()


def is_executing() -> bool:
    return len(_executions) > 0


def without_dropout(root: nn.Module) -> None:
    """Keep `root` in evaluation mode for good, so that a second pass repeats the first."""
    for module in root.modules():
        if is_recurrent := isinstance(module, nn.RNNBase):  # cuDNN has no gradient in that mode
            module.dropout = 0.0
        _keep_mode(module, is_recurrent)


def with_running_statistics(root: nn.Module) -> None:
    """Make the batch norms in `root` use their running statistics, which `learn_norms` updates."""
    for module in filter(is_batch_norm, root.modules()):
        _keep_mode(module, False)


def _keep_mode(module: nn.Module, mode: bool) -> None:
    vars(module)["train"] = functools.partial(_train, module, mode)
    module.training = mode


def _train(module: nn.Module, kept: bool, mode: bool = True) -> nn.Module:
    return type(module).train(module, kept)


def kept_norms(root: nn.Module) -> list[Any]:
    """The batch norms that `with_running_statistics` has seen to."""
    return [x for x in root.modules() if is_batch_norm(x) and "train" in vars(x)]


@torch.no_grad()
def learn_norms(root: nn.Module, run: Callable[[], object], there: Tensor | None) -> None:
    """Update the batch norms in `root` with their inputs during `run`, without empty slots."""
    if not (norms := [x for x in kept_norms(root) if x.track_running_stats]):
        return
    with contextlib.ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(functools.partial(_learn, there)))
        run()


def _learn(there: Tensor | None, norm: Any, inputs: tuple[Tensor, ...]) -> None:
    values = inputs[0].movedim(1, -1).reshape(-1, norm.num_features).double()
    mask = values.new_ones(len(values), dtype=torch.bool)
    if there is not None and len(values) % there.numel() == 0:
        mask = there.flatten().repeat_interleave(len(values) // there.numel())
    powers = torch.stack([blank(values**power, mask).sum(0) for power in range(3)])
    count, total, squares = pooling.pooled(powers)
    mean = total / count.clamp(min=1)
    variance = (squares - mean * total) / (count - 1).clamp(min=1)
    # The first batches count alike, so that the initial values of 0 and 1 leave no trace.
    norm.num_batches_tracked += count[0] > 1
    share = (1 / norm.num_batches_tracked.clamp(min=1)).clamp(min=norm.momentum or 0)
    share = blank(share, count[0] > 1).to(norm.running_mean.dtype)
    norm.running_mean.lerp_(mean.to(share.dtype), share)
    norm.running_var.lerp_(variance.clamp(min=0).to(share.dtype), share)
