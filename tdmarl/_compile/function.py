"""Compiling a function of rows."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdmarl._compile.attributes import Attributes, Objects
from tdmarl._compile.cpu import CpuKernels
from tdmarl._compile.program import Program, check_compiler, compiles, warn_once
from tdmarl._compile.rewrites import Rewrites
from tdmarl._compile.rows import leaves
from tdmarl._compile.tracer import Tracer, Untraceable
from tdmarl._utils import tree_map_only

Function = Callable[..., Mapping[Any, Tensor]]

_MAX_GRAPHS = 16


def fall_back(what: str, reason: object) -> None:
    warn_once(f"{what} isn't compiled, and runs eagerly: {reason}")


class _Graph(NamedTuple):
    program: Program
    names: list[Any]  # of its outputs
    attributes: Attributes


class Compiled:
    """`function(rows, *options)`, which gives tensors by name, and leaves `rows` as they are.

    `rows` is a TensorDict or a dict. The function is traced once for each layout of them and each
    value of `options`. Tensors that it finds elsewhere, such as weights, may only change in place.
    It may depend on the attributes of the `tunable` and `watched` objects, as `Attributes` says,
    and on no other Python value that changes.

    Attributes:
        obstacle: why it runs eagerly from now on, if it does.
    """

    def __init__(
        self, function: Function, what: str, *, tunable: Objects = tuple, watched: Objects = tuple
    ) -> None:
        check_compiler()
        self._function, self._what = function, what
        self._tunable, self._watched = tunable, watched
        self._graphs: dict[Hashable, list[_Graph]] = {}
        self.obstacle: str | None = None

    def __call__(self, rows: Any, *options: Hashable) -> Mapping[Any, Tensor]:
        if self.obstacle is None:
            try:
                if (outputs := self._attempt(rows, options)) is not None:
                    return outputs
            except Untraceable as reason:
                self.obstacle, self._graphs = str(reason), {}
                fall_back(self._what, reason)
        return self._function(rows, *options)

    def version(self, *, guards: bool = False) -> Hashable | None:
        """Equal for as long as calls run the same graphs; `None` if a call needs the host.

        It brings the tensors of the tunable attributes up to date, as a call does. With `guards`,
        the caller sees to those.
        """
        graphs = [graph for alike in self._graphs.values() for graph in alike]
        if self.obstacle or any(
            (g.program.has_guards and not guards) or g.program.mixes_devices for g in graphs
        ):
            return None
        return self, *(graph.attributes.changed() for graph in graphs)

    def _attempt(self, rows: Any, options: tuple[Any, ...]) -> Mapping[Any, Tensor] | None:
        names, tensors = leaves(rows)
        alike = self._graphs.setdefault(
            (options, *names, *[(x.shape, x.dtype) for x in tensors]), []
        )
        known = next((graph for graph in alike if not graph.attributes.changed()), None)
        if known is None:
            if sum(map(len, self._graphs.values())) == _MAX_GRAPHS:
                what = alike[-1].attributes.changed() if alike else "its shapes"
                raise Untraceable(f"each change of {what} needs a new graph")
            alike.append(self._trace(rows, options, tensors[0].device))
        program, names, _ = known or alike[-1]
        if (outputs := program(tensors, draw=known is not None)) is not None:
            return dict(zip(names, outputs, strict=True))
        if program.failure:
            raise Untraceable(f"it branches on a tensor's value at {program.failure}")
        return None

    def _trace(self, rows: Any, options: tuple[Any, ...], device: torch.device) -> _Graph:
        own = tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), rows)
        attributes = Attributes(self._tunable(), self._watched(), device)
        kernels = CpuKernels() if compiles() else contextlib.nullcontext()
        try:
            with attributes.recording(), Tracer() as tracer, kernels, Rewrites(tracer):
                outputs = self._function(own.copy(), *options)
        except TypeError as error:
            if not attributes.has_tensors:
                raise
            raise Untraceable(
                f"it fails with tensors for its float attributes ({error})"
            ) from error
        if tracer.written():
            raise Untraceable("it changes a tensor in place")
        program = Program(tracer, leaves(own)[1], list(outputs.values()), fused_products=True)
        return _Graph(program, list(outputs), attributes)
