"""A long trace that repeats itself, compiled one section at a time, and each kind only once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

Kernel = Callable[..., Sequence[Tensor]]
Compiler = Callable[[fx.GraphModule, list[Tensor]], Kernel]

_WORTH_SAVING = 2_000  # operators. With fewer, starting the compiler again costs about as much.


class _Section(NamedTuple):
    module: fx.GraphModule
    takes: list[fx.Node]
    gives: list[fx.Node]


def compile_in_sections(
    module: fx.GraphModule, inputs: list[Tensor], cuts: Sequence[int], compiler: Compiler
) -> Kernel:
    """`cuts` are positions among the nodes. No tensor may be written after it has crossed one."""
    *nodes, output = module.graph.nodes
    if not cuts or len(nodes) < _WORTH_SAVING:
        return compiler(module, inputs)
    bounds = itertools.pairwise([len(inputs), *cuts, len(nodes)])
    sections = [_section(nodes[start:end]) for start, end in bounds if start < end]
    sizes = [(each.module.code, len(each.module.graph.nodes)) for each in sections]
    if sum(size for _, size in sizes) - sum(dict(sizes).values()) < _WORTH_SAVING:
        return compiler(module, inputs)
    placeholders, outputs = nodes[: len(inputs)], output.args[0]
    kinds: dict[Any, Kernel] = {}
    kernels: list[Kernel] = []

    def run(*given: Tensor) -> Sequence[Tensor]:
        values = dict(zip(placeholders, given, strict=True))
        for number, (part, takes, gives) in enumerate(sections):
            arguments = [values[node].contiguous() for node in takes]
            if number == len(kernels):
                kind = part.code, *((x.shape, x.dtype, x.device) for x in arguments)
                if kind not in kinds:
                    kinds[kind] = compiler(part, [x.clone() for x in arguments])
                kernels.append(kinds[kind])
            values.update(zip(gives, kernels[number](*arguments), strict=True))
        return [values[node] for node in outputs]

    run(*inputs)  # so that nothing is left to compile while a CUDA graph is captured
    return run


def _section(nodes: list[fx.Node]) -> _Section:
    own = set(nodes)
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    takes = [node for node in read if node not in own]
    gives = [node for node in nodes if not own.issuperset(node.users)]
    return _Section(module_of(takes, nodes, gives), takes, gives)


def module_of(
    takes: Sequence[fx.Node], nodes: Sequence[fx.Node], gives: Sequence[fx.Node]
) -> fx.GraphModule:
    """A copy whose names follow from the order alone, so that equal graphs have equal code."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"n{number}") for number, node in enumerate(takes)}
    for number, node in enumerate(nodes, len(takes)):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"n{number}")
    graph.output(tuple(copies[node] for node in gives))
    return fx.GraphModule({}, graph)
