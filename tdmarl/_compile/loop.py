"""Steps that the runs of a `Lockstep` make together."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdmarl._compile.coroutines import lockstep
from tdmarl._compile.program import Program, warn_once
from tdmarl._compile.rows import flat
from tdmarl._compile.stacked import Stacked, Wiring
from tdmarl._compile.tracer import Tracer, Untraceable
from tdmarl._utils import foreach_copy_, generator_states, set_generator_states

Entries = Mapping[Any, Tensor]
# From the state and this step's inputs, to the next state and this step's results.
Step = Callable[[Entries, Entries], tuple[Entries, Entries]]

_MAX_GRAPHS = 32


class Loop:
    """Repeats a step. Other runs that are at the same step make theirs in the same kernels.

    The first step with a key and a layout of the state only runs, so that all within it is traced.
    If it keeps that layout, the second is traced as one graph, and later ones only run that. So, as
    for `Replayed`, the step must launch the same work whenever its key is the same, and its effects
    on Python objects don't recur. It may write in place to the tensors that it finds elsewhere.
    """

    def __init__(self, what: str, *, fused_products: bool = False) -> None:
        self._what, self._fused_products, self._has_failed = what, fused_products, False
        self._graphs: dict[Hashable, _Repeated | None] = {}

    def __call__(
        self,
        step: Step,
        state: Entries,
        key: Callable[[], Hashable | None],
        count: int = 1,
        by_step: Entries | None = None,
        generators: Sequence[torch.Generator] = (),
    ) -> tuple[Entries, dict[Any, Tensor]]:
        """The last state, and the results of all steps. Those, like `by_step`, are `[count, ...]`.

        While `key()` is `None`, steps run alone. `generators` are those of its own that it uses.
        """
        by_step, parts, may_join = by_step or {}, list[Entries](), True
        for t in range(count):
            rest = {name: x[t:] for name, x in by_step.items()} if t else by_step
            version, layout = None if self._has_failed else key(), _layout(state)
            kind = version, layout, *[(name, x.shape[1:], x.dtype) for name, x in rest.items()]
            graph = self._graphs.get(kind)
            if graph is not None and may_join:
                if ends := self._together(graph, state, rest, count - t, generators):
                    state, parts = ends[0], [*parts, ends[1]]
                    break
                may_join = False
            given = {name: x[0] for name, x in rest.items()}
            if graph is None and kind in self._graphs:
                after, results = self._trace(step, state, given, kind)
            else:
                after, results = step(state, given)
            state = {name: after[name] for name in state} if after.keys() == state.keys() else after
            is_new = version is not None and len(self._graphs) < _MAX_GRAPHS
            if is_new and _layout(state) == layout:
                self._graphs.setdefault(kind, None)
            parts.append({name: x[None].clone() for name, x in results.items()})
        if len(parts) == 1:
            return state, dict(parts[0])
        return state, {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def once(self, function: Callable[[], Entries], rows: Any, key: Hashable | None) -> Entries:
        """A single step, `function()`, which reads the tensors of `rows`."""
        results = self(lambda state, _: (state, function()), flat(rows), lambda: key)[1]
        return {name: x[0] for name, x in results.items()}

    def _trace(
        self, step: Step, state: Entries, given: Entries, kind: Hashable
    ) -> tuple[Entries, Entries]:
        with Tracer() as tracer:
            after, results = step(state, given)
        try:
            if after.keys() == state.keys() and _layout({k: after[k] for k in state}) == _layout(
                state
            ):
                self._graphs[kind] = _Repeated(
                    tracer, state, given, after, results, self._fused_products
                )
        except Untraceable as reason:
            self._give_up(reason)
        return after, results

    def _together(self, graph: "_Repeated", *arguments: Any) -> tuple[Entries, Entries] | None:
        try:
            return graph.repeat(*arguments)
        except Untraceable as reason:
            self._give_up(reason)
            return None

    def _give_up(self, reason: Untraceable) -> None:
        self._has_failed, self._graphs = True, {}
        warn_once(f"{self._what} isn't vectorised, and is done run by run: {reason}")


def _layout(state: Entries) -> Hashable:
    first: dict[int, Any] = {}
    return tuple([(k, x.shape, x.dtype, first.setdefault(id(x), k)) for k, x in state.items()])


class _Repeated(Program):
    """A traced step, and how its outputs lead back to its inputs."""

    def __init__(
        self,
        tracer: Tracer,
        state: Entries,
        given: Entries,
        after: Entries,
        results: Entries,
        fused: bool,
    ) -> None:
        self._replaced = [name for name, x in state.items() if after[name] is not x]
        self._names = list(results)
        outputs = [*(after[name] for name in self._replaced), *results.values()]
        super().__init__(tracer, [*state.values(), *given.values()], outputs, fused_products=fused)
        slots = {id(tracer.inputs[number]): slot for slot, number in enumerate(tracer.used)}
        sources = [*(state[name] for name in self._replaced), *tracer.written()]
        self._ends = [*self._outputs[: len(self._replaced)], *(i for _, i in self._writes)]
        # In the reverse, as a tensor that is written and then replaced goes on as its replacement.
        pairs = reversed(list(zip(sources, self._ends, strict=True)))
        carried = {slots[id(x)]: i for x, i in pairs if id(x) in slots}
        by_step = [slots.get(id(x)) for x in given.values()] + [slot for slot, _ in self._draws]
        self._wiring = Wiring(
            by_step=tuple(slot for slot in by_step if slot is not None),
            carried=tuple(carried.items()),
            last=tuple(dict.fromkeys(self._ends)),
            every=(*self._outputs[len(self._replaced) :], *[-1] * self.has_guards),
        )
        together = lockstep()
        assert together is not None
        settings = self._settings(tracer.inputs) if together.compiles else None
        self._stacked = together.shared.setdefault(
            (self.identity, self._wiring), Stacked(self._module, self._cuts, self._wiring, settings)
        )
        del self._module, self.identity

    def repeat(
        self, state: Entries, by_step: Entries, count: int, generators: Sequence[torch.Generator]
    ) -> tuple[Entries, Entries] | None:
        """`None`, with nothing changed, if a guard fails."""
        together, arguments = lockstep(), [*state.values(), *by_step.values()]
        assert together is not None
        inputs = self._inputs.copy()
        for slot, place in self._given:
            inputs[slot] = arguments[place]
        randomness = [(each, each.get_state()) for each in generators]
        randomness += generator_states(arguments[0].device) if self._draws else []
        drawn = [[fresh() for _, fresh in self._draws] for _ in range(count)]
        for number, (used_as, _) in enumerate(self._draws):
            if used_as is not None:
                inputs[used_as] = torch.stack([each[number] for each in drawn])
        outputs = None
        try:
            outputs = together.meet(self._stacked, count, (count, inputs))
        finally:
            if outputs is None or (self.has_guards and outputs[-1].any()):
                outputs = None
                set_generator_states(randomness)
        if outputs is None:
            return None
        last = dict(zip(self._wiring.last, outputs, strict=False))
        if self._writes:
            targets = [arguments[x] if isinstance(x, int) else x for x, _ in self._writes]
            with torch.no_grad():
                foreach_copy_(targets, [last[i] for _, i in self._writes])
        after = {name: last[i] for name, i in zip(self._replaced, self._ends, strict=False)}
        return {**state, **after}, dict(zip(self._names, outputs[len(last) :], strict=False))
