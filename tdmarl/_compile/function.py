"""Compiling a function of rows."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl._compile.program import Program, check_compiler
from tdmarl._compile.tracer import Tracer, Untraceable
from tdmarl._errors import check_choice

Function = Callable[..., Mapping[Any, Tensor]]


def fall_back(what: str, reason: object) -> None:
    warnings.warn(f"{what} isn't compiled, and runs eagerly: {reason}", stacklevel=2)


class Compiled:
    """`function(rows, *options)`, which gives tensors by name, and leaves `rows` as they are.

    It is traced once for each layout of `rows` and each value of `options`, and may depend on no
    other Python value that changes. Tensors that it finds elsewhere, such as weights, may only
    change in place.
    """

    def __init__(self, function: Function, what: str) -> None:
        check_compiler()
        self._function, self._what = function, what
        self._programs: dict[Hashable, tuple[Program, list[Any]]] | None = {}

    def __call__(self, rows: TensorDictBase, *options: Hashable) -> Mapping[Any, Tensor]:
        if self._programs is None:
            return self._function(rows, *options)
        names, tensors = leaves(rows)
        key = options, *names, *[(x.shape, x.dtype) for x in tensors]
        known = key in self._programs
        try:
            if not known:
                self._programs[key] = self._trace(rows, options)
            program, names = self._programs[key]
            outputs = program(tensors, draw=known)
        except Untraceable as reason:
            fall_back(self._what, reason)
            self._programs = outputs = None
        if outputs is None:
            return self._function(rows, *options)
        return dict(zip(names, outputs, strict=True))

    def _trace(self, rows: TensorDictBase, options: tuple[Any, ...]) -> tuple[Program, list[Any]]:
        own = rows.apply(lambda x: x.clone(memory_format=torch.contiguous_format))
        with Tracer() as tracer:
            outputs = self._function(own.copy(), *options)
        if tracer.written():
            raise Untraceable("it changes a tensor in place")
        return Program(tracer, leaves(own)[1], list(outputs.values())), list(outputs)


def leaves(rows: TensorDictBase) -> tuple[list[tuple[str, ...]], list[Tensor]]:
    names, tensors, waiting = [], [], [(tuple[str, ...](), rows)]
    for prefix, entries in waiting:
        for key, value in entries.items():
            if isinstance(value, Tensor):
                names.append((*prefix, key))
                tensors.append(value)
            else:
                waiting.append(((*prefix, key), value))
    return names, tensors


def written(
    module: Callable[[TensorDictBase], TensorDictBase], rows: TensorDictBase
) -> dict[Any, Tensor]:
    """The entries that `module` sets in a copy of `rows`."""
    before = dict(zip(*leaves(rows), strict=True))
    after = zip(*leaves(module(rows.copy())), strict=True)
    return {name: tensor for name, tensor in after if tensor is not before.get(name)}


def put(rows: TensorDictBase, entries: Mapping[tuple[str, ...], Tensor]) -> None:
    for name, tensor in entries.items():
        rows.set(name, tensor)


@dataclass(frozen=True)
class Speed:
    """How models run. In bf16, matrix products are; weights and all that follows them are fp32."""

    compile: bool = False
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, ("fp32", "bf16"))

    def autocast(self, device: torch.device | None) -> Any:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        kind = "cpu" if device is None else device.type
        return torch.autocast(kind, torch.bfloat16, cache_enabled=False)
