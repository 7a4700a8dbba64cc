"""One run's graph, repeated for some steps, for all runs at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tdmarl._compile import program
from tdmarl._compile.cuda import Replayed, can_replay
from tdmarl._compile.sections import Kernel, compile_in_sections
from tdmarl._compile.tracer import Untraceable
from tdmarl._compile.vmapping import vmapped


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
