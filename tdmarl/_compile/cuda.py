"""Replaying all launches of a compiled graph at once."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdmarl._utils import foreach_copy_

Kernel = Callable[..., Sequence[Tensor]]

_WARM_UPS = 2  # for Triton's tuning and cuBLAS's workspace, which can't be captured


def captured(kernel: Kernel, inputs: list[Tensor], changing: list[int]) -> Kernel:
    """A pure `kernel` as a CUDA graph; or as it is, with a warning, if it can't be one."""
    try:
        if not all(x.is_cuda for x in inputs):  # a capture would freeze them
            raise RuntimeError("it reads a tensor that is on the CPU")
        return CudaGraph(kernel, inputs, changing)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"a compiled graph runs without a CUDA graph: {reason}", stacklevel=1)
        return kernel


class CudaGraph:
    """Only the `changing` inputs may be other tensors later."""

    def __init__(self, kernel: Kernel, inputs: list[Tensor], changing: list[int]) -> None:
        self._changing = changing
        self._inputs = [x.clone() if i in changing else x for i, x in enumerate(inputs)]
        with torch.cuda.device(inputs[0].device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # Entered here too, since a capture that fails wouldn't go back to the usual stream.
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS):
                    kernel(*self._inputs)
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=stream):
                    self._outputs = list(kernel(*self._inputs))
            torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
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
        foreach_copy_(to, of)
