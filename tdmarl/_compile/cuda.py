"""Replaying all launches of a function at once, as a CUDA graph."""

import contextlib
import contextvars
import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdmarl._compile.rows import leaves
from tdmarl._compile.speed import product_precisions
from tdmarl._utils import foreach_copy_, storage_of, tree_map_only, version_of

Results = Mapping[Any, Tensor]

_DEVICES = ("cuda",)
_MAX_GRAPHS = 16
_IS_WITHIN = contextvars.ContextVar("is_within_a_replayed_function", default=False)


def can_replay(device: torch.device | None) -> bool:
    return device is not None and device.type in _DEVICES


class Replayed:
    """Calls functions from rows to tensors by name. On a GPU, it replays them as CUDA graphs.

    The first call with a key runs the function, so that all within it is compiled and tuned. The
    second captures it, and later ones only replay that. So the function must launch the same work
    whenever its key is the same, and its effects on Python objects don't recur. A `Replayed` within
    it only calls its function.

    The graph has fixed buffers for `rows` and the results, which are copied once for each call.
    Other tensors that the function uses, such as weights, are read and written where they are.
    """

    def __init__(self, what: str) -> None:
        self._what, self._has_failed = what, False
        self._graphs: dict[Hashable, _Graph | None] = {}

    def __call__(
        self,
        function: Callable[[Any], Results],
        rows: Any,
        key: Hashable | None,
        *,
        held: Sequence[Tensor] = (),
        generators: Sequence[torch.Generator] = (),
    ) -> Results:
        """A `key` of `None` runs it without a graph.

        `held` are other tensors that it uses, and `generators` those of its own that it draws from.
        """
        if key is None or self._has_failed or _IS_WITHIN.get():
            return function(rows)
        names, tensors = leaves(rows)
        first: dict[int, int] = {}
        layout = [(x.shape, x.dtype, first.setdefault(id(x), len(first))) for x in tensors]
        key = key, *names, *layout, product_precisions()
        device = next(iter((*tensors, *held))).device
        if key not in self._graphs:
            if len(self._graphs) == _MAX_GRAPHS:
                return function(rows)
            self._graphs[key] = None
            with _within(), _side_stream(device):
                return function(rows)
        if (graph := self._graphs[key]) is None:
            try:
                if not all(can_replay(x.device) for x in (*tensors, *held)):
                    raise RuntimeError("it reads a tensor that is on the CPU")  # which would freeze
                with _within():
                    graph = self._graphs[key] = _Graph(function, rows, device, generators)
            except RuntimeError as error:
                self._has_failed, reason = True, str(error).strip().partition("\n")[0]
                warnings.warn(f"{self._what} runs without a CUDA graph: {reason}", stacklevel=1)
                return function(rows)
        return graph(tensors)


class _Graph:
    """To its caller it is like the function: in which tensors are written, and which are one."""

    def __init__(
        self, function: Any, rows: Any, device: torch.device, generators: Sequence[torch.Generator]
    ) -> None:
        tensors = leaves(rows)[1]
        places = {id(x): i for i, x in enumerate(tensors)}
        buffers = {
            key: tensors[i].detach().clone(memory_format=torch.contiguous_format)
            for key, i in places.items()
        }
        self._inputs, self._places = list(buffers.values()), list(places.values())
        versions = list(map(version_of, self._inputs))
        fixed = tree_map_only(Tensor, lambda x: buffers[id(x)], rows)
        results, self._replay = _capture(lambda: function(fixed), device, generators)
        self._written = [i for i, x in enumerate(self._inputs) if version_of(x) != versions[i]]
        memories = [storage_of(tensors[place]) for place in self._places]
        if any(memories.count(memories[i]) > 1 for i in self._written):
            raise RuntimeError("it writes to a tensor that shares its memory with another")
        inputs = set(map(id, self._inputs))
        self._outputs = list({id(x): x for x in results.values() if id(x) not in inputs}.values())
        numbers = {id(x): i for i, x in enumerate((*self._inputs, *self._outputs))}
        self._results = {name: numbers[id(x)] for name, x in results.items()}

    @torch.no_grad()
    def __call__(self, tensors: list[Tensor]) -> Results:
        given = [tensors[place] for place in self._places]
        _copy(self._inputs, given)
        self._replay()
        outputs = [torch.empty_like(x) for x in self._outputs]  # the next replay overwrites its own
        _copy(
            [*outputs, *(given[i] for i in self._written)],
            [*self._outputs, *(self._inputs[i] for i in self._written)],
        )
        every = given + outputs
        return {name: every[number] for name, number in self._results.items()}


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One launch for each dtype."""
    for dtype in {x.dtype for x in targets}:
        to, of = ([x for x in side if x.dtype == dtype] for side in (targets, sources))
        foreach_copy_(to, of)


@contextlib.contextmanager
def _within() -> Iterator[None]:
    token = _IS_WITHIN.set(True)
    try:
        yield
    finally:
        _IS_WITHIN.reset(token)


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
    work: Callable[[], Results], device: torch.device, generators: Sequence[torch.Generator]
) -> tuple[Results, Callable[[], None]]:
    """The results' buffers, and a function that fills them. Nothing runs on the device yet."""
    graph = torch.cuda.CUDAGraph()
    for generator in generators if torch.__version__ < "2.14" else ():  # later ones find them
        graph.register_generator_state(generator)
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # freeing a finished run's graphs would void the capture
            gc.disable()
            stack.callback(gc.enable)
        with _side_stream(device), torch.cuda.graph(graph, stream=_stream_of(device)):
            return work(), graph.replay
