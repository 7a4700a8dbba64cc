"""One run's graph, repeated for some steps, for all runs at once."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from tdmarl._compile import program
from tdmarl._compile.cuda import Replayed, can_replay
from tdmarl._compile.sections import Kernel, compile_in_sections
from tdmarl._compile.tracer import Untraceable

aten = torch.ops.aten


class Wiring(NamedTuple):
    """How a graph repeats, by the numbers of its inputs and outputs.

    Attributes:
        by_step: inputs that have a value for each step.
        carried: pairs of an input and the output that takes its place at the next step.
        last: outputs that are wanted from the last step.
        every: outputs that are wanted from each step.
    """

    by_step: tuple[int, ...]
    carried: tuple[tuple[int, int], ...]
    last: tuple[int, ...]
    every: tuple[int, ...]


class Stacked:
    """Gets each run's number of steps and inputs, and gives its `last` and its `every` outputs."""

    def __init__(
        self,
        module: fx.GraphModule,
        cuts: Sequence[int],
        wiring: Wiring,
        settings: dict[str, Any] | None,
    ) -> None:
        """`settings` are Inductor's; without them, nothing is compiled."""
        self._module, self._cuts, self._wiring, self._settings = module, cuts, wiring, settings
        self._kernel: Kernel | Untraceable | None = None
        self._replayed = Replayed("the runs' steps")

    @torch.no_grad()
    def __call__(self, requests: list[tuple[int, list[Tensor]]]) -> list[Sequence[Tensor]]:
        count, wiring = requests[0][0], self._wiring
        columns = zip(*(inputs for _, inputs in requests), strict=True)
        inputs = {
            i: torch.stack(column, int(i in wiring.by_step)).contiguous()
            for i, column in enumerate(columns)
        }
        if self._kernel is None:
            self._kernel = self._build(
                [x[0] if i in wiring.by_step else x for i, x in inputs.items()]
            )
        if isinstance(self._kernel, Untraceable):
            raise self._kernel
        key = count if can_replay(inputs[0].device) else None
        outputs = list(self._replayed(lambda x: self._repeat(x, count), inputs, key).values())
        kept, rest = outputs[: len(wiring.last)], outputs[len(wiring.last) :]
        # What a run keeps is its own, also in its memory and its version counter.
        return list(zip(*map(torch.unbind_copy, kept), *map(torch.unbind, rest), strict=True))

    def _repeat(self, given: dict[int, Tensor], count: int) -> dict[int, Tensor]:
        assert callable(self._kernel)
        wiring, inputs, steps = self._wiring, list(given.values()), []
        for t in range(count):
            for i in wiring.by_step:
                inputs[i] = given[i][t]
            outputs = self._kernel(*inputs)
            for i, source in wiring.carried:
                inputs[i] = outputs[source]
            steps.append([outputs[i] for i in wiring.every])
        every = (torch.stack(column, 1) for column in zip(*steps, strict=True))
        return dict(enumerate([*(outputs[i] for i in wiring.last), *every]))

    def _build(self, examples: list[Tensor]) -> Kernel | Untraceable:
        def build(part: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
            stacked = vmapped(part, inputs)
            if self._settings is None:
                return stacked.forward
            return program.inductor(stacked, inputs, self._settings)

        try:
            return compile_in_sections(self._module, examples, self._cuts, build)
        except Untraceable as reason:
            return reason


def vmapped(module: fx.GraphModule, stacked: Sequence[Tensor]) -> fx.GraphModule:
    """`module` for inputs and outputs that have one more dimension, in front."""
    try:
        with warnings.catch_warnings(), torch.autocast(stacked[0].device.type, enabled=False):
            warnings.filterwarnings("ignore", "There is a performance drop")
            # vmap can't write one run's values into a tensor that is the same for all.
            trace = make_fx(torch.func.functionalize(module), tracing_mode="fake")
            pure = torch.func.vmap(_batchable(trace(*(x[0] for x in stacked))))
            whole = make_fx(lambda *x: [y.contiguous() for y in pure(*x)], tracing_mode="fake")
            result = whole(*stacked)
    except Exception as error:
        raise Untraceable(f"vmap fails on it ({str(error).strip().splitlines()[0]})") from error
    result.graph.eliminate_dead_code()
    result.recompile()
    return result


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


_BATCHABLE: dict[Any, Any] = {
    aten.copy.default: _copy,
    aten.fill.Tensor: _copy,
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def _batchable(module: fx.GraphModule) -> fx.GraphModule:
    """A graph that writes nothing needs no copies, once it doesn't rely on strides."""
    for node in module.graph.nodes:
        if node.target is aten.clone.default:
            node.replace_all_uses_with(node.args[0])
        node.target = _BATCHABLE.get(node.target, node.target)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module
