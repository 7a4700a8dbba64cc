"""Several runs in one program: each is a coroutine, and they meet for their tensor work."""

import contextvars
import gc
import random
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torchrl.envs import exploration_type, set_exploration_type

from tdmarl._compile.speed import product_precisions, set_product_precisions

# Gets a request for each run, and gives an answer for each.
Work = Callable[[list[Any]], Sequence[Any]]

_NUMPY: Any = np.random  # whose types leave out how to swap its generator
_CURRENT = contextvars.ContextVar["Lockstep | None"]("lockstep", default=None)
# The runs' graphs are many small objects that stay. To search them all for garbage as often as
# Python does would take a tenth of the time.
_GC_THRESHOLDS = 10_000, 10, 100


def lockstep() -> "Lockstep | None":
    """The one that the calling run is part of."""
    return _CURRENT.get()


class _Meeting(NamedTuple):
    work: Work
    key: Hashable
    request: Any


class _Globals:
    """What each run has for itself, though the process has only one of it."""

    def __init__(self, numpy: Any = None) -> None:
        self._numpy = numpy or _NUMPY.get_bit_generator()
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._grad, self._products = torch.is_grad_enabled(), product_precisions()
        self._exploration, self._output = exploration_type(), (sys.stdout, sys.stderr)

    def restore(self) -> None:
        _NUMPY.set_bit_generator(self._numpy)
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        torch.cuda.set_rng_state_all(self._gpus)
        torch.set_grad_enabled(self._grad)
        set_product_precisions(self._products)
        set_exploration_type(self._exploration).__enter__()
        sys.stdout, sys.stderr = self._output


class _Run(greenlet):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function)
        self.globals, self.gr_context = _Globals(np.random.MT19937(0)), contextvars.copy_context()
        self.progress = 0, 0  # iterations, and meetings in the present one
        self.waits_for: _Meeting | None = None
        self.result: Any = None


class Lockstep:
    """Runs functions in turns, in one thread. Each has random streams of its own.

    Work is always done for as many runs as there were at the start, each in its own place. So its
    kernels, and with them a run's rounding, never depend on what the other runs do.

    Attributes:
        compiles: graphs are compiled. If not, their operators are called one by one.
        shared: for what the runs build only once.
    """

    def __init__(self, *, compile: bool) -> None:
        self.compiles, self.shared = compile, dict[Hashable, Any]()

    def run(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """What each returns, or the `Exception` that ended it."""
        own, self._runs = _Globals(), [_Run(self._within(function)) for function in functions]
        self._places, thresholds = list(self._runs), gc.get_threshold()
        gc.set_threshold(*_GC_THRESHOLDS)
        try:
            for run in self._runs:
                self._go_on(run, run.switch)
            while waiting := [run for run in self._runs if not run.dead]:
                first = min(waiting, key=lambda run: run.progress)
                assert first.waits_for is not None
                same = first.waits_for[:2]
                first.globals.restore()
                self._serve([x for x in waiting if x.waits_for and x.waits_for[:2] == same])
        finally:
            for run in self._runs:
                if run:  # it has started, and not ended
                    self._go_on(run, run.throw)
            own.restore()
            gc.set_threshold(*thresholds)
        return [run.result for run in self._runs]

    def _within(self, function: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            _CURRENT.set(self)
            try:
                return function()
            except Exception as error:
                return error

        return run

    def _go_on(self, run: _Run, how: Callable[..., Any], *given: Any) -> None:
        run.globals.restore()
        run.result = how(*given)
        run.globals = _Globals()

    def _serve(self, runs: list[_Run]) -> None:
        """The places of the other runs are filled with a copy, whose answers are dropped."""
        meetings: dict[_Run, Any] = {run: run.waits_for for run in runs}
        first = meetings[runs[0]]
        try:
            answers = first.work([meetings.get(run, first).request for run in self._places])
        except Exception as error:
            for run in runs:  # to find the one at fault
                self._serve([run]) if len(runs) > 1 else self._go_on(run, run.throw, error)
            return
        for run, answer in zip(self._places, answers, strict=True):
            if run in meetings:
                self._go_on(run, run.switch, answer)

    def meet(self, work: Work, key: Hashable, request: Any) -> Any:
        """From within a run: wait for the others that ask for the same `work` and `key`."""
        run: Any = getcurrent()
        run.waits_for = _Meeting(work, key, request)
        run.progress = run.progress[0], run.progress[1] + 1
        try:
            return run.parent.switch()
        finally:
            run.waits_for = None

    def leave(self) -> None:
        """From within a run that turns out to have nothing to do, before any meeting."""
        self._places = [run for run in self._places if run is not getcurrent()]

    def next_iteration(self) -> None:
        """From within a run. Those that lag are served first, so that all stay in step."""
        run: Any = getcurrent()
        run.progress = run.progress[0] + 1, 0
