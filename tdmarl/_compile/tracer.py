"""Recording the operators of eager code."""

import functools
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from tdmarl._compile.sections import module_of
from tdmarl._utils import (
    TorchDispatchMode,
    dispatch_modes,
    schema_of,
    storage_of,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
_TORCH, _OWN = str(Path(torch.__file__).parent), str(Path(__file__).parent)
_MAX_OPERATORS = 100_000
_DRAWS = ("rand", "randn", "randint", "randperm", "uniform", "normal", "exponential", "bernoulli")


class Untraceable(Exception):
    """The message says what the code does that one graph can't."""


def active_tracer() -> "Tracer | None":
    if torch.compiler.is_dynamo_compiling():  # which can't look at the modes
        return None
    return next((mode for mode in dispatch_modes() if isinstance(mode, Tracer)), None)


def is_tracing() -> bool:
    return active_tracer() is not None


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
        inputs: the tensors from outside that the code has read, and its constants and draws.
        used: after `finish`, the numbers of those that the graph takes.
        draws: by input, how to draw it anew. They are in the order of the eager code's draws.
        guards: a condition for each value that Python has read, and where it did.
        condition: gives the condition, if any, on which the present write is to take effect.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: list[Tensor] = []
        self.draws: dict[int, Callable[[], Tensor]] = {}
        self.used: list[int] = []
        self.guards: list[tuple[fx.Node, str]] = []
        self.condition: Callable[[], Tensor | None] = lambda: None
        self._nodes = WeakIdKeyDictionary()
        self._varying = WeakIdKeyDictionary()  # the storages that depend on inputs
        self._memories = WeakIdKeyDictionary()
        self._outside: dict[int, list[Tensor]] = {}  # by storage
        self._written: set[int] = set()
        self._first = self.graph.placeholder("first")

    def outside(self) -> list[Tensor]:
        """The tensors that the code has read, and not made."""
        return [tensor for same in self._outside.values() for tensor in same]

    def written(self) -> list[Tensor]:
        """The tensors from outside that the code has written to in place."""
        groups = [same for storage, same in self._outside.items() if storage in self._written]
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
            node = self.graph.placeholder(f"input_{len(self.inputs)}")
        node.meta["number"] = len(self.inputs)
        self.inputs.append(tensor)
        return self.graph.call_function(aten.clone.default, (node,))

    def _constant(self, tensor: Tensor) -> fx.Node:
        if not tensor.numel() or (tensor == (first := tensor.flatten()[0])).all():
            value = first.item() if tensor.numel() else 0
            options: Any = {"dtype": tensor.dtype, "device": tensor.device}
            return self.graph.call_function(aten.full.default, (list(tensor.shape), value), options)
        return self._input(tensor.clone(memory_format=torch.contiguous_format))

    def finish(self, outputs: list[Tensor]) -> fx.GraphModule:
        """The graph returns `outputs`, and then 1 + the number of a guard that fails, or 0."""
        nodes, call = list(map(self.node, outputs)), self.graph.call_function
        failed: Any = 0
        for number, (holds, _) in reversed(list(enumerate(self.guards, 1))):
            failed = call(torch.where, (holds, failed, number))
        self.graph.output((*nodes, *[failed] * bool(self.guards)))
        self._drop_unused()
        *kept, output = self.graph.nodes
        return module_of(kept[: len(self.used)], kept[len(self.used) :], output.args[0])

    def cut(self) -> None:
        """What follows may be a repeat, such as a turn of a loop, and need no compiling."""
        next(iter(reversed(self.graph.nodes))).meta["cut"] = True

    @torch.no_grad()
    def inline(self, module: fx.GraphModule, cuts: list[int], inputs: list[Tensor]) -> Any:
        """Run and record a finished graph, with its cuts."""
        interpreter = fx.Interpreter(module)
        interpreter.args_iter = iter(inputs)
        for position, node in enumerate(module.graph.nodes, 1):
            interpreter.env[node] = result = interpreter.run_node(node)
            if position in cuts:
                self.cut()
        return result

    def cuts(self) -> list[int]:
        """After `finish`, the positions of the cuts that no tensor crosses and is then written."""
        crossing, written, found = set[fx.Node](), set[object](), list[int]()
        for position, node in reversed(list(enumerate(self.graph.nodes, 1))):
            marked = node.meta.get("cut") and node.op != "placeholder"
            if marked and written.isdisjoint(x.meta.get("memory") for x in crossing):
                found.insert(0, position)
            crossing.discard(node)
            crossing.update(node.all_input_nodes)
            written.update(node.meta.get("writes", ()))
        return found

    def _drop_unused(self) -> None:
        """A write in place counts as used if anything after it uses the same memory."""
        used: set[object] = set()
        for node in reversed(self.graph.nodes):
            if (
                node.users
                or node.op == "output"
                or not used.isdisjoint(node.meta.get("writes", ()))
            ):
                used.update(source.meta.get("memory") for source in node.all_input_nodes)
            else:
                if node.meta.get("cut"):
                    node.prev.meta["cut"] = True
                self.graph.erase_node(node)
        kept = [node.meta["number"] for node in self.graph.find_nodes(op="placeholder")]
        self.used = sorted(kept)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            self._nodes[args[0]] = self._constant(args[0])
            return args[0]
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            return self._draw(func, args, kwargs)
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
        result = func(*args, **kwargs)
        self._written.update(filter(self._outside.__contains__, map(storage_of, targets)))
        many = isinstance(result, list | tuple)
        for index, output in enumerate(result if many else [result]):
            if isinstance(output, Tensor):
                own = self.graph.call_function(operator.getitem, (node, index)) if many else node
                self._nodes[output] = own
                targets.append(output)
        for tensor in targets if varies else ():
            self._varying[tensor.untyped_storage()] = True
        return result

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Draws are made eagerly before each run of the graph, so they are those of eager code."""
        name = func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        shaped = name.endswith(("_", "_like"))
        if len(tensors) > shaped or name.removesuffix("_like").rstrip("_") not in _DRAWS:
            raise Untraceable(f"the chances of {name} at {place()} depend on a tensor")
        draw: Any = functools.partial(func, *args, **kwargs)
        if shaped:
            like = functools.partial(args[0].new_empty(0).new_empty, args[0].shape)

            def draw() -> Tensor:
                return func(like(), *args[1:], **kwargs)

        self.draws[len(self.inputs)] = draw
        result = (drawn := draw()).clone()
        self._nodes[result], self._varying[result.untyped_storage()] = self._input(drawn), True
        return self.run(aten.copy_.default, args[0], result) if name.endswith("_") else result


_VIEWS = (aten.view.default, aten._unsafe_view.default)


def targets_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator writes to."""
    if not schema_of(func).is_mutable:
        return []
    given = {
        a.name: value for a, value in zip(schema_of(func).arguments, args, strict=False)
    } | kwargs
    names = (a.name for a in schema_of(func).arguments if a.alias_info and a.alias_info.is_write)
    return [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]
