"""Running a graph in sections: between exchanges and foreign calls, and where it repeats itself.

Inductor's time grows faster than a graph's size. An unrolled loop, such as a recurrent network's or
the substeps of a simulation, is therefore cut into its turns, and each kind of turn is compiled
only once.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, fx

from tdmarl import _ranks as ranks
from tdmarl._compile.cuda import Captures
from tdmarl._compile.foreign import FOREIGN
from tdmarl._compile.tracer import EXCHANGE, module_of

Kernel = Callable[..., Sequence[Tensor]]
Compiler = Callable[[fx.GraphModule, list[Tensor]], Kernel]

_WORTH_SAVING = 600  # operators. With fewer, starting the compiler again costs about as much.
_SHORTEST_TURN, _CANDIDATES = 20, 8


class _Section(NamedTuple):
    module: fx.GraphModule
    takes: list[int]  # places in the list of values
    gives: list[int]
    frees: list[int]


def calls(module: fx.GraphModule, operator: Callable[..., object]) -> bool:
    return bool(module.graph.find_nodes(op="call_function", target=operator))


def in_sections(pure: fx.GraphModule, inputs: list[Tensor], compiler: Compiler) -> Kernel:
    """`pure` must write nothing in place, since a section hands its tensors on to the next."""
    *nodes, output = pure.graph.nodes
    placeholders, body = nodes[: len(inputs)], nodes[len(inputs) :]
    breaks = [i for i, node in enumerate(body) if node.target in (EXCHANGE, FOREIGN)]
    ends = [i + 1 + len(body[i].users) * (body[i].target is FOREIGN) for i in breaks]
    cuts = {*breaks, *ends}
    for start, end in zip([0, *ends], [*breaks, len(body)], strict=True):
        cuts.update(_turns(_signatures(body[start:end]), start))
    if not cuts:
        return compiler(pure, inputs)
    bounds = itertools.pairwise(sorted({0, *cuts, len(body)}))
    places = {node: i for i, node in enumerate(placeholders)}
    sections = [_section(body[start:end], places) for start, end in bounds]
    outputs = [places[node] for node in output.args[0]]
    last_use = {place: section for section in sections for place in section.takes}
    for place in set(last_use) - set(outputs):
        last_use[place].frees.append(place)
    kernels: list[Kernel] = []
    kinds: dict[Hashable, Kernel] = {}

    def build(part: fx.GraphModule, arguments: list[Tensor]) -> Kernel:
        if calls(part, EXCHANGE):
            return lambda x: [ranks.summed(x)]
        if calls(part, FOREIGN):
            return part.forward
        kind = part.code, *((x.shape, x.dtype, x.device) for x in arguments)
        if kind not in kinds:
            kinds[kind] = compiler(part, [x.clone() for x in arguments])
        return _replayed(kinds[kind]) if breaks else kinds[kind]

    def run(*given: Tensor, is_trial: bool = False) -> Sequence[Tensor]:
        values: list[Tensor | None] = [*given, *[None] * (len(places) - len(given))]
        for number, (part, takes, gives, frees) in enumerate(sections):
            arguments = [values[i].contiguous() for i in takes]  # type: ignore[union-attr]
            if is_trial:
                kernels.append(build(part, arguments))
            results = (part.forward if is_trial else kernels[number])(*arguments)
            for place, value in zip(gives, results, strict=True):
                values[place] = value
            for place in frees:
                values[place] = None
        return [values[i].contiguous() for i in outputs]  # type: ignore[union-attr]

    run(*inputs, is_trial=True)  # which builds the kernels, and exchanges nothing
    return run


def _replayed(kernel: Kernel) -> Kernel:
    call = functools.partial(Captures().call, lambda inputs: kernel(*inputs))
    return lambda *inputs: call(inputs, (), "a section of a step")


def _section(nodes: list[fx.Node], places: dict[fx.Node, int]) -> _Section:
    own = set(nodes)
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    takes = [node for node in read if node not in own]
    gives = [node for node in nodes if not own.issuperset(node.users)]
    places.update({node: len(places) + i for i, node in enumerate(gives)})
    takes_at, gives_at = ([places[node] for node in side] for side in (takes, gives))
    return _Section(module_of(takes, nodes, gives), takes_at, gives_at, [])


def _signatures(nodes: list[fx.Node]) -> np.ndarray:
    """A number for each node, equal for the same operator and shape; negative inside a tuple."""
    known: dict[Hashable, int] = {}
    numbers = [known.setdefault((x.target, x.meta.get("shape")), len(known) + 1) for x in nodes]
    signs = [-1 if "is_part" in node.meta else 1 for node in nodes]
    return np.array(numbers, int) * np.array(signs, int)


def _turns(signatures: np.ndarray, offset: int) -> list[int]:
    """The positions at which the turns of the long loops start and end."""
    latest: dict[bytes, int] = {}
    distances: Counter[int] = Counter()
    for i in range(len(signatures) - _SHORTEST_TURN):
        window = signatures[i : i + _SHORTEST_TURN].tobytes()
        distances[i - latest.get(window, i)] += 1
        latest[window] = i
    best = 0, 0, 0  # the operators saved, the start, and the length of a turn
    periods = [x for x, _ in distances.most_common() if x >= _SHORTEST_TURN][:_CANDIDATES]
    for period in periods:
        differs = np.flatnonzero(signatures[period:] != signatures[:-period])
        bounds = np.concatenate([[-1], differs, [len(signatures) - period]])
        longest = int(np.diff(bounds).argmax())
        start = int(bounds[longest]) + 1
        while start < len(signatures) and signatures[start] < 0:  # a cut can't split a tuple
            start += 1
        best = max(best, ((int(bounds[longest + 1]) - start) // period * period, -period, start))
    saved, period, start = best[0], -best[1], best[2]
    if saved < _WORTH_SAVING:
        return []
    end = start + saved + period
    end -= period * bool(end < len(signatures) and signatures[end] < 0)
    own = range(offset + start, offset + end + 1, period)
    return [*_turns(signatures[:start], offset), *own, *_turns(signatures[end:], offset + end)]
