"""CUDA graphs for a machine that has none, with the `interpreted` fixture.

As on a GPU, a capture changes no value and may read none, and a replay runs no Python of the
captured code: only its operators, on the same memory.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tdmarl._compile import cuda
from tdmarl._compile.tracer import targets_of
from tdmarl._utils import reads, storage_of


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default):
            raise RuntimeError(f"operation not permitted when stream is capturing\n{func}")
        self.undo += [(x, x.clone()) for x in targets_of(func, args, kwargs or {})]
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            self.calls.append((func, args, kwargs or {}, result))
        return result


def use(monkeypatch):
    """Returns a list that gets, at each replay, its number of operators."""
    replays = []

    def capture(work, device):
        try:
            with Recording() as recording:
                results = work()
        finally:
            for tensor, before in reversed(recording.undo):
                tensor.data.copy_(before)

        def replay():
            replays.append(len(recording.calls))
            for func, args, kwargs, result in recording.calls:
                pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
                for kept, new in pairs:
                    if isinstance(kept, torch.Tensor) and storage_of(kept) != storage_of(new):
                        kept.data.copy_(new)

        return results, replay

    monkeypatch.setattr(reads, "_FREE", ())
    monkeypatch.setattr(cuda, "_DEVICES", ("cpu",))
    monkeypatch.setattr(cuda, "_capture", capture)
    monkeypatch.setattr(cuda, "_side_stream", lambda device: contextlib.nullcontext())
    return replays
