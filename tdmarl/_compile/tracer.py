"""Recording the operators of eager code."""

import contextlib
import operator
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from tdmarl import _pooling as pooling
from tdmarl._utils import (
    TorchDispatchMode,
    default_generator,
    dispatch_modes,
    schema_of,
    storage_of,
    tracing,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
_TORCH, _OWN = str(Path(torch.__file__).parent), str(Path(__file__).parent)
_MAX_OPERATORS = 100_000
_DRAWS = ("rand", "randn", "randint", "randperm", "uniform", "normal", "exponential", "bernoulli")

# Marks where the ranks add up a tensor. The graph is cut there, so the operator itself only copies.
_LIBRARY = torch.library.Library("tdmarl", "FRAGMENT")
_LIBRARY.define("exchange(Tensor own) -> Tensor")
_LIBRARY.impl("exchange", torch.clone, "CompositeExplicitAutograd")
EXCHANGE = torch.ops.tdmarl.exchange.default

Draw = Callable[[int], Tensor]  # from a number of steps to `[steps, ...]` random numbers


class Untraceable(Exception):
    """The message says what the code does that one graph can't."""


class NotNow(Exception):
    """The code can't be traced from this state, but may be from a later one."""


def active_tracer() -> "Tracer | None":
    if torch.compiler.is_dynamo_compiling():  # which can't look at the modes
        return None
    return next((mode for mode in dispatch_modes() if isinstance(mode, Tracer)), None)


def require(condition: Tensor) -> None:
    """While tracing: the graph only holds where this does. Elsewhere, the code runs eagerly."""
    if (tracer := active_tracer()) is not None:
        tracer.guard(condition, "")


def caller() -> FrameType:
    """The innermost frame of the code that is traced."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _OWN)):
        frame = frame.f_back
    return frame


def place() -> str:
    frame = caller()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class Tracer(TorchDispatchMode):
    """Builds a pure graph: it draws nothing, and writes to none of its inputs.

    Attributes:
        draws: the random numbers that the code has drawn, each with a way to draw more.
        largest: the most elements that any of its tensors has.
        guards: a condition for each value that Python has read, and where it did.
        condition: gives the condition, if any, on which the present write is to take effect.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.draws: list[tuple[Tensor, Draw]] = []
        self.largest = 0
        self.guards: list[tuple[fx.Node, str]] = []
        self.condition: Callable[[], Tensor | None] = lambda: None
        self._nodes = WeakIdKeyDictionary()
        self._varying = WeakIdKeyDictionary()  # the storages that depend on inputs
        self._memories = WeakIdKeyDictionary()
        self._outside: dict[int, list[Tensor]] = {}  # by storage
        self._inputs: dict[int, tuple[Tensor, fx.Node]] = {}  # by id
        self._before: dict[int, tuple[Tensor, Tensor]] = {}  # written storages, and their copies
        self._generators: dict[torch.Generator, Tensor] = {}
        self._first = self.graph.placeholder("first")

    def __enter__(self) -> "Tracer":
        self._contexts = contextlib.ExitStack()
        self._contexts.enter_context(tracing())
        self._contexts.enter_context(pooling.split_into(pooling.parts()._replace(add=EXCHANGE)))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._contexts.close()

    def undo(self) -> None:
        """Put the tensors from outside, and torch's generators, back as they were."""
        for memory, copy in self._before.values():
            memory.copy_(copy)
        for generator, state in self._generators.items():
            generator.set_state(state)

    def constants_and_outside(self) -> list[Tensor]:
        """The graph's inputs, apart from its draws."""
        drawn = {id(tensor) for tensor, _ in self.draws}
        return [tensor for key, (tensor, _) in self._inputs.items() if key not in drawn]

    def written(self) -> list[Tensor]:
        """The tensors from outside that the code has written to in place."""
        groups = [same for storage, same in self._outside.items() if storage in self._before]
        if any(len(same) > 1 for same in groups):
            raise Untraceable("it writes to a tensor that it also reads through another view")
        return [same[0] for same in groups]

    def node(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            self._outside.setdefault(storage_of(tensor), []).append(tensor)
            self._varying[tensor.untyped_storage()] = True
            self._nodes[tensor] = self._input(tensor)
        self._nodes[tensor].meta["memory"] = self._memory(tensor)
        return self._nodes[tensor]

    def _memory(self, tensor: Tensor) -> object:
        """Unlike an address, this is never used for another storage."""
        return self._memories.setdefault(tensor.untyped_storage(), object())

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it is made of Python numbers alone."""
        return tensor in self._nodes and tensor.untyped_storage() not in self._varying

    def guard(self, holds: Tensor, what: str) -> None:
        if not self.is_constant(holds):
            self.guards.append(
                (self.graph.call_function(aten.all.default, (self.node(holds),)), what)
            )

    def _input(self, tensor: Tensor) -> fx.Node:
        with self.graph.inserting_before(self._first):
            node = self.graph.placeholder(f"input_{len(self._inputs)}")
        self._inputs[id(tensor)] = tensor, node
        return self.graph.call_function(aten.clone.default, (node,))

    def _constant(self, tensor: Tensor) -> fx.Node:
        if not tensor.numel() or (tensor == (first := tensor.flatten()[0])).all():
            value = first.item() if tensor.numel() else 0
            options: Any = {"dtype": tensor.dtype, "device": tensor.device}
            return self.graph.call_function(aten.full.default, (list(tensor.shape), value), options)
        return self._input(tensor.clone(memory_format=torch.contiguous_format))

    def finish(self, lasting: list[Tensor], results: list[Tensor]) -> Callable[[Tensor], bool]:
        """End the graph. The result says whether it reads a tensor.

        It returns `lasting` and `results`; and then, if it has guards, 0 or the number of one that
        fails. A tensor that is named twice is copied once. A result may be one of the inputs.
        """
        call = self.graph.call_function
        layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
        unchanged = {
            key: node
            for key, (x, node) in self._inputs.items()
            if storage_of(x) not in self._before
        }
        distinct = {id(x): x for x in (*lasting, *results)}
        copies = {k: call(aten.clone.default, (self.node(x),), layout) for k, x in distinct.items()}
        nodes = [copies[id(x)] for x in lasting]
        nodes += [unchanged.get(id(x), copies[id(x)]) for x in results]
        failed: Any = 0
        for number, (holds, _) in reversed(list(enumerate(self.guards, 1))):
            failed = call(torch.where, (holds, failed, number))
        self.graph.output((*nodes, *[failed] * bool(self.guards)))
        self._drop_unused()
        return lambda x: id(x) in self._inputs and bool(self._inputs[id(x)][1].users)

    def module(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        """After `finish`. `inputs` must have all that the graph reads."""
        *nodes, output = (node for node in self.graph.nodes if node.op != "placeholder")
        takes = [self._inputs[id(x)][1] if id(x) in self._inputs else None for x in inputs]
        return module_of(takes, nodes, output.args[0])

    def _drop_unused(self) -> None:
        """A write in place counts as used if anything after it uses the same memory."""
        used: set[object] = set()
        for node in reversed(self.graph.nodes):
            is_needed = node.users or node.op != "call_function" or node.target is EXCHANGE
            if is_needed or not used.isdisjoint(node.meta.get("writes", ())):
                used.update(source.meta.get("memory") for source in node.all_input_nodes)
            else:
                self.graph.erase_node(node)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            self._nodes[args[0]] = self._constant(args[0])
            return args[0]
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            return self._draw(func, args, kwargs)
        if func.overloadpacket is aten._assert_async:
            return self.guard(args[0], "")
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            value = func(*args)
            self.guard(self.run(aten.eq.Scalar, args[0], value), place())
            return value
        if func.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                raise Untraceable(f"a mask at {place()} selects a varying number of values")
        elif not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(
            func.tags
        ):
            raise Untraceable(f"what {func.overloadpacket.__name__} gives at {place()} varies")
        targets = targets_of(func, args, kwargs)
        condition = self.condition() if targets else None
        if condition is None:
            return self.run(func, *args, **kwargs)
        before = [self.run(aten.clone.default, target) for target in targets]
        result = self.run(func, *args, **kwargs)
        for target, old in zip(targets, before, strict=True):
            self.run(aten.copy_.default, target, self.run(aten.where.self, condition, target, old))
        return result

    def run(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Run and record an operator, from within the dispatch of another."""
        if len(self.graph.nodes) > _MAX_OPERATORS:
            raise Untraceable(f"it has more than {_MAX_OPERATORS:,} tensor operations")
        targets = targets_of(func, args, kwargs)
        read = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        varies = not all(map(self.is_constant, read))

        def operand(x: Tensor) -> fx.Node:
            folds = varies and self.is_constant(x) and not any(x is t for t in targets)
            return self._constant(x) if folds else self.node(x)

        # An input's strides aren't kept, so a view may have to copy.
        recorded = aten.reshape.default if func in _VIEWS else func
        node = self.graph.call_function(recorded, *tree_map_only(Tensor, operand, (args, kwargs)))
        node.meta["writes"] = list(map(self._memory, targets))
        for target in targets:
            if (storage := storage_of(target)) in self._outside and storage not in self._before:
                memory = target.new_empty(0).detach().set_(target.untyped_storage())
                self._before[storage] = memory, memory.clone()
        result = func(*args, **kwargs)
        many = isinstance(result, list | tuple)
        for index, output in enumerate(result if many else [result]):
            if isinstance(output, Tensor):
                own = self.graph.call_function(operator.getitem, (node, index)) if many else node
                self._nodes[output] = own
                self.largest = max(self.largest, output.numel())
                targets.append(output)
        for tensor in targets if varies else ():
            self._varying[tensor.untyped_storage()] = True
        return result

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """The graph takes its random numbers as inputs, which are drawn eagerly before it runs."""
        name = func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        shaped = name.endswith(("_", "_like"))
        if len(tensors) > shaped or name.removesuffix("_like").rstrip("_") not in _DRAWS:
            raise Untraceable(f"the chances of {name} at {place()} depend on a tensor")
        device = args[0].device if shaped else kwargs.get("device")
        generator = kwargs.get("generator") or default_generator(device)
        if generator not in self._generators:
            self._generators[generator] = generator.get_state()
        draw = _for_many_steps(func, args, kwargs, shaped)
        drawn = draw(1)[0].clone()
        self.draws.append((drawn, draw))
        result = drawn.clone()
        self._nodes[result], self._varying[result.untyped_storage()] = self._input(drawn), True
        return self.run(aten.copy_.default, args[0], result) if name.endswith("_") else result


_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _for_many_steps(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shaped: bool) -> Draw:
    """`shaped`: the operator's first argument is a tensor, whose shape the result has."""
    if shaped:
        like, shape, rest = args[0].new_empty(0), args[0].shape, args[1:]
        options = {name: x for name, x in kwargs.items() if name != "memory_format"}
        return lambda count: func(like.new_empty(count, *shape), *rest, **options)
    names = [argument.name for argument in schema_of(func).arguments]
    if "size" not in names:
        return lambda count: torch.stack([func(*args, **kwargs) for _ in range(count)])
    at = names.index("size")
    return lambda count: func(*args[:at], [count, *args[at]], *args[at + 1 :], **kwargs)


def module_of(
    takes: Sequence[fx.Node | None], nodes: Sequence[fx.Node], gives: Sequence[fx.Node]
) -> fx.GraphModule:
    """A copy whose names follow from the order alone, so that equal graphs have equal code."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"n{number}") for number, node in enumerate(takes)}
    for number, node in enumerate(nodes, len(takes)):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"n{number}")
    graph.output(tuple(copies[node] for node in gives))
    return fx.GraphModule({}, graph)


def targets_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator writes to."""
    if not schema_of(func).is_mutable:
        return []
    given = {
        a.name: value for a, value in zip(schema_of(func).arguments, args, strict=False)
    } | kwargs
    names = (a.name for a in schema_of(func).arguments if a.alias_info and a.alias_info.is_write)
    return [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]
