"""The step of an unmodified VMAS scenario, as one compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._compile import Program, Tracer, Untraceable, check_compiler, fall_back
from tdmarl._utils import storage_of, without_dispatch_modes
from tdmarl.envs._base import Entries
from tdmarl.envs._vmas import checking
from tdmarl.envs._vmas.contacts import VmasRewrites
from tdmarl.envs._vmas.outside import Outside
from tdmarl.envs._vmas.snapshot import Snapshot, describe
from tdmarl.envs._vmas.stream import RandomStream
from tdmarl.envs._vmas.watch import Watch

_MAX_TRACES, _MAX_GRAPHS = 100, 16


class _Trace(NamedTuple):
    program: Program
    names: list[tuple[str, ...]]  # of its first outputs
    replaced: list[int]  # the env's tensors that its other outputs take the place of
    successors: dict[bool, Any]  # the traces of the next step, by whether a reset comes between


class CompiledStep:
    """Makes a step with a trace that holds for the env as it is now, or else eagerly.

    A trace holds while the env's Python values, and the shapes of its tensors and the memory that
    they share, are as they were, and while its guards pass. Until then, it changes nothing.

    Attributes:
        obstacle: why all steps are eager from now on, if they are.
        eager_steps: the steps that no trace held for, and `miss`, why for the latest of them.
    """

    def __init__(
        self,
        env: Environment,
        simulate: Callable[[list[Tensor]], Entries],
        stream: RandomStream,
        name: str,
    ) -> None:
        check_compiler()
        self.env, self.simulate, self.stream, self._name = env, simulate, stream, name
        self.obstacle: str | None = None
        self.eager_steps, self.miss = 0, ""
        self._watch: Watch | None = None
        # For each set of Python values, the traces by layout; or why there is none.
        self._known: list[tuple[Any, dict[Any, _Trace | str]]] = []
        self._graphs: set[Any] = set()

    def start(self, random_actions: Callable[[], list[Tensor]]) -> None:
        """Compile and check the step. The env and its stream are left as they are."""
        before, stream = Snapshot(self.env, restorable=True), self.stream.state()
        outside = Outside(before)
        try:
            if outside.clock is not None:
                raise Untraceable(f"it reads {outside.clock}, which may change at any step")
            if self.env.grad_enabled:
                raise Untraceable("grad_enabled is set")
            checking.check(self, random_actions)
        except Untraceable as reason:
            self.give_up(str(reason))
        finally:
            before.restore()
            outside.restore()
            self.stream.load(stream)
        self.eager_steps = 0

    def give_up(self, reason: str) -> None:
        if self.obstacle is None:
            self.obstacle, self._known = reason, []
            fall_back(f"VMAS scenario {self._name!r}", reason)

    def __call__(self, actions: list[Tensor]) -> Entries:
        if self.obstacle is None:
            try:
                if (entries := self.attempt(actions)) is not None:
                    return entries
            except Untraceable as reason:
                self.give_up(str(reason))
        self.eager_steps += 1
        with self.stream.active():
            return self.simulate(actions)

    def attempt(self, actions: list[Tensor]) -> Entries | None:
        watch, tensors, trace = self.find(actions)
        if isinstance(trace, str):
            self.miss = trace
            return None
        program, arguments = trace.program, (*actions, *tensors)
        if program.draws:
            stream = self.stream.state()
            with self.stream.active():
                outputs = program(arguments)
            if outputs is None:
                self.stream.load(stream)
        else:
            outputs = program(arguments)
        if outputs is None:
            self.miss = f"it branches on a tensor's value at {program.failure}"
            return None
        watch.put(trace.replaced, outputs[len(trace.names) :])
        return dict(zip(trace.names, outputs, strict=False))

    def find(self, actions: list[Tensor]) -> tuple[Watch, Sequence[Tensor], _Trace | str]:
        tensors = None if self._watch is None else self._watch.tensors()
        if self._watch is None or tensors is None:
            self._watch = Watch(self.env)
            tensors = self._watch.tensors() or ()
            values = self._watch.paths, self._watch.values
            known = next((pair for pair in self._known if pair[0] == values), None)
            if known is None:
                self._known.append(known := (values, {}))
            self._traces = known[1]
        layout = *[(x.shape, x.dtype) for x in (*actions, *tensors)], *checking.sharing(tensors)
        if layout not in self._traces:
            self._check_limits()
            with without_dispatch_modes():  # a `Loop` may be tracing
                self._traces[layout] = self._trace(self._watch, actions, tensors)
        return self._watch, tensors, self._traces[layout]

    def find_or_give_up(
        self, actions: list[Tensor]
    ) -> tuple[Watch, Sequence[Tensor], _Trace | str]:
        try:
            return self.find(actions)
        except Untraceable as reason:
            self.give_up(str(reason))
            assert self._watch is not None
            return self._watch, (), str(reason)

    def is_new(self, actions: list[Tensor]) -> bool:
        """Whether the env as it is now needs a graph that it didn't need before."""
        known = len(self._graphs)
        self.find(actions)
        return len(self._graphs) > known

    def _check_limits(self) -> None:
        count = sum(len(traces) for _, traces in self._known)
        if count < _MAX_TRACES and len(self._graphs) <= _MAX_GRAPHS:
            return
        (_, first), *_, (_, last) = (values for values, _ in self._known * 2)
        path = next((path for path in last if first.get(path) != last[path]), None)
        what = "the shapes of its tensors" if path is None else f"the Python value {describe(path)}"
        raise Untraceable(f"each change of {what} needs a new graph")

    def _trace(self, watch: Watch, actions: list[Tensor], tensors: Sequence[Tensor]) -> Any:
        before, stream = Snapshot(self.env, restorable=True), self.stream.state()
        outside, actions = Outside(before), [action.detach().clone() for action in actions]
        try:
            with self.stream.active():
                generators, tracer = watch.generators(), Tracer()
                entries = self._simulate_within(tracer, actions, before)
                if watch.generators() != generators:
                    raise Untraceable("it draws from NumPy's or Python's generator; use torch's")
            after = Watch(self.env)
            if (path := watch.difference(after)) is not None:
                return f"it keeps state in the Python value {describe(path)}; use a tensor"
            now = after.tensors() or ()
            replaced = [i for i, old in enumerate(tensors) if now[i] is not old]
            if not all(map(watch.can_put, replaced)):
                raise Untraceable("it replaces a tuple of tensors; use a list")
            program = Program(
                tracer, (*actions, *tensors), [*entries.values(), *(now[i] for i in replaced)]
            )
            foreign = set(map(storage_of, program.held))
            if not foreign.isdisjoint(map(storage_of, (*tensors, *tracer.written()))):
                raise Untraceable("it keeps a tensor of its state outside its scenario and world")
        finally:
            before.restore()
            outside.restore()
            self.stream.load(stream)
        self._graphs.add(program.identity)
        return _Trace(program, list(entries), replaced, {})

    def _simulate_within(self, tracer: Tracer, actions: list[Tensor], before: Snapshot) -> Entries:
        try:
            with tracer, VmasRewrites(tracer, self.env.world).on_the_world():
                return self.simulate(actions)
        except Untraceable:
            raise
        except Exception as error:
            before.restore()
            self.simulate(actions)  # if the fault is the action's or the scenario's, this raises it
            raise Untraceable(f"tracing it raises {error!r}") from error
