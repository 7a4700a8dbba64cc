"""One loop for many runs, whose equal `Work` is done in the same kernels."""

import contextvars
import gc
import random
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from tdmarl._compile.programs import Program
from tdmarl._compile.speed import product_precisions, set_product_precisions
from tdmarl._compile.step import Work
from tdmarl._compile.tracer import Untraceable

_T = TypeVar("_T")
_NUMPY: Any = np.random  # whose types leave out how to swap its generator
# The runs' graphs are many small objects that stay. To search them all for garbage as often as
# Python does would take a tenth of the time.
_GC_THRESHOLDS = 10_000, 10, 100


class _Globals:
    """What each run has for itself, though the process has only one of it."""

    def __init__(self, numpy: np.random.BitGenerator | None = None) -> None:
        self._numpy = numpy or _NUMPY.get_bit_generator()
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._output, self._products = (sys.stdout, sys.stderr), product_precisions()

    def restore(self) -> None:
        _NUMPY.set_bit_generator(self._numpy)
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        torch.cuda.set_rng_state_all(self._gpus)
        sys.stdout, sys.stderr = self._output
        set_product_precisions(self._products)


class _Run(Generic[_T]):
    def __init__(self, program: Program[_T]) -> None:
        self.program, self._context = program, contextvars.copy_context()
        self._globals = _Globals(np.random.MT19937(0))
        self.work: Work | None = None
        self.results: list[_T] = []  # one, once it has ended

    def go_on(self, how: Callable[..., Any], *given: object) -> None:
        self._globals.restore()
        try:
            self.work = None
            self.work = self._context.run(how, *given)
        except StopIteration as end:
            self.results.append(end.value)
        finally:
            self._globals = _Globals()


def run_together(programs: Sequence[Program[_T]]) -> list[_T]:
    """Drive the programs in turns, in one thread. Returns what each returns.

    Work is always done for as many runs as began to train, each in its own place. So the kernels,
    and with them a run's rounding, never depend on what the other runs do.
    """
    own, thresholds, runs = _Globals(), gc.get_threshold(), [_Run(x) for x in programs]
    gc.set_threshold(*_GC_THRESHOLDS)
    unbatchable: set[Hashable] = set()
    try:
        for each in runs:
            each.go_on(each.program.__next__)
        places = [each for each in runs if not each.results]
        while going := [each for each in places if not each.results]:
            alike: dict[Hashable, list[_Run[_T]]] = {}
            for each in going:
                if each.work is not None:
                    alike.setdefault(each.work.graph.code, []).append(each)
            for some in alike.values():
                _serve(some, places, unbatchable)
            for each in () if alike else going:  # all have finished their iteration
                each.go_on(each.program.send, [])
    finally:
        for each in runs:
            each.go_on(each.program.close)
        own.restore()
        gc.set_threshold(*thresholds)
    return [each.results[0] for each in runs]


def _serve(runs: list[_Run[_T]], places: list[_Run[_T]], unbatchable: set[Hashable]) -> None:
    """The places of the other runs are filled with a copy, whose outputs are dropped."""
    works = {each: each.work for each in runs if each.work is not None}
    first = works[runs[0]]
    try:
        if first.graph.code in unbatchable or first.graph.code.has_foreign_calls:
            answers = {each: work.alone() for each, work in works.items()}
        else:
            outputs = _outputs([works.get(each, first) for each in places])
            answers = dict(zip(places, outputs, strict=True))
    except Exception as error:
        if isinstance(error, Untraceable) and first.graph.code not in unbatchable:
            unbatchable.add(first.graph.code)
            what = first.step.what
            warnings.warn(f"{what} isn't vectorised, and is done run by run: {error}", stacklevel=1)
            _serve(runs, places, unbatchable)
        elif len(runs) == 1:
            runs[0].go_on(runs[0].program.throw, error)
        else:  # find the run that is at fault
            for each in runs:
                _serve([each], places, unbatchable)
        return
    for each in runs:
        each.go_on(each.program.send, answers[each])


@torch.no_grad()
def _outputs(works: list[Work]) -> list[list[Tensor]]:
    """Each run's outputs. One that asks for fewer steps than another ignores the rest."""
    first, counts = works[0], sorted({work.count for work in works})
    code, start = first.graph.code, len(first.inputs) - first.graph.code.by_step
    columns = list(zip(*(work.inputs for work in works), strict=True))
    inputs = [torch.stack(column) for column in columns[:start]]
    inputs += [
        torch.stack([_longer(x, counts[-1]) for x in column], 1) for column in columns[start:]
    ]
    outputs = first.outputs(inputs, counts, len(works))
    # What a run keeps must be its own, also in its memory and its version counter.
    copied = {i for _, i in first.graph.written}
    ends = len(counts) * code.lasting
    by_run = [
        x.unbind() if i < ends and i % code.lasting in copied else torch.ops.aten.unbind_copy.int(x)
        for i, x in enumerate(outputs)
    ]
    found = []
    for work, own in zip(works, zip(*by_run, strict=True), strict=True):
        place, steps = counts.index(work.count) * code.lasting, own[ends:]
        if work.count < counts[-1]:
            dim = first.step.time_dim
            steps = tuple(x.narrow(min(dim, x.ndim - 1), 0, work.count).clone() for x in steps)
        found.append([*own[place : place + code.lasting], *steps])
    return found


def _longer(steps: Tensor, count: int) -> Tensor:
    """`steps`, with its last one repeated."""
    if len(steps) == count:
        return steps
    return torch.cat([steps, steps[-1:].expand(count - len(steps), *steps.shape[1:])])
