"""A function of tensors, and the one place that decides how it is run.

| how | what happens |
| --- | --- |
| eagerly | the caller calls the function |
| compiled | `Graph` traces it, and `Code` compiles that and repeats it |
| on a GPU | `Captures` replays all repeats as one CUDA graph |
| for many runs | `run_together` stacks their `Work`, and `Code` vmaps the graph |
| on many ranks | the graph is cut wherever the ranks add up a tensor |
| around a JAX env | the graph is cut at each call of a `Foreign` function |
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdmarl._compile.code import Build, check_compiler
from tdmarl._compile.graph import Entries, Function, Graph
from tdmarl._compile.parts import Attributes, Parts
from tdmarl._compile.programs import Program, staged
from tdmarl._compile.speed import Mode, Speed, one_thread
from tdmarl._compile.tracer import Draw, NotNow, Untraceable
from tdmarl._utils import Pending, copy_all, is_tracing, leaves, storage_of

_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_MAX_GRAPHS, _MAX_TRACES = 16, 100
_SMALL = 80_000  # elements. Where all tensors have fewer, more threads cost more than they save.


def fall_back(what: str, reason: object) -> None:
    warnings.warn(f"{what} isn't compiled, and runs eagerly: {reason}", stacklevel=2)


class Work(NamedTuple):
    """`count` repeats of a step's graph on `inputs`."""

    step: "Step"
    graph: Graph
    inputs: list[Tensor]
    count: int  # type: ignore[assignment]
    is_rare: bool

    def alone(self) -> list[Tensor]:
        return self.outputs(self.inputs, [self.count])

    def outputs(
        self, inputs: Sequence[Tensor], counts: Sequence[int], runs: int | None = None
    ) -> list[Tensor]:
        """What `Code.repeat` gives. With `runs`, the inputs are those of that many runs."""
        step, code = self.step, self.graph.code
        dim = step.time_dim + (runs is not None)
        is_small = inputs[0].is_cpu and self.graph.largest * (runs or 1) < _SMALL
        threads = one_thread() if is_small else contextlib.nullcontext()
        with torch.no_grad(), step.speed.products(inputs[0].device), threads:
            is_compiled = step.speed.compile is True and not self.is_rare
            kernel = code.kernel(Build(is_compiled, step.exact, runs), inputs)
            repeat = functools.partial(code.repeat, kernel, counts=counts, dim=dim)
            # Between exchanges and foreign calls, each section has a CUDA graph of its own.
            if self.is_rare or code.has_exchanges or code.has_foreign_calls:
                return repeat(inputs)
            return self.graph.captures.call(repeat, inputs, (kernel, *counts), step.what)


class Outcome(NamedTuple):
    """What some steps have given.

    Attributes:
        state: after the last of them.
        results: of them all.
        report: copies on the host of some entries of those two.
        count: how many steps there were.
        broken: if a guard has stopped them, the results of the step at which it failed.
    """

    state: Entries
    results: Entries
    report: Mapping[Any, np.ndarray]
    count: int  # type: ignore[assignment]
    broken: Entries | None = None


class Step:
    """`function(state, data, given) -> (state, results)`, traced once for each layout and key.

    The state is carried from step to step, the data is only read, and `given` holds a step's own
    inputs. The state is a dict of tensors, and the other two may hold TensorDicts too. The function
    may also use the attributes of its `parts`, and write in place to any tensor that it finds
    elsewhere, such as weights. All other Python values that it reads must follow from the key.

    Args:
        function: reads no tensor's value, if it can. A value that it does read becomes a guard.
        what: its name in warnings.
        compile: false runs nothing, and `"trace"` runs the graph without Inductor.
        precision: of its matrix products.
        parts: gives the objects whose attributes it uses.
        exact: as in `Build`.
        strict: give up for good once a guard on a value has failed.
        keeps_part: if a guard fails, the steps before it are kept.
        time_dim: the dimension along which the results of the steps are stacked.

    Attributes:
        obstacle: why it has given up, if it has.
        miss: why the latest call had no outcome.
    """

    def __init__(
        self,
        function: Function,
        what: str,
        *,
        compile: Mode,
        precision: str = "fp32",
        parts: Callable[[], Parts] = Parts,
        exact: bool = False,
        strict: bool = False,
        keeps_part: bool = False,
        time_dim: int = 0,
    ) -> None:
        if compile is True:
            check_compiler()
        self.what, self.speed = what, Speed(compile, precision)
        self.exact, self.time_dim = exact, time_dim
        self.obstacle: str | None = None
        self.miss = ""
        self._function, self._parts, self._strict = function, parts, strict
        self._keeps_part = keeps_part
        self._attributes: Attributes | None = None
        self._changed: str | None = None
        self._graphs: dict[Hashable, Graph | str] = {}

    @property
    def is_traced(self) -> bool:
        return bool(self.speed.compile) and self.obstacle is None

    def give_up(self, reason: str) -> None:
        if self.obstacle is None:
            self.obstacle, self.miss, self._graphs = reason, reason, {}
            fall_back(self.what, reason)

    @staged
    def run(
        self,
        state: Entries,
        data: Any = _NOTHING,
        by_step: Mapping[Any, Any] = _NOTHING,
        count: int = 1,
        key: Hashable = None,
        report: Sequence[Hashable] = (),
        is_rare: bool = False,
    ) -> Program[Outcome | None]:
        """Make `count` steps. The tensors of `by_step` are `[count, ...]`.

        The result is `None`, and nothing but the random streams has changed, if the function can't
        be traced or a guard fails. The caller then does the work eagerly. The entries named in
        `report` come to the host with the guards, in one read. Work that `is_rare` isn't worth
        compiling, so its graph runs as it is.
        """
        names, tensors = leaves(data)
        graph = self._find(state, data, by_step, key, names, tensors, is_stacked=True)
        if graph is None or not self._fits(graph, state, count):
            return None
        assert self._attributes is not None
        arguments = [*state.values(), *tensors, *self._attributes.tensors, *graph.held]
        own = [*leaves(by_step)[1], *drawn(graph.draws, count)]
        inputs = [arguments[i].contiguous() for i in graph.carried + graph.fixed]
        own = [own[i].contiguous() for i in graph.by_step]
        try:
            outputs = yield Work(self, graph, inputs + own, count, is_rare)
        except Untraceable as reason:
            self.give_up(str(reason))
            return None
        outcome, failed = _read(graph, state, outputs, report, count)
        if failed.any():
            count = int(failed.nonzero()[0][0])
            self.miss = f"it branches on a tensor's value at {graph.guards[failed[count] - 1]}"
            if self._strict and graph.guards[failed[count] - 1]:
                self.give_up(self.miss)
            if not self._keeps_part:
                return None
            broken = {
                name: x.select(min(self.time_dim, x.ndim - 1), count)
                for name, x in outcome.results.items()
            }
            if not count:
                return Outcome(state, {}, {}, 0, broken)
            outputs = yield Work(self, graph, inputs + [x[:count] for x in own], count, is_rare)
            outcome = _read(graph, state, outputs, report, count)[0]._replace(broken=broken)
        for number, output in graph.replaced:
            self._attributes.put(number, outputs[output])
        copy_all([arguments[i] for i, _ in graph.written], [outputs[i] for _, i in graph.written])
        return outcome

    def _fits(self, graph: Graph, state: Entries, count: int) -> bool:
        if count > 1 and graph.reshapes:
            self.miss = f"it adds, drops or reshapes {graph.reshapes} of its state"
            return False
        memories = list(map(storage_of, state.values())) if graph.in_place else []
        if any(memories.count(memories[i]) > 1 for i in graph.in_place):
            self.miss = "it writes to a tensor of its state that shares memory with another"
            return False
        return True

    def graph(
        self, state: Entries, data: Any = _NOTHING, given: Entries = _NOTHING, key: Hashable = None
    ) -> Graph | None:
        """The trace for these arguments, without running it."""
        return self._find(state, data, given, key, *leaves(data), is_stacked=False)

    def _find(
        self,
        state: Entries,
        data: Any,
        given: Entries,
        key: Hashable,
        names: list[tuple[str, ...]],
        tensors: list[Tensor],
        *,
        is_stacked: bool,
    ) -> Graph | None:
        if not self.is_traced or is_tracing():
            return None
        tensors, (own_names, own) = [*state.values(), *tensors], leaves(given)
        device = (tensors or own)[0].device
        layout = [(x.shape, x.dtype) for x in tensors]
        layout += [(x.shape[is_stacked:], x.dtype) for x in own]
        arguments, known = (key, *state, *names, *own_names, *layout), self._attributes
        if known is None or not known.holds() or (known.key, arguments) not in self._graphs:
            self._attributes = Attributes(self._parts(), device)
            self._changed = None if known is None else known.difference(self._attributes)
        assert self._attributes is not None
        if (graph := self._graphs.get(kind := (self._attributes.key, arguments))) is None:
            given = {name: x[0] if is_stacked else x for name, x in given.items()}
            try:
                with self.speed.products(device):
                    graph = self._graphs[kind] = self._trace(state, data, given, self._attributes)
            except Untraceable as reason:
                self.give_up(str(reason))
                return None
        if isinstance(graph, str):
            self.miss = graph
            return None
        return graph

    def _trace(self, state: Entries, data: Any, given: Entries, known: Attributes) -> Graph | str:
        codes = {graph.code for graph in self._graphs.values() if isinstance(graph, Graph)}
        if len(codes) >= _MAX_GRAPHS or len(self._graphs) >= _MAX_TRACES:
            what = self._changed or "its shapes or Python values"
            raise Untraceable(f"each change of {what} needs a new graph")
        try:
            graph = Graph(
                self._function, dict(state), {} if data is _NOTHING else data, given, known
            )
        except NotNow as reason:
            return str(reason)
        except TypeError as error:
            if not self._parts().tunable:
                raise
            raise Untraceable(f"it fails with tensors for its floats ({error})") from error
        if graph.guards and graph.code.has_exchanges:  # one rank alone might have to start again
            raise Untraceable(f"it branches on a tensor's value at {graph.guards[0]}")
        return graph


def _read(
    graph: Graph, state: Entries, outputs: list[Tensor], report: Sequence[Hashable], count: int
) -> tuple[Outcome, np.ndarray]:
    """The outputs by name; and for each step, 0 or the number of a guard that has failed."""
    after = {name: state[name] if i is None else outputs[i] for name, i in graph.names.items()}
    results = dict(zip(graph.results, outputs[graph.code.lasting :], strict=False))
    wanted = {name: after[name] if name in after else results[name] for name in report}
    pending = {name: Pending(x) for name, x in wanted.items()}
    failed = Pending(outputs[-1]).get().astype(int) if graph.guards else np.zeros(count, int)
    values = {name: x.get().reshape(wanted[name].shape) for name, x in pending.items()}
    return Outcome(after, results, values, count), failed


def drawn(draws: Sequence[Draw], count: int) -> list[Tensor]:
    """The random numbers of `count` steps. Each draw makes those of all steps at once."""
    return [draw(count) for draw in draws]
