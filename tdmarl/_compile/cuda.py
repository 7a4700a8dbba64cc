"""Replaying all launches of a function at once, as a CUDA graph."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from tdmarl._compile.speed import no_garbage_collection
from tdmarl._utils import copy_all

Launches = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_DEVICES = ("cuda",)
_MAX_CAPTURES = 16


class Captures:
    """Calls functions from tensors to tensors that have no other effect.

    On a GPU, a function is captured at the first call with its key, and replayed from then on.
    """

    def __init__(self) -> None:
        self._replays: dict[Hashable, Launches] = {}

    def call(
        self, function: Launches, inputs: Sequence[Tensor], key: Hashable, what: str
    ) -> list[Tensor]:
        if key not in self._replays:
            if len(self._replays) == _MAX_CAPTURES or not any(map(_can_replay, inputs)):
                return list(function(inputs))
            try:
                self._replays[key] = _captured(function, inputs)
            except RuntimeError as error:
                outputs, reason = function(inputs), str(error).strip().partition("\n")[0]
                warnings.warn(f"{what} runs without a CUDA graph: {reason}", stacklevel=1)
                self._replays[key] = function
                return list(outputs)
        return list(self._replays[key](inputs))


def _can_replay(tensor: Tensor) -> bool:
    return tensor.device.type in _DEVICES


def _captured(function: Launches, examples: Sequence[Tensor]) -> Launches:
    """The graph has fixed buffers for its inputs and outputs, which are copied at each call."""
    if not all(map(_can_replay, examples)):
        raise RuntimeError("it reads a tensor that is on the CPU")  # whose value would freeze
    buffers, device = [x.detach().clone() for x in examples], examples[0].device
    with _side_stream(device):  # so that all is loaded and tuned before the capture
        function(buffers)
    results, replay = _capture(lambda: [x.contiguous() for x in function(buffers)], device)

    def call(inputs: Sequence[Tensor]) -> list[Tensor]:
        copy_all(buffers, inputs)
        replay()
        copy_all(outputs := [torch.empty_like(x) for x in results], results)
        return outputs

    return call


_stream_of = functools.cache(torch.cuda.Stream)


@contextlib.contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """A capture needs one, and cuBLAS must have made its workspace for it before."""
    with torch.cuda.device(device):
        usual, side = torch.cuda.current_stream(), _stream_of(device)
        side.wait_stream(usual)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            usual.wait_stream(side)


def _capture(
    work: Callable[[], list[Tensor]], device: torch.device
) -> tuple[list[Tensor], Callable[[], None]]:
    """The results' buffers, and a function that fills them. Nothing runs on the device yet."""
    graph, stream = torch.cuda.CUDAGraph(), _stream_of(device)
    # To free a finished run's graphs would void the capture.
    with no_garbage_collection(), _side_stream(device), torch.cuda.graph(graph, stream=stream):
        return work(), graph.replay
