"""Replaying all launches of a compiled graph at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARM_UPS = 2  # for Triton's tuning and cuBLAS's workspace, which can't be captured


class CudaGraph:
    """A pure `kernel` as a CUDA graph. Only the `changing` inputs may be other tensors later."""

    def __init__(
        self, kernel: Callable[..., Sequence[Tensor]], inputs: list[Tensor], changing: list[int]
    ) -> None:
        self._kernel, self._changing = kernel, changing
        self._inputs = [x.clone() if i in changing else x for i, x in enumerate(inputs)]
        self._graph: torch.cuda.CUDAGraph | None = None
        if not all(x.is_cuda for x in inputs):  # a capture would freeze those on the host
            return
        with torch.cuda.device(inputs[0].device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS):
                    kernel(*self._inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._outputs = list(kernel(*self._inputs))

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._graph is None:
            return self._kernel(*inputs)
        _copy([self._inputs[i] for i in self._changing], [inputs[i] for i in self._changing])
        self._graph.replay()
        # The next replay overwrites its outputs.
        outputs = [torch.empty_like(x) for x in self._outputs]
        _copy(outputs, self._outputs)
        return outputs


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One launch for each dtype."""
    for dtype in {x.dtype for x in targets}:
        to, of = ([x for x in side if x.dtype == dtype] for side in (targets, sources))
        torch._foreach_copy_(to, of)
